"""Piecewise CUDA graphs: records the pieces once for each of `capture_sizes`, and replays them.

The other stages, the ops of `split_at` among them, run between the graphs at the true sizes.
"""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from fusewright import compat
from fusewright.counters import counters
from fusewright.devices.protocol import Graphs
from fusewright.ir.sizes import evaluate, hint
from fusewright.program.program import CallStep, Program, Stage
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.graphs.piece_plan import PiecePlan
from fusewright.runtime.stage import StageRunner
from fusewright.runtime.stage_script import Bound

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
class _StreamPieces:
    """The graphs of one stream, for one placement of the weights and caches."""

    addresses: list[int]
    block: torch.Tensor
    launches: dict[int, dict[int, tuple[Callable[[], None], int]]] = field(default_factory=dict)  # by size and stage
    views: dict[int, dict[int, torch.Tensor]] = field(default_factory=dict)  # by tokens and memory
    lock: threading.Lock = field(default_factory=threading.Lock)


class Piecewise:
    """`bind` stands in for the binders of all the program's stages, as that of the one stage `plan.whole`."""

    def __init__(
        self,
        program: Program,
        plan: PiecePlan,
        binders: Sequence[Callable[..., Bound]],
        runners: Sequence[StageRunner],
        block_binders: Sequence[Callable[..., Bound]],
    ) -> None:
        """`binders` are those of the program's stages; `runners` and `block_binders` those of `plan.in_block`."""
        self._stages, self._memories = program.stages, program.memories
        self._plan, self._runners, self._binders, self._block_binders = plan, runners, binders, block_binders
        self._where = self._stages[plan.pieces[0]].steps[0].device
        current_graphs = runners[0].device(self._where).graphs
        assert current_graphs is not None
        self._current_graphs = current_graphs
        self._calls = [sum(isinstance(step, CallStep) for step in stage.steps) for stage in self._stages]
        self._recordings: dict[Graphs, _StreamPieces] = {}

    def bind(self, *values: int) -> Bound:
        tokens, sizes = self._plan.tokens, self._plan.sizes
        count = 0 if tokens is None else values[self._plan.whole.symbols.index(tokens)]
        position = bisect_left(sizes, count)
        padded = sizes[position] if position < len(sizes) and (count or tokens is None) else None
        return partial(self._run, values, count, padded)

    def _run(self, values: tuple[int, ...], count: int, padded: int | None, *inputs: torch.Tensor) -> tuple[Any, ...]:
        tensors, graphs = dict(zip(self._plan.whole.takes, inputs, strict=True)), self._current_graphs()
        addresses = [tensors[memory].data_ptr() for memory in self._plan.fixed]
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
        for stage, bind, dying in zip(self._stages, self._binders, self._plan.dying, strict=True):
            tensors.update(zip(stage.gives, bind(*values)(*map(tensors.__getitem__, stage.takes)), strict=True))
            for memory in dying:
                del tensors[memory]
        return tuple(tensors[memory] for memory in self._plan.whole.gives)

    def _replay(
        self,
        graphs: Graphs,
        recording: _StreamPieces,
        values: tuple[int, ...],
        count: int,
        padded: int,
        tensors: dict[int, torch.Tensor],
    ) -> tuple[Any, ...]:
        views, launches = self._views(recording, count), recording.launches[padded]
        given = dict(tensors)

        def nbytes(memory: int) -> int:
            return self._plan.rows[memory] * count or hint(self._memories[memory].nbytes)

        def put(memory: int, tensor: torch.Tensor) -> None:
            graphs.copy(views[memory].data_ptr(), tensor.data_ptr(), nbytes(memory))
            if padded > count and (row := self._plan.rows[memory]) and not tensor.is_floating_point():
                # The padding repeats the last token, so that its indices are in range.
                start = self._plan.offsets[memory] + (count - 1) * row
                last = compat.reinterpret(recording.block, (padded - count, row), (0, 1), start)
                compat.reinterpret(recording.block, (padded - count, row), (row, 1), start + row).copy_(last)

        for memory in self._plan.staged:
            put(memory, given[memory])
        tensors |= views
        for at, stage in enumerate(self._plan.in_block):
            if at in launches:
                with graphs.lock:
                    launches[at][0]()
                counters.kernel_launches += launches[at][1]
                counters.fallback_calls += self._calls[at]
                continue
            results = self._block_binders[at](*values)(*map(tensors.__getitem__, stage.takes))
            for memory, result in zip(stage.gives, results, strict=True):
                if memory in views:
                    put(memory, result)
                else:
                    tensors[memory] = result
        for memory in self._plan.whole.changes.intersection(self._plan.staged):
            graphs.copy(given[memory].data_ptr(), views[memory].data_ptr(), nbytes(memory))
        return tuple(tensors[m].clone() if m in views else tensors[m] for m in self._plan.whole.gives)

    def _views(self, recording: _StreamPieces, count: int) -> dict[int, torch.Tensor]:
        if count not in recording.views:
            known, views = {} if self._plan.tokens is None else {self._plan.tokens: count}, {}
            for memory, offset in self._plan.offsets.items():
                (sizes, strides, _), dtype, _ = self._memories[memory]
                shape = ([evaluate(size, known) for size in part] for part in (sizes, strides))
                views[memory] = compat.reinterpret(
                    recording.block.view(dtype), *map(tuple, shape), offset // dtype.itemsize
                )
            recording.views[count] = views
        return recording.views[count]

    def _record(
        self, graphs: Graphs, addresses: list[int], values: tuple[int, ...], tensors: dict[int, torch.Tensor]
    ) -> _StreamPieces:
        recording = _StreamPieces(addresses, torch.zeros(self._plan.block_bytes, dtype=torch.uint8, device=self._where))
        sized = {
            n: [
                n if s is self._plan.tokens else value
                for s, value in zip(self._plan.whole.symbols, values, strict=True)
            ]
            for n in self._plan.sizes
        }
        pieces = [at for at in self._plan.pieces if graphs.records_calls or not self._calls[at]]
        runners = [self._runners[at] for at in pieces]
        kernel_cache.load(
            source for each in sized.values() for r in runners for source in r.sources(r.schedules(each, frozenset()))
        )
        # The largest first, so that the others fit in the memory that it leaves.
        for size in reversed(self._plan.sizes):
            operands, launches = tensors | self._views(recording, size), {}
            for at in pieces:
                run, count = self._runners[at].bind(sized[size])
                with graphs.lock:
                    launch = graphs.capture(partial(_run_into, run, self._plan.in_block[at], operands))
                if launch is not None:  # otherwise the piece runs like any other stage
                    launches[at] = launch, count
                    counters.graph_captures += 1
            recording.launches[size] = launches
        return recording


def _run_into(run: Bound, stage: Stage, tensors: dict[int, torch.Tensor]) -> None:
    for memory, result in zip(stage.gives, run(*map(tensors.__getitem__, stage.takes)), strict=True):
        tensors[memory].copy_(result)
