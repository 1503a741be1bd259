"""Programs that call no library."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusewright.program.assemble import Pipeline
from fusewright.program.program import CallStep
from tests.support import assert_matches_eager, compiled_trace, schedulers_of


@pytest.fixture(autouse=True)
def without_libraries(monkeypatch):
    monkeypatch.setattr("fusewright.runtime.compiled.Pipeline", partial(Pipeline, libraries=False))


def encoder_layer(x, mask, qkv, up, bias, down):
    q, k, v = F.linear(x, qkv).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    x = F.layer_norm(x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), x.shape[-1:])
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 5e-2)], ids=str)
def test_an_encoder_layer(target, dtype, tolerance):
    shapes = [(2, 40, 80), (240, 80), (96, 80), (96,), (80, 96)]
    x, *weights = (torch.randn(shape, device=target).div(9 if len(shape) == 2 else 1).to(dtype) for shape in shapes)
    mask = torch.arange(40, device=target) < torch.tensor([40, 23], device=target).view(2, 1, 1, 1)
    assert_matches_eager(encoder_layer, x, mask, *weights, fallbacks=0, atol=tolerance, rtol=tolerance)


def test_float64_stays_with_the_library(target):
    x = torch.randn(70, 70, dtype=torch.float64, device=target)
    assert_matches_eager(lambda x: (x @ x).relu(), x, fallbacks=1)


def normal(device, dtype, *shape):
    return torch.randn(shape, device=device).to(dtype)


def run(fn, *args):
    """The result, and the schedulers of a program that must have no call."""
    compiled, start = compiled_trace(fn, *args)
    assert not any(isinstance(step, CallStep) for stage in compiled.program.stages for step in stage.steps)
    return start(), schedulers_of(compiled)


def assert_near(got, want):
    """`want` is in float64."""
    tolerance = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}[got.dtype]
    assert (got.double() - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "turned"),
    [
        (torch.float32, 5, 72, 200, ""),
        (torch.float32, 70, 131, 37, "a"),
        (torch.float32, 136, 260, 40, "b"),
        (torch.bfloat16, 131, 67, 45, ""),
        (torch.float16, 136, 264, 72, "ab"),
    ],
    ids=str,
)
def test_any_product(target, dtype, m, n, k, turned):
    def fn(a, b, bias):
        return F.linear(a, b, bias).relu()

    m, n = (m * 11, n * 11) if target == "cuda" and m > 128 else (m, n)  # so that the largest tiles fill the card
    a = normal(target, dtype, k, m).T if "a" in turned else normal(target, dtype, m, k)
    b = normal(target, dtype, k, n).T if "b" in turned else normal(target, dtype, n, k)
    args = a, b, normal(target, dtype, n)
    got, schedulers = run(fn, *args)
    assert len(schedulers) == 1
    assert_near(got, fn(*(x.double() for x in args)))


def test_infinities_in_a_float32_product(target):
    a, b = normal(target, torch.float32, 20, 24), normal(target, torch.float32, 24, 40)
    a[1, 2], a[3, 4], b[2, 5], b[7, 7], a[9, 9] = torch.inf, -torch.inf, 0, torch.nan, torch.finfo().min
    b[9] /= 100
    torch.testing.assert_close(run(torch.mm, a, b)[0], a @ b, equal_nan=True, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "group", "queries", "keys", "size", "masking"),
    [
        (torch.bfloat16, 1, 150, 160, 64, "bool"),
        (torch.float16, 2, 70, 70, 128, "causal"),
        (torch.bfloat16, 1, 40, 77, 40, "additive"),
        (torch.float16, 1, 40, 50, 256, "bool"),
        (torch.bfloat16, 1, 18, 1030, 16, None),
        (torch.float32, 3, 37, 37, 24, "causal"),
        (torch.float32, 1, 70, 44, 64, "additive"),
    ],
    ids=str,
)
def test_long_queries(target, monkeypatch, dtype, group, queries, keys, size, masking):
    def fn(q, k, v, mask):
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal")

    monkeypatch.setattr("fusewright.devices.cuda.attention.choice.MAX_BYTES_READ", 0)
    q = normal(target, dtype, 2, queries, 2 * group, size).transpose(1, 2)
    k, v = (normal(target, dtype, 2, 2, keys, size) for _ in range(2))
    mask = torch.rand(2, 1, queries, keys, device=target) < 0.7 if masking == "bool" else None
    if masking == "additive":
        mask = normal(target, dtype, 1, 2, queries, keys)
        mask[..., :33], mask[..., 35] = -torch.inf, torch.finfo(dtype).min
    got, schedulers = run(fn, q, k, v, mask)
    assert "attention" in schedulers[-1]
    assert_near(got, fn(q.double(), k.double(), v.double(), mask.double() if masking == "additive" else mask))
