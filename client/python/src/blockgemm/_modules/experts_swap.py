"""Gives each experts module of a model its two stacks on the server."""

import itertools
import re
from collections import defaultdict

import grpc

from blockgemm._client import Client
from blockgemm._errors import Error, invalid
from blockgemm._modules.base import Quantization
from blockgemm._modules.experts import upload_experts
from blockgemm._modules.layers import why_patched
from blockgemm._modules.names import Source
from blockgemm._modules.stacks import Reading, read_experts, takes_routing
from blockgemm._modules.survey import Survey
from blockgemm._upload import Uploads

# What `blockgemm load` leaves of experts when it is not told to fuse them.
_UNFUSED = re.compile(r"experts\.(\d+\.|(gate_proj|w1)$)")


def movable(survey: Survey, uploading: bool) -> dict[str, Reading]:
    """The modules that a stand-in can replace. The survey is told of the others."""
    readings = {}
    for name, module in survey.found.items():
        try:
            reading = read_experts(module)
        except Error as error:
            if uploading and takes_routing(module):
                raise invalid(f"{name}: {error.message}; exclude= keeps it local") from None
            survey.leave(name, error.message)
            continue
        if reason := why_patched(module, reading.parameters):
            survey.leave(name, reason)
        else:
            readings[name] = reading
    if not readings:
        why = survey.why_left()
        raise invalid(f"the model contains no experts module to offload{why and ': '}{why}")
    return readings


def upload(
    survey: Survey,
    readings: dict[str, Reading],
    client: Client,
    prefix: str,
    quantization: Quantization,
) -> dict[str, list[Source]]:
    stems = {name: prefix + survey.plain(name) for name in readings}

    def send(target: Uploads) -> dict[str, list[Source]]:
        return {
            name: upload_experts(target, survey.found[name], each, stems[name], quantization)
            for name, each in readings.items()
        }

    names = {f"{stems[name]}.{stack.name}" for name in readings for stack in readings[name].stacks}
    return survey.publish(client, prefix, names, send)


def find(
    survey: Survey, readings: dict[str, Reading], client: Client, prefix: str
) -> dict[str, list[Source]]:
    """Among the weights that the server has."""
    shapes, tied = {}, defaultdict(list)  # A file holds tied parameters once.
    for name, reading in readings.items():
        module = survey.found[name]
        for alias, stack in itertools.product(survey.aliases(name), reading.stacks):
            shapes[f"{alias}.{stack.name}"] = stack.shape(module)
            tied[stack.identity(module)].append(f"{alias}.{stack.name}")
    located = survey.locate(client, prefix, shapes)
    sources = {}
    for name, reading in readings.items():
        keys = [tied[stack.identity(survey.found[name])] for stack in reading.stacks]
        choices = [[source for key in each for source in located.get(key, ())] for each in keys]
        if all(choices):
            sources[name] = [each[0] for each in choices]
        else:
            survey.leave(name, "the server lacks a stack of it")
    if sources:
        return sources

    names = [info.name for info in client.list(prefix)]
    advice = "pass format= to upload them"
    if not names or any(map(_UNFUSED.search, names)):
        advice = f"load the model with --fuse gate_up,experts, or {advice}"
    wanted = " and ".join(prefix + survey.plain(key) for key in list(shapes)[:2])
    raise Error(
        grpc.StatusCode.NOT_FOUND, f"the server lacks the experts, such as {wanted}; {advice}"
    )
