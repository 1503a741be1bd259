"""Tensor maps: what Hopper's copy engine knows of a tensor. One holds an address, so it is encoded at launch."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

from fusewright.devices.cuda.driver.context import failure
from fusewright.devices.cuda.driver.nvrtc import bindings
from fusewright.fusion.geometry import TensorMap

MAP_BYTES, MAP_ALIGNMENT = 128, 64
# Encoding takes longer than a launch, and PyTorch's allocator hands out the same few addresses again and again.
# Equal layers share one launch's description.
MAX_ENCODED_MAPS, MAX_ADDRESSES_OF_A_LAUNCH = 4096, 256
_NONE, _UINT16, _SWIZZLE_128_BYTES, _PROMOTE_256_BYTES = 0, 1, 3, 3  # the driver's enumerations


@cache
def _encoder() -> Callable[..., int]:
    """Straight from the driver: it wants the map aligned, and the bindings' own is not."""
    return ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled


@lru_cache(MAX_ENCODED_MAPS)
def encode(address: int, spec: Any) -> bytes:
    memory = ctypes.create_string_buffer(MAP_BYTES + MAP_ALIGNMENT)
    start = ctypes.addressof(memory) + -ctypes.addressof(memory) % MAP_ALIGNMENT
    status = _encoder()(
        ctypes.c_void_p(start),
        _UINT16,
        3,
        ctypes.c_void_p(address + 2 * spec.offset),
        (ctypes.c_uint64 * 3)(spec.width, spec.height, spec.batches),
        (ctypes.c_uint64 * 2)(2 * spec.stride, 2 * spec.batch_stride),
        (ctypes.c_uint32 * 3)(spec.box_width, spec.box_height, 1),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        _NONE,  # interleaving
        _SWIZZLE_128_BYTES if spec.swizzled else _NONE,
        _PROMOTE_256_BYTES,
        _NONE,  # zeros beyond the ends
    )
    if status:
        raise failure(f"Encoding {spec}", bindings("driver").CUresult(status))
    return ctypes.string_at(start, MAP_BYTES)


def with_maps(
    packer: Callable[[int, int], Callable[..., None]], pointers: int, values: int, maps: Sequence[TensorMap]
) -> Callable[..., None]:
    """Like `packer(pointers, values)`, whose last arguments are the addresses and the values, with the maps after."""
    padding = bytes(-8 * (pointers + values) % MAP_ALIGNMENT)
    pack = packer(pointers, values + (len(padding) + MAP_BYTES * len(maps)) // 8)

    @lru_cache(MAX_ADDRESSES_OF_A_LAUNCH)
    def tail(*addresses: Any) -> bytes:
        return padding + b"".join(encode(addresses[spec.pointer], spec) for spec in maps)

    def pack_with_maps(*fields: Any) -> None:
        pack(*fields[:-1], fields[-1] + tail(*fields[-1 - pointers : -1]))

    return pack_with_maps
