"""Kernels whose loads and stores run along different axes. The crosswise loads pass through a tile of shared memory."""

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes, choose_lanes, is_wide
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.kernel import Kernel
from fusewright.ir.sizes import ceil_div, product
from fusewright.plan.assumptions import Assumptions, Refusal

THREADS = 512
TILE = 64  # as in transpose.cuh
# Along a shorter axis, the cache serves the crosswise loads well enough.
MIN_EXTENT = 16
MAX_TILE_BYTES = 40 * 1024
# This many consecutive blocks take neighbouring tiles of the crosswise loads, which then read longer runs of memory.
GROUP = 2


def transpose(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    along = len(kernel.outer) - 1
    loads = {at: kernel.ops[at] for at in kernel.find("load") if not kernel.ops[at].operands}
    crosswise = {at: op for at, op in loads.items() if op.attr.place.strides[along] not in (0, 1, -1)}
    across = next((op.attr.place.strides.index(1) for op in crosswise.values() if 1 in op.attr.place.strides), None)
    if kernel.inner or across is None:
        return Refusal("no load runs across the stores")
    if not all(sizes.at_most(MIN_EXTENT, kernel.outer[axis]) for axis in (along, across)):
        return Refusal("the tile would be too narrow")
    staged = {at: op for at, op in crosswise.items() if op.attr.place.strides[across] == 1}
    tile_bytes = sum(op.dtype.itemsize for op in staged.values()) * TILE * TILE
    if tile_bytes > MAX_TILE_BYTES:
        return Refusal("the tiles do not fit in shared memory")

    lanes = choose_lanes(kernel, along, sizes, may_be_ragged=False)
    body = Body(kernel, lanes, sizes)
    order = [*(axis for axis in range(along) if axis != across), across, along]
    group = GROUP if sizes.at_most(4 * GROUP * TILE, kernel.outer[across]) else 1
    counts = [ceil_div(kernel.outer[axis], {across: TILE * group, along: TILE}.get(axis, 1)) for axis in order]
    body.out.line(f"static constexpr int lanes = {lanes.width}, along = {along}, across = {across};")
    body.getter("along_extent", kernel.outer[along])
    body.getter("across_extent", kernel.outer[across])
    body.placer("place", order, counts)
    with body.out.block("struct Tiles", ";"):
        for at, op in staged.items():
            # Every thread must have a pack to load.
            wide = Lanes(across, min(ACCESS_BYTES // op.dtype.itemsize, TILE * TILE // THREADS))
            aligned = is_wide(kernel, op, wide, sizes) and sizes.divides(wide.width, kernel.outer[across])
            body.out.line(f"fw::Tile<{C_TYPES[op.dtype]}, {wide.width if aligned else 1}, lanes> v{at};")
    with body.method("void stage(Tiles& tiles, const Point& at, Index rows, Index columns)"):
        for at, op in staged.items():
            stride = body.value(op.attr.place.strides[along])
            body.out.line(f"tiles.v{at}.fill<{THREADS}>({body.pointer(op, {}, False)}, {stride}, rows, columns);")
    held = body.fetcher([at for at in body.streamed_loads() if at not in staged], {})
    tiled = {at: f"tiles.v{at}.read(at.c[along] + l, at.c[across])" for at in staged}
    with body.method("void store(const Held<V>& held, const Tiles& tiles, const Point& at)", vector=True):
        body.store(kernel.stores, held | tiled)
    template = f"fw::transpose<{THREADS}, {group}>"
    return part("transpose", template, body, product(counts) * group, THREADS, static_bytes=tile_bytes)
