"""Assignments that a function makes to Python objects are made again after each compiled call."""

import copy
import io
from collections import deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fusewright import FusewrightWarning, jit


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.state, self.steps = torch.zeros(3), 0
        self.register_buffer("history", torch.zeros(0))

    def forward(self, x):
        self.state = self.state * 0.5 + x
        self.steps += 1
        self.history = torch.cat([self.history, x[:1]])
        return self.state / self.steps + (self.steps % 2)


def test_attributes_buffers_and_counter_of_a_module(compiled, recordings):
    module, reference = Recurrent(), Recurrent()
    f = jit(module, strict=True)
    for step in range(20):
        x = torch.randn(3)
        assert_close(f(x) if step < 8 else compiled(f, x), reference(x))
        assert type(module.steps) is int and module.steps == reference.steps
        assert_close((module.state, module.history), (reference.state, reference.history))
    module.steps = reference.steps = 100
    assert_close(f(x), reference(x))


def adding_keys(features):
    features.update(hidden=features["x"].sin(), kind="mean")
    del features["spare"]
    return features


def shifting(state):
    state.window.append(state.window[0] + state.window[-1])
    state.items[0], state.items[1] = state.items[1], state.items[0] * 2
    state.flag = not state.flag
    return state.window[-1]


def test_keys_added_to_an_argument(compiled):
    f = jit(adding_keys, strict=True)
    for number, length in enumerate((3, 4, 5, 6)):
        features = {"spare": 1, "x": torch.randn(length)}
        assert (f(features) if number < 2 else compiled(f, features)) is features
        assert list(features) == ["x", "hidden", "kind"] and features["kind"] == "mean"
        assert_close(features["hidden"], features["x"].sin())


def test_unused_objects_in_an_argument_are_no_part_of_its_signature(compiled):
    """A tokenizer's output is such an argument."""

    def fn(batch, peek=False):
        if peek:
            return batch.x + len(batch.cursors[0].read())
        return batch.x + 1

    f = jit(fn)
    for length in range(2, 7):
        batch = SimpleNamespace(x=torch.randn(length), cursors=[io.BytesIO(b"abc") for _ in range(length)])
        assert_close(f(batch) if length < 4 else compiled(f, batch), batch.x + 1)
    with pytest.warns(FusewrightWarning, match="BytesIO"):
        assert_close(f(batch, True), batch.x + 3)


def test_containers_of_an_argument(compiled):
    state = SimpleNamespace(window=deque([torch.randn(2) for _ in range(3)], 3), flag=False)
    state.items = [torch.ones(2), torch.ones(2)]
    f, reference = jit(shifting, strict=True), copy.deepcopy(state)
    for step in range(10):
        got = f(state) if step < 6 else compiled(f, state)
        assert got is state.window[-1]
        assert_close(got, shifting(reference))
        assert_close([*state.window, *state.items, state.flag], [*reference.window, *reference.items, reference.flag])


def test_what_cannot_be_stored_again_runs_eagerly():
    def fn(x, state):
        state.make = lambda: x
        return x + 1

    f = jit(fn)
    with pytest.warns(FusewrightWarning, match="stores a function"):
        for _ in range(5):
            f(x := torch.randn(2), state := SimpleNamespace())
            assert state.make() is x


def test_warning_says_what_stays_uncompiled(settle):
    def fn(x, log=None):
        if log is not None:
            log.append(1)
        return x + 1

    f, g, log = jit(fn), jit(lambda x: x + x.numpy().sum()), []
    settle(f, fn, torch.ones(2))
    with pytest.warns(FusewrightWarning, match=r"shape \(5,\).*grows with each.*collect them.*other calls run"):
        for _ in range(4):
            f(torch.ones(5), log)
    with pytest.warns(FusewrightWarning, match="custom op.*None of its calls has compiled"):
        g(torch.ones(2))
