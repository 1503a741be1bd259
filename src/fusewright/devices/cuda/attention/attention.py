"""Attention: with the warps spread over the keys for few queries, or else tiled."""

from math import gcd
from typing import NamedTuple

import torch

from fusewright.devices.cuda.attention import flash
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import ACCESS_BYTES, Lanes, is_wide
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.devices.render import C_TYPES, literal
from fusewright.fusion.kernel import Kernel, Op
from fusewright.fusion.scheduler import Assumptions, Refusal
from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, product, provably_le

BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)
TILE_KEYS, TILE_ROWS, TILE_COLUMNS = 16, 16, 64
MAX_HEAD_SIZE = 256
# Every 16 queries read the keys and values again. With more, the tiled template wins unless that is little in all.
MAX_QUERIES, MAX_BYTES_READ = 16, 8 << 20
# By the bytes of an element: for heads up to these sizes, the tiled template beats the library up to so many
# multiplications.
TILED_WINS = {2: ((64, 1 << 29), (128, 1 << 28)), 4: ((64, None),)}
# The partial results of a block's warps, which must leave shared memory for the next kernel.
MAX_PARTIAL_BYTES = 32 << 10
MAX_WARPS = 8
# Keys are split until each multiprocessor has this many warps.
WANTED_WARPS = 7
# Lengths are rounded up to one of these, so that a growing cache rarely compiles.
KEY_COUNTS = (32, 128, 1024, 1 << 40)
# A warp that holds this many bytes for each key fits 128 registers, and so many such warps fit a multiprocessor.
LIGHT_KEY_BYTES, LIGHT_WARPS, OTHER_WARPS = 512, 16, 12
# Large clusters leave some multiprocessors with two blocks and others with none. From this many bytes on, that costs
# more than a second launch; later under a mask, which may hide most. A split aims at this many warps for each.
MIN_SPLIT_BYTES, MIN_MASKED_SPLIT_BYTES, SPLIT_WARPS = 4 << 20, 16 << 20, 8
# The tiled template halves its tiles unless each multiprocessor gets this many, and splits only so many keys.
BLOCKS_FOR_LARGE_TILES, MIN_KEYS_TO_SPLIT = 2, 1024
COMBINE_THREADS = 128


def attends(attention: Node, sizes: Assumptions) -> Refusal | None:
    q, k, v = (Value(*arg) for arg in attention.args[:3])
    for x in (q, k, v):
        size = x.sizes[-1]
        if not (isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE and size % 8 == 0 and x.strides[-1] == 1):
            return Refusal(f"its heads are not contiguous, or their size is no multiple of 8 up to {MAX_HEAD_SIZE}")
    if compute_type(q.dtype) != torch.float32:
        return Refusal("it is in float64")
    head = max(hint(x.sizes[-1]) for x in (k, v))
    terms = product(q.sizes[:-1]) * k.sizes[-2] * (k.sizes[-1] + v.sizes[-1])
    wins = TILED_WINS[q.dtype.itemsize]
    if any(head <= largest and (most is None or sizes.at_most(terms, most)) for largest, most in wins):
        return None
    passes = ceil_div(q.sizes[GROUP] * q.sizes[QUERY], TILE_ROWS)
    little = q.dtype.itemsize == 2 and provably_le(passes * (k.numel + v.numel) * 2, MAX_BYTES_READ)
    if little or sizes.at_most(q.sizes[QUERY], MAX_QUERIES):
        return None
    return Refusal("with this many queries and keys the vendor's library is faster")


class Plan(NamedTuple):
    """The arguments of the template."""

    rows: int
    warps: int
    blocks: int
    tiles: int
    loops: bool
    split: bool = False


