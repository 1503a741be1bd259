"""Attention for few queries, split over the keys within one launch."""

from typing import NamedTuple

import torch

from fusewright.devices.cuda.body import Body
from fusewright.devices.cuda.card import Card
from fusewright.devices.cuda.lanes import Lanes, is_wide
from fusewright.devices.cuda.parts import Part, part
from fusewright.devices.render import C_TYPES, literal
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Assumptions, Refusal
from fusewright.ir.build import Value
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import ceil_div, hint, product, provably_le

BATCH, HEAD, GROUP, QUERY, WIDTH, KEY, DEPTH = range(7)
TILE_KEYS, TILE_ROWS, TILE_COLUMNS = 16, 16, 64
MAX_HEAD_SIZE = 256
# Every 16 queries read the keys and values again. With more, the library's kernels win unless that is little in all.
MAX_QUERIES, MAX_BYTES_READ = 16, 8 << 20
# The partial results of a block's warps, which must leave shared memory for the next kernel.
MAX_PARTIAL_BYTES = 32 << 10
MAX_WARPS = 8
# Keys are split until each multiprocessor has this many warps.
WANTED_WARPS = 7
# Lengths are rounded up to one of these, so that a growing cache rarely compiles.
KEY_COUNTS = (32, 128, 1024, 1 << 40)
# A warp that holds this many bytes for each key fits 128 registers, and so many such warps fit a multiprocessor.
LIGHT_KEY_BYTES, LIGHT_WARPS = 512, 16


def attends(q: Value, k: Value, v: Value) -> bool:
    for x in (q, k, v):
        size = x.sizes[-1]
        if not (isinstance(size, int) and 0 < size <= MAX_HEAD_SIZE and size % 8 == 0 and x.strides[-1] == 1):
            return False
    if compute_type(q.dtype) != torch.float32:
        return False
    passes = ceil_div(q.sizes[GROUP] * q.sizes[QUERY], TILE_ROWS)
    little = q.dtype.itemsize == 2 and provably_le(passes * (k.numel + v.numel) * 2, MAX_BYTES_READ)
    return little or provably_le(q.sizes[QUERY], MAX_QUERIES)


class Plan(NamedTuple):
    """The arguments of the template."""

    rows: int
    warps: int
    blocks: int
    tiles: int
    loops: bool


def attention(kernel: Kernel, sizes: Assumptions, card: Card) -> Part | Refusal:
    if not kernel.find("attention"):
        return Refusal("the kernel is not attention")
    plan = _plan(kernel, sizes, card)
    clusters = (*kernel.outer[:GROUP], ceil_div(kernel.outer[GROUP] * kernel.outer[QUERY], plan.rows))
    body = _functor(kernel, sizes)
    body.placer("place_block", (BATCH, HEAD, GROUP), clusters)
    template = f"fw::attention<{', '.join(str(argument).lower() for argument in plan)}>"
    # A loop carries its results besides. In the largest cluster a few spills cost less than a second wave.
    carried = 2 if plan.loops and (plan.rows > 8 or plan.blocks < 16) else 1
    light = _key_bytes(kernel) * plan.tiles * carried <= LIGHT_KEY_BYTES
    blocks, resident = product(clusters) * plan.blocks, LIGHT_WARPS // plan.warps if light else 1
    return part(
        "attention", template, body, blocks, 32 * plan.warps, cluster=plan.blocks, blocks_per_multiprocessor=resident
    )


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

    warps, blocks = 1, 1
    while warps < MAX_WARPS and 2 * warps * rows * columns * 4 <= MAX_PARTIAL_BYTES and wants_more(warps):
        warps *= 2
    while blocks < card.largest_cluster and wants_more(warps * blocks):
        blocks *= 2
    loops = warps * blocks * TILE_KEYS < keys
    if loops or warps == 1 or 2 * _key_bytes(kernel) > LIGHT_KEY_BYTES:
        return Plan(rows, warps, blocks, 1, loops)
    # A second tile of small heads costs a warp little, and halves the partial results.
    return Plan(rows, warps, blocks // 2, 2, False) if blocks > 1 else Plan(rows, warps // 2, 1, 2, False)


def _functor(kernel: Kernel, sizes: Assumptions) -> Body:
    op, result = kernel.ops[kernel.find("attention")[0]], kernel.ops[kernel.stores[0]]
    (query, key, value, *mask), (scale, causal) = (kernel.ops[arg] for arg in op.args), op.attr
    body, element = Body(kernel, Lanes(DEPTH), sizes), C_TYPES[op.dtype]
    runs = ((query, DEPTH), (key, DEPTH), (value, WIDTH))
    aligned = all(is_wide(kernel, load, Lanes(axis, 8), sizes) for load, axis in runs)
    flags = {"aligned": aligned, "masked": bool(mask), "causal": causal}
    body.out.line(f"using Element = {element};\nusing Mask = {C_TYPES[mask[0].dtype] if mask else 'bool'};")
    body.out.line(f"static constexpr int depth = {kernel.extents[DEPTH]}, width = {kernel.extents[WIDTH]};")
    body.out.line(f"static constexpr bool {', '.join(f'{name} = {str(on).lower()}' for name, on in flags.items())};")
    body.out.line(f"static FW_INLINE float scale() {{ return {literal(repr(scale), torch.float32)}; }}")
    body.getter("rows", kernel.outer[GROUP] * kernel.outer[QUERY])
    body.getter("keys", kernel.extents[KEY])
    body.placer("place_row", (GROUP, QUERY))
    for name, access in ("query", query), ("result", result):
        with body.method(f"auto {name}(const Point& at)"):
            body.out.line(f"return {body.pointer(access, {}, False)};")
    for name, access in zip(("key", "value", "mask"), (key, value, *mask), strict=False):
        with body.method(f"auto {name}(Point at, Index key)"):
            body.out.line(f"at.c[{KEY}] += key;\nreturn {body.pointer(access, {}, False)};")
    return body
