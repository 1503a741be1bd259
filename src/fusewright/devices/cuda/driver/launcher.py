"""Kernel launches at the least host cost: one `pack_into` for a whole run of them, and one driver call for each.

The bindings' structures and calls cost microseconds, so the launches are described in plain memory and the driver is
called directly. It copies a launch's CUlaunchConfig, attributes and argument before it returns.
"""

import ctypes
import functools
import operator
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count
from typing import Any

from fusewright import compat
from fusewright.devices.bound import BoundLaunch, BoundLaunches, Slot, picker
from fusewright.devices.cuda.driver.context import DriverContext, check, failure, library
from fusewright.devices.cuda.driver.tensor_maps import MAP_ALIGNMENT, MAP_BYTES, encode
from fusewright.errors import FusewrightError
from fusewright.fusion.geometry import Grid

MAX_ARGUMENT_BYTES = 4096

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


class _Memory(threading.local):
    """Each thread's own place to describe some launches in. `starts` has where each begins, and then their end."""

    def __init__(self, starts: Sequence[int]) -> None:
        words = (ctypes.c_uint64 * (starts[-1] // 8))()
        starts = [ctypes.addressof(words) + start for start in starts[:-1]]
        inner = [start + at for start in starts for at in (_ATTRIBUTES_AT, _ARGUMENT_AT)]
        places = [(ctypes.c_void_p(start), ctypes.c_void_p(start + _PARAMETERS_AT)) for start in starts]
        self.parts = memoryview(words), inner, places


class _Form:
    """Where the parts of an outline's launches lie in memory. Those that have no blocks are left out.

    `pack(memory, 0, *order(fields))` fills it. The fields are the stream, the addresses inside the memory, three fields
    for each of the `kinds`, and the distinct pointers and tensor maps.
    """

    def __init__(self, launches: BoundLaunches) -> None:
        slots, first = list[Slot](), False
        for slot in launches.outline.slots:
            first = first or slot.first  # a skipped launch hands this on
            if launches.numbers[slot.kind][1].blocks:
                slots.append(slot._replace(first=first))
                first = False
        grids = [launches.numbers[slot.kind][1] for slot in slots]
        mapped = [
            [(x.pointers[spec.pointer], x.kind, at) for at, spec in enumerate(grid.maps)]
            for x, grid in zip(slots, grids, strict=True)
        ]
        kinds = _numbered(((slot.function, slot.kind, slot.first) for slot in slots), 1 + 2 * len(slots), 3)
        pointers = _numbered((x for slot in slots for x in slot.pointers), 1 + 2 * len(slots) + 3 * len(kinds))
        maps = _numbered(chain(*mapped), 1 + 2 * len(slots) + 3 * len(kinds) + len(pointers))
        layout, order, starts = "=", list[int](), [0]
        for number, (slot, grid, own_maps) in enumerate(zip(slots, grids, mapped, strict=True)):
            values = len(launches.numbers[slot.kind][0]) + grid.starts_early
            padding = -8 * (len(slot.pointers) + values) % MAP_ALIGNMENT if own_maps else 0
            if (size := 8 * (len(slot.pointers) + values) + padding + MAP_BYTES * len(own_maps)) > MAX_ARGUMENT_BYTES:
                raise FusewrightError(f"A kernel takes at most {MAX_ARGUMENT_BYTES} bytes of arguments, not {size}.")
            layout += f"{_HEAD}{len(slot.pointers)}Q{8 * values + padding}s" + f"{MAP_BYTES}s" * len(own_maps)
            kind = kinds[slot.function, slot.kind, slot.first]
            order += kind, 0, 1 + 2 * number, kind + 1, 2 + 2 * number, *map(pointers.__getitem__, slot.pointers)
            order += kind + 2, *map(maps.__getitem__, own_maps)
            starts.append(starts[-1] + _ARGUMENT_AT + size)
        self.slots, self.kinds, self.handles = slots, list(kinds), [slot.function.address for slot in slots]
        self.pack, self.order, self.memory = struct.Struct(layout).pack_into, picker(order), _Memory(starts)
        self.pick_addresses, self.pick_offsets = (picker([pointer[part] for pointer in pointers]) for part in (0, 1))
        self.pick_mapped, self.maps = picker([pointers[key[0]] for key in maps]), [key[1:] for key in maps]


def _numbered(items: Iterable[Any], start: int, step: int = 1) -> dict[Any, int]:
    return dict(zip(dict.fromkeys(items), count(start, step), strict=False))


@functools.cache
def _attributes(cluster: int, dependent: bool) -> bytes:
    chosen = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] if cluster > 1 else []
    if dependent:
        chosen.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
    return _ATTRIBUTE_COUNT.pack(len(chosen)) + b"".join(chosen)


def _described(values: tuple[int, ...], grid: Grid, first: bool, dependent_launch: bool) -> tuple[bytes, bytes, bytes]:
    """A launch's dimensions, attributes and values."""
    blocks, threads, cluster, shared_bytes, _, starts_early, _ = grid
    if starts_early:
        values = (*values, not (first and dependent_launch))
    return (
        _DIMENSIONS.pack(blocks, 1, 1, threads, 1, 1, shared_bytes),
        _attributes(cluster, dependent_launch and (starts_early or not first)),
        struct.pack(f"={len(values)}q", *values),
    )


def launcher(context: DriverContext, given: Sequence[BoundLaunch], dependent_launch: bool) -> Callable[..., None]:
    launches = BoundLaunches.of(given)
    numbers, forms = launches.numbers, launches.outline.prepared
    if not any(has_blocks := tuple([each[1].blocks > 0 for each in numbers])):
        return lambda *addresses: None
    form = forms.get(has_blocks) or forms.setdefault(has_blocks, _Form(launches))
    described: list[bytes] = []
    for function, kind, first in form.kinds:
        values, grid = numbers[kind][:2]
        if function.carve_out != grid.carve_out:
            function.set_carve_out(context, grid.carve_out)
        described += _described(values, grid, first, dependent_launch)
    specs = [numbers[kind][1].maps[at] for kind, at in form.maps]
    offsets = form.pick_offsets(launches.offsets)
    is_shifted, pick, pack, order, handles = any(offsets), form.pick_addresses, form.pack, form.order, form.handles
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
            memory, inner, places = form.memory.parts
            fields = [get_stream(index), *inner, *described]
            fields += map(operator.add, pick(addresses), offsets) if is_shifted else pick(addresses)
            if specs:
                fields += map(encode, form.pick_mapped(fields), specs)
            pack(memory, 0, *order(fields))
            for at, (config, parameters) in enumerate(places):
                if status := start(config, handles[at], parameters, None):
                    slot = form.slots[at]
                    raise failure(f"Launching {slot.function.name} as {numbers[slot.kind][1]}", status)
        finally:
            if foreign:
                check(context.api.cuCtxPopCurrent)

    return run
