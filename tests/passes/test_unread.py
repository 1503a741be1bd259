import pytest
import torch
import torch.nn.functional as F

from fusewright.passes.unread import narrow_to_what_is_read
from tests.support import assert_matches_eager, assert_same, compiled_trace, lowered

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def block(x, up, bias, down):
    hidden = F.linear(F.layer_norm(x, [16]), up, bias)
    return F.layer_norm(x + F.gelu(hidden) @ down, [16])


def block_args(batch=3, length=20, device="cpu"):
    return [torch.randn(shape, device=device) for shape in [(batch, length, 16), (24, 16), (24,), (24, 16)]]


def rows_of_products(fn, *args):
    narrow_to_what_is_read(graph := lowered(fn, *args))
    return [node.layout.sizes[0] for node in graph.nodes if node.op == "matmul"]


READS = {
    "last": (lambda y: y[:, -1] * 2, 3),
    "first, kept as a dimension": (lambda y: y[:, :1].tanh(), 3),
    "one row, broadcast": (lambda y: y[1, 7] + torch.ones(5, 1, device=y.device), 1),
    "a few of one sequence": (lambda y: y[2, 3:15:4].sum(0), 3),
    "two different rows": (lambda y: y[:, 0] + y[:, -1], 60),
    "most": (lambda y: y[:, 1:] * 2, 60),
    "columns": (lambda y: y[..., 0] * 2, 60),
    "returned as a view": (lambda y: y[:, -1], 60),
    "indexed": (lambda y: y[:, -1][torch.tensor([2, 0])], 60),
}


@pytest.mark.parametrize("name", READS)
def test_products_compute_the_rows_that_are_read(name):
    read, rows = READS[name]
    assert rows_of_products(lambda *args: read(block(*args)), *block_args()) == [rows, rows]
    assert_matches_eager(lambda *args: read(block(*args)), *block_args(), fallbacks=None, **CLOSE)


def test_a_library_call_is_narrowed_with_its_bias(target):
    def fn(bias, x, w):
        return torch.addmm(bias, x, w)[3::8].relu()

    args = [torch.randn(shape, device=target, dtype=torch.float64) for shape in [(40, 6), (40, 9), (9, 6)]]
    assert rows_of_products(fn, *args) == [5]
    assert_matches_eager(fn, *args, fallbacks=1)


@pytest.mark.parametrize(("causal", "row", "queries"), [(True, -1, 1), (True, 4, 12), (False, 0, 1)])
@pytest.mark.parametrize("templates", [True, False])
@pytest.mark.parametrize("arranged", [torch.Tensor.contiguous, lambda q: q])
def test_attention_is_narrowed_if_the_queries_that_are_read_see_every_key(causal, row, queries, templates, arranged):
    def fn(x, projection, k, v):
        q = arranged((x @ projection).unflatten(2, (4, 8)).transpose(1, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return (y.transpose(1, 2).flatten(2) @ projection)[:, row] * 2

    args = torch.randn(2, 12, 32), torch.randn(32, 32) / 6, *torch.randn(2, 2, 2, 12, 8)
    assert rows_of_products(fn, *args) == [2 * queries, 2]
    assert_same(compiled_trace(fn, *args, options={"templates": templates})[1](), fn(*args), **CLOSE)


def test_what_is_written_afterwards_keeps_its_rows():
    def fn(x, w):
        first = (y := (x @ w).relu())[0] * 2
        y[1:] += 1
        return first, y.sum(0)

    assert_matches_eager(fn, torch.randn(12, 5), torch.randn(5, 7), fallbacks=None, **CLOSE)


def test_at_any_length(fresh_dynamo):
    def fn(*args):
        return block(*args)[:, -1] * 2

    compiled = torch.compile(fn, backend="fusewright", dynamic=True)
    for batch, length in (3, 20), (2, 2), (5, 33):
        args = block_args(batch, length)
        assert_same(compiled(*args), fn(*args), **CLOSE)
