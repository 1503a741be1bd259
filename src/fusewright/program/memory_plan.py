"""Gives buffers their memory: another buffer's, where a kernel can work in place, or a stretch of an arena."""

from collections.abc import Iterator, Mapping

from fusewright.fusion.kernel import Kernel
from fusewright.ir.sizes import Size, ceil_div, hint, maximum, provably_le

# What cudaMalloc gives, and so what vendor libraries are tuned for.
ARENA_ALIGNMENT = 256


def in_place_pairs(kernel: Kernel) -> Iterator[tuple[int, int]]:
    """(stored buffer, loaded buffer) that may be one memory: every point loads just the element that it stores."""
    if kernel.is_attention:
        return
    loads: dict[int, set[object]] = {}
    for position in kernel.find("load"):
        access = kernel.ops[position].attr
        loads.setdefault(access.buffer, set()).add((access.place, access.steps))
    for position in kernel.find("store"):
        access = kernel.ops[position].attr
        if not access.steps and 0 not in access.place.strides:
            for buffer, places in loads.items():
                if (
                    places == {(access.place, ())}
                    and kernel.buffers[buffer].dtype == kernel.buffers[access.buffer].dtype
                ):
                    yield access.buffer, buffer


def plan_arena(sizes: Mapping[int, Size], lives: Mapping[int, tuple[int, int]]) -> tuple[dict[int, Size], Size]:
    """Offsets and the total, in bytes, for memories that live from their first step to their last."""
    padded = {memory: ceil_div(size, ARENA_ALIGNMENT) * ARENA_ALIGNMENT for memory, size in sizes.items()}
    backward = {memory: (-lives[memory][1], -lives[memory][0]) for memory in sizes}
    return min(_first_fit(padded, lives), _first_fit(padded, backward), key=lambda plan: hint(plan[1]))


def _first_fit(sizes: Mapping[int, Size], lives: Mapping[int, tuple[int, int]]) -> tuple[dict[int, Size], Size]:
    """A gap is used only if it is provably large enough, so the plan holds for all sizes."""
    offsets: dict[int, Size] = {}
    ends: dict[Size, None] = {}
    live: list[int] = []  # by offset
    for memory in sorted(sizes, key=lambda memory: (lives[memory][0], -lives[memory][1])):
        live = [other for other in live if lives[other][1] >= lives[memory][0]]
        start: Size = 0
        position = 0
        while position < len(live) and not provably_le(start + sizes[memory], offsets[live[position]]):
            start = offsets[live[position]] + sizes[live[position]]
            position += 1
        live.insert(position, memory)
        offsets[memory] = start
        ends[start + sizes[memory]] = None
    total: Size = 0
    for end in sorted(ends, key=hint, reverse=True):
        total = maximum(total, end)
    return offsets, total
