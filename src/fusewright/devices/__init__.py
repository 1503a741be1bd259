"""The Device protocol, what C-family source generators share, and the CPU and CUDA devices."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fusewright.devices.protocol import Device

_devices: dict[torch.device, Device | None] = {}


def device_for(device: torch.device) -> Device | None:
    """None if no code is generated for this kind of device."""
    if device not in _devices:
        _devices.setdefault(device, _create(device))
    return _devices[device]


def _create(device: torch.device) -> Device | None:
    if device.type == "cpu":
        from fusewright.devices.cpu import CpuDevice

        return CpuDevice()
    if device.type == "cuda" and torch.version.hip is None:
        from fusewright.devices.cuda.card import Card
        from fusewright.devices.cuda.device import CudaDevice

        return CudaDevice(Card(device.index))
    return None


@contextmanager
def override(device: torch.device, replacement: Device | None) -> Iterator[None]:
    """Programs built meanwhile use `replacement` for tensors on `device`. Tests emulate CUDA this way."""
    original = device_for(device)
    _devices[device] = replacement
    try:
        yield
    finally:
        _devices[device] = original
