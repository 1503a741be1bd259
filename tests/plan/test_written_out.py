"""Attention that is written as products and a softmax."""

import math

import pytest
import torch

import fusewright
from tests.lower.test_attention import operands, repeat
from tests.support import compiled_trace, schedulers_of


def future(scores):
    return torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)


def capped(q, k, v, bias):
    scores = (q @ repeat(k).mT * 0.25 / 2).tanh() * 2
    return scores.masked_fill(future(scores), -math.inf).softmax(-1, dtype=torch.float32).to(q.dtype) @ repeat(v)


def with_sinks(q, k, v, bias):
    scores = torch.cat([q @ repeat(k).mT + bias, q[:1, :, :1, :1].expand(len(q), -1, q.shape[2], 1)], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ repeat(v)


def grouped_einsum(q, k, v, bias):
    scores = torch.einsum("bhgid,bhjd->bhgij", q.unflatten(1, (2, 3)), k) + bias[:, None]
    return torch.einsum("bhgij,bhjd->bhgid", scores.softmax(-1), v)


def by_hand(q, k, v, bias):
    scores = torch.baddbmm(bias[0], q[0, :2], k[0].mT, alpha=0.3)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True) @ v[0]


def one_head(q, k, v, bias):
    return torch.where(bias[0, 0] > -1, q[0, 0] @ k[0, 0].T, torch.finfo(q.dtype).min).softmax(1) @ v[0, 0]


def without_keys(q, k, v, bias):
    return (q @ repeat(k).mT).masked_fill(bias < -1e9, -math.inf).softmax(-1) @ repeat(v)


def arguments(device, dtype=torch.float32, queries=20, keys=37):
    """The bias hides every key from the fourth query."""
    bias = torch.randn(2, 1, queries, keys)
    bias[..., 30:] = bias[..., 3, :] = torch.finfo(dtype).min
    return [x.to(device, dtype) for x in (*operands(queries, keys=keys), bias)]


def is_fused(compiled):
    return any(name.startswith("attention") for name in schedulers_of(compiled))


@pytest.mark.parametrize("spelling", [capped, with_sinks, grouped_einsum, by_hand, one_head, without_keys])
def test_spellings(device, spelling):
    args = arguments(device)
    compiled, run = compiled_trace(spelling, *args)
    torch.testing.assert_close(run(), spelling(*args), atol=2e-5, rtol=0, equal_nan=True)
    assert is_fused(compiled) and len(schedulers_of(compiled)) == 1


def test_scores_round_as_in_eager(gpu):
    args = arguments(gpu, torch.bfloat16)
    compiled, run = compiled_trace(capped, *args, options={"check": True})
    torch.testing.assert_close(run(), capped(*args), atol=2e-2, rtol=0)
    assert is_fused(compiled)


@pytest.mark.parametrize("hiding", [torch.finfo().min, pytest.param(-math.inf, marks=pytest.mark.slow)])
def test_blocks_that_a_mask_in_memory_hides_are_not_read(monkeypatch, target, hiding):
    def masked(q, k, v, bias):
        return (q @ repeat(k).mT + bias).softmax(-1) @ repeat(v)

    monkeypatch.setattr("fusewright.lower.visibility.MIN_SURVEYED_SCORES", 0)
    q, k, v, _ = arguments(target, queries=130, keys=300)
    bias = torch.randn(130, 300, device=target)
    bias[:, 128:256] = bias[129] = hiding  # the last query is in a block of its own, and weighs all keys alike
    compiled, run = compiled_trace(masked, q, k, v, bias)
    want = masked(q, k, v, bias)
    torch.testing.assert_close(run(), want, atol=2e-5, rtol=0, equal_nan=True)
    v[:, :, 128:256] = torch.nan
    torch.testing.assert_close(run()[:, :, :128], want[:, :, :128], atol=2e-5, rtol=0)


def returns_weights(q, k, v):
    return (weights := (q @ k.mT).softmax(-1)) @ v, weights


def overwrites_keys(q, k, v):
    scores = q @ (keys := k.clone()).mT
    keys[:, :, 2] = 0
    return scores.softmax(-1) @ v, keys


NOT_ATTENTION = {
    "returns weights": returns_weights,
    "overwrites keys": overwrites_keys,
    "softmax along queries": lambda q, k, v: (q @ k.mT).softmax(-2) @ v,
    "transposed weights": lambda q, k, v: (q @ k.mT).softmax(-1).mT @ v,
    "symmetric scores": lambda q, k, v: ((scores := q @ k.mT) + scores.mT).softmax(-1) @ v,
    "some of the weights": lambda q, k, v: (q @ k.mT).softmax(-1)[..., :9] @ v[:, :, :9],
    "normalised scores": lambda q, k, v: torch.nn.functional.normalize(q @ k.mT, dim=-1).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", NOT_ATTENTION)
def test_what_is_no_attention_stays_right(name):
    args = operands(11, heads=2)
    torch.testing.assert_close(compiled_trace(NOT_ATTENTION[name], *args)[1](), NOT_ATTENTION[name](*args))


@pytest.mark.slow
@pytest.mark.parametrize("spelling", [capped, without_keys])
def test_gradients_need_no_stored_weights(monkeypatch, gpu, fresh_dynamo, spelling):
    monkeypatch.setattr("fusewright.frontend.written_out.MIN_SCORES", 0)
    monkeypatch.setattr("fusewright.frontend.written_out.DEVICES", (gpu,))
    *learned, bias = arguments(gpu)
    bias[..., 3, 0], saved = 0, []
    for x in learned:
        x.requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.shape) or x, lambda x: x):
        result = torch.compile(spelling, backend="fusewright", fullgraph=True)(*learned, bias)
    before = fusewright.stats().fallback_calls
    got, want = (torch.autograd.grad(x.sin().sum(), learned) for x in (result, spelling(*learned, bias)))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    assert saved and (2, 6, 20, 37) not in saved and fusewright.stats().fallback_calls == before
