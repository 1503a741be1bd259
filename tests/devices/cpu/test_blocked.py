"""The templates for large products and long queries."""

import pytest
import torch
import torch.nn.functional as F

import fusewright
from fusewright.devices.cpu import libraries
from fusewright.ir.attention import Attending
from tests.devices.cpu.by_hand import Sketch
from tests.devices.cpu.test_products import linear
from tests.support import assert_matches_eager, compiled_trace, schedulers_of

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(libraries, "MIN_TERMS", 0)
    monkeypatch.setattr(libraries, "TASKS_FOR_A_THREAD", 0)
    monkeypatch.setattr(libraries, "processor_features", lambda: {"avx2"})


@pytest.mark.parametrize(("turned", "flags"), [(False, ()), (True, ()), (False, ("-DFW_PORTABLE=64",))], ids=str)
def test_ragged_blocks(turned, flags):
    for m, n, k in [(275, 530, 300), (17, 21, 3), (44, 33, 513)]:
        x, weight = (torch.randn(2, k, lines).mT if turned else torch.randn(2, lines, k) for lines in (m, n))
        sketch, result = linear(x, weight)
        assert sketch.run(flags=flags) == "blocked"
        torch.testing.assert_close(result, x @ weight.mT, **CLOSE)


# What `vdpbf16ps` does, for processors that lack it.
PAIRS_IN_SOFTWARE = (
    "-DFW_ADD_PAIRS(s,a,b)=s+=floats(mask(a)<<16)*floats(mask(b)<<16)+floats(mask(a)>>16<<16)*floats(mask(b)>>16<<16)"
)


@pytest.mark.parametrize("turned", [False, True])
def test_bfloat16_in_pairs(turned):
    flags = () if "avx512_bf16" in libraries.processor_features() else (PAIRS_IN_SOFTWARE,)
    for m, n, k in [(275, 70, 300), (17, 21, 3), (44, 33, 513)]:
        x, weight = (torch.randn(2, k, lines).mT if turned else torch.randn(2, lines, k) for lines in (m, n))
        x, weight = x.bfloat16(), weight.bfloat16()
        sketch, result = linear(x, weight)
        assert sketch.run(flags=flags) == "blocked" and "true>(results" in sketch.launch().source
        torch.testing.assert_close(result.float(), x.float() @ weight.float().mT, **CLOSE)


def test_attention_with_sixteen_lanes():
    q, k, v, mask = torch.randn(140, 20), torch.randn(200, 20), torch.randn(200, 43), torch.rand(140, 200) < 0.8
    mask[:, :96], mask[7] = False, False
    sketch = Sketch([1, 1, 1, 140, 43], [200, 20])
    attending = Attending(0.2, mask=sketch.load(mask[:, None, :, None]))
    operands = q[:, None, None], k, v.T[..., None]
    attended = sketch.op("attention", *map(sketch.load, operands), dtype=q.dtype, attr=attending)
    result = sketch.output(attended, (*sketch.outer, 1, 1))
    assert sketch.run(flags=("-DFW_PORTABLE=64",)) == "attention"
    torch.testing.assert_close(result.view(140, 43), F.scaled_dot_product_attention(q, k, v, mask, scale=0.2))


def test_prologues_and_a_gate(always):
    def fn(x, gate, up, scales):
        x = x.transpose(1, 2).flatten(2).tanh()
        gate, up = ((weight * scales).flatten(1) for weight in (gate, up))
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    weights = torch.randint(-128, 128, (2, 50, 15, 20), dtype=torch.int8)
    args = torch.randn(2, 15, 19, 20), *(weight.clone() for weight in weights), torch.rand(50, 15, 1) / 500
    assert_matches_eager(fn, *args, schedulers=["blocked"], **CLOSE)


def test_rows_that_are_stored_through_an_index_keep_their_order(always):
    def append(cache, places, x, weight):
        return cache.index_copy_(0, places, F.linear(x, weight))

    places = torch.arange(300) % 280  # the later of two rows must win
    arguments = torch.zeros(290, 96), places, torch.randn(300, 64), torch.randn(96, 64)
    assert_matches_eager(append, *arguments, schedulers=["blocked"], **CLOSE)


def test_results_in_another_order(always):
    x, w = torch.randn(2, 40, 64), torch.randn(96, 64)
    for order in (lambda y: y.view(2, 40, 4, 24).transpose(1, 2), lambda y: y.view(80, 96).T):
        assert_matches_eager(
            lambda x, w, f=order: f(F.linear(x, w)).contiguous(), x, w, schedulers=["blocked"], **CLOSE
        )


def test_norms_and_gathers_get_their_own_kernels(always):
    x, w, rows = torch.randn(40, 64), torch.randn(96, 64), torch.randint(40, (30,))
    assert_matches_eager(lambda x, w: F.linear(F.rms_norm(x, (64,)), w), x, w, schedulers=["row", "blocked"], **CLOSE)
    assert_matches_eager(
        lambda x, w, rows: F.linear(x[rows], w), x, w, rows, schedulers=["pointwise", "blocked"], **CLOSE
    )


def test_any_size_at_run_time(always, fresh_dynamo):
    def fn(x, w):
        q = F.linear(x, w).view(len(x), -1, 2, 16).transpose(1, 2)
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    compiled, w, before = torch.compile(fn, backend="fusewright"), torch.randn(32, 24) / 5, fusewright.stats()
    for length in (40, 150, 3):
        x = torch.randn(2, length, 24)
        torch._dynamo.mark_dynamic(x, 1)
        torch.testing.assert_close(compiled(x, w), fn(x, w), **CLOSE)
    assert fusewright.stats().fallback_calls == before.fallback_calls


@pytest.mark.parametrize(
    ("features", "threads", "dtype", "ours"),
    [
        ("avx2", 2, torch.float32, True),
        ("avx2 avx512f", 2, torch.float32, True),
        ("avx2 avx512f intel", 2, torch.float32, False),
        ("avx2", 64, torch.float32, False),
        ("avx2 avx512f avx512_bf16", 2, torch.bfloat16, True),
        ("avx2 avx512f amx_bf16", 2, torch.bfloat16, False),
        ("asimd", 2, torch.float32, False),
    ],
)
def test_the_default(monkeypatch, features, threads, dtype, ours):
    monkeypatch.setattr(libraries, "processor_features", lambda: set(features.split()))
    monkeypatch.setattr(libraries, "is_intel", lambda: "intel" in features)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    compiled, _ = compiled_trace(F.linear, torch.randn(128, 512, dtype=dtype), torch.randn(512, 512, dtype=dtype))
    assert schedulers_of(compiled) == ["blocked"] * ours
