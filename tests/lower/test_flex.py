"""`flex_attention` against PyTorch's own definition of it."""

import random
import warnings

import pytest
import torch
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import fusewright
from tests.devices.cuda.test_hopper_attention import MORE, hopper  # noqa: F401
from tests.frontend.door import steps_of

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:flex_attention called")]
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 4e-2}


def operands(device, dtype=torch.float32, queries=150, keys=200, heads=(4, 2), sizes=(16, 16), batch=2):
    q = torch.randn(batch, queries, heads[0], sizes[0], device=device).transpose(1, 2)
    return [x.to(dtype) for x in (q, *(torch.randn(batch, heads[1], keys, size, device=device) for size in sizes))]


def score_functions(device, heads, queries, keys):
    slopes, table = torch.rand(heads, device=device) / 20, torch.randn(queries + keys, device=device)
    bias = torch.randn(heads, queries, keys, device=device)
    return [
        lambda s, b, h, i, j: s,
        lambda s, b, h, i, j: (s / 3).tanh() * 3,
        lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(),
        lambda s, b, h, i, j: s + table[i - j],
        lambda s, b, h, i, j: s + bias[h, i, j],
        lambda s, b, h, i, j: s * (1 + b / 4) + bias[h][0][j],
        lambda s, b, h, i, j: torch.where(j % 5 != h, s, -torch.inf),
    ]


def mask_functions(device, queries, keys):
    documents, lengths = torch.arange(max(queries, keys), device=device) // 70, torch.tensor([keys - 9, 30]).to(device)
    return [
        lambda b, h, i, j: i >= j,
        lambda b, h, i, j: (i - j < 40) | (j < 3),
        lambda b, h, i, j: ~(j - i > 60),
        lambda b, h, i, j: documents[i] == documents[j],
        lambda b, h, i, j: j < lengths[b],
        lambda b, h, i, j: i % 7 != h,  # hides every key from some queries
        lambda b, h, i, j: (j // 128 != 1) & (i + j > 20),
    ]


def random_attention(seed, device, q, k):
    chosen, (batch, heads, queries, _), keys = random.Random(seed), q.shape, k.shape[2]
    first, second = chosen.sample(score_functions(device, heads, queries, keys), 2)
    masks = flex.and_masks(*chosen.sample(mask_functions(device, queries, keys), chosen.choice([1, 2])))
    blocks = create_block_mask(masks, batch, heads, queries, keys, device, chosen.choice([128, 128, 32]))

    def score(s, *at):
        return second(first(s, *at), *at) if first.__code__.co_names[:1] != ("torch",) else first(s, *at)

    def attention(q, k, v):
        result, extra = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result, extra.lse

    return attention


def through(door, function, **settings):
    if door == "jit":
        return fusewright.jit(function, strict=True)
    return torch.compile(function, backend="fusewright", fullgraph=True, **settings)


def assert_fused(compiled, function, *args, calls=1):
    for _ in range(calls - 1):
        compiled(*args)
    got, kernels, fallbacks = steps_of(compiled, *args)
    assert kernels and not fallbacks
    tolerance, want = TOLERANCES[args[0].dtype], function(*(x.float() for x in args))
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_random_functions(target, seed):
    lengths = [(150, 300), (3, 300), (133, 133), (1, 77), (40, 270)][seed % 5]
    args = operands(target, [torch.float32, torch.bfloat16][seed % 2], *lengths)
    attention = random_attention(seed, target, *args[:2])
    assert_fused(through("compile", attention), attention, *args)


@pytest.mark.slow
def test_random_functions_on_hopper(hopper):  # noqa: F811
    args = operands(hopper, torch.bfloat16, 140, 390, heads=(2 * MORE, MORE), sizes=(64, 64))
    attention = random_attention(7, hopper, *args[:2])
    assert_fused(through("compile", attention), attention, *args)


def test_jit_stores_no_scores(device):
    args = operands(device, sizes=(16, 24))
    attention = random_attention(3, device, *args[:2])
    jitted = through("jit", attention)
    assert_fused(jitted, attention, *args, calls=4)
    assert [kernel.scheduler[:9] for kernel in fusewright.explain(jitted, *args).kernels].count("attention") == 1


@pytest.mark.slow
def test_jit_takes_each_new_length(device):
    def attention(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i >= j, s.tanh(), -torch.inf))

    jitted = through("jit", attention)
    for length in 20, 31:
        args = operands(device, queries=length, keys=length, heads=(2, 2))
        assert_fused(jitted, attention, *args, calls=4)


