"""Tensors of more than 2^31 elements. On the CPU they need 7 GB, and FUSEWRIGHT_TEST_ALL=1."""

import os

import pytest
import torch

import fusewright
from fusewright.frontend.dynamo import backend

ROWS, COLUMNS = (1 << 15) + 3, (1 << 16) + 16
PERIOD = 251  # a prime, so that an address that is off by a power of two finds another value

CASES = {
    "pointwise": lambda x: x * 3 + 1,
    "ragged": lambda x: x.view(-1)[1:] - x.view(-1)[:-1],
    "transpose": lambda x: x.t().contiguous(),
    "rows": lambda x: x.sum(1, dtype=torch.int8),
    "columns": lambda x: x.sum(0, dtype=torch.int8),
    "everything": lambda x: x.sum(dtype=torch.int8),
    "argmax": lambda x: x.argmax(),
    "scan": lambda x: x.cumsum(1, dtype=torch.int8),
    "gather": lambda x: x.view(-1)[torch.arange(x.numel() - 999, x.numel(), device=x.device)],
    "pad": lambda x: torch.cat([x[1:], x[:1]]),
}


@pytest.mark.parametrize("name", CASES)
def test_more_elements_than_32_bits_can_count(name, device, fresh_dynamo):
    if device == "cpu" and os.environ.get("FUSEWRIGHT_TEST_ALL") != "1":
        pytest.skip("set FUSEWRIGHT_TEST_ALL=1")
    if device == "cuda" and torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GB of free memory")
    pattern = torch.arange(PERIOD, device=device).sub(PERIOD // 2).to(torch.int8)
    x = pattern.repeat(ROWS * COLUMNS // PERIOD + 1)[: ROWS * COLUMNS].view(ROWS, COLUMNS)
    x[-1, -5] = 127
    before = fusewright.stats()
    got = torch.compile(CASES[name], backend=backend, dynamic=False)(x)
    after = fusewright.stats()
    assert after.kernel_launches > before.kernel_launches and after.fallback_calls == before.fallback_calls
    assert torch.equal(got, CASES[name](x))
