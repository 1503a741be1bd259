"""CUDA graphs. A graph holds the addresses of tensors that are gone once it is recorded, so their memory must stay.

How it stays depends on PyTorch's allocator, and each of the three classes of graphs here is one way.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import allocator
from fusewright.devices.cuda.driver.context import DriverContext, check
from fusewright.devices.cuda.driver.graph_memory import GraphMemory

Work = Callable[[], None]


class StreamGraphs:
    """The graphs that replay on one stream, and the memory that they share. It is kept for the process's life."""

    records_calls = True

    def __init__(self, context: DriverContext, stream: int) -> None:
        self._driver = driver = context.api
        self.lock = threading.Lock()
        self._index, self._stream = context.index, driver.CUstream(stream)
        # PyTorch hands its streams out again and again, and another thread's work must not be recorded.
        self._recording = check(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def capture(self, work: Work) -> Work | None:
        with torch.cuda.stream(torch.cuda.ExternalStream(int(self._recording), self._index)):
            return self._record(work)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        check(self._driver.cuMemcpyDtoDAsync, target, source, nbytes, self._stream)

    def _record(self, work: Work) -> Work | None:
        """The recording stream is current."""
        raise NotImplementedError

    def _through_driver(self, work: Work, kept: object = None) -> Work | None:
        """`kept` lives as long as the graph."""
        driver = self._driver
        check(driver.cuStreamBeginCapture, self._recording, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            succeeded = _succeeds(work)
        finally:
            status, graph = driver.cuStreamEndCapture(self._recording)
        if status:
            return None
        status, executable = driver.cuGraphInstantiate(graph, 0) if succeeded else (True, None)
        driver.cuGraphDestroy(graph)
        if status:
            return None
        launch = self._launcher(executable, kept)
        weakref.finalize(launch, driver.cuGraphExecDestroy, executable).atexit = False
        return launch

    def _launcher(self, executable: Any, kept: object) -> Work:
        start, stream = self._driver.cuGraphLaunch, self._stream

        def launch(kept: object = kept) -> None:
            check(start, executable, stream)

        return launch


def _succeeds(work: Work) -> bool:
    """It fails if an op waits for the device, or another thread does. A real fault shows again in the plain run."""
    try:
        work()
    except RuntimeError:
        return False
    return True


class PooledGraphs(StreamGraphs):
    """In a private pool of the native allocator, and recorded through the driver.

    Before version 2.13, PyTorch's own recording would lock its random generator for all threads.
    """

    def __init__(self, context: DriverContext, stream: int) -> None:
        super().__init__(context, stream)
        self._pool = torch.cuda.graph_pool_handle()

    def _record(self, work: Work) -> Work | None:
        if not allocator.is_caching():
            return None
        with allocator.allocating_from(self._index, self._pool):
            return self._through_driver(work)


class MarkedGraphs(StreamGraphs):
    """In a private pool, and recorded by PyTorch, which tells its allocator when the capture begins and ends."""

    def __init__(self, context: DriverContext, stream: int) -> None:
        super().__init__(context, stream)
        self._pool = torch.cuda.graph_pool_handle()
        # A pool cannot be used again once its last graph has gone, so the first graph of each is kept.
        self._first_graphs: dict[Any, torch.cuda.CUDAGraph] = {}
        self._spoiled: list[torch.cuda.CUDAGraph] = []  # PyTorch's allocators may still point to these

    def _record(self, work: Work) -> Work | None:
        if not allocator.is_caching():
            return None
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._pool, capture_error_mode="relaxed")
        self._first_graphs.setdefault(self._pool, graph)
        try:
            succeeded = _succeeds(work)
        finally:
            if not (ended := _succeeds(graph.capture_end)):
                allocator.stop_allocating_from(self._index, self._pool)
                self._spoiled.append(graph)
                self._pool = torch.cuda.graph_pool_handle()
        if not (succeeded and ended):
            return None
        return self._launcher(self._driver.CUgraphExec(graph.raw_cuda_graph_exec()), graph)


class UnpooledGraphs(StreamGraphs):
    """In memory of Fusewright's own, for `cudaMallocAsync` and pluggable allocators, which really free what is freed.

    A library call allocates for itself, so it cannot be recorded.
    """

    records_calls = False

    def __init__(self, context: DriverContext, stream: int) -> None:
        super().__init__(context, stream)
        replaying = torch.cuda.current_stream(self._index)

        def new_block(nbytes: int) -> torch.Tensor:
            with torch.cuda.stream(replaying):
                return compat.EMPTY_STRIDED["cuda"]((nbytes,), (1,), torch.uint8)

        self._memory = GraphMemory(new_block)

    def _record(self, work: Work) -> Work | None:
        with self._memory.lent() as blocks:
            return self._through_driver(work, blocks)


class CurrentGraphs:
    """Finds the graphs of PyTorch's current stream on one device."""

    def __init__(self, context: DriverContext, has_pools: bool) -> None:
        self._context, self._index = context, context.index
        self._kind = UnpooledGraphs if not has_pools else MarkedGraphs if allocator.MARKS_CAPTURES else PooledGraphs
        self._by_stream: dict[int, StreamGraphs] = {}

    def __call__(self) -> StreamGraphs | None:
        # The driver calls here need this device's context, which a new thread or another current device lacks.
        api, stream = self._context.api, compat.current_raw_stream(self._index)
        if int(api.cuCtxGetCurrent()[1]) != int(self._context.handle) or any(api.cuStreamIsCapturing(stream)):
            return None
        if stream not in self._by_stream:
            self._by_stream.setdefault(stream, self._kind(self._context, stream))
        return self._by_stream[stream]
