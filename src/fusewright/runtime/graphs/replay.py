"""Replays a bound stage as one device graph.

A graph holds addresses, and no tensors. Small inputs are copied to where it reads them; all others must be where they
were when it was recorded. Results are copied out to fresh tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.counters import counters
from fusewright.devices.protocol import Device, Graphs

# Host seconds for one launch and one fallback call, and device seconds for one byte: roughly an H100's.
LAUNCH_TIME, CALL_TIME, BYTE_TIME = 5e-6, 12e-6, 1 / 3e12
# A replay costs a launch, and a copy for each input and result. It must save this many launches more than that.
MIN_SAVED_LAUNCHES = 2
# Past this ratio of device time to host time, the host stays far enough ahead.
MAX_DEVICE_SHARE = 8
# An input this small is always copied. A larger one is copied once it is seen to move, within a budget for each step.
SMALL_INPUT_BYTES, COPY_BYTES_PER_STEP = 1 << 16, 1 << 20
# Recording takes several calls' time, so it waits until the same addresses have come this often.
SIGHTINGS_BEFORE_CAPTURE = 3
MAX_PLACEMENTS, MAX_FAILED_CAPTURES = 8, 3

_address = torch.Tensor.data_ptr


class Extent(NamedTuple):
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int


class _Graph(NamedTuple):
    launch: Callable[[], None]
    inputs: list[tuple[int, int, int]]  # (position, address, bytes)
    results: list[int]


def is_launch_bound(launches: int, calls: int, moved_bytes: int, results: Sequence[Extent]) -> bool:
    steps, host_time = launches + calls, launches * LAUNCH_TIME + calls * CALL_TIME
    return (
        host_time >= (MIN_SAVED_LAUNCHES + 1 + len(results)) * LAUNCH_TIME
        and moved_bytes * BYTE_TIME <= MAX_DEVICE_SHARE * host_time
        and sum(result.nbytes for result in results) <= steps * COPY_BYTES_PER_STEP
    )


class Replayer:
    def __init__(
        self,
        run: Callable[..., tuple[Any, ...]],
        device: Device,
        counts: tuple[int, int],
        copyable: dict[int, Extent],
        results: Sequence[Extent],
    ) -> None:
        """`counts` are the stage's launches and calls. `copyable` are the inputs, by position, that may be copied."""
        assert device.graphs is not None
        self._run, self._device, self._current_graphs = run, device, device.graphs
        self._counts, self._copyable, self._results = counts, copyable, results
        self._allocators = [device.allocator(result.nbytes) for result in results]
        self._copied = frozenset(at for at, extent in copyable.items() if extent.nbytes <= SMALL_INPUT_BYTES)
        self._placements: dict[tuple[Any, ...], _Graph | int] = {}  # a graph, or a count of sightings
        self._previous: list[int] = []
        self._failures = 0

    def __call__(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        graphs = self._current_graphs()
        if graphs is None or self._failures >= MAX_FAILED_CAPTURES or (self._counts[1] and not graphs.records_calls):
            return self._run(*tensors)
        addresses, copied = list(map(_address, tensors)), self._copied
        fixed: list[Any] = addresses.copy()
        for position in copied:
            fixed[position] = None
        key = (graphs, *fixed)
        with graphs.lock:
            graph = self._placements.get(key, 0)
            if isinstance(graph, int):
                graph = self._sighted(graphs, key, graph + 1, tensors, copied)
                self._previous = addresses
            else:
                counters.kernel_launches += self._counts[0]
                counters.fallback_calls += self._counts[1]
            if isinstance(graph, _Graph):
                return self._replay(graphs, graph, addresses)
        return self._run(*tensors)

    def _replay(self, graphs: Graphs, graph: _Graph, addresses: list[int]) -> tuple[torch.Tensor, ...]:
        for position, address, nbytes in graph.inputs:
            graphs.copy(address, addresses[position], nbytes)
        graph.launch()
        fresh = tuple([allocate(*result[:3]) for allocate, result in zip(self._allocators, self._results, strict=True)])
        for tensor, address, result in zip(fresh, graph.results, self._results, strict=True):
            graphs.copy(tensor.data_ptr(), address, result.nbytes)
        return fresh

    def _sighted(
        self, graphs: Graphs, key: tuple[Any, ...], count: int, tensors: Sequence[torch.Tensor], copied: frozenset[int]
    ) -> _Graph | int:
        """Count a call that has no graph, and record one if its time has come."""
        entry: _Graph | int = count
        if count >= SIGHTINGS_BEFORE_CAPTURE:
            entry = self._capture(graphs, tensors, copied) or 0
        elif self._previous:
            moved = copied | {at for at in self._copyable if tensors[at].data_ptr() != self._previous[at]}
            if sum(self._copyable[at].nbytes for at in moved) <= sum(self._counts) * COPY_BYTES_PER_STEP:
                self._copied = moved
        # Calls on different streams hold different locks, so the table is replaced rather than changed.
        recent = [item for item in self._placements.items() if item[0] != key][1 - MAX_PLACEMENTS :]
        self._placements = dict([*recent, (key, entry)])
        return entry

    def _capture(self, graphs: Graphs, tensors: Sequence[torch.Tensor], copied: frozenset[int]) -> _Graph | None:
        inputs: list[tuple[int, int, int]] = []
        results: list[int] = []

        def work() -> None:
            operands = list(tensors)
            for position in copied:
                sizes, strides, dtype, nbytes = self._copyable[position]
                operands[position] = self._device.allocator(nbytes)(sizes, strides, dtype)
                compat.with_lazy_bits(operands[position], tensors[position].is_conj(), tensors[position].is_neg())
                inputs.append((position, operands[position].data_ptr(), nbytes))
            results.extend(map(_address, self._run(*operands)))

        if (launch := graphs.capture(work)) is None:
            self._failures += 1
            return None
        counters.graph_captures += 1
        return _Graph(launch, inputs, results)
