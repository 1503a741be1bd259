"""The decode step of a recurrent layer."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.llm.slots import write_slots
from tests.support import assert_matches_eager, compiled_trace

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def delta_rule(state, q, k, v):
    q, k = (F.normalize(x, dim=-1)[..., None] for x in (q, k))
    state = state * 0.9
    state = state + k * (v - (state * k).sum(-2))[..., None, :]
    return state, (state * q).sum(-2)


def state_space(state, q, k, v):
    state = state * 0.9 + k[..., None] * v[..., None, :]
    return state, torch.bmm(state.flatten(0, 1), q.view(-1, q.shape[-1], 1)).view(q.shape)


def accesses(fn, states, *args):
    """For each kernel that touches anything as large as a state, how many loads and stores do."""
    kernels = [k for step in compiled_trace(fn, states, *args)[0].program.stages[0].steps for k in step.kernels]
    found = [
        [op.kind for at, op in enumerate(k.ops) if op.place and len(k.axes[at]) == len(k.extents)]
        for k in kernels
        if torch.Size(k.extents).numel() >= states[0].numel()
    ]
    return [(kinds.count("load"), kinds.count("store")) for kinds in found]


@pytest.mark.parametrize("layer", [delta_rule, state_space])
def test_a_state_is_read_once_and_written_once(target, layer):
    def in_place(state, *inputs):
        new, y = layer(state, *inputs)
        state.copy_(new)
        return y.softmax(-1)

    def in_a_slot(states, slot, *inputs):
        new, y = layer(states[slot], *inputs)
        y = y.softmax(-1)
        states[slot] = new
        return y

    states, inputs = torch.randn(3, 4, 32, 32, device=target), torch.randn(3, 1, 4, 32, device=target).unbind()
    inputs, slot = [x.clone() for x in inputs], torch.tensor([2], device=target)
    for fn, args in (in_place, (states[:1].clone(), *inputs)), (in_a_slot, (states, slot, *inputs)):
        assert_matches_eager(fn, *args, **CLOSE)
        assert accesses(fn, *args) == [(1, 1)]


@pytest.mark.parametrize("layer", [delta_rule, state_space])
def test_the_states_of_several_requests_are_updated_in_their_slots(target, layer):
    def fn(states, slots, *inputs):
        new, y = layer(states[slots], *inputs)
        y = y.softmax(-1)
        write_slots(states, slots, new)
        return y

    inputs = [torch.randn(3, 4, 32, device=target) for _ in range(3)]
    args = torch.randn(5, 4, 32, 32, device=target), torch.tensor([4, 0, 2], device=target), *inputs
    assert_matches_eager(fn, *args, **CLOSE)
    assert accesses(fn, *args) == [(1, 1)]


def test_slots_that_may_be_equal_are_all_read_before_any_is_written(target):
    def fn(states, slots, *inputs):
        new, y = delta_rule(states[slots], *inputs)
        states[slots] = new * 0
        return y

    inputs = [torch.randn(2, 4, 32, device=target) for _ in range(3)]
    states, slots = torch.randn(3, 4, 32, 32, device=target), torch.tensor([1, 1], device=target)
    assert_matches_eager(fn, states, slots, *inputs, **CLOSE)


def test_a_convolution_over_a_state_is_the_epilogue_of_the_projection(target):
    def fn(x, weight, state, taps):
        joined = torch.cat([state, F.linear(x, weight)[..., None]], -1)
        return F.silu(F.conv1d(joined, taps, groups=len(taps))[..., -1]), joined[..., 1:].contiguous()

    args = [torch.randn(sizes, device=target) for sizes in [(1, 64), (96, 64), (1, 96, 4), (96, 1, 4)]]
    assert_matches_eager(fn, *args, kernels=2, **CLOSE)
