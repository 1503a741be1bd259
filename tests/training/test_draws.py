"""A training graph draws the random numbers that eager draws, and leaves the generator where eager leaves it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusewright
from tests.support import assert_same

F = torch.nn.functional


class NoisyGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.rand_like(x))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        first, _, last = (torch.randn(gradient.shape, device=gradient.device) for _ in range(3))
        return gradient * last * context.saved_tensors[0] + first


def after_an_unused_draw(x, w):
    torch.randn(5, device=x.device)
    F.dropout(x, 0.1)
    return F.dropout(x @ w, 0.5)


PROGRAMS = {
    "unused": after_an_unused_draw,
    "unused_in_a_checkpoint": lambda x, w: checkpoint(after_an_unused_draw, x, w, use_reentrant=False),
    "equal_arguments": lambda x, w: (x @ w + torch.randn_like(x)) * torch.randn_like(x),
    "equal_in_place": lambda x, w: x @ w * torch.empty_like(x).uniform_() + torch.empty_like(x).uniform_(),
    "in_both_passes": lambda x, w: F.dropout(NoisyGradient.apply(x) @ w, 0.2),
    "transposed": lambda x, w: F.alpha_dropout((x @ w).t(), 0.3, True),
    "everything_dropped": lambda x, w: F.dropout(x, 1.0) @ w + torch.rand_like(x),
    "layers": lambda x, w: F.dropout(F.dropout((x @ w).tanh(), 0.4) @ w, 0.2).sin() @ w,
    "attention": lambda x, w: F.scaled_dot_product_attention(*[(x @ w)[None, None]] * 3, dropout_p=0.3),
}


def assert_draws_like_eager(function, device, dynamic=None):
    args = [(torch.randn(rows, 8, device=device) / 3).requires_grad_() for rows in (6, 8)]

    def observed(function):
        torch.manual_seed(1)
        y = function(*args)
        between = torch.rand(2, device=device)
        gradients = torch.autograd.grad(y.square().sum(), args)
        return y, between, [x.contiguous() for x in gradients], torch.rand(2, device=device)

    before = fusewright.stats().kernel_launches
    got = observed(torch.compile(function, backend="fusewright", fullgraph=True, dynamic=dynamic))
    assert fusewright.stats().kernel_launches > before
    assert_same(got, observed(function), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize("name", PROGRAMS)
def test_draws(name, device):
    assert_draws_like_eager(PROGRAMS[name], device)


@pytest.mark.usefixtures("checked")
@pytest.mark.parametrize(
    "settings",
    [{"activation_memory_budget": 0.0}, {"activation_memory_budget": 0.3}, {"aggressive_recomputation": True}],
)
@pytest.mark.parametrize("name", ["layers", "equal_arguments"])
def test_a_recomputed_draw_gives_the_same_numbers(name, settings, device):
    with torch._functorch.config.patch(settings):
        assert_draws_like_eager(PROGRAMS[name], device, dynamic=name == "equal_arguments")
