"""Piecewise CUDA graphs: the stages between the ops of `split_at`, recorded once for each of `capture_sizes`.

A piece is a stage that provably treats each token alone. Whatever a piece shares with another stage lies in one fixed
block of memory, sized for the most tokens, of which every size uses a prefix. The other stages run at the true sizes.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from fusewright import compat
from fusewright.counters import counters
from fusewright.devices.protocol import Graphs
from fusewright.ir.sizes import Expr, evaluate, evaluator, hint
from fusewright.runtime import kernel_cache
from fusewright.runtime.memory_plan import plan_arena
from fusewright.runtime.program import CallStep, Program, Stage
from fusewright.runtime.replay import SMALL_INPUT_BYTES
from fusewright.runtime.stage import StageRunner
from fusewright.runtime.stage_script import Bound
from fusewright.runtime.tokenwise import is_tokenwise, row_bytes

_may_capture = False


def get_capture_piecewise() -> bool:
    """Whether a program with `split_at` may record its graphs now. At first it may not."""
    return _may_capture


def set_capture_piecewise(enable: bool) -> None:
    """Allow or forbid recording, for all threads. Graphs that exist are replayed either way."""
    global _may_capture
    if not isinstance(enable, bool):
        raise TypeError(f"enable must be True or False, not {enable!r}.")
    _may_capture = enable


@contextmanager
def capture_piecewise(enable: bool = True) -> Iterator[None]:
    """Set the flag for a block, such as a warm-up, and restore it afterwards."""
    before = get_capture_piecewise()
    set_capture_piecewise(enable)
    try:
        yield
    finally:
        set_capture_piecewise(before)


@dataclass
class _Recording:
    """The graphs of one stream, for one placement of the weights and caches."""

    addresses: list[int]
    block: torch.Tensor
    launches: dict[int, dict[int, tuple[Callable[[], None], int]]] = field(default_factory=dict)  # by size and stage
    views: dict[int, dict[int, torch.Tensor]] = field(default_factory=dict)  # by tokens and memory
    lock: threading.Lock = field(default_factory=threading.Lock)


class Piecewise:
    """Stands in for all the stages of a program, as the single one in `self.program`."""

    def __init__(
        self,
        program: Program,
        runners: Sequence[StageRunner],
        binders: Sequence[Callable[..., Bound]],
        pinned: set[int],
        capture_sizes: Sequence[int],
    ) -> None:
        self._runners, self._binders, self._memories = runners, binders, program.memories
        stages = self._stages = program.stages
        self._symbols = symbols = stages[0].symbols
        self._tokens: Expr | None = max([None, *symbols], key=lambda tokens: len(self._find_pieces(tokens)))
        self.pieces = self._find_pieces(self._tokens)
        self._sizes = [0] if self._tokens is None else [n for n in capture_sizes if n >= (self._tokens.args[1] or 0)]

        made = {memory for stage in stages for memory in stage.gives}
        takes = tuple(dict.fromkeys(memory for stage in stages for memory in stage.takes if memory not in made))
        gives = tuple(dict.fromkeys(window.memory for window in program.returned if window.memory in made))
        self._whole = replace(
            stages[0], takes=takes, gives=gives, changes=frozenset().union(*(s.changes for s in stages))
        )
        self.program = replace(program, stages=(self._whole,))

        touched = {memory for at in self.pieces for memory in (*stages[at].takes, *stages[at].gives)}
        self._rows = {memory: row_bytes(self._memories[memory], self._tokens) or 0 for memory in touched}
        small = {m for m in touched - pinned if hint(self._memories[m].nbytes) <= SMALL_INPUT_BYTES}
        self._fixed = [
            m for m in takes if m in touched and not self._rows[m] and (m not in small or m in self._whole.changes)
        ]
        self._staged = [memory for memory in takes if memory in touched and memory not in self._fixed]
        self._shared = touched - set(self._fixed)
        self._extents = evaluator(tuple((m, self._memories[m].nbytes) for m in self._shared), self._token_symbols)
        uses = {m: [at for at, s in enumerate(stages) if m in s.takes or m in s.gives] for m in (*takes, *made)}
        outlasting = {*gives, *self._whole.changes.intersection(takes)}
        self._dying = [
            [m for m in stage.takes if uses[m][-1] == at and m not in outlasting] for at, stage in enumerate(stages)
        ]
        lives = {m: (uses[m][0] * (m in made), len(stages) if m in outlasting else uses[m][-1]) for m in self._shared}
        largest = dict(self._extents(*self._sizes[-1:] * len(self._token_symbols))) if self._sizes else {}
        self._offsets, self._block_bytes = plan_arena(largest, lives)
        self._calls = [sum(isinstance(step, CallStep) for step in stage.steps) for stage in stages]
        # An input that is addressed beyond its own elements cannot be copied.
        dense = all(self._memories[memory].layout.is_dense for memory in self._shared - set(takes))
        self.is_possible = bool(self.pieces and self._sizes) and dense and pinned.isdisjoint(self._staged)
        self._recordings: dict[Graphs, _Recording] = {}

    @property
    def _token_symbols(self) -> list[Expr]:
        return [] if self._tokens is None else [self._tokens]

    def _find_pieces(self, tokens: Expr | None) -> set[int]:
        found = [at for at, stage in enumerate(self._stages) if is_tokenwise(stage, self._memories, tokens)]
        return {at for at in found if self._stages[at].steps[0].device == self._stages[found[0]].steps[0].device}

    def bind(self, *values: int) -> Bound:
        count = 0 if self._tokens is None else values[self._symbols.index(self._tokens)]
        position = bisect_left(self._sizes, count)
        padded = self._sizes[position] if position < len(self._sizes) and (count or self._tokens is None) else None
        return partial(self._run, values, count, padded)

    def _run(self, values: tuple[int, ...], count: int, padded: int | None, *inputs: torch.Tensor) -> tuple[Any, ...]:
        tensors = dict(zip(self._whole.takes, inputs, strict=True))
        first = self._runners[min(self.pieces)]
        graphs = first.device(first.stage.steps[0].device).graphs()  # type: ignore[misc]
        addresses = [tensors[memory].data_ptr() for memory in self._fixed]
        recording = self._recordings.get(graphs) if graphs else None
        if graphs and recording and recording.addresses == addresses:
            if padded is not None:
                with recording.lock, compat.without_autograd():
                    return self._replay(graphs, recording, values, count, padded, tensors)
        elif graphs and _may_capture:
            results = self._run_plainly(values, dict(tensors))  # this sets libraries up, which a recording cannot
            with compat.without_autograd():
                self._recordings[graphs] = self._record(graphs, addresses, values, tensors)
            return results
        return self._run_plainly(values, tensors)

    def _run_plainly(self, values: tuple[int, ...], tensors: dict[int, torch.Tensor]) -> tuple[Any, ...]:
        for stage, bind, dying in zip(self._stages, self._binders, self._dying, strict=True):
            tensors.update(zip(stage.gives, bind(*values)(*map(tensors.__getitem__, stage.takes)), strict=True))
            for memory in dying:
                del tensors[memory]
        return tuple(tensors[memory] for memory in self._whole.gives)

    def _replay(
        self,
        graphs: Graphs,
        recording: _Recording,
        values: tuple[int, ...],
        count: int,
        padded: int,
        tensors: dict[int, torch.Tensor],
    ) -> tuple[Any, ...]:
        views, launches = self._views(recording, count), recording.launches[padded]
        nbytes, given = dict(self._extents(*[count] * len(self._token_symbols))), dict(tensors)

        def put(memory: int, tensor: torch.Tensor) -> None:
            graphs.copy(views[memory].data_ptr(), tensor.data_ptr(), nbytes[memory])
            if padded > count and (row := self._rows[memory]) and not tensor.is_floating_point():
                # The padding repeats the last token, so that its indices are in range.
                start = views[memory].data_ptr() - recording.block.data_ptr() + (count - 1) * row
                last = compat.reinterpret(recording.block, (padded - count, row), (0, 1), start)
                compat.reinterpret(recording.block, (padded - count, row), (row, 1), start + row).copy_(last)

        for memory in self._staged:
            put(memory, given[memory])
        tensors |= views
        for at, stage in enumerate(self._stages):
            if at in launches:
                with graphs.lock:
                    launches[at][0]()
                counters.kernel_launches += launches[at][1]
                counters.fallback_calls += self._calls[at]
                continue
            results = self._binders[at](*values)(*map(tensors.__getitem__, stage.takes))
            for memory, result in zip(stage.gives, results, strict=True):
                if memory in views:
                    put(memory, result)
                else:
                    tensors[memory] = result
        for memory in self._whole.changes.intersection(self._staged):
            graphs.copy(given[memory].data_ptr(), views[memory].data_ptr(), nbytes[memory])
        return tuple(tensors[m].clone() if m in views else tensors[m] for m in self._whole.gives)

    def _views(self, recording: _Recording, count: int) -> dict[int, torch.Tensor]:
        if count not in recording.views:
            known, views = dict.fromkeys(self._token_symbols, count), {}
            for memory, offset in self._offsets.items():
                (sizes, strides, _), dtype, _ = self._memories[memory]
                shape = ([evaluate(size, known) for size in part] for part in (sizes, strides))
                views[memory] = compat.reinterpret(
                    recording.block.view(dtype), *map(tuple, shape), hint(offset) // dtype.itemsize
                )
            recording.views[count] = views
        return recording.views[count]

    def _record(
        self, graphs: Graphs, addresses: list[int], values: tuple[int, ...], tensors: dict[int, torch.Tensor]
    ) -> _Recording:
        where = self._stages[min(self.pieces)].steps[0].device
        recording = _Recording(addresses, torch.zeros(hint(self._block_bytes), dtype=torch.uint8, device=where))
        sized = {
            n: [n if s is self._tokens else value for s, value in zip(self._symbols, values, strict=True)]
            for n in self._sizes
        }
        runners = [self._runners[at] for at in sorted(self.pieces)]
        kernel_cache.load(
            source for each in sized.values() for r in runners for source in r.sources(r.schedules(each, frozenset()))
        )
        for size in reversed(self._sizes):  # the largest first, so that the others fit in the memory that it leaves
            operands, launches = tensors | self._views(recording, size), {}
            for at in sorted(self.pieces):
                run, count = self._runners[at].bind(sized[size])
                with graphs.lock:
                    launch = graphs.capture(partial(_run_into, run, self._stages[at], operands))
                if launch is not None:  # otherwise the piece runs like any other stage
                    launches[at] = launch, count
                    counters.graph_captures += 1
            recording.launches[size] = launches
        return recording


def _run_into(run: Bound, stage: Stage, tensors: dict[int, torch.Tensor]) -> None:
    for memory, result in zip(stage.gives, run(*map(tensors.__getitem__, stage.takes)), strict=True):
        tensors[memory].copy_(result)
