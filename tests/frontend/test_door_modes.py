"""Grad modes, autocast, training, aliases and layouts at the `torch.compile` door."""

import copy

import pytest
import torch

from tests.frontend.door import assert_door_matches_eager

F = torch.nn.functional
pytestmark = pytest.mark.usefixtures("fresh_dynamo")
MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


def layer(x, weight):
    return F.layer_norm(F.gelu(F.linear(x, weight)), (6,)).softmax(-1)


def partly_without_grad(x, weight):
    with torch.no_grad():
        scale = x.abs().amax()
    return layer(x / scale, weight), scale


def updates_its_weight(x, weight):
    with torch.no_grad():
        weight.mul_(0.5)
    return x * 2


def with_grad_inside(x, weight):
    with torch.enable_grad():
        return layer(x, weight)


def in_inference_mode(x, weight):
    with torch.inference_mode():
        return layer(x, weight)


def autocast_inside(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        low = F.linear(x, weight)
        with torch.autocast("cpu", enabled=False):
            high = F.linear(x, weight)
    return low * 2, high + low


GRAD_PROGRAMS = {
    **{f.__name__: f for f in (layer, partly_without_grad, updates_its_weight, with_grad_inside, in_inference_mode)},
    "autocast_inside": autocast_inside,
    "detached": lambda x, weight: layer(x, weight.detach()),
    "returns_its_weight": lambda x, weight: (x + 1, weight),
    "returns_a_view_of_its_weight": lambda x, weight: (x + 1, weight.t()),
    "writes_a_tracked_value": lambda x, weight: x.add_(weight[:3]) * 2,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", GRAD_PROGRAMS)
def test_grad_modes(name, mode):
    args = torch.randn(3, 4), torch.randn(6, 4, requires_grad=(name, mode) != ("with_grad_inside", "inference"))
    with MODES[mode]():
        assert_door_matches_eager(GRAD_PROGRAMS[name], args)


@pytest.mark.parametrize("trains", [False, True])
def test_autocast_outside(trains):
    def mixed(x, weight):
        return F.linear(x, weight).relu() + 1, torch.cat([x, x.bfloat16()]).prod(0)

    with torch.autocast("cpu", torch.bfloat16):
        assert_door_matches_eager(mixed, (torch.randn(3, 4), torch.randn(6, 4, requires_grad=trains)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_training_follows_eager(dynamic):
    nn = torch.nn
    eager = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 5)).double()
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend="fusewright", dynamic=dynamic, fullgraph=True)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9) for each in (eager, model)]
    for batch in (6, 6, 7 if dynamic else 6):
        x, labels = torch.randn(batch, 2, 5, 5).double(), torch.randint(5, (batch,))
        for forward, optimizer in zip((eager, compiled), optimizers, strict=True):
            optimizer.zero_grad()
            F.cross_entropy(forward(x), labels).backward()
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_an_empty_gradient_may_have_any_strides():
    x = torch.randn(4, 4, requires_grad=True)
    assert_door_matches_eager(lambda x: F.pad(x[:, :1], (-1, 0, 0, 2)), (x,), (x[:2, :2].detach().requires_grad_(),))


ALIASES = {
    "the_input": lambda x: (x, x + 1),
    "views_of_the_input": lambda x: (x[1:], x.t(), x.view(4, 6), x.detach(), x + 1),
    "a_written_input": lambda x: (x.mul_(2), x[0]),
    "views_of_a_result": lambda x: (lambda y: (y, y[1:], y.t(), y))(x * 2),
    "equal_results": lambda x: (x * 2, x * 2, x.clone(), x.clone()),
    "another_dtype": lambda x: (x.view(torch.int32), (x + 1).view(torch.int16)),
}


@pytest.mark.parametrize("mode", ["grad", "inference"])
@pytest.mark.parametrize("name", ALIASES)
def test_outputs_alias_as_in_eager(name, mode):
    with MODES[mode]():
        assert_door_matches_eager(ALIASES[name], (torch.randn(4, 6),), (torch.randn(27)[3:].view(4, 6),))


