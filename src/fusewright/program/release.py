"""Frees the inputs that a caller hands over as the program goes, as a backward pass must its saved tensors."""

from collections.abc import Collection, Sequence

from fusewright.ir.sizes import hint
from fusewright.program.program import Memory, Step

# Inputs are freed between stages. Each stage costs some host time, so one frees at least this many bytes, and this
# share of all.
MIN_FREED_BYTES, MIN_FREED_SHARE = 4 << 20, 1 / 32


def release_points(steps: Sequence[Step], memories: Sequence[Memory], released: Collection[int]) -> set[int]:
    """The positions of the steps after which a stage should end."""
    sizes = [hint(memory.nbytes) for memory in memories] if released else []
    enough = max(MIN_FREED_BYTES, MIN_FREED_SHARE * sum(sizes[memory] for memory in released))
    last_use = {memory: at for at, step in enumerate(steps) for memory in step.memories}
    held, waiting, points = set(released), 0, set()
    for at, step in enumerate(steps if released else ()):
        waiting += sum(sizes[memory] for memory in held.intersection(step.memories) if last_use[memory] == at)
        if waiting >= enough:
            points.add(at)
            waiting = 0
            held.update(step.written)  # the next stage takes these, and so holds them to its end too
    return points
