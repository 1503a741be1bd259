"""Other arguments and other modes get recordings of their own; results have eager's structure."""

import collections
import copy
import dataclasses
import inspect
import pickle
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

from fusewright import jit


def scale(x, factor=2):
    return x * factor


def test_shapes_strides_and_dtypes(device, settle, recordings):
    f, x = jit(scale, strict=True), torch.randn(4, 4, device=device)
    for argument in (x, x[:3], x.t(), x.double()):
        settle(f, scale, argument)
    assert len(recordings()) == 8
    assert "args[0] (from shape (4, 4) to shape (3, 4))" in recordings()[2]
    assert f.is_compiled(x)
    assert not f.is_compiled(x[:1])


def test_numbers_that_are_equal_in_python_differ(settle):
    f, x = jit(scale, strict=True), torch.tensor([True, False])
    for factor in (1, True, 1.0, 0.0, -0.0, float("nan")):
        settle(f, scale, x, factor)
        assert torch.equal(f(x, factor).float().signbit(), scale(x, factor).float().signbit()) or factor != factor
    settle(f, scale, x, factor=1)


def test_stride_of_a_single_row_is_no_part_of_the_signature(compiled):
    f = jit(scale, strict=True)
    rows = [torch.randn(1, length)[:, -1:] for length in (5, 6, 7)]
    f(rows[0]), f(rows[1])
    assert_close(compiled(f, rows[2]), rows[2] * 2)


@dataclasses.dataclass
class Box:
    tensor: torch.Tensor
    amount: float


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    tensor: torch.Tensor
    amount: float


Pair = collections.namedtuple("Pair", "tensor amount")


@pytest.mark.parametrize("kind", [Box, Slotted, Pair, types.SimpleNamespace])
def test_objects_go_by_their_contents(kind, compiled):
    f = jit(lambda box: kind(tensor=box.tensor * box.amount, amount=box.amount), strict=True)
    for amount in (2.0, 3.0):
        for _ in range(2):
            f(kind(tensor=torch.randn(3), amount=amount))
        x = torch.randn(3)
        result = compiled(f, kind(tensor=x, amount=amount))
        assert type(result) is kind and result.amount == amount
        assert_close(result.tensor, x * amount)


def test_nested_containers(compiled):
    def fn(tree):
        y = tree["a"][0] + tree[3]
        return {"sum": [y, y], "same": tree["a"], (1, 2): (None, "text", y.max(0)), "alias": tree[3].detach()}

    f = jit(fn, strict=True)
    trees = [{"a": [torch.randn(3)], 3: torch.randn(3)} for _ in range(3)]
    f(trees[0]), f(trees[1])
    got = compiled(f, tree := trees[2])
    assert got["sum"][0] is got["sum"][1] and got["same"] is tree["a"] and got[1, 2][:2] == (None, "text")
    assert got["alias"] is not tree[3] and got["alias"].data_ptr() == tree[3].data_ptr()
    assert_close(got[1, 2][2].values, (tree["a"][0] + tree[3]).max())


def test_numpy_arguments_go_by_value(settle):
    def fn(x, array):
        return x * float(array[0]) + torch.tensor(array).sum()

    f, x, array = jit(fn, strict=True), torch.randn(3), np.ones(2)
    settle(f, fn, x, array)
    array[0] = 5
    settle(f, fn, x, array)


def test_functions_and_modules_as_arguments(settle):
    def apply(step, x):
        return step(x)

    f, x = jit(apply, strict=True), torch.randn(3)
    for step in (torch.relu, lambda x: x + 1, lambda x: x + 2, layer := nn.Linear(3, 3), nn.Linear(3, 3).forward):
        settle(f, apply, step, x)
    layer.bias = None
    settle(f, apply, layer, x)


@pytest.mark.parametrize("others", [0, 9])
def test_aliasing_between_arguments(device, others):
    def fn(target, other, *rest):
        target.add_(10)
        return target * other + sum(rest)

    f, rest = jit(fn, strict=True), [torch.ones(4, device=device) for _ in range(others)]
    for views in (
        lambda pool: (pool[:4].clone(), pool[4:]),
        lambda pool: (pool[:4], pool[2:6]),
        lambda pool: (pool[3:7], pool[:4]),
        lambda pool: (pool[:4],) * 2,
        lambda pool: (pool[:4], pool[4:]),
    ):
        for _ in range(3):
            ours, theirs = torch.arange(8.0, device=device), torch.arange(8.0, device=device)
            assert_close(f(*views(ours), *rest), fn(*views(theirs), *rest))
            assert_close(ours, theirs)
        assert f.is_compiled(*views(ours), *rest)


