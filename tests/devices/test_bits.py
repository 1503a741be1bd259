"""Generated kernels give eager's bits for arithmetic, and the same bits on every run for everything."""

import pytest
import torch
import torch.nn.functional as F

from tests.lower.test_rounding import FLOATS, WITH_SCALAR, WITH_TENSORS
from tests.support import assert_matches_eager, assert_same, compiled_trace, schedulers_of


def chains(x, y):
    with_scalars = [
        WITH_SCALAR[name](x, 0.7312345) for name in ("add", "rsub", "mul", "div", "rdiv", "compare", "chain")
    ]
    mixed = (((x * y + x) / (y - 1.1) - x * 3) * y).float() / 7 + x
    return mixed, with_scalars, WITH_TENSORS["alpha"](x, y), WITH_TENSORS["addcmul"](x, y)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fused_arithmetic_is_eagers_bit_for_bit(target, dtype):
    # Wide magnitudes reach overflow and subnormals. Few enough elements for one thread, and whole vectors of them.
    x, y = (torch.randn(2, 8192, device=target) * torch.randn(2, 8192, device=target).mul(4).exp()).to(dtype)
    assert_matches_eager(chains, x, y, exact=True)


REPEATED = {
    "rows": (lambda x, w: F.layer_norm(x, x.shape[1:]).softmax(-1), torch.float32),
    "columns and all": (lambda x, w: (x.sum(0), x.sum()), torch.float32),
    "scans": (lambda x, w: (x.cumsum(0), x.flatten().cumsum(0)), torch.float32),
    "products": (lambda x, w: (F.linear(x[:1], w), F.linear(x[:8], w)), torch.bfloat16),
    "attention": (
        lambda x, w: F.scaled_dot_product_attention(w[:2, :64].view(1, 2, 1, 64), *x.view(2, 1, 2, -1, 64)),
        torch.bfloat16,
    ),
}


@pytest.mark.parametrize("name", REPEATED)
def test_every_run_gives_the_same_bits(target, name):
    """The emulator runs blocks in another order each time, and the CPU runs with other numbers of threads."""
    function, dtype = REPEATED[name]
    x, w = (torch.randn(rows, 4096 if target == "cuda" else 512, device=target).to(dtype) for rows in (512, 64))
    compiled, run = compiled_trace(function, x, w)
    assert schedulers_of(compiled)
    first, threads = run(), torch.get_num_threads()
    try:
        for count in (1, 3) * (10 if target == "cuda" else 1):
            torch.set_num_threads(count)
            assert_same(run(), first, exact=True)
    finally:
        torch.set_num_threads(threads)
