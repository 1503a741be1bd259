"""A jitted function that always gets the same inputs, and so can be repeated without asking `jit` each time."""

from collections.abc import Callable
from typing import Any, NamedTuple

from fusewright.counters import counters
from fusewright.devices.protocol import Graphs
from fusewright.program.program import CallStep
from fusewright.runtime.inspect.tap import Tap, is_observing


class _Replay(NamedTuple):
    tap: Tap  # of the program that was recorded
    graphs: Graphs
    launch: Callable[[], None]
    launches: int
    fallback_calls: int


class Routine:
    """For a large model, the checks of `jit` take the host about as long as a step takes a GPU.

    So they are made only at the start of a call of `generate`, and the later steps replay one device graph. The
    engine drops its routines when a tensor of the model moves.
    """

    def __init__(self, function: Any, inputs: Any, graphs: Callable[[], Graphs | None] | None = None) -> None:
        self.function, self.inputs, self._current_graphs = function, inputs, graphs
        self.runs = 0  # in this call of `generate`
        self._replay: _Replay | None = None

    def __call__(self) -> None:
        self.runs += 1
        if self.runs == 2 and self._current_graphs:
            self._replay = self._checked_replay(self._current_graphs())
        if self.runs > 1 and (replay := self._replay):
            with replay.graphs.lock:
                replay.launch()
            counters.kernel_launches += replay.launches
            counters.fallback_calls += replay.fallback_calls
        else:
            self.function(self.inputs)

    def _checked_replay(self, graphs: Graphs | None) -> _Replay | None:
        """The graph of an earlier call if it is still right, or else a new one. None if there can be none."""
        if graphs is None or is_observing() or not self.function.is_compiled(self.inputs):
            return None
        *probes, tap = self.function.latest_taps or [None]
        if probes or not tap or tap.options.check or not all(stage.replayable for stage in tap.program.stages):
            return None
        if not graphs.records_calls and any(isinstance(x, CallStep) for s in tap.program.stages for x in s.steps):
            return None
        if self._replay and (self._replay.tap, self._replay.graphs) == (tap, graphs):
            return self._replay
        before = counters.kernel_launches, counters.fallback_calls
        with graphs.lock:
            launch = graphs.capture(lambda: self.function(self.inputs))
        launches, calls = counters.kernel_launches - before[0], counters.fallback_calls - before[1]
        counters.kernel_launches -= launches  # nothing has run yet
        counters.fallback_calls -= calls
        counters.graph_captures += launch is not None
        return launch and _Replay(tap, graphs, launch, launches, calls)
