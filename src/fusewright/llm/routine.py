"""Jitted functions that always get the same inputs, and so can be repeated without asking `jit` each time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fusewright.counters import counters
from fusewright.devices.protocol import Graphs
from fusewright.program.program import CallStep
from fusewright.runtime.inspect.tap import Tap, is_observing


class _Replay(NamedTuple):
    taps: list[Tap | None]  # of the programs that were recorded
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

    def __init__(self, functions: Sequence[Any], inputs: Any, graphs: Callable[[], Graphs | None] | None) -> None:
        """The functions are called in turn."""
        self.functions, self.inputs, self._current_graphs = functions, inputs, graphs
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
        self._call_functions()
        if self.runs == 1 and self._current_graphs and not is_observing():
            graphs = self._current_graphs()
            self._replay = self._replay_of_latest(graphs) if graphs else None

    def _call_functions(self) -> None:
        for function in self.functions:
            function(self.inputs)

    def _replay_of_latest(self, graphs: Graphs) -> _Replay | None:
        """The graph of an earlier call if it is still right, or else a new one. None if there can be none."""
        taps = [_replayable_tap(function, graphs) for function in self.functions]
        if None in taps or not all(function.is_compiled(self.inputs) for function in self.functions):
            return None
        if self._replay and self._replay.taps == taps:
            return self._replay
        before = counters.kernel_launches, counters.fallback_calls
        with graphs.lock:
            launch = graphs.capture(self._call_functions)
        launches, calls = counters.kernel_launches - before[0], counters.fallback_calls - before[1]
        counters.kernel_launches -= launches  # nothing has run yet
        counters.fallback_calls -= calls
        counters.graph_captures += launch is not None
        reads_more = any(function.latest_recording.beyond for function in self.functions)
        return launch and _Replay(taps, graphs, launch, launches, calls, not reads_more)


def _replayable_tap(function: Any, graphs: Graphs) -> Tap | None:
    """Of the program that the function last ran, if a graph can do all that the call did."""
    recording = function.latest_recording
    if recording is None or recording.probes or recording.hidden or recording.result.lines:
        return None
    tap = function.latest_taps[-1]
    has_calls = any(isinstance(step, CallStep) for stage in tap.program.stages for step in stage.steps)
    is_replayable = all(stage.replayable for stage in tap.program.stages) and (graphs.records_calls or not has_calls)
    return tap if is_replayable and not tap.options.check else None
