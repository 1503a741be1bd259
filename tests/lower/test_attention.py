import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.program.program import CallStep
from tests.lower.checks import assert_lowered_like_eager, fallbacks
from tests.support import assert_same, compiled_trace, lowered, schedulers_of

aten = torch.ops.aten


def operands(queries=1, heads=6, key_heads=2, keys=11, batch=2):
    q = torch.randn(batch, queries, heads, 16).transpose(1, 2)
    return q, torch.randn(batch, key_heads, keys, 16), torch.randn(batch, key_heads, keys, 16)


def repeat(x, times=3):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def attention_node(fn, *args):
    (node,) = [node for node in lowered(fn, *args).nodes if node.op == "attention"]
    return node


REPEATS = {
    "reshape": lambda q, k, v, m: F.scaled_dot_product_attention(q, repeat(k), repeat(v), m),
    "interleave": lambda q, k, v, m: F.scaled_dot_product_attention(
        q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1), m
    ),
    "sliced": lambda q, k, v, m: F.scaled_dot_product_attention(
        q, repeat(k)[:, :, 2:9], repeat(v)[:, :, 2:9], m[..., 2:9]
    ),
    "enable_gqa": lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m, enable_gqa=True),
}


@pytest.mark.parametrize("queries", [1, 3])
@pytest.mark.parametrize("name", REPEATS)
def test_repeated_heads_and_the_mask_are_read_in_place(name, queries):
    mask = torch.rand(2, 1, queries, 11) < 0.6
    mask[0, 0, 0] = False
    args = (*operands(queries), mask)
    assert_lowered_like_eager(REPEATS[name], *args)
    node = attention_node(REPEATS[name], *args)
    assert [arg.node.op for arg in node.args] == ["input"] * 4
    assert node.layout.sizes == (2, 2, 3, queries, 16)


def test_tiled_heads_are_not_taken_for_repeated_ones():
    def tiled(q, k, v):
        return F.scaled_dot_product_attention(q, k.repeat(1, 3, 1, 1), repeat(v))

    assert_lowered_like_eager(tiled, *operands())


def test_a_source_that_is_overwritten_is_not_read():
    def overwrites(q, k, v, mask):
        keys, values, bias = repeat(k), repeat(v), torch.where(mask, 0.0, -torch.inf)
        k[:, :, 3] = 1
        mask[..., 2] = False
        return F.scaled_dot_product_attention(q, keys, values, bias)

    assert_lowered_like_eager(overwrites, *operands(), torch.ones(2, 1, 1, 11, dtype=torch.bool))


def test_padding_of_a_mask_is_not_read():
    def padded(q, k, v, bias):
        return F.scaled_dot_product_attention(q, k, v, F.pad(bias, (0, 5))[..., :11], scale=0.3)

    args = (*operands(2, heads=2), torch.randn(2, 1, 2, 11))
    assert_lowered_like_eager(padded, *args)
    assert attention_node(padded, *args).args[3].node.op == "input"


@pytest.mark.parametrize("options", [None, {"templates": False}])
def test_heads_are_read_where_their_projection_left_them(options):
    def fn(*projected):
        q, k, v = ((x * 2).unflatten(2, (3, 16)).transpose(1, 2).contiguous() for x in projected)
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous().tanh()

    args = [torch.randn(2, 9, 48) for _ in range(3)]
    assert [x.layout.strides[-2] for x in attention_node(fn, *args).args] == [48] * 3
    compiled, run = compiled_trace(fn, *args, options=options)
    assert_same(run(), fn(*args))


def test_causal():
    assert_lowered_like_eager(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *operands(4, heads=2))


def test_a_used_logsumexp_keeps_the_library_call():
    (call,) = fallbacks(aten._scaled_dot_product_flash_attention_for_cpu, *operands(heads=2))
    assert call.reason == "more than its first result is used"


def test_a_finite_bias_hides_keys_only_from_a_query_that_has_others():
    def biased(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, torch.where(mask, 0.0, torch.finfo().min))

    mask = torch.rand(2, 1, 3, 11) < 0.6
    mask[0, 0, 1] = False
    assert_lowered_like_eager(biased, *operands(3, heads=2), mask)


