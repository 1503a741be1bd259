"""Builds kernels op by op and runs them, with no front end."""

from functools import cache

import torch

from fusewright.devices.bound import BoundLaunch
from fusewright.devices.cpu import CpuDevice
from fusewright.devices.cpu.launcher import RUNNER
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.fusion.kernel import Access, Affine, Buffer, Kernel, Op
from fusewright.ir.primitives import COMPARISONS, compute_type
from fusewright.plan.assumptions import Assumptions


@cache
def build(name, source, flags=()):
    toolchain = CppToolchain(flags)
    return toolchain.load(toolchain.compile(source, name), name)


class Sketch:
    """Tensors broadcast against the kernel's axes, outer then inner."""

    def __init__(self, outer, inner=()):
        self.outer, self.inner = tuple(outer), tuple(inner)
        self.ops, self.tensors, self.written = [], [], set()

    def op(self, kind, *args, dtype=None, attr=None, mask=None):
        dtype = dtype or (torch.bool if kind in COMPARISONS else self.ops[args[-1]].dtype)
        self.ops.append(Op(kind, compute_type(dtype) if kind == "matmul" else dtype, args, attr, mask))
        return len(self.ops) - 1

    def _access(self, tensor, steps, offset=0):
        self.tensors.append(tensor)
        strides = [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        padding = [0] * (len(self.outer + self.inner) - tensor.ndim)
        return Access(len(self.tensors) - 1, Affine(offset, (*padding, *strides)), tuple(steps))

    def load(self, tensor, *indices, steps=(), mask=None, offset=0):
        return self.op("load", *indices, dtype=tensor.dtype, attr=self._access(tensor, steps, offset), mask=mask)

    def store(self, tensor, value, *indices, steps=(), kind="store"):
        self.written.add(len(self.tensors))
        self.op(kind, value, *indices, dtype=tensor.dtype, attr=self._access(tensor, steps))
        return tensor

    def output(self, value, shape=None):
        return self.store(torch.empty(shape or self.outer + self.inner, dtype=self.ops[value].dtype), value)

    @property
    def kernel(self):
        buffers = tuple(Buffer(t.dtype, slot in self.written, False) for slot, t in enumerate(self.tensors))
        return Kernel(self.outer, self.inner, buffers, tuple(self.ops))

    def launch(self, scheduler=None):
        sizes = Assumptions({})
        return scheduler(self.kernel, sizes) if scheduler else CpuDevice().schedule([self.kernel], sizes)[0]

    def bind(self, scheduler=None, flags=()):
        """The launch, and a function that runs it."""
        launch = self.launch(scheduler)
        pointers = tuple((buffer, 0) for _, buffer in launch.pointers)
        bound = BoundLaunch(build(launch.name, launch.source, flags), pointers, launch.values, launch.geometry, True)
        launcher = CpuDevice().launcher([bound], [build(*RUNNER)])
        return launch, lambda: launcher(*(tensor.data_ptr() for tensor in self.tensors))

    def run(self, scheduler=None, flags=()):
        """Gives the name of the scheduler."""
        launch, run = self.bind(scheduler, flags)
        run()
        return launch.scheduler
