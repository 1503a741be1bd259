"""`topk` and `sort` as generated kernels. A stable sort is the reference, since it defines every tie."""

import math

import pytest
import torch

import fusewright
from tests.support import assert_matches_eager, compiled_trace


def awkward(*sizes, dtype=torch.float32):
    """Many ties, and the values that compare strangely."""
    x = torch.randint(-20, 20, sizes).to(dtype)
    if dtype.is_floating_point:
        strange = torch.tensor([math.nan, math.inf, -math.inf, -0.0], dtype=dtype)
    else:
        strange = torch.tensor([torch.iinfo(dtype).min, torch.iinfo(dtype).max] * 2, dtype=dtype)
    return torch.where(torch.rand(sizes) < 12 / sizes[-1], strange[torch.randint(4, sizes)], x)


def assert_topk_is_stable(x, k, largest):
    before = fusewright.stats().fallback_calls
    values, indices = compiled_trace(lambda x: tuple(x.topk(k, largest=largest)), x)[1]()
    assert fusewright.stats().fallback_calls == before
    want = x.cpu().sort(descending=largest, stable=True)
    assert torch.equal(indices.cpu(), want.indices[..., :k])
    torch.testing.assert_close(values.cpu(), want.values[..., :k], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "length, k, dtype, largest",
    [(60, 4, torch.bfloat16, True), (20, 19, torch.int64, False), (5003, 40, torch.float32, True)],
)
def test_topk_falls_as_a_stable_sort(target, length, k, dtype, largest):
    assert_topk_is_stable(awkward(3, length, dtype=dtype).to(target), k, largest)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize("fill", [math.nan, -math.inf])
def test_a_long_row_of_one_value_gives_its_first_places(fill, largest):
    x = torch.full((3, 5003), fill)
    x[1, -1], x[2, 17] = 1.0, math.nan
    assert_topk_is_stable(x, 40, largest)


def test_sort_along_a_slow_dimension(target):
    x = awkward(5, 30).T.to(target)
    assert_matches_eager(lambda x: tuple(x.sort(dim=0, stable=True)), x, exact=True)


def test_routing_ranks_in_the_kernel_of_its_softmax(target):
    def route(logits):
        weights = logits.softmax(-1).topk(8).values
        return weights / weights.sum(-1, keepdim=True)

    assert_matches_eager(route, torch.randn(3, 128, device=target), kernels=2)


def test_a_long_sort_is_left_to_pytorch():
    assert_matches_eager(lambda x: (x + 1).sort().values, torch.randn(50_000), fallbacks=1)
