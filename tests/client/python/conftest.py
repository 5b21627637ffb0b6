from contextlib import contextmanager

import grpc
import pytest

import blockgemm


@pytest.fixture
def shm_client(server, client):
    pytest.importorskip("blockgemm._region", reason="built without Python's headers")
    with blockgemm.Client(server.address, shm=True) as connected:
        yield connected


@pytest.fixture(params=["client", "shm_client"])
def caller(request):
    """A client on each transport."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def fails():
    @contextmanager
    def expect(code, match=None):
        with pytest.raises(blockgemm.Error, match=match) as caught:
            yield
        assert caught.value.code == grpc.StatusCode[code], caught.value

    return expect
