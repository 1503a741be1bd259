"""Attention for short queries. A task is a block of the query heads that share a key head, at one position."""

import torch

from fusewright.devices.cpu.function import Function, padded
from fusewright.devices.cpu.product import matrix_function, row_block, rows
from fusewright.devices.render import expression, literal
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.scheduler import Assumptions, Launch, Refusal
from fusewright.ir.sizes import product

BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)
# A load and a multiplication, for each element of a key or value and each query.
ELEMENT_COST = 4


def attention(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not (found := kernel.find("attention")):
        return Refusal("the kernel is not attention")
    op = kernel.ops[found[0]]
    (query, key, value, *mask), (scale, causal) = op.args, op.attr
    block = row_block(kernel.outer[GROUP])
    f = Function("attention", kernel, None)
    f.headers.append("attention.h")
    for name, axis in ("queries", DEPTH), ("bias", KEY), ("scores", KEY), ("results", WIDTH):
        rows(f, name, block, padded(kernel.extents[axis]))
    with f.tasks([BATCH, HEAD, GROUP, QUERY], {GROUP: block}):
        head = f"i{GROUP} - begin{GROUP}"
        f.out.line(f"queries.count = bias.count = scores.count = end{GROUP} - begin{GROUP};")
        f.out.line(f"const i64 begin{KEY} = 0, end{KEY} = {_key_count(f, causal)};")
        with f.loops([GROUP], [], [GROUP]):
            with f.along(DEPTH), f.loops([DEPTH], []):
                f.hoist([query])
                padding = f"fw::only(live, {f.vector(query)}, fw::floats{{}})"
                f.out.line(f"fw::store(queries[{head}] + i{DEPTH}, {padding}, fw::Full{{}});")
            with f.along(KEY), f.loops([KEY], [], [KEY]):
                f.hoist(mask)
                bias = f"fw::as_bias({f.vector(mask[0])})" if mask else "fw::floats{}"
                f.out.line(f"fw::store(bias[{head}] + i{KEY}, {bias}, fw::Full{{}});")
        with matrix_function(f, "key", key, KEY, DEPTH, DEPTH):
            pass
        with matrix_function(f, "value", value, WIDTH, KEY, WIDTH):
            pass
        extents = f"end{KEY}, {f.extent(DEPTH)}, {f.extent(WIDTH)}, {literal(repr(scale), torch.float32)}"
        f.out.line(f"fw::attend<{block}>(results, queries, bias, scores, {extents}, key, value);")
        with f.along(WIDTH), f.loops([GROUP, WIDTH], [], [GROUP]):
            result = f"fw::load(results[{head}] + i{WIDTH}, fw::Full{{}})"
            result = expression(kernel, Op("cast", op.dtype, (query,)), [result])
            f.define(found[0], result if f.is_vector(found[0]) else f"{result}[0]")
            f.store(kernel.stores)
    elements = product(kernel.extents[axis] for axis in (BATCH, HEAD, GROUP, QUERY, KEY))
    return f.launch(elements * (kernel.extents[DEPTH] + kernel.extents[WIDTH]) * ELEMENT_COST)


def _key_count(f: Function, causal: bool) -> str:
    return f"fw::minimum(i{QUERY} + 1, {f.extent(KEY)})" if causal else f.extent(KEY)
