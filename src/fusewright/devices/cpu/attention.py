"""Attention. A task is a block of the queries that share their keys, and reads those once."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusewright.devices.cpu.function import Function, padded
from fusewright.devices.cpu.libraries import beats_the_library
from fusewright.devices.cpu.product import define_matrix, row_block, rows
from fusewright.devices.render import expression, literal
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.scheduler import Assumptions, Launch, Refusal
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Size, hint, product, provably_le, symbols_of

BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)
# A load and a multiplication, for each element of a key or value and each query.
ELEMENT_COST = 4
# With more queries it pays to copy the keys and values into tiles.
MAX_QUERIES = 8
# As in flash.h, and the widest panel of any target.
FLASH_QUERIES, FLASH_KEYS, PANEL = 128, 96, 32


def attends(attention: Node, sizes: Assumptions) -> Refusal | None:
    q, k, v = attention.args[:3]
    if compute_type(q.dtype) != torch.float32 or k.layout.strides[-1] != 1 or v.layout.strides[-1] != 1:
        return Refusal("it is in float64, or its keys or values are not contiguous")
    if sizes.at_most(q.sizes[-2], MAX_QUERIES):
        return None
    if symbols_of((q.sizes[-1], v.sizes[-1])):
        return Refusal("the size of its heads varies")
    *heads, queries, depth = map(hint, q.sizes)
    terms = math.prod(heads) * queries * hint(k.sizes[-2]) * (depth + hint(v.sizes[-1]))
    if beats_the_library(terms, math.prod(heads) * math.ceil(queries / FLASH_QUERIES)):
        return None
    return Refusal("with this many queries the vendor's library is expected to be faster")


def attention(kernel: Kernel, sizes: Assumptions) -> Launch | Refusal:
    if not (found := kernel.find("attention")):
        return Refusal("the kernel is not attention")
    op, depth, width = kernel.ops[found[0]], kernel.extents[DEPTH], kernel.extents[WIDTH]
    # Callers group heads along either axis.
    shared, other = (QUERY, GROUP) if provably_le(kernel.outer[GROUP], kernel.outer[QUERY]) else (GROUP, QUERY)
    fixed = all(isinstance(size, int) and size > 0 for size in (depth, width))
    if tiled := fixed and not sizes.at_most(kernel.outer[QUERY], MAX_QUERIES):
        shared, other = QUERY, GROUP
    block = FLASH_QUERIES if tiled else row_block(kernel.outer[shared])
    f = Function("attention", kernel, None)
    rows(f, "results", block, padded(width))
    with f.tasks([BATCH, HEAD, other, shared], {shared: block}):
        define_matrix(f, "key", op.args[1], KEY, DEPTH, DEPTH)
        define_matrix(f, "value", op.args[2], WIDTH, KEY, WIDTH)
        if tiled:
            _in_tiles(f, op)
        else:
            _in_rows(f, op, shared, block)
        with f.along(WIDTH), f.loops([shared, WIDTH], [], [shared]):
            result = f"fw::load(results[i{shared} - begin{shared}] + i{WIDTH}, fw::Full{{}})"
            result = expression(kernel, Op("cast", op.dtype, op.args[:1]), [result])
            f.define(found[0], result if f.is_vector(found[0]) else f"{result}[0]")
            f.store(kernel.stores)
    elements = product(kernel.extents[axis] for axis in (BATCH, HEAD, GROUP, QUERY, KEY))
    return f.launch(elements * (depth + width) * (1 if tiled else ELEMENT_COST))


def flash_floats(depth: Size, width: Size) -> Size:
    """At least the size of an `fw::Flash`."""
    both = padded(depth) + padded(width)
    return (FLASH_KEYS + FLASH_QUERIES + PANEL) * both + 3 * PANEL * FLASH_KEYS + 2 * FLASH_QUERIES


def _bias(f: Function, op: Op) -> str:
    """What is added to a vector of scores."""
    mask, (_, causal) = op.args[3:], op.attr
    f.hoist(mask)
    bias = f"fw::as_bias({f.vector(mask[0])})" if mask else "fw::floats{}"
    return f"fw::causal({bias}, i{KEY}, i{QUERY})" if causal else bias


def _in_rows(f: Function, op: Op, shared: int, block: int) -> None:
    query, row = op.args[0], f"i{shared} - begin{shared}"
    f.headers.append("attention.h")
    for name, axis in ("queries", DEPTH), ("bias", KEY), ("scores", KEY):
        rows(f, name, block, padded(f.kernel.extents[axis]))
    f.out.line(f"queries.count = bias.count = scores.count = end{shared} - begin{shared};")
    with f.loops([shared], [], [shared]):
        with f.along(DEPTH), f.loops([DEPTH], []):
            f.hoist([query])
            padding = f"fw::only(live, {f.vector(query)}, fw::floats{{}})"
            f.out.line(f"fw::store(queries[{row}] + i{DEPTH}, {padding}, fw::Full{{}});")
        with f.along(KEY), f.loops([KEY], []):
            f.out.line(f"fw::store(bias[{row}] + i{KEY}, {_bias(f, op)}, fw::Full{{}});")
    extents = ", ".join(f.extent(axis) for axis in (KEY, DEPTH, WIDTH))
    factor = literal(repr(op.attr[0]), torch.float32)
    f.out.line(f"fw::attend<{block}>(results, queries, bias, scores, {extents}, {factor}, key, value);")


def _in_tiles(f: Function, op: Op) -> None:
    depth, width, (scale, causal) = f.kernel.extents[DEPTH], f.kernel.extents[WIDTH], op.attr
    f.headers.append("flash.h")
    f.array("flash", torch.float32, flash_floats(depth, width))

    @contextmanager
    def function(name: str, axis: int) -> Iterator[None]:
        head = f"auto {name} = [&](i64 row, i64, i64 i{axis}, auto live) FW_LAMBDA"
        with f.along(axis), f.block(head, [QUERY, axis], ";"):
            f.out.line(f"const i64 i{QUERY} = begin{QUERY} + row;")
            yield

    with function("query", DEPTH):
        f.hoist(op.args[:1])
        f.out.line(f"return {f.vector(op.args[0])};")
    if causal or op.args[3:]:
        with function("bias", KEY):
            f.out.line(f"return {_bias(f, op)};")
    else:
        f.out.line("const fw::Unmasked bias;")
    end = f"fw::minimum(end{QUERY}, {f.extent(KEY)})" if causal else f.extent(KEY)
    arguments = f"results, {end}, {literal(repr(scale), torch.float32)}, query, key, value, bias"
    f.out.line(f"results.count = end{QUERY} - begin{QUERY};")
    f.out.line(f"((fw::Flash<{depth}, {width}>*)flash)->attend({arguments});")
