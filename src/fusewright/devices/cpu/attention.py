"""Attention for short queries. A task is a block of the queries that share their keys, and reads those once."""

import torch

from fusewright.devices.cpu.function import Function, padded
from fusewright.devices.cpu.product import define_matrix, row_block, rows
from fusewright.devices.render import expression, literal
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.scheduler import Assumptions, Launch, Refusal
from fusewright.ir.sizes import product, provably_le

BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)
# A load and a multiplication, for each element of a key or value and each query.
ELEMENT_COST = 4


def attention(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not (found := kernel.find("attention")):
        return Refusal("the kernel is not attention")
    op = kernel.ops[found[0]]
    (query, key, value, *mask), (scale, causal) = op.args, op.attr
    # Callers group heads along either axis.
    shared, other = (QUERY, GROUP) if provably_le(kernel.outer[GROUP], kernel.outer[QUERY]) else (GROUP, QUERY)
    block, row = row_block(kernel.outer[shared]), f"i{shared} - begin{shared}"
    f = Function("attention", kernel, None)
    f.headers.append("attention.h")
    for name, axis in ("queries", DEPTH), ("bias", KEY), ("scores", KEY), ("results", WIDTH):
        rows(f, name, block, padded(kernel.extents[axis]))
    with f.tasks([BATCH, HEAD, other, shared], {shared: block}):
        f.out.line(f"queries.count = bias.count = scores.count = end{shared} - begin{shared};")
        with f.loops([shared], [], [shared]):
            with f.along(DEPTH), f.loops([DEPTH], []):
                f.hoist([query])
                padding = f"fw::only(live, {f.vector(query)}, fw::floats{{}})"
                f.out.line(f"fw::store(queries[{row}] + i{DEPTH}, {padding}, fw::Full{{}});")
            with f.along(KEY), f.loops([KEY], []):
                f.hoist(mask)
                bias = f"fw::as_bias({f.vector(mask[0])})" if mask else "fw::floats{}"
                bias = f"fw::causal({bias}, i{KEY}, i{QUERY})" if causal else bias
                f.out.line(f"fw::store(bias[{row}] + i{KEY}, {bias}, fw::Full{{}});")
        define_matrix(f, "key", key, KEY, DEPTH, DEPTH)
        define_matrix(f, "value", value, WIDTH, KEY, WIDTH)
        extents = ", ".join(f.extent(axis) for axis in (KEY, DEPTH, WIDTH))
        factor = literal(repr(scale), torch.float32)
        f.out.line(f"fw::attend<{block}>(results, queries, bias, scores, {extents}, {factor}, key, value);")
        with f.along(WIDTH), f.loops([shared, WIDTH], [], [shared]):
            result = f"fw::load(results[{row}] + i{WIDTH}, fw::Full{{}})"
            result = expression(kernel, Op("cast", op.dtype, (query,)), [result])
            f.define(found[0], result if f.is_vector(found[0]) else f"{result}[0]")
            f.store(kernel.stores)
    elements = product(kernel.extents[axis] for axis in (BATCH, HEAD, GROUP, QUERY, KEY))
    return f.launch(elements * (kernel.extents[DEPTH] + kernel.extents[WIDTH]) * ELEMENT_COST)
