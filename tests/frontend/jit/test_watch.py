"""Captured tensors are live, and changes to modules are noticed."""

import gc
import types
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fusewright import jit


class Config:
    def __init__(self):
        self.shift = 1
        self.nested = {"gains": [1, 2]}
        self.ordered = OrderedDict(first=1, second=2)


class Model(nn.Module):
    bonus = 0

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(3, 3), nn.Tanh()])
        self.register_buffer("offset", torch.randn(3))
        self.plain = torch.randn(3)
        self.extras = [torch.randn(3)]
        self.config = Config()
        self.options = types.SimpleNamespace(factor=2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        x = x * self.options.factor * self.config.nested["gains"][0] + self.config.shift + self.bonus
        x = x * next(iter(self.config.ordered.values())) + getattr(self.config.ordered, "extra", 0)
        return x + self.offset + self.plain + sum(self.extras) + self.training, torch.full((1,), self.config.shift)


CHANGES = {
    "weight in place": lambda m: m.layers[0].weight.mul_(2),
    "parameter": lambda m: setattr(m.layers[0], "weight", nn.Parameter(torch.randn(3, 3))),
    "data": lambda m: setattr(m.layers[0].weight, "data", torch.randn(3, 3)),
    "data with other strides": lambda m: setattr(m.layers[0].weight, "data", torch.randn(3, 3).t()),
    "no bias": lambda m: setattr(m.layers[0], "bias", None),
    "buffer": lambda m: setattr(m, "offset", torch.randn(1)),
    "plain tensor": lambda m: setattr(m, "plain", torch.randn(3)),
    "tensor in a list": lambda m: m.extras.__setitem__(0, torch.randn(3)),
    "longer list": lambda m: m.extras.append(torch.randn(3)),
    "submodule": lambda m: m.layers.__setitem__(1, nn.Sigmoid()),
    "new submodule": lambda m: m.layers.append(nn.Sigmoid()),
    "hook": lambda m: m.layers[0].register_forward_hook(lambda module, args, y: y + 1),
    "pre-hook": lambda m: m.layers[1].register_forward_pre_hook(lambda module, args: args[0] * 2),
    "forward": lambda m: setattr(m.layers[1], "forward", torch.sin),
    "eval": lambda m: m.eval(),
    "config": lambda m: setattr(m.config, "shift", 5),
    "equal number": lambda m: setattr(m.config, "shift", 1.0),
    "nested config": lambda m: m.config.nested["gains"].__setitem__(0, 3),
    "ordered config": lambda m: m.config.ordered.update(first=3),
    "order of a config": lambda m: m.config.ordered.move_to_end("first"),
    "attribute of an ordered config": lambda m: setattr(m.config.ordered, "extra", 2),
    "namespace": lambda m: setattr(m.options, "factor", 3),
    "shadowed class attribute": lambda m: setattr(m, "bonus", 4),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.layers[0], "weight", nn.ReLU()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_to_a_module(change, settle):
    model, x = Model(), torch.randn(3)
    f = jit(model, strict=True)
    settle(f, model, x)
    old = [*model.parameters(), *model.modules(), model.plain, *model.extras]  # no death gives the change away
    CHANGES[change](model)
    settle(f, model, x)
    del old


def test_class_attribute(settle, monkeypatch):
    model, x = Model(), torch.randn(3)
    f = jit(model, strict=True)
    settle(f, model, x)
    monkeypatch.setattr(Model, "bonus", 3)
    settle(f, model, x)


def test_moved_model(device, settle, recordings):
    model = nn.Linear(3, 3)
    f = jit(lambda x: model(x.to(model.weight)), strict=True)
    x = torch.randn(3)
    settle(f, model, x)
    model.to(device, torch.float64)
    settle(f, lambda x: model(x.to(device, torch.float64)), x)
    assert "model._parameters['weight']" in recordings()[2]


def test_switching_back_needs_no_recording(settle, recordings):
    model, x = Model(), torch.randn(3)
    f = jit(model, strict=True)
    for training in (True, False, True, False):
        settle(f, model.train(training), x)
    assert len(recordings()) == 4


def test_global_hook(settle):
    model, x = nn.Linear(3, 3), torch.randn(3)
    f = jit(model, strict=True)
    settle(f, model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        settle(f, model, x)
    assert f.is_compiled(x)
    assert_close(f(x), model(x))


def test_module_that_no_walk_finds(settle):
    model, x = Model(), torch.randn(3)
    find = weakref.ref(model)
    f = jit(lambda x: nn.Identity()(find()(x)), strict=True)
    settle(f, model, x)
    settle(f, model.eval(), x)


def test_tensor_that_no_walk_finds(settle):
    holder = weakref.WeakValueDictionary()
    find = holder.data.get

    def fn(x):
        return x + find("weight")()

    f, x = jit(fn, strict=True), torch.randn(3)
    for _ in range(2):
        weight = holder["weight"] = torch.randn(3)
        settle(f, fn, x)
        weight.data = torch.randn(1)
        settle(f, fn, x)


WEIGHT = torch.ones(3)
FACTOR = 2


def helper(x):
    return x * WEIGHT * FACTOR


def test_globals(settle, monkeypatch):
    f, x = jit(lambda x: helper(x) + 0, strict=True), torch.randn(3)
    settle(f, helper, x)
    monkeypatch.setitem(globals(), "WEIGHT", torch.randn(3))
    settle(f, helper, x)
    monkeypatch.setitem(globals(), "FACTOR", 5)
    assert_close(f(x), x * WEIGHT * 2)
    f.reset()
    assert not f.is_compiled(x)
    settle(f, helper, x)


def test_captured_tensor_is_updated_in_place(device, compiled):
    total = torch.zeros(3, device=device)
    f, x = jit(lambda x: total.add_(x), strict=True), torch.ones(3, device=device)
    f(x), f(x)
    assert compiled(f, x) is total
    assert_close(total, x * 3)
    f(total)
    assert_close(total, x * 6)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_no_dead_tensor_stays_alive(no_collector, settle):
    model, x = Model(), torch.randn(3)
    f = jit(model, strict=True)
    settle(f, model, x)
    refs = [
        weakref.ref(t.untyped_storage()) for t in (x, model.layers[0].weight, model.plain, model.extras[0], f(x)[0])
    ]
    model.layers[0], model.plain, model.extras, x = nn.Identity(), 0, [], None
    assert [ref() for ref in refs] == [None] * 5


def test_module_argument_does_not_stay_alive(no_collector, settle):
    f, model = jit(lambda model, x: model(x), strict=True), nn.Linear(3, 3)
    settle(f, lambda model, x: model(x), model, torch.randn(3))
    weight = weakref.ref(model.weight)
    del model
    assert weight() is None


def test_set_up_in_the_first_call_is_forgiven(compiled):
    class Lazy(nn.Module):
        def forward(self, x):
            if not hasattr(self, "ready"):
                self.ready = True
            return x + 1

    f, x = jit(Lazy(), strict=True), torch.randn(3)
    f(x), f(x)
    assert_close(compiled(f, x), x + 1)


def test_module_inside_a_temporary_one(settle):
    model, x = Model(), torch.randn(3)
    find = weakref.ref(model)
    f = jit(lambda x: nn.Sequential(find())(x), strict=True)
    settle(f, model, x)
    settle(f, model.eval(), x)


def test_updates_through_data_and_under_inference_mode(compiled):
    weight = nn.Parameter(torch.zeros(3))
    with torch.inference_mode():
        total = torch.zeros(3)

    @torch.inference_mode()
    def count(x):
        return total.add_(x).sum()

    def fn(x):
        weight.data += x
        return weight.data * count(x)

    f, x = jit(fn, strict=True), torch.ones(3)
    f(x), f(x)
    assert_close(compiled(f, x), x * 27)


def test_assignment_that_the_interpreter_has_specialised(settle):
    def assign(config, shift):
        config.shift = shift

    model, x = Model(), torch.randn(3)
    f = jit(model, strict=True)
    for shift in (2, 3):
        for _ in range(200):
            assign(model.config, shift)
        settle(f, model, x)
        assign(model.config, 9)
        assert_close(f(x), model(x))


def test_lazy_module(settle):
    model, x = nn.LazyLinear(3), torch.randn(2)
    f = jit(model, strict=True)
    f(x)
    settle(f, model, x)
