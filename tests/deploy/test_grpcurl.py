"""A caller with nothing but reflection."""

import base64
import json

import numpy as np
import pytest

pytestmark = pytest.mark.deploy


@pytest.fixture(scope="module")
def grpcurl(programs, start_server):
    tokens = programs.folder / "tokens"
    tokens.write_text("a-token-for-this-test\n")
    with start_server("--token-file", str(tokens)) as server:

        def run(*arguments, request=None):
            flags = ["-plaintext", "-H", "authorization: Bearer a-token-for-this-test"]
            if request is not None:
                flags += ["-d", json.dumps(request)]
            return programs.run("grpcurl", *flags, server.address, *arguments)

        yield run


def tensor(values):
    data = base64.b64encode(values.astype("<f4").tobytes()).decode()
    return {"type": "DATA_TYPE_F32", "shape": values.shape, "data": data}


def test_it_lists_the_services_and_methods(grpcurl):
    assert {"blockgemm.v1.BlockGemm", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert "blockgemm.v1.BlockGemm.Gemm" in grpcurl("list", "blockgemm.v1.BlockGemm").split()


def test_it_uploads_and_multiplies(grpcurl):
    dense = {"format": "FORMAT_MXFP4", "values": tensor(np.ones((2, 32)))}
    grpcurl(
        "blockgemm.v1.BlockGemm/UploadWeights", request={"header": {"name": "w", "dense": dense}}
    )
    call = {"weight": "w", "x": tensor(np.full((1, 32), 6))}
    reply = json.loads(grpcurl("blockgemm.v1.BlockGemm/Gemm", request=call))
    assert np.frombuffer(base64.b64decode(reply["y"]["data"]), "<f4").tolist() == [192, 192]