def test_argument_that_is_also_captured(settle):
    weight = torch.randn(3)

    def fn(x):
        return x + 2 * weight

    f = jit(fn, strict=True)
    settle(f, fn, weight)
    settle(f, fn, torch.randn(3))


def test_slices_of_one_tensor_at_changing_distances(compiled):
    f, pool = jit(lambda a, b: a[1:] - b[:-1], strict=True), torch.randn(20, 4)
    f(pool[0], pool[1]), f(pool[5], pool[2])
    for row in range(1, 20):
        assert_close(compiled(f, pool[row], pool[0]), pool[row, 1:] - pool[0, :-1])


def test_absolute_offsets(settle):
    def fn(x):
        return x.as_strided((2,), (1,), 1) + 1

    f, pool = jit(fn, strict=True), torch.randn(9)
    settle(f, fn, pool[:4])
    settle(f, fn, pool[4:8])


def test_modes(settle):
    layer = nn.Linear(4, 4).requires_grad_(False)

    def fn(x):
        return layer(x) + torch.is_grad_enabled(), torch.ones(2) * torch.is_inference_mode_enabled()

    f, x = jit(fn, strict=True), torch.randn(2, 4)
    for mode in (
        torch.no_grad(),
        torch.enable_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
        torch.device("cpu"),
    ):
        with mode:
            settle(f, fn, x)
    try:
        torch.set_default_dtype(torch.float64)
        settle(f, fn, x)
    finally:
        torch.set_default_dtype(torch.float32)
    assert f.is_compiled(x)


def test_autocast_uses_live_weights(settle):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    f = jit(layer, strict=True)
    for _ in range(2):
        with torch.autocast("cpu"):
            settle(f, layer, x)
        layer.weight.add_(1)


def test_attention_backend(settle):
    attend = torch.nn.functional.scaled_dot_product_attention
    f, qkv = jit(attend, strict=True), torch.randn(3, 1, 2, 4, 8).unbind()
    settle(f, attend, *qkv)
    with sdpa_kernel(SDPBackend.MATH):
        assert not f.is_compiled(*qkv)


def test_random_ops_draw_new_numbers(compiled):
    generator = torch.Generator().manual_seed(0)
    f = jit(lambda x: (x + torch.rand(4), torch.rand(4, generator=generator)), strict=True)
    x = torch.zeros(4)
    f(x), f(x)
    first, second = compiled(f, x), compiled(f, x)
    assert not torch.equal(first[0], second[0]) and not torch.equal(first[1], second[1])


def test_decorator_forms_and_signature(settle):
    @jit(strict=True)
    def double(x, *, extra=1):
        """Doubles."""
        return x * 2

    assert (double.__name__, double.__doc__, str(inspect.signature(double))) == (
        "double",
        "Doubles.",
        "(x, *, extra=1)",
    )
    settle(double, scale, torch.randn(3))
    with pytest.raises(TypeError, match="function or a module"):
        jit(3)
    with pytest.raises(ValueError, match="Unknown option"):
        jit(options={"nonsense": 1})


def test_method(compiled):
    class Layer(nn.Linear):
        @jit
        def forward(self, x):
            return super().forward(x).relu()

    x = torch.randn(3)
    for layer in (Layer(3, 3), Layer(3, 3)):
        layer(x), layer(x)
        assert_close(compiled(layer, x), nn.Linear.forward(layer, x).relu())
        assert layer.forward.is_compiled(x)


def test_jitted_module_is_still_the_module(settle):
    model, x = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3)), torch.randn(3)
    f = jit(model, strict=True)
    assert isinstance(f, nn.Sequential) and len(f) == 3 and repr(f) == repr(model)
    assert list(f.state_dict()) == list(model.state_dict())
    assert f.eval() is f and not model.training
    settle(f, model, x)
    settle(f.forward, model, x)
    assert_close(f[:1](x), model[0](x))
    for other in (copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        other[2].bias.add_(1)
        settle(other, lambda x: model(x) + 1, x)


def test_copy_of_a_model_with_a_jitted_forward_runs_the_copy(settle):
    model, x = nn.Linear(3, 3), torch.randn(3)
    model.forward = jit(model.forward, strict=True)
    other = copy.deepcopy(model)
    other.bias.add_(1)
    settle(other.forward, lambda x: nn.Linear.forward(model, x) + 1, x)


def test_nested_jit(settle):
    layer, x = nn.Linear(3, 3), torch.randn(3)
    inner = jit(layer, strict=True)
    outer = jit(lambda x: inner(x) + 1, strict=True)
    settle(inner, layer, x)
    settle(outer, lambda x: layer(x) + 1, x)
    layer.bias = None
    settle(outer, lambda x: layer(x) + 1, x)
