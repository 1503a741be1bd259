"""Tensor maps: what Hopper's copy engine knows of a tensor. One holds an address, so it is encoded at launch."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

from fusewright.devices.cuda.driver.context import failure, library

MAP_BYTES, MAP_ALIGNMENT = 128, 64
# Encoding takes longer than a launch, and PyTorch's allocator hands out the same few addresses again and again.
MAX_ENCODED_MAPS = 4096
_NONE, _UINT16, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES = 0, 1, 3, 3  # the driver's enumerations
_UNIT_STEPS = struct.pack("3I", 1, 1, 1)
_Memory = ctypes.c_char * (MAP_BYTES + MAP_ALIGNMENT)


@cache
def _encoder() -> Callable[..., int]:
    """Straight from the driver: it wants the map aligned, and the bindings' own is not."""
    function = library().cuTensorMapEncodeTiled
    function.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 2, *[ctypes.c_void_p] * 5, *[ctypes.c_int] * 4]
    return function


@lru_cache(MAX_ENCODED_MAPS)
def encode(address: int, spec: Any) -> bytes:
    memory = _Memory()
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_ALIGNMENT
    status = _encoder()(
        start,
        _UINT16,
        3,
        address + 2 * spec.offset,
        struct.pack("3Q", spec.width, spec.height, spec.batches),
        struct.pack("2Q", 2 * spec.stride, 2 * spec.batch_stride),
        struct.pack("3I", spec.box_width, spec.box_height, 1),
        _UNIT_STEPS,
        _NONE,  # interleaving
        _SWIZZLE_128_BYTES if spec.swizzled else _NONE,
        _PROMOTE_256_BYTES,
        _NONE,  # zeros beyond the ends
    )
    if status:
        raise failure(f"Encoding {spec}", status)
    return ctypes.string_at(start, MAP_BYTES)
