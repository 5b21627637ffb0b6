"""client/mapped/mapped.h, which explains these. Failures raise `Error`. A null address is 0."""

from typing import NewType

Mapper = NewType("Mapper", object)
Weight = NewType("Weight", object)
Activation = NewType("Activation", object)
Gemm = NewType("Gemm", object)
Ffn = NewType("Ffn", object)

def open(socket: str, ticket: bytes, device: str, cpu_threads: int, /) -> Mapper: ...
def map(mapper: Mapper, name: str, version: str, /) -> Weight: ...
def map_successor(mapper: Mapper, old: Weight, version: str, /) -> Weight: ...
def awaits_takeover(weight: Weight, /) -> int: ...
def take_over(weight: Weight, /) -> None: ...
def activation(
    format: str | None,
    element: str | None,
    rule: str | None,
    scale_source: str | None,
    power_of_two: bool | None,
    float32_scales: bytes,
    scales_divide: bool,
    /,
) -> Activation: ...
def gemm(
    weight: Weight,
    x_type_unless_quantized: str | None,
    y_type: str,
    c_type: str | None,
    activation: Activation,
    alpha: float,
    beta: float | None,
    accumulation: str | None,
    tactic: str | None,
    /,
) -> Gemm: ...
def x_row_bytes(gemm: Gemm, /) -> int: ...
def x_scale_row_bytes(gemm: Gemm, /) -> int: ...
def gemm_workspace_bytes(gemm: Gemm, m: int, /) -> int: ...
def run_gemm(
    gemm: Gemm,
    m: int,
    x: int,
    y: int,
    workspace: int,
    workspace_bytes: int,
    stream: int,
    c: int,
    bias: int,
    group_rows: int,
    x_scales: int,
    /,
) -> None: ...
def ffn(
    gate_up: Weight,
    down: Weight,
    x_type: str,
    y_type: str,
    top_k: int,
    gating: str,
    interleaved: bool,
    gating_alpha: float | None,
    gating_limit: float | None,
    weights_on_input: bool,
    round_expert_outputs: bool,
    accumulation: str | None,
    /,
) -> Ffn: ...
def ffn_workspace_bytes(ffn: Ffn, m: int, /) -> int: ...
def run_ffn(
    ffn: Ffn,
    m: int,
    x: int,
    y: int,
    workspace: int,
    workspace_bytes: int,
    stream: int,
    expert_ids: int,
    expert_weights: int,
    /,
) -> None: ...

# client/mapped/relay.h and hooked_call.h.

Service = NewType("Service", object)
RemoteCall = NewType("RemoteCall", object)

def open_relay(device: str, stream: int, /) -> None: ...
def adopt_hook(address: int, /) -> Service: ...
def take_failure(service: Service, /) -> None: ...
def remote_call(
    service: Service,
    kind: int,
    message: bytes,
    three_fields_of_each_operand: bytes,
    top_k: int,
    weights_on_input: bool,
    timeout_seconds: float,
    retry_seconds: float,
    /,
) -> RemoteCall: ...
def enqueue(
    call: RemoteCall, device: str, stream: int, uint64_spans_of_operands_and_y: bytes, /
) -> None: ...
