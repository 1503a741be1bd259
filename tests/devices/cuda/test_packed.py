"""Arithmetic on pairs of bfloat16 gives eager's bits."""

import pytest
import torch

from tests.support import assert_matches_eager, compiled_trace


def arithmetic(a, b):
    return a.abs(), -a, a + b, a - b, a * b, torch.maximum(a, b), (a * b - a).abs() + b


@pytest.mark.parametrize("length", [1 << 16, (1 << 16) - 3])
def test_every_value_meets_others(gpu, length):
    a = torch.arange(-(1 << 15), 1 << 15, device=gpu).to(torch.int16).view(torch.bfloat16)[:length]
    b = torch.where(torch.rand(length, device=gpu) < 0.5, a[torch.randperm(length, device=gpu)], a.roll(77))
    got = assert_matches_eager(arithmetic, a, b, exact=True)
    for ours, eager in zip(got[:5], arithmetic(a, b), strict=False):
        assert torch.equal(ours.signbit()[eager == 0], eager.signbit()[eager == 0])
    text = "".join(source.text for source in compiled_trace(arithmetic, a, b)[0].sources())
    assert all(f"fw::packed::{name}(" in text for name in ("abs", "neg", "add", "sub", "mul", "maximum"))
