"""Calls that cannot be compiled run eagerly with one warning, or raise if strict."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch._higher_order_ops.hints_wrap import hints_wrapper
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from fusewright import FusewrightError, FusewrightWarning, jit

CALLS = 0


def closure_counter():
    count = 0

    def fn(x):
        nonlocal count
        count += 1
        return x * (count // 4)

    return fn


def global_counter():
    def fn(x):
        global CALLS
        CALLS += 1
        return x + 1

    return fn


def growing_list():
    seen = []
    return lambda x: (seen.append(x + 1), x * (len(seen) > 4))[1]


def collecting_hook():
    module, outputs = nn.ReLU(), []
    module.register_forward_hook(lambda module, args, y: outputs.append(y))
    return module


def iterator():
    counter = itertools.count()
    return lambda x: x * (next(counter) // 4)


def through_numpy(x):
    y = x.clone()
    y.numpy()[0] += 1
    return y


def reseeding(x):
    torch.manual_seed(0)
    return x + torch.rand(3)


def catching(x):
    try:
        return torch.linalg.cholesky(-x.diag().abs())
    except RuntimeError:
        return x + 1


REFUSED = {
    "closure counter": (closure_counter, "changes Python state: count"),
    "global counter": (global_counter, "changes Python state: CALLS"),
    "growing list": (growing_list, "changes Python state: .*seen"),
    "collecting hook": (collecting_hook, "changes Python state: .*outputs"),
    "iterator": (iterator, "iterator"),
    "python random": (lambda: lambda x: x * (random.random() < 2), "random generator"),
    "numpy random": (lambda: lambda x: x * (np.random.rand() < 2), "random generator"),
    "reseeding": (lambda: reseeding, "random generator"),
    "clock": (lambda: lambda x: (x * time.perf_counter()).isnan(), "two different recordings"),
    "numpy": (lambda: through_numpy, "through numpy"),
    "from_numpy": (lambda: lambda x: x + torch.from_numpy(np.ones(3)), "NumPy's memory"),
    "data_ptr": (lambda: lambda x: x * bool(x.data_ptr()), "through data_ptr"),
    "dlpack": (lambda: lambda x: torch.from_dlpack(x) + 1, "memory"),
    "unwritten empty": (lambda: lambda x: torch.empty(3).isnan() | True, "no op wrote"),
    "caught error": (lambda: catching, "catches an error"),
    "higher-order op": (lambda: lambda x: hints_wrapper(torch.sin, (x,), {}, {}), "calls hints_wrapper"),
    "sparse": (lambda: lambda x: x.to_sparse().to_dense(), "not a plain"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_runs_eagerly_and_warns_once(name):
    make, cause = REFUSED[name]
    f, eager = jit(make()), make()
    with pytest.warns(FusewrightWarning, match=cause) as warned:
        for _ in range(7):
            x = torch.randn(3)
            assert_close(f(x), eager(x))
    assert len(warned) == 1 and ".py:" in str(warned[0].message) and warned[0].filename == __file__
    assert not f.is_compiled(x)


@pytest.mark.parametrize("name", REFUSED)
def test_strict_raises(name):
    make, cause = REFUSED[name]
    f = jit(make(), strict=True)
    with pytest.raises(FusewrightError, match=cause):
        for _ in range(4):
            f(torch.randn(3))


def test_changed_argument():
    f, log = jit(lambda x, log: log.append(1) or x + 1), []
    with pytest.warns(FusewrightWarning, match=r"changes Python state: args\[1\]"):
        for _ in range(5):
            f(torch.ones(1), log)
    assert len(log) == 5


def test_changed_layout_of_an_argument():
    f = jit(lambda x: x.unsqueeze_(0) + 1)
    with pytest.warns(FusewrightWarning, match="changes Python state"):
        for _ in range(4):
            f(x := torch.ones(2))
            assert x.shape == (1, 2)


def test_gradients_and_other_signatures(settle):
    layer, x = nn.Linear(3, 3), torch.randn(3)
    f = jit(layer)
    settle(f, layer, x)
    with torch.enable_grad(), pytest.warns(FusewrightWarning, match="needs gradients"):
        for _ in range(4):
            f(x).sum().backward()
    assert_close(layer.bias.grad, torch.full((3,), 4.0))
    assert f.is_compiled(x)


def test_write_that_needs_gradients():
    weight = torch.ones(2, requires_grad=True)
    f = jit(lambda x: x.add_(weight).shape)
    with torch.enable_grad(), pytest.warns(FusewrightWarning, match="needs gradients"):
        for _ in range(4):
            f(x := torch.ones(2))
            assert x.requires_grad


def test_two_storages_over_one_memory():
    def fn(target, other):
        return target.add_(1) * other

    f = jit(fn)
    for _ in range(3):
        f(torch.ones(3), torch.ones(3))
    with pytest.warns(FusewrightWarning, match="separate storages"):
        for _ in range(4):
            array = np.ones(3, np.float32)
            assert_close(f(torch.from_numpy(array), torch.from_numpy(array)), torch.full((3,), 4.0))


def test_other_modes_see_every_op(settle):
    f, x = jit(torch.mm), torch.randn(2, 2)
    settle(f, torch.mm, x, x + 1)
    with pytest.warns(FusewrightWarning, match="mode is active"), FlopCounterMode(display=False) as counter:
        f(x, x + 1)
    assert counter.get_total_flops() == 16
    assert_close(torch.vmap(f)(x[None], x[None] + 1), (x @ (x + 1))[None])


def test_error_in_the_function_passes_through(settle):
    f, x = jit(torch.mm, strict=True), torch.randn(2, 3)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            f(x, x)
    settle(f, torch.mm, x, x.t())
