"""Attention for few queries, with the warps spread over the keys."""

from typing import NamedTuple

from fusewright.devices.cuda.attention.functor import Functor
from fusewright.devices.cuda.attention.splits import with_combination
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.attention import AttentionKernel
from fusewright.ir.attention import GROUP, KEY
from fusewright.ir.sizes import Size, ceil_div, maximum, minimum
from fusewright.plan.assumptions import Assumptions

TILE_KEYS, TILE_ROWS, TILE_COLUMNS = 16, 16, 64
# The partial results of a block's warps, which must leave shared memory for the next kernel.
MAX_PARTIAL_BYTES = 32 << 10
MAX_WARPS, MAX_SPLITS = 8, 64
# Keys are split until each multiprocessor has this many warps.
WANTED_WARPS = 7
# Lengths are rounded up to one of these, so that a growing cache rarely compiles.
KEY_COUNTS = (32, 128, 1024, 1 << 40)
# A warp that holds this many bytes for each key fits 128 registers, and so many such warps fit a multiprocessor.
LIGHT_KEY_BYTES, LIGHT_WARPS, OTHER_WARPS = 512, 16, 12
# Large clusters leave some multiprocessors with two blocks and others with none. From this many bytes on, that costs
# more than a second launch; later where most keys may be hidden. A split aims at this many warps for each.
MIN_SPLIT_BYTES, MIN_MASKED_SPLIT_BYTES, SPLIT_WARPS = 4 << 20, 16 << 20, 8
# The sequences of a paged cache differ in length, and a long one must not be left to fewer warps than this.
MIN_PAGED_WARPS = 4
# Most of a paged cache's sequences are short, and then a larger cluster only takes longer to start and to sum.
MAX_PAGED_CLUSTER = 8
# A table with room for this many keys is taken for a sign of long sequences. Any other gets clusters.
LONG_TABLE = 16384


class Spread(NamedTuple):
    """The arguments of the template."""

    rows: int
    warps: int
    blocks: int
    tiles: int
    loops: bool
    split: bool = False

    def shared_bytes(self, width: int) -> int:
        """The size of its `Partials`."""
        parts, quads = self.warps * self.blocks, 16 * -(-width // TILE_COLUMNS) // self.blocks
        return 16 * parts * (self.rows * quads + 1) + 8 * self.rows * parts + 16


def key_bytes(attention: AttentionKernel) -> int:
    """Of one key and its value."""
    return (attention.depth + attention.width) * attention.itemsize


def spread(attention: AttentionKernel, sizes: Assumptions, card: Card) -> Part:
    head_axes, row_axes = attention.head_and_row_axes(by_token=True)
    heads, rows = attention.count(head_axes), attention.count(row_axes)
    shape = choose_shape(attention, heads, rows, sizes, card)
    tiles = ceil_div(rows, shape.rows)
    warps = maximum(heads * tiles * shape.warps, 1)
    splits = maximum(minimum(SPLIT_WARPS * card.multiprocessors // warps, MAX_SPLITS), 1) if shape.split else 1
    body = Functor(attention, sizes, result_lanes=4, by_token=True)
    body.getter("tiles", tiles)
    body.getter("splits", splits)
    body.placer("place_block", (*head_axes, GROUP), (*(attention.kernel.extents[axis] for axis in head_axes), tiles))
    template = f"fw::attention<{', '.join(str(argument).lower() for argument in shape)}>"
    # A loop carries its results besides. In the largest cluster a few spills cost less than a second wave.
    carried = 2 if shape.loops and (shape.rows > 8 or shape.blocks < 16) else 1
    light = key_bytes(attention) * shape.tiles * carried <= LIGHT_KEY_BYTES
    first = part(
        "attention",
        template,
        body,
        heads * tiles * shape.blocks * splits,
        32 * shape.warps,
        cluster=shape.blocks,
        shared_bytes=shape.shared_bytes(attention.width),
        blocks_per_multiprocessor=LIGHT_WARPS // shape.warps if light else 1,
        brief=True,
    )
    return with_combination([first], attention, splits, sizes, card, by_token=True) if shape.split else first


def choose_shape(attention: AttentionKernel, heads: Size, all_rows: Size, sizes: Assumptions, card: Card) -> Spread:
    attending, length, size = attention.attending, attention.kernel.extents[KEY], key_bytes(attention)
    if attending.paging and attending.reach is not None:
        length = minimum(length, attending.reach + TILE_KEYS - 1)  # a window may begin anywhere in a tile
    keys = sizes.bucket(length, KEY_COUNTS)
    # Sixteen queries fill a lane's registers twice as fast as eight.
    is_small = attention.itemsize == 2 and max(attention.width, attention.depth) <= 128
    rows = sizes.bucket(all_rows, (1, 2, 4, 8, 16) if is_small else (2, 4, 8))
    clusters = heads * ceil_div(all_rows, rows)
    columns = -(-attention.width // TILE_COLUMNS) * TILE_COLUMNS
    largest = min(card.largest_cluster, MAX_PAGED_CLUSTER) if attending.paging else card.largest_cluster

    def wants_more(parts: int) -> bool:
        return parts * TILE_KEYS < keys and not sizes.at_most(WANTED_WARPS * card.multiprocessors, clusters * parts)

    teams = [1 << n for n in range(MAX_WARPS.bit_length()) if (rows * columns * 4 << n) <= MAX_PARTIAL_BYTES]
    least = MIN_MASKED_SPLIT_BYTES if attending.mask is not None or attending.paging else MIN_SPLIT_BYTES
    if keys > KEY_COUNTS[-2] and sizes.at_most(least, clusters * length * size):
        may_be_long = not attending.paging or sizes.at_most(LONG_TABLE, length)
        if may_be_long and sizes.at_most(2 * clusters * teams[-1], SPLIT_WARPS * card.multiprocessors):
            return Spread(rows, teams[-1], 1, 1, loops=True, split=True)
        if not (attending.paging and wants_more(teams[-1])):
            # The largest blocks that are all resident at once.
            room = LIGHT_WARPS if 2 * size <= LIGHT_KEY_BYTES else OTHER_WARPS
            fitting = (warps for warps in teams[:0:-1] if sizes.at_most(clusters, room // warps * card.multiprocessors))
            return Spread(rows, max(next(fitting, 1), MIN_PAGED_WARPS * bool(attending.paging)), 1, 1, loops=True)
    warps, blocks = next((warps for warps in teams[:-1] if not wants_more(warps)), teams[-1]), 1
    while blocks < largest and wants_more(warps * blocks):
        blocks *= 2
    loops = warps * blocks * TILE_KEYS < keys
    if loops or warps == 1 or 2 * size > LIGHT_KEY_BYTES:
        return Spread(rows, warps, blocks, 1, loops)
    # A second tile of small heads costs a warp little, and halves the partial results.
    return Spread(rows, warps, blocks // 2, 2, False) if blocks > 1 else Spread(rows, warps // 2, 1, 2, False)
