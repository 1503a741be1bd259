"""Checks that the tensors which a file describes lie inside their memory, before anything is run.

Sizes may be symbolic, so they are tried at the smallest and the largest of some values that the program accepts.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial

from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size, evaluate
from fusewright.program.program import CallStep, Memory, Program, Window

# The values that are tried for a symbol, as far as its range allows. Planning's ranges start after a power of two.
TRIED = sorted({0, *(2**power + more for power in range(14) for more in (0, 1))})
MAX_COMBINATIONS = 4096
ALIGNMENT = 16

Ranges = Mapping[Expr, tuple[int, int | None]]
Value = Callable[[Size], int]


def fault(program: Program, given: Mapping[int, Memory], ranges: Ranges, conditions: Sequence[Size]) -> str | None:
    """What lies outside its memory, if anything does. `given` describes the memories that exist before a call."""
    from_data = [symbol for stage in program.stages for symbol in stage.binds]
    for values in _samples(ranges, conditions):
        # A size that depends on data has no known range, so only what is wrong at every value counts.
        first, *others = (
            _faults(program, given, cache(partial(evaluate, values=values | dict.fromkeys(from_data, guess))))
            for guess in (TRIED[1:] if from_data else [0])
        )
        found = dict(first)
        for other in others:
            found = found and {what: found[what] for what, _ in other if what in found}
        for what, why in found.items():
            return f"{what} {why}"
    return None


def _samples(ranges: Ranges, conditions: Sequence[Size]) -> list[dict[Expr, int]]:
    ladders = [
        sorted({low, *(x for x in TRIED if low <= x <= (high or x)), high or low}) for low, high in ranges.values()
    ]
    samples: list[dict[Expr, int]] = []
    for step in 1, -1:
        tried = itertools.islice(itertools.product(*(ladder[::step] for ladder in ladders)), MAX_COMBINATIONS)
        points = (dict(zip(ranges, values, strict=True)) for values in tried)
        samples += itertools.islice((x for x in points if all(evaluate(c, x) >= 0 for c in conditions)), 1)
    return samples if ranges else samples[:1]


def _faults(program: Program, given: Mapping[int, Memory], value: Value) -> Iterator[tuple[str, str]]:
    @cache
    def reach(layout: Layout) -> tuple[int, int]:
        """The first element, and the one after the last. Both are 0 if there is none."""
        sizes, strides, offset = [*map(value, layout.sizes)], [*map(value, layout.strides)], value(layout.offset)
        if min(sizes, default=1) <= 0:
            return 0, 0
        steps = [(size - 1) * stride for size, stride in zip(sizes, strides, strict=True)]
        return offset + sum(min(step, 0) for step in steps), offset + sum(max(step, 0) for step in steps) + 1

    def outside(what: str, tensor: Memory | Window, room: int, start: int = 0) -> Iterator[tuple[str, str]]:
        first, end = (start + element * tensor.dtype.itemsize for element in reach(tensor.layout))
        if first < end and (first < 0 or end > room):
            yield what, f"reaches from byte {first} to byte {end} of a memory that has {room}"

    rooms = [reach(memory.layout)[1] * memory.dtype.itemsize for memory in program.memories]
    for number, memory in enumerate(program.memories):
        if min(map(value, (*memory.layout.sizes, *memory.layout.strides)), default=0) < 0:
            yield f"memory {number}", "has a negative size or stride"
        if (tensor := given.get(number)) and tensor.device != memory.device:
            yield f"memory {number}", f"is on {memory.device}, and stands for a tensor on {tensor.device}"
        elif tensor:
            yield from outside(f"memory {number}", memory, reach(tensor.layout)[1] * tensor.dtype.itemsize)
    for number, window in enumerate(program.returned):
        yield from outside(f"output {number}", window, rooms[window.memory])
    for stage in program.stages:
        for number, offset in stage.offsets.items():
            memory, what = program.memories[number], f"memory {number}, in its arena,"
            yield from outside(what, memory, value(stage.arenas[memory.device]), value(offset))
            if value(offset) % ALIGNMENT:
                yield what, f"starts at byte {value(offset)}, which is not a multiple of {ALIGNMENT}"
        for step in stage.steps:
            for window in step.operands if isinstance(step, CallStep) else ():
                yield from outside(f"an operand in memory {window.memory}", window, rooms[window.memory])