@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x.detach()])
def test_a_write_through_a_returned_view_is_seen_by_autograd(view):
    x, weight = torch.randn(4), torch.randn(4, requires_grad=True)
    loss = (x * weight).sum()
    torch.compile(lambda x: (view(x), x + 1), backend="fusewright")(x)[0].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


RELAYOUTS = {
    "transposed": lambda x: x.t_() * 2,
    "unsqueezed_and_written": lambda x: x.unsqueeze_(0).add_(1).sum(1),
    "there_and_back": lambda x: x.t_().add_(torch.arange(4)).t_() + 1,
    "resized": lambda x: x.resize_(2, 3) + 1,
    "moved": lambda x: x.set_(x * 2) + 1,
    "a_temporary": lambda x: (x + 1).t_().unsqueeze_(1).mul_(2),
    "an_absolute_offset": lambda x: x.as_strided((2, 2), (1, 2), 4) + 1,
    "an_empty_out": lambda x: torch.add(x, 1, out=x.new_empty(0)) * 2,
}


@pytest.mark.parametrize("name", RELAYOUTS)
def test_layouts_change_in_place(name):
    calls = (torch.randn(4, 6),), (torch.randn(27)[3:].view(4, 6),), (torch.randn(4, 4),)
    assert_door_matches_eager(RELAYOUTS[name], *calls, dynamic=False, compiles=False)


def copies_windows(x):
    a, b = x * 3, x + 1
    return torch.as_strided_copy(a, (2, 2), (1, 2), 3) + torch.as_strided_copy(b, (2, 2), (1, 2), 3), a.cumsum(0)


def writes_a_window(x):
    y, z = x * 2, (x + 1).cumsum(0)
    y.as_strided((2, 2), (1, 2), 3).mul_(z[:2, :2])
    return y * z


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("function", [copies_windows, writes_a_window])
def test_an_absolute_offset_counts_from_a_temporary_and_not_from_the_arena(function, trains):
    assert_door_matches_eager(function, (torch.randn(4, 6, requires_grad=trains),))


@pytest.mark.parametrize("widened", [lambda x: x[:8].clone().view(torch.int64), lambda x: x[1:].view(torch.int64)])
def test_a_wider_view_of_an_argument_at_an_odd_offset(widened):
    x = torch.arange(10, dtype=torch.int32)[1:]
    assert_door_matches_eager(lambda x: widened(x).cumsum(0), (x,), compiles=False)


def channels_last(*sizes):
    return torch.randn(sizes[0], *sizes[2:], sizes[1]).movedim(-1, 1)


STRIDED = {
    "with_a_scalar": (lambda x: (x.copysign(torch.tensor(-1.0)), x // torch.tensor(2.0)), channels_last(2, 3, 4)),
    "indexed": (lambda x: (x[x[0].argsort(0).t()], x[:, :, x[0].argsort(1).t()]), torch.randn(4, 4, 5)),
    "batch_norm": (lambda x: F.batch_norm(x, torch.zeros(3), torch.ones(3)), channels_last(2, 3, 4)),
    "pad_without_a_batch": (lambda x: F.pad(x, (1,) * 6, "replicate"), channels_last(2, 3, 4, 5)),
    "index_fill": (lambda x: x.index_fill(0, torch.tensor([1]), 2), torch.randn(4, 6)[:, :5].t()),
    "unpooled": (lambda x: F.max_unpool1d(x, torch.arange(4).expand(2, 3, 4), 2), channels_last(2, 3, 5)[..., :4]),
    "channel_shuffle": (lambda x: F.channel_shuffle(x, 2), channels_last(2, 4, 3, 5)),
}


@pytest.mark.parametrize("name", STRIDED)
def test_strides_that_fake_tensors_get_wrong(name):
    function, x = STRIDED[name]
    assert_door_matches_eager(function, (x,))
