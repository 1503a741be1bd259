"""Weights and buffers, as safetensors members small enough to pass through memory one at a time."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import safetensors.torch
import torch

from fusewright.aot.archive import Archive
from fusewright.aot.notation import dtype_named, integer
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import hint

# The C library reuses blocks this small. Larger ones are new pages each time, which takes longer than writing them.
MEMBER_BYTES = 16 << 20
# Every version of safetensors both writes and reads these. Any other dtype is stored as bytes.
_PLAIN_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
)


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    """The elements from a tensor's first to its last, as they lie."""
    return tensor.as_strided((hint(Layout(tuple(tensor.shape), tensor.stride()).span),), (1,))


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    """Safetensors takes only contiguous tensors that share no memory."""
    stored = tensor.detach()
    if not (stored.is_contiguous() and stored.dtype in _PLAIN_DTYPES):
        stored = _memory(stored) if stored.dtype in _PLAIN_DTYPES else _memory(stored).view(torch.uint8)
    return stored.to("cpu", copy=True)


def members(entries: Sequence[dict[str, Any]], tensors: Sequence[torch.Tensor]) -> Iterator[tuple[str, bytes]]:
    """Each entry is told its "member"."""
    number = filled = 0
    for entry, tensor in zip(entries, tensors, strict=True):
        if filled and filled + tensor.nbytes > MEMBER_BYTES:
            number, filled = number + 1, 0
        entry["member"], filled = f"weights/{number}.safetensors", filled + tensor.nbytes
    for member, pairs in groupby(zip(entries, tensors, strict=True), lambda pair: pair[0]["member"]):
        yield member, safetensors.torch.save({entry["names"][0]: _storable(tensor) for entry, tensor in pairs})


def read(archive: Archive, devices: Sequence[torch.device]) -> list[torch.Tensor]:
    tensors = []
    for member, entries in groupby(archive.program["state"], itemgetter("member")):
        try:
            stored = safetensors.torch.load(archive.read(member))
        except safetensors.SafetensorError as error:
            raise archive.damaged(f"{member!r} is not valid safetensors ({error})") from error
        for entry in entries:
            name, dtype = entry["names"][0], dtype_named(entry["dtype"])
            sizes, strides = (tuple(map(integer, entry[key])) for key in ("sizes", "strides"))
            data, declared = stored.pop(name), Layout(sizes, strides).span * dtype.itemsize
            if data.nbytes != declared or min((0, *sizes, *strides)) < 0:
                raise archive.damaged(f"{name!r} is declared with {declared} bytes, and has {data.nbytes}")
            tensors.append(torch.empty_strided(sizes, strides, dtype=dtype, device=devices[entry["device"]]))
            if declared:
                _memory(tensors[-1]).view(torch.uint8).copy_(data.view(-1).view(torch.uint8))
    return tensors
