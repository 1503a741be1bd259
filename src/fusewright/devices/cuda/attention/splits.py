"""Attention whose keys are split among blocks that leave their sums in scratch, for another launch to combine."""

from collections.abc import Sequence

from fusewright.devices.cuda.attention.functor import Functor
from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.writing.parts import Part, part
from fusewright.fusion.attention import AttentionKernel
from fusewright.ir.sizes import Size, ceil_div, minimum
from fusewright.plan.assumptions import Assumptions

WARPS = 8
# The warps of a block share a row if that leaves a multiprocessor at most this many blocks.
MAX_SHARING_BLOCKS = 2


def with_combination(
    parts: Sequence[Part],
    attention: AttentionKernel,
    splits: Size,
    sizes: Assumptions,
    card: Card,
    by_token: bool = False,
) -> Part:
    """The parts in turn, and then the launch that combines the last one's splits. With one split it has no blocks."""
    rows = attention.rows * minimum(splits - 1, 1)
    sharing = WARPS if sizes.at_most(rows, MAX_SHARING_BLOCKS * card.multiprocessors) else 1
    body = Functor(attention, sizes, by_token=by_token)
    for name, size in ("splits", splits), ("sharing", sharing), ("all_rows", rows):
        body.getter(name, size)
    template, row_bytes = f"fw::attention_combine<{WARPS}>", 4 * (attention.width + 2)
    blocks = ceil_div(rows * sharing, WARPS)
    chain = part(parts[-1].scheduler, template, body, blocks, 32 * WARPS, shared_bytes=WARPS * row_bytes)
    chain = chain._replace(brief=parts[-1].brief, scratch=rows * splits * row_bytes + 4)
    for earlier in reversed(parts):
        chain = earlier._replace(scratch=chain.scratch, then=chain)
    return chain
