"""Control flow and `flex_attention` at both doors."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

import fusewright
from fusewright import FusewrightWarning
from tests.frontend.door import assert_door_matches_eager, steps_of

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:flex_attention called")]


def branching(x, w):
    return torch.cond(x.sum() > 0, lambda y: y.sin() * w, lambda y: y * 2, (x + 1,)) - 1


def looping(x, w):
    return while_loop(lambda y: y.sum() < 100, lambda y: (y * 2 + w.abs(),), (x.abs() + 1,))[0] - 1


def counting(x, w):
    count, y = while_loop(lambda i, y: i < x.shape[0], lambda i, y: (i + 1, y * i + w), (0, x + 1))
    return y * count


def nested(x, w):
    return while_loop(lambda y: y.abs().sum() < 60, lambda y: (branching(y, w).abs() + y.abs() + 1,), (x + 0,))[0]


def scanning(x, w):
    return scan(lambda total, row: (total * 2 + row, total * row), w, x + 1)


def mapping(x, w):
    return map_rows(lambda row: row * w, x.t()[:3].t() + 1) - 1


def calls(device, grad=False, rows=(4, 4)):
    made = [(torch.randn(count, 3) + (3, -3)[at % 2], torch.randn(3)) for at, count in enumerate(rows)]
    return [tuple(x.to(device).requires_grad_(grad) for x in call) for call in made]


@pytest.mark.parametrize("function", [branching, looping, counting, nested, scanning, mapping])
def test_control_flow_is_one_step_with_compiled_bodies(device, function):
    compiled = torch.compile(function, backend="fusewright", dynamic=True, fullgraph=True)
    for args in calls(device, rows=(4, 5)):
        want = function(*args)
        got, kernels, fallbacks = steps_of(compiled, *args)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        assert kernels >= 3 and (fallbacks == 1 or function is nested)


@pytest.mark.parametrize("function", [branching, looping, scanning])
def test_gradients_of_control_flow(device, function):
    assert_door_matches_eager(function, *calls(device, grad=True), rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier versions forbid it")
def test_a_branch_writes_to_its_operand():
    def function(x, total):
        before = total * 2
        y = torch.cond(x.sum() > 0, lambda x, t: t.add_(x) * 1, lambda x, t: x * 3, (x, total))
        return before, y, total + 1

    with torch.no_grad():
        assert_door_matches_eager(function, (torch.ones(4), torch.ones(4)))
        assert_door_matches_eager(function, (torch.ones(4), torch.zeros(4)))


def test_a_branch_on_sizes_whose_results_differ_in_size():
    def function(x):
        return torch.cond(x.shape[0] > 4, lambda: x[:2] * 2, lambda: x.repeat(2).cos(), ()) + 1

    assert_door_matches_eager(function, (torch.randn(3),), (torch.randn(7),), dynamic=True)


def test_a_branch_under_autocast(device):
    def function(x, w):
        return torch.cond(x.sum() > 0, lambda: x @ w, lambda: x @ -w, ()) + 1

    with torch.autocast(device, torch.bfloat16):
        assert_door_matches_eager(function, *[(x, w.expand(3, 3) * 1) for x, w in calls(device)])


def test_regions_are_fused_through():
    region = torch.compiler.nested_compile_region(lambda y: y.sin() * 2)
    compiled = torch.compile(
        lambda x: checkpoint(torch.cos, region(region(x + 1)), use_reentrant=False), backend="fusewright"
    )
    x = torch.randn(9)
    got, kernels, fallbacks = steps_of(compiled, x)
    torch.testing.assert_close(got, (((x + 1).sin() * 2).sin() * 2).cos())
    assert (kernels, fallbacks) == (1, 0)


@torch.library.custom_op("effects::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def test_an_op_with_effects_in_a_graph_that_needs_gradients():
    note.register_fake(torch.empty_like)
    note.register_autograd(lambda context, gradient: gradient)
    note.register_effect(torch._library.effects.EffectType.ORDERED)
    assert_door_matches_eager(lambda x: note(x.sin()) * 2, (torch.randn(4, requires_grad=True),))


def attention_of(device):
    bias = torch.randn(16, device=device)
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 16, 16, device=device)

    def attention(x):
        return flex_attention(x * 2, x.cos(), x + 1, lambda score, b, h, i, j: score + bias[j], mask).tanh()

    return attention, bias


def test_flex_attention_reads_what_it_captures_on_each_call(device):
    attention, bias = attention_of(device)
    calls = [(torch.randn(1, 2, 16, 16, device=device),) for _ in range(2)]
    compiled = torch.compile(attention, backend="fusewright", fullgraph=True)
    for (x,) in calls:
        bias.normal_()
        got, kernels, fallbacks = steps_of(compiled, x)
        torch.testing.assert_close(got, attention(x), rtol=1e-4, atol=1e-4)
        assert kernels and not fallbacks


@pytest.mark.parametrize("function", [branching, looping, scanning, mapping])
def test_jit_follows_the_data_through_control_flow(device, function):
    w = torch.randn(3, device=device)
    jitted = fusewright.jit(lambda x: function(x, w), strict=True)
    high, low = (x for x, _ in calls(device))
    for x in [high, low * 2] * 4:
        w.mul_(1.001)
        want = function(x, w)
        got, kernels, _ = steps_of(jitted, x)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert kernels and jitted.is_compiled(high)


@pytest.mark.parametrize("narrow", [False, True])
def test_jit_sees_what_flex_attention_captures(device, narrow):
    attention, bias = attention_of(device)
    jitted = fusewright.jit(attention, strict=True)
    with torch.autocast(device, torch.bfloat16, enabled=narrow):
        for _ in range(4):
            bias.normal_()
            x = torch.randn(1, 2, 16, 16, device=device)
            got, kernels, _ = steps_of(jitted, x)
            torch.testing.assert_close(got, attention(x), rtol=0, atol=2e-2 if narrow else 1e-4)
    assert kernels


def test_jit_keeps_the_gradient_of_what_a_branch_captures():
    x, w = torch.ones(4, 3), torch.randn(3, requires_grad=True)
    with pytest.warns(FusewrightWarning, match="needs gradients"):
        got = fusewright.jit(lambda x: branching(x, w))(x)
    torch.testing.assert_close(torch.autograd.grad(got.sum(), w)[0], (x + 1).sin().sum(0))
