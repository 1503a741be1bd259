"""The CPU: C++ with vector extensions from the system's compiler, run on PyTorch's threads."""

from fusewright.devices.cpu.device import CpuDevice

__all__ = ["CpuDevice"]
