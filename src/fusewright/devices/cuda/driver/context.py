"""The CUDA driver: checked calls, and a device's primary context."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from fusewright.devices.cuda.driver.nvrtc import bindings
from fusewright.errors import FusewrightError, ToolchainError


def open_driver() -> Any:
    """`cuda.bindings.driver`, initialised."""
    api = bindings("driver")
    try:
        check(api.cuInit, 0)
    except (RuntimeError, OSError) as error:
        raise ToolchainError(
            f"Fusewright could not start the NVIDIA driver ({error}). "
            "Install a driver that supports PyTorch's CUDA version, and see that `nvidia-smi` lists the GPU."
        ) from error
    return api


@cache
def library() -> ctypes.CDLL:
    """The driver itself, for the calls that cannot afford the bindings."""
    return ctypes.CDLL("libcuda.so.1")


def failure(what: str, status: Any) -> FusewrightError:
    status = bindings("driver").CUresult(status)
    description = bindings("driver").cuGetErrorString(status)[1] or b"no description"
    return FusewrightError(f"{what} failed with {status.name}: {description.decode()}")


def check(function: Any, *args: Any) -> Any:
    """Call a driver function, and return its result if it has one."""
    status, *results = function(*args)
    if status:
        raise failure(function.__name__, status)
    return results[0] if results else None


class DriverContext:
    """The primary context of a device, which PyTorch uses too. It is kept for the life of the process."""

    def __init__(self, index: int) -> None:
        self.api = open_driver()
        self.index = index
        self.device = check(self.api.cuDeviceGet, index)
        self.handle = check(self.api.cuDevicePrimaryCtxRetain, self.device)

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return check(self.api.cuDeviceGetAttribute, attribute, self.device)

    @contextmanager
    def current(self) -> Iterator[None]:
        check(self.api.cuCtxPushCurrent, self.handle)
        try:
            yield
        finally:
            check(self.api.cuCtxPopCurrent)

    @contextmanager
    def outside_captures(self) -> Iterator[None]:
        """By default, a call that allocates fails while any thread captures a stream, and spoils that capture."""
        exchange = self.api.cuThreadExchangeStreamCaptureMode
        previous = check(exchange, self.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield
        finally:
            check(exchange, previous)
