"""CUDA graphs, recorded through the driver. PyTorch's own recording would lock its random generator for all threads."""

import threading
import weakref
from collections.abc import Callable

import torch

from fusewright import compat
from fusewright.devices.cuda.driver.context import Context, check


class StreamGraphs:
    """The graphs that replay on one stream, and the memory pool that they share. It is kept for the process's life."""

    def __init__(self, context: Context, stream: int) -> None:
        self._driver = driver = context.api
        self.lock = threading.Lock()
        self._index, self._stream = context.index, driver.CUstream(stream)
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch hands its streams out again and again, and another thread's work must not be recorded.
        self._recording = check(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def capture(self, work: Callable[[], None]) -> Callable[[], None] | None:
        driver = self._driver
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        failed = False
        with torch.cuda.stream(torch.cuda.ExternalStream(int(self._recording), self._index)):
            check(driver.cuStreamBeginCapture, self._recording, relaxed)
            try:
                with compat.allocating_from(self._index, self._pool):
                    work()
            except (
                RuntimeError
            ):  # an op waited for the device, or another thread did; a real fault shows in the plain run
                failed = True
            finally:
                status, graph = driver.cuStreamEndCapture(self._recording)
        if status:
            return None
        status, executable = (True, None) if failed else driver.cuGraphInstantiate(graph, 0)
        driver.cuGraphDestroy(graph)
        if status:
            return None
        stream = self._stream

        def launch() -> None:
            check(driver.cuGraphLaunch, executable, stream)

        weakref.finalize(launch, driver.cuGraphExecDestroy, executable).atexit = False
        return launch

    def copy(self, target: int, source: int, nbytes: int) -> None:
        check(self._driver.cuMemcpyDtoDAsync, target, source, nbytes, self._stream)


class CurrentGraphs:
    """Finds the graphs of PyTorch's current stream on one device."""

    def __init__(self, context: Context) -> None:
        self._context, self._index = context, context.index
        self._by_stream: dict[int, StreamGraphs] = {}

    def __call__(self) -> StreamGraphs | None:
        # The driver calls here need this device's context, which a new thread or another current device lacks.
        api, stream = self._context.api, compat.current_raw_stream(self._index)
        if int(api.cuCtxGetCurrent()[1]) != int(self._context.handle) or any(api.cuStreamIsCapturing(stream)):
            return None
        if stream not in self._by_stream:
            self._by_stream.setdefault(stream, StreamGraphs(self._context, stream))
        return self._by_stream[stream]