def attention(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if not kernel.find("attention"):
        return Refusal("the kernel is not attention")
    return _spread(kernel, sizes, card) if _has_few_queries(kernel, sizes) else _tiled(kernel, sizes, card)


def _has_few_queries(kernel: Kernel, sizes: Assumptions) -> bool:
    query, key, value = (kernel.ops[arg] for arg in kernel.ops[kernel.find("attention")[0]].args[:3])
    runs = ((query, DEPTH), (key, DEPTH), (value, WIDTH))
    if any(load.attr.place.strides[axis] != 1 or kernel.extents[axis] % 8 for load, axis in runs):
        return False
    batch, heads, group, queries = kernel.outer[:WIDTH]
    read = batch * heads * ceil_div(group * queries, TILE_ROWS) * kernel.extents[KEY] * _key_bytes(kernel)
    return sizes.at_most(queries, MAX_QUERIES) or (query.dtype.itemsize == 2 and sizes.at_most(read, MAX_BYTES_READ))


def _tiled(kernel: Kernel, sizes: Assumptions, card: Card) -> Part:
    op, keys = kernel.ops[kernel.find("attention")[0]], kernel.extents[KEY]
    head = flash.Head(hint(kernel.extents[DEPTH]), hint(kernel.extents[WIDTH]), op.dtype.itemsize)
    heads, rows = product(kernel.outer[:GROUP]), product(kernel.outer[GROUP:WIDTH])
    tiling = _tiling(head, heads, rows, sizes, card)
    tiles = ceil_div(rows, tiling.rows)
    splits = tiling.splits(head, heads * tiles, keys, card)
    is_split = not sizes.at_most(splits, 1) and sizes.at_most(MIN_KEYS_TO_SPLIT, keys)
    blocks = heads * tiles * (splits if is_split else 1)

    body = _functor(kernel, sizes, tiles, splits if is_split else 1)
    lanes = _mask_lanes(kernel, kernel.ops[op.args[3]], tiling.keys // 4, sizes) if len(op.args) > 3 else 1
    body.out.line(f"\nstatic constexpr int query_axis = {QUERY}, mask_lanes = {lanes};")
    body.out.line(f"static constexpr bool latent = false, positive = {str(op.attr[0] > 0).lower()};")
    body.getter("queries", kernel.outer[QUERY])
    body.getter("blocks", blocks)
    template = f"fw::attention_tiled<{', '.join(map(str, tiling))}, {str(is_split).lower()}>"
    first = part("attention_tiled", template, body, blocks, tiling.threads, shared_bytes=tiling.shared_bytes(head))
    return _combined(first, kernel, splits) if is_split else first


def _combined(first: Part, kernel: Kernel, splits: Size) -> Part:
    """With a second launch that sums the splits."""
    rows = product(kernel.outer[:WIDTH])
    first = first._replace(scratch=4 * rows * splits * (kernel.extents[WIDTH] + 2))
    template = f"fw::attention_combine<{COMBINE_THREADS}>"
    return first._replace(then=first._replace(template=template, blocks=rows, threads=COMBINE_THREADS, shared_bytes=0))


def _tiling(head: flash.Head, heads: Size, rows: Size, sizes: Assumptions, card: Card) -> flash.Tiling:
    few, many = flash.tilings(head, card)
    if sizes.at_most(rows, few.rows):
        return few
    fills = sizes.at_most(BLOCKS_FOR_LARGE_TILES * card.multiprocessors, heads * ceil_div(rows, many.rows))
    return many if fills and not sizes.at_most(rows, many.rows // 2) else many._replace(sets=1)


def _mask_lanes(kernel: Kernel, mask: Op, run: int, sizes: Assumptions) -> int:
    """Few widths are tried, because a length that changes would compile each of them."""
    for width in (gcd(run, ACCESS_BYTES // mask.dtype.itemsize), 4):
        if sizes.divides(width, kernel.extents[KEY]) and is_wide(kernel, mask, Lanes(KEY, width), sizes):
            return width
    return 1


def _spread(kernel: Kernel, sizes: Assumptions, card: Card) -> Part:
    plan = _plan(kernel, sizes, card)
    heads, tiles = product(kernel.outer[:GROUP]), ceil_div(kernel.outer[GROUP] * kernel.outer[QUERY], plan.rows)
    warps = maximum(heads * tiles * plan.warps, 1)
    splits = maximum(SPLIT_WARPS * card.multiprocessors // warps, 1) if plan.split else 1
    body = _functor(kernel, sizes, tiles, splits)
    body.placer("place_block", (BATCH, HEAD, GROUP), (*kernel.outer[:GROUP], tiles))
    template = f"fw::attention<{', '.join(str(argument).lower() for argument in plan)}>"
    # A loop carries its results besides. In the largest cluster a few spills cost less than a second wave.
    carried = 2 if plan.loops and (plan.rows > 8 or plan.blocks < 16) else 1
    light = _key_bytes(kernel) * plan.tiles * carried <= LIGHT_KEY_BYTES
    shape = {"cluster": plan.blocks, "blocks_per_multiprocessor": LIGHT_WARPS // plan.warps if light else 1}
    first = part(
        "attention", template, body, heads * tiles * plan.blocks * splits, 32 * plan.warps, brief=True, **shape
    )
    return _combined(first, kernel, splits) if plan.split else first


def _key_bytes(kernel: Kernel) -> int:
    """Of one key and its value. `attends` has seen to it that their sizes are constants."""
    return hint(kernel.extents[WIDTH] + kernel.extents[DEPTH]) * kernel.ops[kernel.stores[0]].dtype.itemsize


def _plan(kernel: Kernel, sizes: Assumptions, card: Card) -> Plan:
    batch, heads, group, queries = kernel.outer[:WIDTH]
    width, depth = hint(kernel.extents[WIDTH]), hint(kernel.extents[DEPTH])
    keys = sizes.bucket(kernel.extents[KEY], KEY_COUNTS)
    itemsize = kernel.ops[kernel.stores[0]].dtype.itemsize
    # Sixteen queries fill a lane's registers twice as fast as eight.
    rows = sizes.bucket(group * queries, (1, 2, 4, 8, 16) if itemsize == 2 and max(width, depth) <= 128 else (2, 4, 8))
    clusters = batch * heads * ceil_div(group * queries, rows)
    columns = -(-width // TILE_COLUMNS) * TILE_COLUMNS

    def wants_more(parts: int) -> bool:
        return parts * TILE_KEYS < keys and not sizes.at_most(WANTED_WARPS * card.multiprocessors, clusters * parts)

    teams = [1 << n for n in range(MAX_WARPS.bit_length()) if (rows * columns * 4 << n) <= MAX_PARTIAL_BYTES]
    least = MIN_MASKED_SPLIT_BYTES if kernel.ops[kernel.find("attention")[0]].args[3:] else MIN_SPLIT_BYTES
    if keys > KEY_COUNTS[-2] and sizes.at_most(least, clusters * kernel.extents[KEY] * _key_bytes(kernel)):
        if sizes.at_most(2 * clusters * teams[-1], SPLIT_WARPS * card.multiprocessors):
            return Plan(rows, teams[-1], 1, 1, loops=True, split=True)
        # The largest blocks that are all resident at once.
        room = LIGHT_WARPS if 2 * _key_bytes(kernel) <= LIGHT_KEY_BYTES else OTHER_WARPS
        fitting = (warps for warps in teams[:0:-1] if sizes.at_most(clusters, room // warps * card.multiprocessors))
        return Plan(rows, next(fitting, 1), 1, 1, loops=True)
    warps, blocks = next((warps for warps in teams[:-1] if not wants_more(warps)), teams[-1]), 1
    while blocks < card.largest_cluster and wants_more(warps * blocks):
        blocks *= 2
    loops = warps * blocks * TILE_KEYS < keys
    if loops or warps == 1 or 2 * _key_bytes(kernel) > LIGHT_KEY_BYTES:
        return Plan(rows, warps, blocks, 1, loops)
    # A second tile of small heads costs a warp little, and halves the partial results.
    return Plan(rows, warps, blocks // 2, 2, False) if blocks > 1 else Plan(rows, warps // 2, 1, 2, False)


def _functor(kernel: Kernel, sizes: Assumptions, tiles: Size, splits: Size) -> Body:
    op, result = kernel.ops[kernel.find("attention")[0]], kernel.ops[kernel.stores[0]]
    (query, key, value, *mask), (scale, causal) = (kernel.ops[arg] for arg in op.args), op.attr
    body, element = Body(kernel, Lanes(DEPTH), sizes), C_TYPES[op.dtype]
    runs = ((query, DEPTH), (key, DEPTH), (value, WIDTH))
    aligned = all(
        is_wide(kernel, load, Lanes(axis, 8), sizes) and kernel.extents[axis] * op.dtype.itemsize % ACCESS_BYTES == 0
        for load, axis in runs
    )
    flags = {"aligned": aligned, "masked": bool(mask), "causal": causal}
    body.out.line(f"using Element = {element};\nusing Mask = {C_TYPES[mask[0].dtype] if mask else 'bool'};")
    body.out.line(f"static constexpr int depth = {kernel.extents[DEPTH]}, width = {kernel.extents[WIDTH]};")
    body.out.line(f"static constexpr bool {', '.join(f'{name} = {str(on).lower()}' for name, on in flags.items())};")
    body.out.line(f"static FW_INLINE float scale() {{ return {literal(repr(scale), torch.float32)}; }}")
    body.getter("rows", kernel.outer[GROUP] * kernel.outer[QUERY])
    body.getter("keys", kernel.extents[KEY])
    body.getter("tiles", tiles)
    body.getter("splits", splits)
    body.out.line(f"FW_INLINE float* scratch() const {{ return (float*)p[{len(kernel.buffers)}]; }}")
    body.placer("place_head", (BATCH, HEAD))
    body.placer("place_row", (GROUP, QUERY))
    with body.method("auto result(const Point& at)"):
        body.out.line(f"return {body.pointer(result, {}, False)};")
    with body.method("auto query(Point at, Index column = 0)"):
        body.out.line(f"at.c[{DEPTH}] = column;\nreturn {body.pointer(query, {}, False)};")
    for name, access, axis in zip(("key", "value", "mask"), (key, value, *mask), (DEPTH, WIDTH, DEPTH), strict=False):
        with body.method(f"auto {name}(Point at, Index key, Index column = 0)"):
            body.out.line(f"at.c[{KEY}] += key, at.c[{axis}] = column;\nreturn {body.pointer(access, {}, False)};")
    return body
