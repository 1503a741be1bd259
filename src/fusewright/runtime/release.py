"""Frees the inputs that a caller hands over as the program goes, as a backward pass must its saved tensors."""

from collections import Counter
from collections.abc import Collection, Sequence

from fusewright.ir.sizes import hint
from fusewright.runtime.program import Memory, Step

# Inputs are freed between stages. Each stage costs some host time, so one frees at least this many bytes, and this
# share of all.
MIN_FREED_BYTES, MIN_FREED_SHARE = 4 << 20, 1 / 32


def release_points(steps: Sequence[Step], memories: Sequence[Memory], released: Collection[int]) -> set[int]:
    """The positions of the steps after which a stage should end."""
    last_use = {memory: at for at, step in enumerate(steps) for memory in step.memories if memory in released}
    dying = Counter[int]()
    for memory, at in last_use.items():
        dying[at] += hint(memories[memory].nbytes)
    enough, waiting, points = max(MIN_FREED_BYTES, MIN_FREED_SHARE * dying.total()), 0, set()
    for at in sorted(dying):
        waiting += dying[at]
        if waiting >= enough:
            points.add(at)
            waiting = 0
    return points
