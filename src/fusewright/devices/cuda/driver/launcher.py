"""Kernel launches at the least host cost: one `pack_into` and one driver call each.

Setting the fields of the bindings' structures costs microseconds, so each thread wraps one piece of memory once, and
a launch overwrites it with a CUlaunchConfig, its attributes and the kernel's argument. The driver copies all three
before it returns.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusewright import compat
from fusewright.devices.cuda.driver.context import Context, check, failure
from fusewright.devices.cuda.driver.tensor_maps import with_maps
from fusewright.devices.protocol import BoundLaunch, picker
from fusewright.errors import FusewrightError
from fusewright.fusion.geometry import Grid

MAX_ARGUMENT_BYTES = 4096
# Equal layers make equal launches, so a new shape needs few descriptions.
MAX_DESCRIPTIONS = 64

# A CUlaunchConfig is the dimensions of grid and block and the shared bytes, the stream, the address of the
# attributes, and their number. A CUlaunchAttribute is an id and a union of 64 bytes.
_DIMENSIONS = struct.Struct("=7I4x")
_ATTRIBUTE_COUNT = struct.Struct("=I4x")
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID

_ATTRIBUTES_AT = _DIMENSIONS.size + 16 + _ATTRIBUTE_COUNT.size
_ARGUMENT_AT = _ATTRIBUTES_AT + 2 * _ATTRIBUTE.size


_DEFAULT_CARVE_OUT = -1  # CU_SHAREDMEM_CARVEOUT_DEFAULT


class CudaFunction:
    """A loaded kernel. `handle` is its CUfunction."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle
        self.carve_out: int | None = None  # the one that the driver has for it

    def set_carve_out(self, context: Context, percent: int | None) -> None:
        attribute = context.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        value = _DEFAULT_CARVE_OUT if percent is None else percent
        with context.current(), context.outside_captures():
            check(context.api.cuFuncSetAttribute, self.handle, attribute, value)
        self.carve_out = percent


class Scratch(threading.local):
    """Each thread's own memory to describe a launch in."""

    def __init__(self, api: Any) -> None:
        words = (ctypes.c_uint64 * ((_ARGUMENT_AT + MAX_ARGUMENT_BYTES) // 8 + 1))()
        start = ctypes.addressof(words)
        words[-1] = start + _ARGUMENT_AT  # the list of the kernel's parameters, of which there is one
        parameters = start + ctypes.sizeof(words) - 8
        self.parts = (memoryview(words), api.CUlaunchConfig(_ptr=start), start + _ATTRIBUTES_AT, parameters)


@functools.cache
def _packer(pointers: int, values: int) -> Callable[..., None]:
    if 8 * (pointers + values) > MAX_ARGUMENT_BYTES:
        raise FusewrightError(f"A kernel takes at most {MAX_ARGUMENT_BYTES // 8} arguments, not {pointers + values}.")
    attributes = _ATTRIBUTE_COUNT.size + 2 * _ATTRIBUTE.size
    return struct.Struct(f"={_DIMENSIONS.size}sQQ{attributes}s{pointers}Q{8 * values}s").pack_into


@functools.cache
def _attributes(cluster: int, dependent: bool) -> bytes:
    chosen = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] if cluster > 1 else []
    if dependent:
        chosen.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    return _ATTRIBUTE_COUNT.pack(len(chosen)) + b"".join(chosen)


@functools.lru_cache(MAX_DESCRIPTIONS)
def _described(
    pointers: int, values: tuple[int, ...], grid: Grid, first: bool, dependent_launch: bool
) -> tuple[Callable[..., None], bytes, bytes, bytes]:
    """The function that packs a launch, and the launch's dimensions, attributes and values as bytes."""
    blocks, threads, cluster, shared_bytes, _, starts_early, maps = grid
    if starts_early:
        values = (*values, not (first and dependent_launch))
    return (
        with_maps(_packer, pointers, len(values), maps) if maps else _packer(pointers, len(values)),
        _DIMENSIONS.pack(blocks, 1, 1, threads, 1, 1, shared_bytes),
        _attributes(cluster, dependent_launch and (starts_early or not first)),
        struct.pack(f"={len(values)}q", *values),
    )


def launcher(
    context: Context, scratch: Scratch, launches: Sequence[BoundLaunch], dependent_launch: bool
) -> Callable[..., None]:
    steps = []
    first = False
    for function, pointers, given, grid, is_first in launches:
        first = first or is_first  # a skipped launch hands this on
        if grid.blocks:
            if function.carve_out != grid.carve_out:
                function.set_carve_out(context, grid.carve_out)
            pack, dimensions, attributes, values = _described(len(pointers), given, grid, first, dependent_launch)
            positions, offsets = zip(*pointers) if pointers else ((), ())  # noqa: B905 (checking doubles its time)
            pick, handle, name = picker(positions), function.handle, function.name
            steps.append((pack, dimensions, attributes, pick, any(offsets) and offsets, values, handle, name))
            first = False

    index, own_context, get_stream = context.index, int(context.handle), compat.current_raw_stream
    get_context, start = context.api.cuCtxGetCurrent, context.api.cuLaunchKernelEx

    def run(*addresses: int) -> None:
        memory, config, attributes_at, parameters = scratch.parts
        stream = get_stream(index)
        status, current = get_context()
        if status:
            raise failure("cuCtxGetCurrent", status)
        # A new thread has no context, and any thread may have another device's.
        foreign = int(current) != own_context
        if foreign:
            check(context.api.cuCtxPushCurrent, context.handle)
        try:
            for pack, dimensions, attributes, pick, offsets, values, handle, name in steps:
                pointers = map(operator.add, pick(addresses), offsets) if offsets else pick(addresses)
                pack(memory, 0, dimensions, stream, attributes_at, attributes, *pointers, values)
                (status,) = start(config, handle, parameters, 0)
                if status:
                    raise failure(f"Launching {name} with the dimensions {_DIMENSIONS.unpack(dimensions)}", status)
        finally:
            if foreign:
                check(context.api.cuCtxPopCurrent)

    return run
