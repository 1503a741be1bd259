"""Compute-bound products on Hopper: tiles come through the copy engine to `wgmma`, and the epilogue is generated."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise
from typing import NamedTuple

import torch

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.choice import MAX_ROWS
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.tilings import DTYPES, by_size, every_tiling
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import MAX_INT32_INDEX, MAX_LANES, Lanes
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.geometry import TensorMap
from fusewright.fusion.kernel import FOLDS, Kernel, Op
from fusewright.fusion.product import find_product
from fusewright.fusion.quantized import Quantized
from fusewright.heuristics import Tiling
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, minimum, product, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# As in tiled.cuh. For each element of half a patch, a desk has a float and two results.
DEPTH, LINE_BYTES, PATCH_ROWS, PATCH_COLUMNS, DESK_BYTES = 64, 128, 8, 64, 8
# For aligning the stages, and for the barriers.
SPARE_SHARED_BYTES = 1024 + 512
# Weights that at most this many tiles read are a stream, which should not push out of L2 the activations that
# every block reads again.
MAX_READERS_OF_A_STREAM = 2


class Axes(NamedTuple):
    """The kernel's outer axes by what they are to the product, each from the slowest to the fastest."""

    batch: list[int]
    rows: list[int]
    columns: list[int]


class Matrix(NamedTuple):
    """Lines of elements: an operand's run along K, and a result's along its columns."""

    op: Op
    lines: Size
    length: Size
    batches: Size
    stride: Size
    element_stride: Size
    batch_stride: Size