@pytest.mark.parametrize("from_positions", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_score_can_outweigh_a_large_bias(target, from_positions):
    def biased(q, k, v, mask):
        mask = torch.ones_like(mask).tril() if from_positions else mask
        return F.scaled_dot_product_attention(q, k, v, torch.where(mask, 0.0, -1e5))

    q, k, v = (x.to(target) for x in operands(3, heads=2))
    q[:], k[:, :, 7] = 300, 300
    args = q, k, v, torch.arange(11, device=target).expand(3, 11) < 4
    torch.testing.assert_close(compiled_trace(biased, *args)[1](), v[:, :, 7:8].expand_as(q))


@pytest.mark.parametrize("kind", ["bool", *(pytest.param(x, marks=pytest.mark.slow) for x in ("additive", "window"))])
def test_blocks_that_a_long_mask_hides_are_not_read(monkeypatch, target, kind):
    def masked(q, k, v, mask):
        i, j = (torch.arange(n, device=q.device) for n in mask.shape)
        return F.scaled_dot_product_attention(q, k, v, (j > i[:, None] + 255) if kind == "window" else mask)

    monkeypatch.setattr("fusewright.lower.visibility.MIN_SURVEYED_SCORES", 0)
    monkeypatch.setattr("fusewright.plan.attention.refusal_for", lambda *args: None)
    mask = torch.rand(130, 420) < 0.7
    mask[:, :128], mask[:, 128:256] = True, False
    mask = torch.where(mask, (torch.arange(420) > 300).float(), torch.finfo().min) if kind == "additive" else mask
    args = [x.to(target) for x in (*operands(130, heads=2, keys=420), mask)]
    want, (_, run) = masked(*args), compiled_trace(masked, *args)
    args[2][:, :, 128:256] = torch.nan
    torch.testing.assert_close(run(), want, atol=2e-5, rtol=0)


def test_elementwise_work_after_attention_is_its_epilogue(target):
    def gated(q, k, v, gate):
        return F.scaled_dot_product_attention(q, repeat(k), repeat(v)).transpose(1, 2).flatten(2) * gate.sigmoid()

    args = [x.to(target) for x in (*operands(3), torch.randn(2, 3, 96))]
    compiled, run = compiled_trace(gated, *args, options={"check": True})
    assert schedulers_of(compiled) == ["attention"]
    torch.testing.assert_close(run(), gated(*args))


def unpacked(i, j):
    positions = torch.arange(len(i))
    sequences = (torch.diff(positions, prepend=positions[:1] - 1) != 1).cumsum(0)
    return (j <= i) & (sequences[i] == sequences[j])


# Each with whether it comes to a causal mask, or None if it must stay.
MASKS = {
    "all": (lambda i, j: (i >= 0).expand(-1, len(j)), False),
    "ones": (lambda i, j: torch.ones(len(j), dtype=torch.int64).bool()[j] & (i < 1000), False),
    "zeros": (lambda i, j: torch.zeros(len(i), len(j)), False),
    "causal": (lambda i, j: j + 2 < i + 3, True),
    "tril": (lambda i, j: torch.ones(len(i), len(j), dtype=torch.bool).tril(), True),
    "additive": (lambda i, j: torch.where(j <= i, 0.0, torch.finfo().min), True),
    "wide window": (lambda i, j: (j <= i) & (j > i - 40), True),
    "unpacked": (unpacked, True),
    "window": (lambda i, j: (j <= i) & (j > i - 39), None),
    "shifted": (lambda i, j: j <= i + 1, None),
    "transposed": (lambda i, j: (j <= i).T.contiguous(), None),
    "wrapped index": (lambda i, j: torch.arange(len(j))[j - 1] <= i - 1, None),
    "mild bias": (lambda i, j: torch.where(j <= i, 0.0, -2.0), None),
}


@pytest.mark.parametrize("name", MASKS)
def test_a_long_query_goes_to_the_library_without_a_needless_mask(name):
    build, causal = MASKS[name]

    def masked(q, k, v):
        positions = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, repeat(k * 2), repeat(v * 2), build(positions[:, None], positions))

    args = operands(40, keys=40)
    compiled, run = compiled_trace(masked, *args)
    assert_same(run(), masked(*args))
    (call,) = [step for stage in compiled.program.stages for step in stage.steps if isinstance(step, CallStep)]
    assert call.fallback.kwargs.get("is_causal") == causal
    assert [x.layout.sizes[1] for x in call.operands[1:3]] == [6 if causal is None else 2] * 2
    assert len(call.operands) == (4 if causal is None else 3)


def test_a_causal_mask_of_symbolic_size_is_dropped(fresh_dynamo):
    def masked(q, k, v):
        positions = torch.arange(q.shape[2])
        return F.scaled_dot_product_attention(q, k, v, positions <= positions[:, None])

    compiled = torch.compile(masked, backend="fusewright")
    for length in (20, 30, 33):
        args, before = operands(length, heads=2, keys=length), fusewright.stats().kernel_launches
        torch.testing.assert_close(compiled(*args), masked(*args))
        assert fusewright.stats().kernel_launches == before
