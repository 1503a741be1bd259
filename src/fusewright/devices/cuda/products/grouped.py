"""Products in which an index chooses each row's matrix. One launch sorts the rows into tiles, and one multiplies."""

from typing import NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products.codes import find_codes, write_codes
from fusewright.devices.cuda.products.operands import write_epilogue
from fusewright.devices.cuda.products.skinny import write_side
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import Lanes
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES
from fusewright.fusion.groups import ROW_SORT, find_groups, row_indices, with_indices_as_axes
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.quantized import Quantized
from fusewright.ir.product import Product
from fusewright.ir.sizes import Size, ceil_div, minimum
from fusewright.plan.assumptions import Assumptions, Refusal

# The sort counts in shared memory, and in 32 bits. Past these limits each row takes its matrix alone.
MAX_GROUPS, MAX_ROWS = 4096, 1 << 28
# The sort also notes this many of the indices that the rows are gathered through.
MAX_ROW_INDICES = 3
SORTING_THREADS = 512
STATIC_BYTES = 8192  # of shared memory, at most


class GroupTile(NamedTuple):
    rows: int
    lines: int  # of the matrices, in all products together
    depth: int  # in bytes of a line
    stages: int
    warps: int = 4  # at most


# By the average rows of a group. A tile has room for more, since a group that needs two reads its matrix twice.
TILES = {4: GroupTile(16, 64, 256, 3), 16: GroupTile(32, 128, 128, 4), 64: GroupTile(64, 128, 128, 3)}
QUANTIZED_TILES = {4: GroupTile(16, 128, 128, 3), 16: GroupTile(32, 128, 64, 3), 64: GroupTile(96, 128, 64, 3)}


def grouped(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if isinstance(found := find_groups(kernel, sizes), Refusal):
        return found
    quantized, codes = find_codes(kernel, sizes), 1  # in each element of the right panel
    if isinstance(quantized, Quantized):
        kernel, codes = quantized.kernel, 16 // quantized.coding.bits
        found = quantized.product._replace(batch=(), rows=found.rows, columns=found.columns, groups=found.groups)
    assert found.groups
    rows, count, dtypes = found.m, found.groups.matrices, found.left.dtypes | found.right.dtypes
    if len(dtypes) > 1 or (dtype := next(iter(dtypes))).itemsize not in (2, 4):
        return Refusal("its operands are not of one dtype that the tensor cores take")
    if not (sizes.at_most(count, MAX_GROUPS) and sizes.at_most(rows, MAX_ROWS)):
        return Refusal("it has too many groups or rows to sort")
    gathering = row_indices(kernel, found.left.positions, frozenset(found.rows))
    gathering = [at for at in gathering if sizes.at_most(kernel.ops[at].attr.size, MAX_ROWS)][:MAX_ROW_INDICES]
    indices = list(dict.fromkeys([found.groups.position, *gathering]))
    shapes = TILES if codes == 1 else QUANTIZED_TILES
    tile = next((tile for most, tile in shapes.items() if sizes.at_most(rows, most * count)), shapes[max(shapes)])
    # No group has more than one tile that is not full.
    tiles = minimum(rows, count) + rows // tile.rows
    wider, roles = with_indices_as_axes(kernel, found, indices)

    products = len(roles.right.positions)
    columns, depth = max(tile.lines >> (products - 1).bit_length(), 16), tile.depth // dtype.itemsize * codes
    left = (
        roles.left._replace(positions=roles.left.positions[:1]) if len(set(roles.left.positions)) == 1 else roles.left
    )
    body = _with_table(wider, sizes, rows, tiles, len(indices))
    body.out.line(f"using Element = {C_TYPES[dtype]};")
    body.out.line(f"static constexpr int products = {products}, codes_in_an_element = {codes};")
    body.out.line(f"static constexpr int outer_axes = {len(wider.outer)};")
    body.getter("columns", roles.n)
    body.getter("depth", roles.k)
    body.placer("place_inner", roles.depth)
    stage = write_side(body, "Left", roles, left, roles.rows, tile.rows, depth)
    stage += write_side(body, "Right", roles, roles.right, roles.columns, columns, depth // codes)
    if isinstance(quantized, Quantized):
        write_codes(body, quantized._replace(kernel=wider, product=roles))
    write_epilogue(body, roles, {})
    room, results = card.shared_memory - STATIC_BYTES, 4 * products * tile.rows * (columns + 4)
    if (stages := min(tile.stages, room // stage)) < 2 or results > room:
        return Refusal("its operands do not fit in shared memory")

    warps, scratch = max(min(columns // 16, tile.warps), columns // 32), 4 * (2 * tiles + (1 + len(indices)) * rows)
    template = f"fw::grouped<{tile.rows}, {columns}, {depth}, {stages}, {warps}>"
    blocks, shared = tiles * ceil_div(roles.n, columns), max(stages * stage, results)
    product = part("grouped", template, body, blocks, 32 * warps, shared_bytes=shared, scratch=scratch)
    return _sort(kernel, found, indices, tile.rows, tiles, sizes)._replace(scratch=scratch, then=product)


def _with_table(kernel: Kernel, sizes: Assumptions, rows: Size, tiles: Size, indices: int) -> Body:
    """With the members that `fw::Table` needs."""
    body = Body(kernel, Lanes(0), sizes)
    body.out.line(f"static constexpr int indices = {indices};")
    body.out.line(f"FW_INLINE int* scratch() const {{ return (int*)p[{len(kernel.buffers)}]; }}")
    body.getter("rows", rows)
    body.getter("tiles", tiles)
    return body


def _sort(kernel: Kernel, found: Product, indices: list[int], height: int, tiles: Size, sizes: Assumptions) -> Part:
    assert found.groups
    body = _with_table(kernel, sizes, found.m, tiles, len(indices))
    body.getter("groups", found.groups.matrices)
    body.placer("place_row", found.rows)
    with body.method("void look_up(int (&found)[indices], const Point& at)"):
        body.out.line("constexpr int V = 1;")
        with body.compute(indices, {}) as values:
            for number, index in enumerate(indices):
                body.out.line(f"found[{number}] = int({values[index]});")
    template, blocks = f"fw::sort_rows<{height}, {SORTING_THREADS}>", minimum(found.m, 1)
    made = part("grouped", template, body, blocks, SORTING_THREADS, shared_bytes=4 * found.groups.matrices)
    return made._replace(scheduler=ROW_SORT)
