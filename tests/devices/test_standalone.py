"""Programs that call no library."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fusewright.runtime import program_cache
from fusewright.runtime.assemble import assemble
from tests.support import assert_matches_eager


@pytest.fixture(autouse=True)
def without_libraries(monkeypatch):
    monkeypatch.setattr(program_cache, "assemble", partial(assemble, libraries=False))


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
