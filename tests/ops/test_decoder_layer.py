"""A compiled layer over the ops writes its arguments where they are."""

import torch

from fusewright import ops
from tests.support import assert_matches_eager, compiled_trace


def layer(x, residual, gain, weight, angles, positions, k_cache, v_cache, *batch):
    ops.fused_add_rmsnorm(x, residual, gain, 1e-5)
    q, k, v = (x @ weight).split([64, 32, 32], dim=1)
    ops.apply_rope_with_cos_sin_cache_inplace(positions, q, k, 16, angles)
    mixed = x.new_empty(len(x), 4, 16)
    ops.attention_inplace(*(y.unflatten(1, (-1, 16)) for y in (q, k, v)), k_cache, v_cache, *batch, mixed, 0.25)
    return mixed


def arguments(pages):
    data = [torch.randn(shape) for shape in [(20, 64), (20, 64), (64,), (64, 128), (32, 16)]]
    caches = [torch.zeros(pages, 8, 2, 16) for _ in "kv"]
    batch = [torch.tensor(values, dtype=torch.int32) for values in ([[2, 0, 3]], [20], [0, 20])]
    return *data, torch.arange(20), *caches, *batch


def test_no_mutated_argument_is_copied_whatever_the_size_of_the_cache():
    for pages in (4, 4000):
        args = arguments(pages)
        assert_matches_eager(layer, *args, fallbacks=1, rtol=1e-3, atol=1e-3)
        program = compiled_trace(layer, *args)[0].program
        # Besides its inputs the program holds only the product, each token's slot and the result.
        assert sorted(memory.layout.numel for memory in program.memories[len(args) :]) == [20, 20 * 64, 20 * 128]
        assert not program.copies
