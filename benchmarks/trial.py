"""One peer on one workload, inside a worker process."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmarks import accuracy, measure, peers
from benchmarks.spec import Cell, Settings

# A peer may record or capture during its first few compiled calls.
WARM_UP_CALLS = 5


class Trial:
    """Times `fn(*inputs)` on the wall clock. The runner calls the phases in the order in which they are defined."""

    calls_a_round = 1
    units_a_second = 1e3

    def __init__(
        self, peer: str, settings: Settings, fn: Callable[..., Any], inputs: Sequence[Any], **wrapping: Any
    ) -> None:
        self.peer, self.settings, self.fn, self.inputs = peer, settings, fn, inputs
        self.compiled = peers.wrap(fn, peer, settings, **wrapping)
        # One plain call loads the libraries that every peer needs, which keeps that out of the first call's time.
        self.run_eagerly()

    def call(self) -> Any:
        return self.compiled(*self.inputs)

    def rewind(self) -> None:
        """Undo what calls have done to the workload's state."""

    def run_eagerly(self) -> Any:
        self.rewind()
        return self.fn(*self.inputs)

    def run_in_float32(self) -> Any:
        with accuracy.in_float32():
            return self.run_eagerly()

    def result(self) -> Any:
        self.rewind()
        return self.call()

    def first_call(self) -> Cell:
        """From the first call to the end of the first compiled call."""
        self.rewind()
        before = peers.counters(self.peer)
        seconds = measure.wall_seconds(self.call, self.settings, peers.calls_until_compiled(self.peer))
        return {"first_call_s": seconds, "first_call_counters": peers.counters(self.peer, before)}

    def warm_up(self) -> None:
        self.rewind()
        measure.wall_seconds(self.call, self.settings, WARM_UP_CALLS)

    def sample(self, round_index: int) -> float:
        self.rewind()
        self.call()  # the caches hold the data of the peer that ran last
        seconds = measure.wall_seconds(self.call, self.settings, self.calls_a_round)
        return seconds / self.calls_a_round * self.units_a_second

    def observe(self) -> Cell:
        """The metrics that need no quiet machine."""
        self.rewind()
        before = peers.counters(self.peer)
        self.call()
        return {"call_counters": peers.counters(self.peer, before)}

    def profile(self) -> Cell:
        self.rewind()
        return {"profile": measure.kernel_times(self.call, self.settings, calls=4)}

    def check(self) -> Cell:
        """Comes last, so that it sees the path that was timed and not that of a first call."""
        actual = [tensor.clone() for tensor in accuracy.tensors(self.result())]
        eager = self.run_eagerly()
        narrow = any(tensor.dtype in accuracy.NARROW for tensor in accuracy.tensors(eager))
        return accuracy.judge(actual, eager, self.run_in_float32() if narrow else None)
