"""Binds the two kinds of paged attention to a device's kernels. Latent attention is the case of one shared head."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fusewright import compat
from fusewright.counters import counters
from fusewright.devices.paged import Constants, Paged
from fusewright.devices.protocol import BoundLaunch, Device
from fusewright.fusion.scheduler import SCRATCH
from fusewright.ir.sizes import hint
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.caches.kernel_cache import Source

_address = Tensor.data_ptr


def bind_attention(op: Any, device: Device, *args: Any) -> Callable[..., None]:
    scale, window, soft_cap, sinks = (*args[9:], None, None, None)[:4]
    plain = _bind(device, args[:9], (0, 0, 1, 2, 3, 4, 5, 6, 7, 8), scale, latent=False)
    if window is None and soft_cap is None and sinks is None:
        return plain

    def run(*tensors: Tensor) -> None:
        """The kernels append to the cache, and PyTorch's ops attend."""
        plain(*tensors[:9])
        q, _, _, k_cache, v_cache, table, lengths, starts, output, *sinks = tensors
        for pages, length, start, end in zip(
            table, lengths.tolist(), starts.tolist(), starts[1:].tolist(), strict=False
        ):
            key = torch.arange(max(0, length - (end - start) - (window or length) + 1), length, device=q.device)
            slots = pages[key // k_cache.shape[1]].long(), key % k_cache.shape[1]
            k, v = (x[slots].float().repeat_interleave(q.shape[1] // x.shape[2], 1) for x in (k_cache, v_cache))
            scores = torch.einsum("thd,shd->hts", q[start:end].float(), k) * scale
            scores = scores if soft_cap is None else (scores / soft_cap).tanh() * soft_cap
            age = torch.arange(length - (end - start), length, device=q.device)[:, None] - key
            scores = scores.masked_fill((age < 0) | (age >= (window or length)), -torch.inf)
            columns = [scores, *(x.float()[:, None, None].expand(-1, end - start, 1) for x in sinks)]
            output[start:end] = torch.einsum("hts,shd->thd", torch.cat(columns, -1).softmax(-1)[..., : len(key)], v)

    return run


def bind_mla(op: Any, device: Device, *args: Any) -> Callable[..., None]:
    *tensors, scale = args
    tensors[2:5] = [x.unsqueeze(-2) for x in tensors[2:5]]
    return _bind(device, tensors, (0, 1, 2, 3, 4, 4, 5, 6, 7, 8), scale, latent=True)


def _bind(
    device: Device, tensors: Sequence[Tensor], roles: Sequence[int], scale: float, latent: bool
) -> Callable[..., None]:
    """`roles` has the position among the tensors of each of the kernels' operands."""
    operands = [tensors[at] for at in roles]
    q, _, k, v, cache_of_k, _, table, lengths, starts, _ = operands
    if q.numel() == 0 or lengths.numel() == 0:
        return lambda *tensors: None
    steps = tuple(step for x in operands for step in x.stride()[: x.ndim - x.is_floating_point()])
    runs = [size for x in operands if x.is_floating_point() for size in (*x.stride()[:-1], x.shape[-1])]
    aligned = all(size * q.itemsize % 16 == 0 for size in runs)
    dtypes, heads, (pages, page_size) = (
        (q.dtype, table.dtype, lengths.dtype, starts.dtype),
        k.shape[1],
        cache_of_k.shape[:2],
    )
    constants = Constants(dtypes, heads, q.shape[1] // heads, k.shape[2], v.shape[2], page_size, latent, aligned)
    problem = Paged(constants, q.shape[0], table.shape[0], pages, table.shape[1], scale, steps)

    @cache
    def prepared(addresses_aligned: bool) -> Callable[..., None]:
        fitted = constants._replace(aligned=aligned and addresses_aligned)
        return _launcher(device, problem._replace(constants=fitted), roles)

    def run(*tensors: Tensor) -> None:
        a = [*map(_address, tensors)]
        compat.increment_versions((*tensors[3 + latent : 5], tensors[8]))
        prepared((a[0] | a[1] | a[2] | a[3] | a[4] | a[8]) % 16 == 0)(*a)

    return run


def _launcher(device: Device, problem: Paged, roles: Sequence[int]) -> Callable[..., None]:
    launches = device.paged_attention(problem)
    sources = [Source(device, launch.name, launch.source) for launch in launches]
    support = [Source(device, *function) for function in device.support]
    functions = kernel_cache.load(sources + support)
    bound: list[Any] = []
    for launch, source in zip(launches, sources, strict=True):
        if launch.geometry[0]:
            pointers = tuple((0 if pointer == SCRATCH else 1 + roles[pointer[1]], 0) for pointer in launch.pointers)
            bound.append(BoundLaunch(functions[source], pointers, launch.values, launch.geometry, not bound))  # type: ignore[arg-type]
    start = device.launcher(bound, [functions[source] for source in support])
    nbytes = max(hint(launch.scratch) for launch in launches)
    allocate = device.allocator(nbytes)

    def run(*addresses: int) -> None:
        scratch = allocate((nbytes,), (1,), torch.uint8) if nbytes else None
        start(0 if scratch is None else _address(scratch), *addresses)
        counters.kernel_launches += len(bound)

    return run
