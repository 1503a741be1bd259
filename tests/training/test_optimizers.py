"""`foreach` ops, and the optimizers that are made of them."""

import copy
from functools import partial

import pytest
import torch

import fusewright
from tests.support import assert_matches_eager

pytestmark = pytest.mark.usefixtures("checked")
optim = torch.optim
OPTIMIZERS = {
    "sgd": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adam": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": optim.AdamW,
    "rmsprop": partial(optim.RMSprop, centered=True),
}


def parameters(device, count=3):
    return [torch.randn(2 + size, 5, device=device, requires_grad=True) for size in range(count)]


@pytest.mark.parametrize(("name", "foreach"), [*((name, True) for name in OPTIMIZERS), ("adamw", False)])
def test_a_step_with_clipping_and_a_schedule(name, foreach, device, programs):
    def update(optimizer):
        norm = torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 2.0, foreach=foreach)
        optimizer.step()
        return norm

    initial, ends = parameters(device), []
    for step in (update, torch.compile(update, backend="fusewright")):
        weights = copy.deepcopy(initial)
        optimizer = OPTIMIZERS[name](weights, lr=0.1, foreach=foreach)
        if step is not update and not (foreach and "adam" in name):  # PyTorch refuses that, and compiles a float in
            optimizer.param_groups[0]["lr"] = torch.tensor(0.1)
        torch.manual_seed(1)
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            norm = step(optimizer)
            optimizer.param_groups[0]["lr"] *= 0.9
        ends.append((weights, norm))
    torch.testing.assert_close(*ends, rtol=1e-4, atol=1e-5)
    assert programs.kernels() and not programs.calls() - {"scalar_tensor", "_local_scalar_dense"}


def test_many_tensors_take_a_few_launches(gpu):
    weights = parameters(gpu, 8)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    want = [weight.detach() * (1 - 1e-5) - 1e-3 for weight in weights]
    before = fusewright.stats()
    torch.compile(optim.AdamW(weights, foreach=True).step, backend="fusewright")()
    after = fusewright.stats()
    torch.testing.assert_close(weights, want)
    assert 0 < after.kernel_launches - before.kernel_launches <= 3 and after.fallback_calls == before.fallback_calls


FOREACH = {
    "lists": lambda a, b: torch._foreach_add(a, b, alpha=3),
    "a_number_each": lambda a, b: torch._foreach_addcdiv(a, b, a, [2.0, 3.0]),
    "one_tensor": lambda a, b: torch._foreach_mul_(a, b[0][0, 0]),
    "a_base": lambda a, b: torch._foreach_pow(0.5, a),
    "bounds": lambda a, b: (torch._foreach_maximum(a, b), torch._foreach_minimum_(a, 0.5)),
    "reductions": lambda a, b: (torch._foreach_norm(a, 1), torch._foreach_max(b)),
    "filled": lambda a, b: (torch._foreach_copy_(a, b), torch._foreach_zero_(b)),
    "blended": lambda a, b: torch._foreach_lerp_(a, b, 0.25),
}


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_ops(name):
    assert_matches_eager(FOREACH[name], *([torch.randn(3, 4), torch.randn(7)] for _ in range(2)))
