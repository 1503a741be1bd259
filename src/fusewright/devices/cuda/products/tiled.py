"""Compute-bound products on Hopper: tiles come through the copy engine to `wgmma`, and the epilogue is generated."""

from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import pairwise
from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.choice import MAX_ROWS
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.tile_epilogue import write_tile_epilogue
from fusewright.devices.cuda.products.tilings import DTYPES, PAIRED_COLUMNS, by_size, every_tiling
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

# As in tiled.cuh. A desk has a float for each element of half a patch.
DEPTH, LINE_BYTES, PATCH_ROWS, PATCH_COLUMNS, DESK_BYTES = 64, 128, 8, 64, 4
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
    """An operand, as lines of elements that run along K."""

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
    folds = kernel.find(*FOLDS)
    if card.capability != (9, 0) or folds != kernel.find("matmul") or len(folds) > 2:
        return Refusal("it is not one product, or two partners, on Hopper")
    last, quantized, tiling = len(kernel.outer) - 1, None, kernel.ops[folds[0]].attr
    is_planned = isinstance(tiling, Tiling | tuple)
    if is_planned and len(folds) == 1 and isinstance(own := find_codes(kernel, sizes), Quantized):
        if last in found.rows:
            return Refusal("its results do not run along the quantized operand's columns")
        kernel, found, quantized = own.kernel, own.product, own
    # The columns run along memory, unless two products share the rows.
    if len(set(found.left.positions)) > 1 or (len(folds) == 1 and last in found.rows):
        found = found.transposed()
    left, *rights = (kernel.ops[at] for at in (*dict.fromkeys(found.left.positions), *found.right.positions))
    if any(op.kind != "load" or op.operands or op.dtype not in DTYPES for op in (left, *rights)):
        return Refusal("the operands are not plain loads of 16-bit floats")
    if len(rights) != len(folds) or len({(op.dtype, op.attr.place.strides) for op in rights}) > 1:
        return Refusal("its two products do not share their rows, or have weights of different layouts")
    rows, columns = _merging(kernel, left, found.rows), _merging(kernel, rights[0], found.columns)
    others = [axis for axis in range(last + 1) if axis not in rows + columns]
    axes = Axes(_by_stride(left, _by_stride(rights[0], others)), rows, columns)
    a, b = (
        _matrix(kernel, left, axes.batch, rows, found.depth),
        _matrix(kernel, rights[0], axes.batch, columns, found.depth),
    )
    if a is None or b is None:
        return Refusal("an operand is not a batch of matrices")
    if not all(sizes.at_most(size, MAX_INT32_INDEX) for size in (a.lines, b.lines, a.length)):
        return Refusal("a dimension needs 64 bits")
    if not isinstance(tiling, Tiling | tuple):
        if any(sizes.at_most(side.lines, MAX_ROWS) or not _feed(kernel, sizes, side, 64, 1)[1] for side in (a, b)):
            return Refusal("it has few rows or columns, or the copy engine cannot read an operand")
        tiling = every_tiling(a.length, sizes)
    if isinstance(tiling, tuple):
        tiling = by_size(tiling, a.batches, a.lines, len(rights) * b.lines, card.multiprocessors, sizes)
    if quantized and (tiling.columns < 64 or _feed(kernel, sizes, a, 64, 1)[1] is None):
        return Refusal("the producers would have to gather the rows as well as decode the columns, or would idle")
    return _write(kernel, sizes, card, axes, a, [b._replace(op=op) for op in rights], tiling, quantized)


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


def _map(kernel: Kernel, sizes: Assumptions, matrix: Matrix, box: tuple[int, int]) -> TensorMap | None:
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
    return TensorMap(access.buffer, access.place.offset, *shape, *box, 1)