def tiled(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if isinstance(found := find_product(kernel), Refusal):
        return found
    if len(folds := kernel.find(*FOLDS)) != 1 or card.capability != (9, 0):
        return Refusal("it is not one product on Hopper")
    last, quantized = len(kernel.outer) - 1, None
    if isinstance(kernel.ops[folds[0]].attr, Tiling | tuple) and isinstance(
        own := find_codes(kernel, sizes), Quantized
    ):
        if last in found.rows:
            return Refusal("its results do not run along the quantized operand's columns")
        kernel, found, quantized = own.kernel, own.product, own
    inner = found.depth
    if last in found.rows:  # the columns run along memory
        found = found.transposed()
    left, right = (kernel.ops[side.positions[0]] for side in (found.left, found.right))
    if any(op.kind != "load" or op.operands or op.dtype not in DTYPES for op in (left, right)):
        return Refusal("the operands are not plain loads of 16-bit floats")
    rows, columns = _merging(kernel, left, found.rows), _merging(kernel, right, found.columns)
    others = [axis for axis in range(last + 1) if axis not in rows + columns]
    axes = Axes(_by_stride(left, _by_stride(right, others)), rows, columns)
    a, b = _matrix(kernel, left, axes.batch, rows, inner), _matrix(kernel, right, axes.batch, columns, inner)
    if a is None or b is None:
        return Refusal("an operand is not a batch of matrices")
    if not all(sizes.at_most(size, MAX_INT32_INDEX) for size in (a.lines, b.lines, a.length)):
        return Refusal("a dimension needs 64 bits")
    if not isinstance(tiling := kernel.ops[folds[0]].attr, Tiling | tuple):
        if any(sizes.at_most(side.lines, MAX_ROWS) or not _feed(kernel, sizes, side, 64, 1)[1] for side in (a, b)):
            return Refusal("it has few rows or columns, or the copy engine cannot read an operand")
        tiling = every_tiling(a.length, sizes)
    if isinstance(tiling, tuple):
        tiling = by_size(tiling, a.batches, a.lines, b.lines, card.multiprocessors, sizes)
    if quantized and (tiling.columns < 64 or _feed(kernel, sizes, a, 64, 1)[1] is None):
        return Refusal("the producers would have to gather the rows as well as decode the columns, or would idle")
    return _write(kernel, sizes, card, axes, a, b, tiling, quantized)


def _by_stride(op: Op, axes: Sequence[int]) -> list[int]:
    return sorted(axes, key=lambda axis: -abs(hint(op.attr.place.strides[axis])))


def _merges(kernel: Kernel, op: Op, axes: Sequence[int]) -> bool:
    strides = op.attr.place.strides
    return all(strides[slow] == strides[fast] * kernel.extents[fast] for slow, fast in pairwise(axes))


def _merging(kernel: Kernel, op: Op, own: Sequence[int]) -> list[int]:
    """As many as possible of an operand's own axes, such that it steps through them as one."""
    axes = _by_stride(op, own)
    return next(axes[start:] for start in range(len(axes) + 1) if _merges(kernel, op, axes[start:]))


def _matrix(kernel: Kernel, op: Op, batch: Sequence[int], lines: Sequence[int], run: Sequence[int]) -> Matrix | None:
    groups = (lines, run, batch)
    if not all(_merges(kernel, op, axes) for axes in groups):
        return None
    extents = [product(kernel.extents[axis] for axis in axes) for axes in groups]
    return Matrix(op, *extents, *(op.attr.place.strides[axes[-1]] if axes else 0 for axes in groups))


def _map(kernel: Kernel, sizes: Assumptions, matrix: Matrix, box: tuple[int, int], swizzled: bool) -> TensorMap | None:
    """None if the copy engine cannot address the matrix."""
    access, strides = matrix.op.attr, (matrix.stride, matrix.batch_stride)
    if matrix.element_stride != 1 or not kernel.buffers[access.buffer].aligned:
        return None
    if not sizes.divides(8, access.place.offset, *strides):
        return None
    if not all(sizes.at_most(1, size) for size in (matrix.length, matrix.lines, matrix.stride)):
        return None
    if matrix.batch_stride != 0 and not sizes.at_most(1, matrix.batch_stride):
        return None
    batches, step = (1, matrix.stride) if matrix.batch_stride == 0 else (matrix.batches, matrix.batch_stride)
    shape = (matrix.length, matrix.lines, batches, matrix.stride, step)
    return TensorMap(access.buffer, access.place.offset, *shape, *box, int(swizzled))


def _feed(kernel: Kernel, sizes: Assumptions, side: Matrix, lines: int, blocks: int) -> tuple[str, TensorMap | None]:
    if along := _map(kernel, sizes, side, (DEPTH, lines // blocks), True):
        return "along", along
    turned = side._replace(lines=side.length, length=side.lines, stride=side.element_stride, element_stride=side.stride)
    across = _map(kernel, sizes, turned, (64, DEPTH // blocks), True)
    return "across" if across else "gathered", across


def _write(
    kernel: Kernel,
    sizes: Assumptions,
    card: Card,
    axes: Axes,
    a: Matrix,
    b: Matrix,
    tiling: Tiling,
    quantized: Quantized | None,
) -> Part:
    if b.element_stride != 1:  # a line across K has 64 columns
        tiling = replace(tiling, columns=max(tiling.columns, 64))
    if quantized or _feed(kernel, sizes, b, 64, 1)[1] is None:  # only the copy engine can load for other blocks
        tiling = replace(tiling, cluster=1)
    last, width = len(kernel.outer) - 1, MAX_LANES
    while width > 1 and not (axes.columns[-1:] == [last] and sizes.divides(width, kernel.outer[last])):
        width //= 2
    body, patch = Body(kernel, Lanes(last, width), sizes), min(tiling.columns, PATCH_COLUMNS)
    down, along = ceil_div(a.lines, tiling.rows * tiling.cluster), ceil_div(b.lines, tiling.columns)
    tiles = a.batches * down * along
    clusters = minimum(tiles, card.multiprocessors // tiling.cluster)

    a_feed, a_map = _feed(kernel, sizes, a, tiling.rows, 1)
    b_feed, b_map = ("decoded", None) if quantized else _feed(kernel, sizes, b, tiling.columns, tiling.cluster)
    staged, result_map = _staged_store(kernel, sizes, axes, a.op.dtype, patch) if width == MAX_LANES else (None, None)
    maps = _write_maps(body, {"a": a_map, "b": b_map, "result": result_map})
    body.out.line(f"using Element = {C_TYPES[a.op.dtype]};")
    streams = kernel.buffers[b.op.attr.buffer].constant and provably_le(down, MAX_READERS_OF_A_STREAM)
    _write_operand(body, "a", a, a_feed, "last" if streams else "normal")
    _write_operand(body, "b", b, b_feed, "first" if streams else "normal")
    counts = {"rows": a.lines, "columns": b.lines, "depth": a.length, "steps": maximum(ceil_div(a.length, DEPTH), 1)}
    counts |= {"tiles_down": down, "tiles_along": along, "tiles": tiles, "clusters": clusters}
    for name, count in counts.items():
        body.getter(name, count)
    for name, group in zip(("batch", "row", "column"), axes, strict=True):
        body.placer(f"place_{name}", group)
    # One warpgroup decodes 128 columns more slowly than they are multiplied. Wider tiles leave no registers for two.
    producers = 2 if quantized and tiling.columns == 128 else 1
    body.out.line(f"static constexpr int producers = {producers};")
    if quantized:
        body.out.line("static constexpr int products = 1;")
        write_codes(body, quantized)
    _write_epilogue(body, staged)

    consumers, stage_bytes = tiling.team * tiling.teams, (tiling.rows + tiling.columns) * LINE_BYTES
    other_bytes = 4 * consumers * PATCH_ROWS * patch * DESK_BYTES + SPARE_SHARED_BYTES
    stages = min(tiling.stages, (card.shared_memory - other_bytes) // stage_bytes)
    template = f"fw::tiled<{', '.join(map(str, astuple(replace(tiling, stages=stages))))}>"
    shape = {"cluster": tiling.cluster, "shared_bytes": stages * stage_bytes + other_bytes}
    made = part("tiled", template, body, clusters * tiling.cluster, 128 * (consumers + producers), **shape)
    return made._replace(maps=maps, scheduler="quantized_tiled" if quantized else "tiled")


def _write_maps(body: Body, maps: dict[str, TensorMap | None]) -> tuple[TensorMap, ...]:
    present = {name: found for name, found in maps.items() if found}
    if present:
        body.out.line("const fw::TensorMap* maps;")
    for name in maps:
        place = f"maps + {list(present).index(name)}" if name in present else "nullptr"
        body.out.line(f"FW_INLINE const fw::TensorMap* map_{name}() const {{ return {place}; }}")
    return tuple(present.values())


def _write_operand(body: Body, name: str, side: Matrix, feed: str, eviction: str) -> None:
    access = side.op.attr
    early = body.kernel.buffers[access.buffer].constant
    traits = f"fw::Feed::{feed}, {str(early).lower()}, fw::Eviction::{eviction}"
    numbers = (access.place.offset, side.lines, side.stride, side.element_stride, side.batch_stride)
    fields = f"(Element*)p[{access.buffer}] + {', '.join(map(body.arguments.value, numbers))}"
    body.out.line(f"using {name.upper()} = fw::Operand<{traits}>;")
    body.out.line(f"FW_INLINE fw::Matrix<Element> {name}() const {{ return {{{fields}}}; }}")


def _staged_store(
    kernel: Kernel, sizes: Assumptions, axes: Axes, dtype: torch.dtype, patch: int
) -> tuple[int | None, TensorMap | None]:
    """A store that can be left to the copy engine."""
    for position in kernel.find("store"):
        op = kernel.ops[position]
        matrix = _matrix(kernel, op, *axes) if op.dtype == dtype and len(op.args) == 1 else None
        if matrix and (found := _map(kernel, sizes, matrix, (patch, PATCH_ROWS), False)):
            return position, found
    return None, None


def _write_epilogue(body: Body, staged: int | None) -> None:
    kernel, (fold,) = body.kernel, body.kernel.find("matmul")
    needed = kernel.needed(kernel.stores)
    loads = [position for position in body.streamed_loads() if position in needed]
    body.out.line(f"static constexpr int lanes = {body.lanes.width};")
    body.out.line(f"static constexpr bool stores_tiles = {str(staged is not None).lower()};")
    known = body.fetcher(loads, {}) | {fold: "sums[l]"}
    signature = "void store(const Held<V>& held, const float (&sums)[V], const Point& at, Element* staged)"
    with body.method(signature, vector=True):
        body.store(kernel.stores, known, {} if staged is None else {staged: "staged"})
