"""Compute-bound products on Hopper: tiles come through the copy engine to `wgmma`, and the epilogue is generated."""

from collections.abc import Sequence
from dataclasses import astuple, replace

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.choice import MAX_ROWS
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.tile_epilogue import write_tile_epilogue
from fusewright.devices.cuda.products.tile_operands import (
    DEPTH,
    Matrix,
    Operands,
    can_be_mapped,
    convolved,
    feed_of,
    in_memory,
)
from fusewright.devices.cuda.products.tilings import DTYPES, PAIRED_COLUMNS, by_size, every_tiling
from fusewright.devices.cuda.products.windows import write_windows
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import MAX_INT32_INDEX, MAX_LANES, Lanes
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.geometry import TensorMap
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.product import find_product
from fusewright.fusion.quantized import Quantized
from fusewright.heuristics import Tiling
from fusewright.ir.sizes import ceil_div, maximum, minimum, provably_le
from fusewright.plan.assumptions import Assumptions, Refusal

# As in tiled.cuh. A desk has a float for each element of half a patch.
LINE_BYTES, PATCH_ROWS, PATCH_COLUMNS, DESK_BYTES = 128, 8, 64, 4
# For aligning the stages, and for the barriers.
SPARE_SHARED_BYTES = 1024 + 512
# Weights that at most this many tiles read are a stream, which should not push out of L2 the activations that
# every block reads again.
MAX_READERS_OF_A_STREAM = 2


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
    if not found.left.dtypes | found.right.dtypes <= set(DTYPES):
        return Refusal("the operands are not 16-bit floats")
    may_convolve = is_planned and len(folds) == 1 and not quantized
    operands = (convolved(kernel, found, sizes) if may_convolve else None) or in_memory(kernel, found)
    if isinstance(operands, Refusal):
        return operands
    a, b = operands.a, operands.bs[0]
    if not all(sizes.at_most(size, MAX_INT32_INDEX) for size in (a.lines, b.lines, a.length)):
        return Refusal("a dimension needs 64 bits")
    if not isinstance(tiling, Tiling | tuple):
        if any(sizes.at_most(side.lines, MAX_ROWS) or not can_be_mapped(kernel, sizes, side) for side in (a, b)):
            return Refusal("it has few rows or columns, or the copy engine cannot read an operand")
        tiling = every_tiling(a.length, sizes)
    if isinstance(tiling, tuple):
        tiling = by_size(tiling, a.batches, a.lines, len(folds) * b.lines, card.multiprocessors, sizes)
    if quantized and (tiling.columns < 64 or not can_be_mapped(kernel, sizes, a)):
        return Refusal("the producers would have to gather the rows as well as decode the columns, or would idle")
    return _write(kernel, sizes, card, operands, tiling, quantized)


def _write(
    kernel: Kernel,
    sizes: Assumptions,
    card: Card,
    operands: Operands,
    tiling: Tiling,
    quantized: Quantized | None,
) -> Part:
    axes, a, bs = operands
    b, is_mapped = bs[0], not quantized and all(can_be_mapped(kernel, sizes, x) for x in bs)
    tiling = _fitted(tiling, len(bs), across=b.element_stride != 1, is_mapped=is_mapped)
    last, width, own_columns = len(kernel.outer) - 1, MAX_LANES, tiling.columns // len(bs)
    while width > 1 and not (axes.columns[-1:] == [last] and sizes.divides(width, kernel.outer[last])):
        width //= 2
    body, patch = Body(kernel, Lanes(last, width), sizes), min(own_columns, PATCH_COLUMNS)
    down, along = ceil_div(a.lines, tiling.rows * tiling.cluster), ceil_div(b.lines, own_columns)
    tiles = a.batches * down * along
    clusters = minimum(tiles, card.multiprocessors // tiling.cluster)

    a_feed, a_map = feed_of(kernel, sizes, a, tiling.rows, 1)
    b_feeds = [feed_of(kernel, sizes, x, own_columns, tiling.cluster) for x in bs if is_mapped or x.windows]
    b_feed = b_feeds[0][0] if b_feeds else "decoded" if quantized else "gathered"
    maps = _write_maps(body, {"a": [a_map], "b": [found for _, found in b_feeds]})
    body.out.line(f"using Element = {C_TYPES[a.op.dtype]};")
    body.out.line(f"static constexpr int products = {len(bs)};")
    overlaps = a_feed == "along" and a.lines % tiling.rows != 0 and not provably_le(a.lines, tiling.rows)
    body.out.line(f"static constexpr bool overlaps = {str(overlaps).lower()};")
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
    for side in a, b:
        if side.windows:
            write_windows(body, side.windows)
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