def _feed(kernel: Kernel, sizes: Assumptions, side: Matrix, lines: int, blocks: int) -> tuple[str, TensorMap | None]:
    if along := _map(kernel, sizes, side, (DEPTH, lines // blocks)):
        return "along", along
    turned = side._replace(lines=side.length, length=side.lines, stride=side.element_stride, element_stride=side.stride)
    across = _map(kernel, sizes, turned, (64, DEPTH // blocks))
    return "across" if across else "gathered", across


def _write(
    kernel: Kernel,
    sizes: Assumptions,
    card: Card,
    axes: Axes,
    a: Matrix,
    bs: Sequence[Matrix],
    tiling: Tiling,
    quantized: Quantized | None,
) -> Part:
    """`bs` has the right operand of each product. They differ only in where they start."""
    b, is_mapped = bs[0], not quantized and all(_feed(kernel, sizes, x, 64, 1)[1] for x in bs)
    tiling = _fitted(tiling, len(bs), across=b.element_stride != 1, is_mapped=is_mapped)
    last, width, own_columns = len(kernel.outer) - 1, MAX_LANES, tiling.columns // len(bs)
    while width > 1 and not (axes.columns[-1:] == [last] and sizes.divides(width, kernel.outer[last])):
        width //= 2
    body, patch = Body(kernel, Lanes(last, width), sizes), min(own_columns, PATCH_COLUMNS)
    down, along = ceil_div(a.lines, tiling.rows * tiling.cluster), ceil_div(b.lines, own_columns)
    tiles = a.batches * down * along
    clusters = minimum(tiles, card.multiprocessors // tiling.cluster)

    a_feed, a_map = _feed(kernel, sizes, a, tiling.rows, 1)
    b_feeds = [_feed(kernel, sizes, x, own_columns, tiling.cluster) for x in bs if is_mapped]
    b_feed = b_feeds[0][0] if is_mapped else "decoded" if quantized else "gathered"
    maps = _write_maps(body, {"a": [a_map], "b": [found for _, found in b_feeds]})
    body.out.line(f"using Element = {C_TYPES[a.op.dtype]};")
    body.out.line(f"static constexpr int products = {len(bs)};")
    streams = _are_constant(kernel, bs) and provably_le(down, MAX_READERS_OF_A_STREAM)
    _write_operand(body, "a", [a], a_feed, "last" if streams else "normal")
    _write_operand(body, "b", bs, b_feed, "first" if streams else "normal")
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
        write_codes(body, quantized)
    write_tile_epilogue(body, axes.rows)

    consumers, stage_bytes = tiling.team * tiling.teams, (tiling.rows + tiling.columns) * LINE_BYTES
    other_bytes = 4 * consumers * PATCH_ROWS * patch * DESK_BYTES + SPARE_SHARED_BYTES
    stages = min(tiling.stages, (card.shared_memory - other_bytes) // stage_bytes)
    template = f"fw::tiled<{', '.join(map(str, astuple(replace(tiling, stages=stages))))}>"
    shape = {"cluster": tiling.cluster, "shared_bytes": stages * stage_bytes + other_bytes}
    made = part("tiled", template, body, clusters * tiling.cluster, 128 * (consumers + producers), **shape)
    return made._replace(maps=maps, scheduler="quantized_tiled" if quantized else "tiled")


def _fitted(tiling: Tiling, products: int, *, across: bool, is_mapped: bool) -> Tiling:
    """The nearest tiling that can hold the right operands. Only the copy engine can load for other blocks."""
    columns = max(tiling.columns, products * (64 if across else 32))  # a line across K has 64 columns
    if products > 1 and columns not in PAIRED_COLUMNS:
        columns = 256 if tiling.rows == 64 * tiling.team else 128
    return replace(tiling, columns=columns, cluster=tiling.cluster if is_mapped else 1)


def _are_constant(kernel: Kernel, sides: Sequence[Matrix]) -> bool:
    return all(kernel.buffers[side.op.attr.buffer].constant for side in sides)


def _write_maps(body: Body, maps: dict[str, list[TensorMap | None]]) -> tuple[TensorMap, ...]:
    """Each name gets a getter for the first of its maps, which the others follow."""
    present: list[TensorMap] = []
    for name, own in maps.items():
        place = f"maps + {len(present)}" if any(own) else "nullptr"
        body.out.line(f"FW_INLINE const fw::TensorMap* map_{name}() const {{ return {place}; }}")
        present += filter(None, own)
    if present:
        body.out.line("const fw::TensorMap* maps;")
    return tuple(present)


def _write_operand(body: Body, name: str, sides: Sequence[Matrix], feed: str, eviction: str) -> None:
    side, value = sides[0], body.arguments.value
    traits = f"fw::Feed::{feed}, {str(_are_constant(body.kernel, sides)).lower()}, fw::Eviction::{eviction}"
    starts = [f"(Element*)p[{x.op.attr.buffer}] + {value(x.op.attr.place.offset)}" for x in sides]
    start = f"product ? {starts[1]} : {starts[0]}" if len(sides) > 1 else starts[0]
    fields = ", ".join([start, *map(value, (side.lines, side.stride, side.element_stride, side.batch_stride))])
    body.out.line(f"using {name.upper()} = fw::Operand<{traits}>;")
    body.out.line(f"FW_INLINE fw::Matrix<Element> {name}(int product = 0) const {{ return {{{fields}}}; }}")
