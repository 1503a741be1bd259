"""Attention whose keys are split among blocks that leave their sums in scratch, for another launch to combine."""

from collections.abc import Sequence

from fusewright.devices.cuda.writing.parts import Part
from fusewright.fusion.attention import AttentionKernel
from fusewright.ir.sizes import Size, minimum

COMBINE_THREADS = 128


def with_combination(parts: Sequence[Part], attention: AttentionKernel, splits: Size) -> Part:
    """The parts in turn, and then the launch that combines the last one's splits. With one split it has no blocks."""
    rows = attention.rows * minimum(splits - 1, 1)
    parts = [part._replace(scratch=4 * rows * splits * (attention.width + 2) + 4) for part in parts]
    template = f"fw::attention_combine<{COMBINE_THREADS}>"
    chain = parts[-1]._replace(template=template, blocks=rows, threads=COMBINE_THREADS, shared_bytes=0)
    for part in reversed(parts):
        chain = part._replace(then=chain)
    return chain