def test_blocks_that_are_not_listed_are_not_read(target):
    q, k, v = operands(target, queries=128, keys=384, heads=(1, 1), batch=1)
    listed = (torch.tensor(x, dtype=torch.int32, device=target) for x in ([[[2]]], [[[[2, 0, 1]]]]))
    blocks = BlockMask.from_kv_blocks(*listed, seq_lengths=(128, 384))
    want = flex_attention(q, *(torch.cat([x[:, :, :128], x[:, :, 256:]], 2) for x in (k, v)))
    k[:, :, 128:256] = v[:, :, 128:256] = torch.nan
    got = through("compile", flex_attention)(q, k, v, block_mask=blocks)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_lengths_may_be_symbolic(device):
    def attention(q, k, v):
        return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(i + 5 >= j, s.tanh(), -torch.inf))

    compiled = through("compile", attention, dynamic=True)
    for length in 30, 47, 200:
        assert_fused(compiled, attention, *operands(device, queries=length, keys=length + 5, heads=(2, 2)))
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(attention)) == 1


@pytest.mark.slow
def test_float64_is_left_to_pytorch():
    q, k, v = operands("cpu", torch.float64, 9, 11)
    attention = random_attention(1, "cpu", q, k)
    torch.testing.assert_close(through("compile", attention)(q, k, v), attention(q, k, v))


def check_gradients(monkeypatch, device, dtype, learns, **sizes):
    monkeypatch.setattr(flex, "_validate_device", lambda *args: None)  # PyTorch refuses gradients on the CPU
    monkeypatch.setattr("fusewright.frontend.flex.QUERIES_AT_A_TIME", 100)
    args = [x.requires_grad_() for x in operands(device, dtype, **sizes)]
    queries, keys = args[0].shape[2], args[1].shape[2]
    table = torch.randn(queries + keys, device=device, requires_grad=learns)
    blocks = create_block_mask(lambda b, h, i, j: (j <= i + 9) & (i % 9 != 4), None, None, queries, keys, device)

    def loss(q, k, v):
        def score(s, b, h, i, j):
            return (s / 3).tanh() * 3 + table[i - j]

        result, extra = flex_attention(q, k, v, score, blocks, enable_gqa=True, return_aux=AuxRequest(lse=True))
        return result.float().sin().sum() + extra.lse.clamp(min=-9).sum()

    wrt, before = [*args, *[table] * learns], fusewright.stats().fallback_calls
    with warnings.catch_warnings(action="error", category=fusewright.FusewrightWarning):
        got = torch.autograd.grad(through("compile", loss)(*args), wrt)
    assert learns or fusewright.stats().fallback_calls == before
    for ours, theirs in zip(got, torch.autograd.grad(loss(*(x.float() for x in args)), wrt), strict=True):
        assert (ours - theirs).abs().max() <= TOLERANCES[dtype] / 2 * theirs.abs().max()


@pytest.mark.parametrize("learns", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_gradients(monkeypatch, gpu, learns):
    check_gradients(
        monkeypatch, gpu, torch.float32, learns, queries=140, keys=150, heads=(2, 1), sizes=(16, 24), batch=1
    )


@pytest.mark.slow
def test_gradients_on_hopper(monkeypatch, hopper):  # noqa: F811
    check_gradients(
        monkeypatch, hopper, torch.bfloat16, False, queries=260, keys=270, heads=(MORE, MORE), sizes=(64, 64), batch=1
    )


@pytest.mark.slow
def test_hoppers_blocks_draw_tiles_of_uneven_length(hopper):  # noqa: F811
    args = operands(hopper, torch.bfloat16, 390, 390, heads=(2 * MORE**3, MORE), sizes=(64, 64), batch=1)
    blocks = create_block_mask(lambda b, h, i, j: (i // 140 == j // 140) & (i < 384), None, None, 390, 390, hopper)

    def attention(q, k, v):
        return flex_attention(q, k, v, block_mask=blocks, enable_gqa=True)

    compiled = through("compile", attention)
    assert_fused(compiled, attention, *args, calls=2)
    assert [x.scheduler for x in fusewright.explain(compiled, *args).kernels].count("attention_hopper") == 2
