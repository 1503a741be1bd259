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
    reads_only_the_model: bool  # otherwise the first step of each call goes through the checks of `jit`


class Routine:
    """For a large model, the checks of `jit` take the host about as long as a step takes a GPU.

    The engine checks the model once for each call of `generate`, and drops its routines if anything has changed. So
    a routine only has to replay one device graph.
    """

    def __init__(self, function: Any, inputs: Any, graphs: Callable[[], Graphs | None] | None = None) -> None:
        self.function, self.inputs, self._current_graphs = function, inputs, graphs
        self.runs = 0  # in this call of `generate`
        self._replay: _Replay | None = None

    def __call__(self) -> None:
        self.runs += 1
        if (replay := self._replay) and (self.runs > 1 or replay.reads_only_the_model) and not is_observing():
            with replay.graphs.lock:
                replay.launch()
            counters.kernel_launches += replay.launches
            counters.fallback_calls += replay.fallback_calls
            return
        self.function(self.inputs)
        if self.runs == 1 and self._current_graphs and not is_observing():
            self._replay = self._replay_of_latest(self._current_graphs())

    def _replay_of_latest(self, graphs: Graphs | None) -> _Replay | None:
        """The graph of an earlier call if it is still right, or else a new one. None if there can be none."""
        recording = self.function.latest_recording
        if graphs is None or recording is None or recording.probes or recording.hidden or recording.result.lines:
            return None
        tap = self.function.latest_taps[-1]
        has_calls = any(isinstance(step, CallStep) for stage in tap.program.stages for step in stage.steps)
        if tap.options.check or not all(stage.replayable for stage in tap.program.stages):
            return None
        if (has_calls and not graphs.records_calls) or not self.function.is_compiled(self.inputs):
            return None
        if self._replay and self._replay.tap is tap:
            return self._replay
        before = counters.kernel_launches, counters.fallback_calls
        with graphs.lock:
            launch = graphs.capture(lambda: self.function(self.inputs))
        launches, calls = counters.kernel_launches - before[0], counters.fallback_calls - before[1]
        counters.kernel_launches -= launches  # nothing has run yet
        counters.fallback_calls -= calls
        counters.graph_captures += launch is not None
        return launch and _Replay(tap, graphs, launch, launches, calls, recording.beyond is None)
