"""Programs of which PyTorch's tracers, left to themselves, make a graph that computes something else."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

from fusewright.errors import FusewrightWarning
from tests.frontend.door import assert_door_matches_eager, steps_of
from tests.fuzz.checking_device import CheckingDevice
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture
def checked():
    with CheckingDevice().installed():
        yield


def writes_through(alias):
    def function(x):
        hidden = x * 2
        alias(hidden).add_(1)
        return hidden

    return function


REPLACED = {
    "nearest": lambda x: F.interpolate(x, scale_factor=(1.15, 2.1)) + 1,
    "bilinear": lambda x: F.interpolate(x, scale_factor=(0.7, 1.3), mode="bilinear") + 1,
    "dropout_off": writes_through(lambda x: F.dropout(x, training=False)),
    "dropout_of_nothing": writes_through(lambda x: F.dropout(x, 0.0)),
    "alpha_dropout_off": writes_through(F.alpha_dropout),
    "shrunk_nan": lambda x: F.softshrink((x - 1).log()).nan_to_num(5),
    "window_of_a_roll": lambda x: x.roll(1, 0).as_strided((6, 7), (9, 2), 3) + 1,
    "reshaped_roll": lambda x: writes_through(lambda y: y.roll(1, 0).reshape(-1))(x),
}


@pytest.mark.parametrize(("dynamic", "trains"), [(True, False), (False, True)])
@pytest.mark.parametrize("name", REPLACED)
def test_ops_and_strides_are_eagers(name, dynamic, trains, checked):
    images = [torch.randn(2, 4, n, 7).contiguous(memory_format=torch.channels_last) for n in (5, 6)[: 1 + dynamic]]
    calls = [(x.requires_grad_(trains),) for x in images]
    assert_door_matches_eager(REPLACED[name], *calls, dynamic=dynamic, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["bilinear", "shrunk_nan"])
@pytest.mark.slow
def test_gradients_with_symbolic_sizes(name, checked):
    calls = [(torch.randn(2, 4, n, 7, requires_grad=True),) for n in (5, 6)]
    assert_door_matches_eager(REPLACED[name], *calls, dynamic=True, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("trains", [False, True])
def test_a_class_out_of_range_is_an_error(trains):
    compiled = torch.compile(lambda x, n: F.one_hot(n, 4) * x, backend="fusewright", fullgraph=True)
    x = torch.ones(4, requires_grad=trains)
    assert compiled(x, torch.tensor([3])).tolist() == [[0, 0, 0, 1]]
    with pytest.raises((RuntimeError, IndexError)):
        compiled(x, torch.tensor([4]))


def test_the_backward_pass_does_not_inherit_autocast():
    def head(x, w):
        with torch.autocast("cpu", enabled=False):
            return x @ w

    args, gradients = (torch.rand(4, 8, requires_grad=True), torch.rand(8, 3, requires_grad=True)), []
    for function in (head, torch.compile(head, backend="fusewright")):
        with torch.autocast("cpu", torch.float16):
            y = function(*args)
        gradients.append(torch.autograd.grad((y * 65536.0).sum(), args))
    torch.testing.assert_close(*gradients)


def test_a_graph_can_be_kept_after_a_plain_backward_pass():
    def function(x, w):
        return ((x @ w).tanh() @ w).sin()

    x, w = torch.randn(2048, 64, requires_grad=True), torch.randn(64, 64) / 8
    compiled = torch.compile(function, backend="fusewright")
    compiled(x, w).sum().backward()
    y = compiled(x, w).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], x.grad)


def test_a_tangent_passes_through_a_function_that_was_compiled_without_one():
    compiled, x = torch.compile(lambda x: x.sin() * 2, backend="fusewright"), torch.zeros(3)
    assert steps_of(compiled, x)[1] == 1
    with forward_ad.dual_level(), pytest.warns(FusewrightWarning, match="forward-mode"):
        assert forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x + 1))).tangent.tolist() == [2, 2, 2]
    assert steps_of(compiled, x)[1] == 1


def test_a_tangent_that_is_made_inside_is_compiled():
    def function(x):
        return torch.func.jvp(lambda x: x.sin() * x, (x,), (x + 1,))

    x = torch.randn(5)
    got, launches, _ = steps_of(torch.compile(function, backend="fusewright", fullgraph=True), x)
    assert_same(got, function(x))
    assert launches
