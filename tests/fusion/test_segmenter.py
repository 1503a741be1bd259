"""Where graphs are cut. Each test states the result and the number of kernels."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1).view(6, 4, 5).transpose(0, 2) * 2,
        lambda x: (x.t() + 1).reshape(-1) * 2,
        lambda x: (x + 1)[:, None].expand(6, 3, 20).reshape(18, 20) * 2,
        lambda x: (x + 1)[1::2, 3:].flip(1) * 2,
        lambda x: (x + 1).diagonal() * 2,
        lambda x: torch.cat([x.sin(), F.pad(x, (0, 0, 1, 2))]) * 2,
    ],
    ids=["split", "merge", "repeat", "slice", "diagonal", "concat"],
)
def test_views_do_not_cut(fn):
    assert_matches_eager(fn, torch.randn(6, 20), kernels=1)


def test_a_view_that_is_not_affine_stores_its_producer():
    assert_matches_eager(lambda x: (x.t() + 1).reshape(-1)[3:50] * 2, torch.randn(6, 20), kernels=2)


def test_outputs_that_share_an_operand_share_a_kernel():
    assert_matches_eager(lambda x: (x.sin(), x.cos(), x.sum(1), x.amax(1)), torch.randn(9, 40), kernels=1)


def test_reductions_over_different_axes_do_not():
    assert_matches_eager(lambda x: x.sum(1, keepdim=True) + x.sum(0), torch.randn(9, 40), kernels=2)


def test_a_costly_value_is_stored_rather_than_computed_twice():
    def fn(x):
        y = x.tanh().erf()
        return (y + 1).logcumsumexp(0) * y

    assert_matches_eager(fn, torch.randn(9, 40), kernels=2, fallbacks=1)


def test_an_optimizer_step_is_one_kernel():
    def step(parameter, gradient, mean, square):
        mean.mul_(0.9).add_(gradient, alpha=0.1)
        square.mul_(0.99).addcmul_(gradient, gradient, value=0.01)
        parameter.addcdiv_(mean, square.sqrt() + 1e-8, value=-0.01)

    assert_matches_eager(step, *(torch.rand(50, 30) for _ in range(4)), kernels=1)


def test_a_cache_write_copies_nothing():
    def write(cache, position, key):
        cache.index_copy_(1, position, key * 2)

    assert_matches_eager(write, torch.zeros(4, 100, 16), torch.tensor([7]), torch.randn(4, 1, 16), kernels=1)


def test_a_shifted_read_comes_before_the_write():
    def shift(x):
        x[1:] = x[:-1] * 2

    assert_matches_eager(shift, torch.randn(5000), kernels=2, exact=True)


def test_a_chain_of_stencils_stays_small():
    def smooth(x):
        for _ in range(24):
            x = (x[1:] + x[:-1]) / 2
        return x

    assert_matches_eager(smooth, torch.randn(100), kernels=6, exact=True)


def test_a_very_long_graph_does_not_recurse():
    def chain(x):
        for _ in range(2500):
            x = x * 0.999 + 0.001
        return x

    assert_matches_eager(chain, torch.randn(16), exact=True)
