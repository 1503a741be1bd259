"""What a file's binaries need of the machine that runs them."""

import platform
from typing import Any

import torch

from fusewright.devices import device_for
from fusewright.devices.adapter import Adapter, name_of
from fusewright.devices.cpu import CpuDevice
from fusewright.devices.cpu.toolchain import CppToolchain, processor_features
from fusewright.devices.protocol import Device
from fusewright.errors import FusewrightError
from fusewright.fusion.geometry import Grid

Target = dict[str, Any]


def generator(where: torch.device, march: str | None) -> Device | None:
    device = device_for(where)
    if march and type(device) is CpuDevice:
        device = CpuDevice()
        device.toolchain = CppToolchain(march=march.strip().lower())
    return device


def describe(device: Any, compiles: bool = True) -> Target:
    """What the device's binaries need, or without `compiles` what it offers, which takes no compiler to find."""
    if isinstance(device, Adapter):
        plugin = {"plugin": f"{name_of(device.plugin)} {device.plugin.version}".strip()}
        return (describe(device.base, compiles) if device.base else {}) | plugin
    if isinstance(device, CpuDevice):
        toolchain: Any = device.toolchain
        features = toolchain.features if compiles else processor_features()
        return {"architecture": platform.machine(), "features": sorted(features)}
    return {"architecture": "sm_{}{}".format(*device.card.capability)} if device else {}


def place(kind: str, index: Any, alone: bool) -> torch.device:
    """Where a file's device is here. A file with one GPU runs on the current one."""
    if kind == "cuda":
        count = torch.cuda.device_count()
        if count <= (0 if alone else index or 0):
            raise FusewrightError(f"it was exported for the GPU cuda:{index}, and PyTorch sees {count} GPUs here")
        return torch.device(kind, torch.cuda.current_device() if alone else index)
    try:
        return torch.device(kind, index)
    except RuntimeError as error:
        raise FusewrightError(f"it needs a device of type {kind!r}. Import the package that adds it") from error


def require_cluster(where: torch.device, function: Any, grid: Grid) -> None:
    """Cards of one architecture differ in how large a cluster may be."""
    device: Any = device_for(where)
    card = getattr(device, "base", device).card  # a plug-in may borrow the kernels
    shared_bytes = grid.shared_bytes if isinstance(grid.shared_bytes, int) else 0
    if grid.cluster > (allowed := card.largest_cluster_of(function, grid.threads, shared_bytes)):
        raise FusewrightError(
            f"it launches clusters of {grid.cluster} blocks, and {where} here ({card.name}) allows only {allowed}. "
            "Export it again on a GPU or a MIG slice like this one"
        )


def require(needed: Target, where: torch.device) -> None:
    offered = describe(device_for(where), compiles=False)
    for key, what in ("plugin", "device plug-in"), ("architecture", "architecture"):
        if needed.get(key) != offered.get(key):
            raise FusewrightError(
                f"it was compiled for the {what} {needed.get(key)}, and {where} here has {offered.get(key)}. "
                "Export it again on a machine like this one"
            )
    if missing := sorted({*needed.get("features", ())} - {*offered.get("features", ())}):
        raise FusewrightError(
            f"it uses the CPU instruction sets {', '.join(missing)}, which this processor lacks. "
            "Export it again with an older `march`, such as x86-64-v3"
        )
