"""The product and attention schedulers."""

import pytest
import torch
import torch.nn.functional as F

from fusewright.devices.cpu.generic import generic
from fusewright.ir.attention import Attending
from tests.devices.cpu.by_hand import Sketch


def linear(x, weight):
    """[..., M, K] and [..., N, K]."""
    sketch = Sketch((*x.shape[:-1], weight.shape[-2]), x.shape[-1:])
    product = sketch.op("matmul", sketch.load(x.unsqueeze(-2)), sketch.load(weight.unsqueeze(-3)))
    return sketch, sketch.output(product, (*sketch.outer, 1)).squeeze(-1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("batch", "m", "n", "k", "dtype"),
    [
        ((), 1, 1100, 67, torch.float32),
        ((), 7, 101, 40, torch.bfloat16),
        ((), 53, 2, 19, torch.float16),
        ((3,), 5, 37, 129, torch.float32),
    ],
)
def test_products(batch, m, n, k, dtype, transposed):
    x, weight = torch.randn(*batch, m, k).to(dtype), torch.randn(*batch, n, k).to(dtype)
    sketch, result = linear(x, weight.mT.contiguous().mT if transposed else weight)
    assert sketch.run() == "product"
    torch.testing.assert_close(result, x.float() @ weight.float().mT, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("scheduler", "name"), [(None, "row"), (generic, "generic")])
def test_other_schedulers_multiply_too(scheduler, name):
    x, weight = torch.randn(3, 21, dtype=torch.float64), torch.randn(5, 21, dtype=torch.float64)
    sketch, result = linear(x, weight)
    assert sketch.run(scheduler) == name
    torch.testing.assert_close(result, x @ weight.T)


@pytest.mark.parametrize("weight", [torch.randn(75, 37), torch.randn(37, 75).T])
def test_sixteen_lanes(weight):
    x = torch.randn(1, 37)
    sketch, result = linear(x, weight)
    assert sketch.run(flags=("-DFW_PORTABLE=64",)) == "product"
    torch.testing.assert_close(result, x @ weight.T)


def test_norm_prologue_grouped_dequantisation_and_gated_epilogue():
    x, scales = torch.randn(3, 1, 5, 24), torch.rand(50, 5, 1) / 100
    weights = torch.randint(-128, 128, (2, 50, 5, 24), dtype=torch.int8)
    sketch = Sketch([3, 50], [5, 24])
    loaded, scale = sketch.load(x), sketch.load(scales)
    squares = sketch.op("sum", sketch.op("mul", loaded, loaded))
    normed = sketch.op("mul", loaded, sketch.op("rsqrt", squares))
    gate, up = (sketch.op("mul", sketch.op("cast", sketch.load(w), dtype=torch.float32), scale) for w in weights)
    gated = sketch.op("mul", sketch.op("tanh", sketch.op("matmul", normed, gate)), sketch.op("matmul", up, normed))
    result = sketch.output(sketch.op("add", gated, squares), (3, 50, 1, 1))
    assert sketch.run() == "product"
    gate, up = F.normalize(x.flatten(1)) @ (weights * scales).flatten(2).mT
    torch.testing.assert_close(result.flatten(1), gate.tanh() * up + x.flatten(1).square().sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("group", "queries", "keys", "depth", "width", "masking", "dtype"),
    [
        (3, 1, 200, 64, 64, "bool", torch.float32),
        (7, 2, 37, 20, 43, "additive", torch.bfloat16),
        (1, 4, 19, 8, 1, "causal", torch.float32),
    ],
)
def test_attention(group, queries, keys, depth, width, masking, dtype):
    q = torch.randn(2, 3, group, queries, depth).to(dtype)
    k, v = torch.randn(2, 3, 1, keys, depth).to(dtype), torch.randn(2, 3, 1, keys, width).to(dtype)
    mask = torch.rand(2, 1, 1, queries, keys) < 0.8
    mask[..., 16:32] = mask[..., 100:] = mask[1, ..., 0, :] = False
    mask = {"bool": mask, "additive": torch.where(mask, torch.randn(keys), -torch.inf).to(dtype)}.get(masking)
    additive = mask.float() if masking == "additive" else mask
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), additive, 0, mask is None, scale=0.2)
    if mask is not None:  # masked keys are not read
        k[..., 16:32, :] = v[..., 16:32, :] = torch.nan
    sketch = Sketch([2, 3, group, queries, width], [keys, depth])
    operands = [q[..., None, None, :], k[:, :, :, None, None], v.mT[:, :, :, None, ..., None]]
    if mask is None:
        attending = Attending(0.2, end=sketch.load(torch.arange(1, queries + 1)[:, None, None, None]))
    else:
        attending = Attending(0.2, mask=sketch.load(mask[..., None, :, None]))
    attended = sketch.op("attention", *map(sketch.load, operands), dtype=dtype, attr=attending)
    result = sketch.output(attended, (*sketch.outer, 1, 1))
    assert sketch.run() == "attention"
    torch.testing.assert_close(result[..., 0, 0], expected.to(dtype))
