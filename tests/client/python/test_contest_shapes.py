"""The shapes and the tolerance of GPU MODE's amd-mxfp4-mm task, through a real server."""

import numpy as np
import pytest
from oracle import BF16, arrange, normal, quantize

TESTS = [(8, 2112, 7168), (16, 3072, 1536), (64, 3072, 1536), (256, 2880, 512)]
BENCHMARKS = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]


@pytest.mark.parametrize(("m", "n", "k"), TESTS + BENCHMARKS)
def test_every_element_is_within_the_tasks_tolerance(client, m, n, k):
    x, w = normal(m, k, dtype=BF16), quantize(normal(n, k, dtype=BF16), "mxfp4")
    client.upload_quantized(
        "w",
        arrange(w.data, "aiter_weight"),
        arrange(w.scales, "aiter_scale"),
        format="mxfp4",
        shape=(n, k),
        data_layout="aiter_weight",
        scale_layout="aiter_scale",
    )
    y = client.gemm("w", x)
    assert y.dtype == BF16
    expected = quantize(x, "mxfp4").values @ w.values.T
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=0.01, atol=0.01)
