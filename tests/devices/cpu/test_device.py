"""What the device chooses for whole functions."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_eager


def gated_mlp(x, scale, gate, up, down):
    normed = F.rms_norm(x, x.shape[-1:], scale, 1e-6)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def test_a_gated_mlp_with_its_norm_is_two_products():
    weights = torch.randn(200, 72) / 8, torch.randn(200, 72) / 8, torch.randn(72, 200) / 16
    assert_matches_eager(gated_mlp, torch.randn(2, 72), torch.randn(72), *weights, schedulers=["product"] * 2)


def test_small_products_of_many_rows_stay_with_the_library():
    assert_matches_eager(lambda x, w: (x @ w).relu(), torch.randn(64, 32), torch.randn(32, 256), kernels=1, fallbacks=1)


def test_decode_attention_reads_grouped_heads():
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, (k, v), mask = torch.randn(2, 6, 1, 32), torch.randn(2, 2, 2, 100, 32), torch.arange(100)[None] < 41
    assert_matches_eager(attend, q, k, v, mask, schedulers=["attention"])


def test_a_long_sum_is_split():
    assert_matches_eager(torch.sum, torch.rand(1_000_003), schedulers=["row", "row"])


@pytest.mark.parametrize("dim", [0, 1])
def test_folds_over_a_concatenation(dim):
    def softmax(x, y):
        return torch.cat([x, y, x], 1).softmax(dim)

    assert_matches_eager(softmax, torch.randn(12, 21), torch.randn(12, 3), schedulers=[["column", "row"][dim]])
