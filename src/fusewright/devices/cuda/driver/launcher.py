"""Kernel launches at the least host cost: one `pack_into` for a whole run of them, and one driver call for each.

The bindings' structures and calls cost microseconds, so the launches are described in plain memory and the driver is
called directly. It copies a launch's CUlaunchConfig, attributes and argument before it returns.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from fusewright import compat
from fusewright.devices.cuda.driver.context import DriverContext, check, failure, library
from fusewright.devices.cuda.driver.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, encode
from fusewright.devices.protocol import BoundLaunch, picker
from fusewright.errors import FusewrightError
from fusewright.fusion.geometry import Grid

MAX_ARGUMENT_BYTES = 4096
# Equal layers make equal launches, so a new shape needs few descriptions, and seldom a new form.
MAX_DESCRIPTIONS, MAX_FORMS = 64, 256

# A CUlaunchConfig is the dimensions of grid and block and the shared bytes, the stream, the address of the
# attributes, and their number. A CUlaunchAttribute is an id and a union of 64 bytes.
_DIMENSIONS = struct.Struct("=7I4x")
_ATTRIBUTE_COUNT = struct.Struct("=I4x")
_ATTRIBUTE = struct.Struct("=I4x3I52x")
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6  # CUlaunchAttributeID

# A launch in memory is its config, room for two attributes, a list with the address of its argument, and that argument.
_HEAD = f"{_DIMENSIONS.size}sQQ{_ATTRIBUTE_COUNT.size + 2 * _ATTRIBUTE.size}sQ"
_ATTRIBUTES_AT = _DIMENSIONS.size + 16 + _ATTRIBUTE_COUNT.size
_ARGUMENT_AT = struct.calcsize(f"={_HEAD}")
_PARAMETERS_AT = _ARGUMENT_AT - 8

_DEFAULT_CARVE_OUT = -1  # CU_SHAREDMEM_CARVEOUT_DEFAULT


class CudaFunction:
    """A loaded kernel. `handle` is its CUfunction."""

    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle, self.address = name, handle, ctypes.c_void_p(int(handle))
        self.carve_out: int | None = None  # the one that the driver has for it

    def set_carve_out(self, context: DriverContext, percent: int | None) -> None:
        attribute = context.api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        value = _DEFAULT_CARVE_OUT if percent is None else percent
        with context.current(), context.outside_captures():
            check(context.api.cuFuncSetAttribute, self.handle, attribute, value)
        self.carve_out = percent


class _Form(threading.local):
    """Where the parts of some launches lie in memory. Each thread has such memory of its own.

    `pack(memory, 0, *order(fields))` fills it. The fields are the stream, then `inner`, each launch's dimensions,
    attributes and values, all the pointers, and all the tensor maps.
    """

    def __init__(self, counts: tuple[tuple[int, int, int], ...]) -> None:
        """`counts` are each launch's numbers of pointers, values and maps."""
        layout, order, starts = "=", list[int](), [0]
        pointer_at = 1 + 5 * len(counts)
        map_at = pointer_at + sum(pointers for pointers, _, _ in counts)
        for number, (pointers, values, maps) in enumerate(counts):
            padding = -8 * (pointers + values) % MAP_ALIGNMENT if maps else 0
            if (size := 8 * (pointers + values) + padding + MAP_BYTES * maps) > MAX_ARGUMENT_BYTES:
                raise FusewrightError(f"A kernel takes at most {MAX_ARGUMENT_BYTES} bytes of arguments, not {size}.")
            layout += f"{_HEAD}{pointers}Q{8 * values + padding}s" + f"{MAP_BYTES}s" * maps
            inner, described = 1 + 2 * number, 1 + 2 * len(counts) + 3 * number
            order += described, 0, inner, described + 1, inner + 1, *range(pointer_at, pointer_at + pointers)
            order += described + 2, *range(map_at, map_at + maps)
            pointer_at, map_at = pointer_at + pointers, map_at + maps
            starts.append(starts[-1] + _ARGUMENT_AT + size)
        memory = (ctypes.c_uint64 * (starts.pop() // 8))()
        starts = [ctypes.addressof(memory) + start for start in starts]
        own = [start + at for start in starts for at in (_ATTRIBUTES_AT, _ARGUMENT_AT)]
        places = [(ctypes.c_void_p(start), ctypes.c_void_p(start + _PARAMETERS_AT)) for start in starts]
        self.parts = struct.Struct(layout).pack_into, memoryview(memory), operator.itemgetter(*order), own, places


_form = functools.lru_cache(MAX_FORMS)(_Form)


@functools.cache
def _attributes(cluster: int, dependent: bool) -> bytes:
    chosen = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] if cluster > 1 else []
    if dependent:
        chosen.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    return _ATTRIBUTE_COUNT.pack(len(chosen)) + b"".join(chosen)


@functools.lru_cache(MAX_DESCRIPTIONS)
def _described(
    pointers: int, values: tuple[int, ...], grid: Grid, first: bool, dependent_launch: bool
) -> tuple[tuple[int, int, int], tuple[bytes, bytes, bytes]]:
    """A launch's counts for `_Form`, and its dimensions, attributes and values as bytes."""
    blocks, threads, cluster, shared_bytes, _, starts_early, maps = grid
    if starts_early:
        values = (*values, not (first and dependent_launch))
    return (pointers, len(values), len(maps)), (
        _DIMENSIONS.pack(blocks, 1, 1, threads, 1, 1, shared_bytes),
        _attributes(cluster, dependent_launch and (starts_early or not first)),
        struct.pack(f"={len(values)}q", *values),
    )


def launcher(context: DriverContext, launches: Sequence[BoundLaunch], dependent_launch: bool) -> Callable[..., None]:
    functions, counts, described, pointers, mapped = [], [], list[bytes](), list[tuple[int, int]](), []
    first = False
    for function, own, values, grid, is_first in launches:
        first = first or is_first  # a skipped launch hands this on
        if grid.blocks:
            if function.carve_out != grid.carve_out:
                function.set_carve_out(context, grid.carve_out)
            count, description = _described(len(own), values, grid, first, dependent_launch)
            for spec in grid.maps:
                mapped.append((len(pointers) + spec.pointer, spec))
            functions.append(function)
            counts.append(count)
            described += description
            pointers += own
            first = False
    if not functions:
        return lambda *addresses: None
    form, handles = _form(tuple(counts)), [function.address for function in functions]
    (pick, offsets), (pick_mapped, specs) = _picking(pointers), _picking(mapped)
    is_shifted = any(offsets)
    index, own_context, get_stream = context.index, int(context.handle), compat.current_raw_stream
    get_context, start = context.api.cuCtxGetCurrent, library().cuLaunchKernelEx

    def run(*addresses: int) -> None:
        status, current = get_context()
        if status:
            raise failure("cuCtxGetCurrent", status)
        # A new thread has no context, and any thread may have another device's.
        foreign = int(current) != own_context
        if foreign:
            check(context.api.cuCtxPushCurrent, context.handle)
        try:
            pack, memory, order, inner, places = form.parts
            given = [*map(operator.add, pick(addresses), offsets)] if is_shifted else pick(addresses)
            fields = [get_stream(index), *inner, *described, *given]
            if specs:
                fields += map(encode, pick_mapped(given), specs)
            pack(memory, 0, *order(fields))
            for at, (config, parameters) in enumerate(places):
                if status := start(config, handles[at], parameters, None):
                    dimensions = _DIMENSIONS.unpack(described[3 * at])
                    raise failure(f"Launching {functions[at].name} with the dimensions {dimensions}", status)
        finally:
            if foreign:
                check(context.api.cuCtxPopCurrent)

    return run


def _picking(pairs: Sequence[tuple[int, Any]]) -> tuple[Callable[[Sequence[Any]], tuple[Any, ...]], list[Any]]:
    """A picker for the first items of the pairs, and their second items."""
    return picker(tuple([pair[0] for pair in pairs])), [pair[1] for pair in pairs]
