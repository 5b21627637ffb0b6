"""Block-scaled FP4, FP8 and INT4 matrix products on a blockgemm server. Start at `Client`."""

from blockgemm import aio
from blockgemm._client import Client
from blockgemm._errors import Error, ReplicaError
from blockgemm._models import HeldModel, ModelUpdate
from blockgemm._options import Activation, Divisor, Multiplier
from blockgemm._quantized import Quantized
from blockgemm._results import (
    FfnResult,
    HeldVersion,
    Measurement,
    ModelInfo,
    Result,
    ServerInfo,
    Tactic,
    Timings,
    WeightInfo,
    WeightShape,
)
from blockgemm._security import Tls
from blockgemm._transport.shm import InPlaceCall

__all__ = [
    "Activation",
    "Client",
    "Divisor",
    "Error",
    "FfnResult",
    "HeldModel",
    "HeldVersion",
    "InPlaceCall",
    "Measurement",
    "ModelInfo",
    "ModelUpdate",
    "Multiplier",
    "Quantized",
    "ReplicaError",
    "Result",
    "ServerInfo",
    "Tactic",
    "Timings",
    "Tls",
    "WeightInfo",
    "WeightShape",
    "aio",
]
