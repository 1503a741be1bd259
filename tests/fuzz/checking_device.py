"""A device that evaluates kernels on arrays, with no compiler, and asserts what `Kernel` promises to real devices."""

import ctypes
import math
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch

from fusewright import devices, heuristics
from fusewright.fusion.scheduler import Launch
from fusewright.ir import interpreter
from fusewright.ir.primitives import REDUCTIONS, SCANS, compute_type, identity
from fusewright.ir.sizes import Expr, evaluate
from fusewright.plan import split_reductions
from fusewright.plan.convolutions import Preferences
from fusewright.plan.target import Offer
from fusewright.program.program import KernelStep
from fusewright.runtime.stage import StageRunner


class _NoToolchain:
    identity = "none"

    def compile(self, source, name):
        return b""

    def load(self, binary, name):
        return None


class CheckingDevice:
    """Its limits are far more eager than a real device's, so that small programs reach every path."""

    support, graphs, uses_arena, toolchain = (), None, True, _NoToolchain()

    def __init__(self, packs=True, parts=1, products=True, prologues=True):
        self.packs, self.parts, self.products, self.prologues = packs, parts, products, prologues
        self.storages = []  # of the arguments: a view may reach beyond its input's own elements

    @contextmanager
    def installed(self):
        """The protocol tells a device nothing of a buffer's extent, so this listens in on the stage being bound."""
        bind = StageRunner.bind

        def listening(runner, values, misaligned=None):
            known = dict(zip(runner.stage.symbols, values, strict=True))
            steps = [step for step in runner.stage.steps if isinstance(step, KernelStep)]
            written = {memory for step in runner.stage.steps for memory in step.written}
            for step in steps:
                buffers = [buffer for kernel in step.kernels for buffer in kernel.buffers]
                assert not any(b.constant and m in written for b, m in zip(buffers, step.memories, strict=True))
            self._known = known
            self._steps = iter(
                (step.kernels, [(evaluate(runner.memories[m].nbytes, known), m) for m in step.memories])
                for step in steps
            )
            return bind(runner, values, misaligned)

        with (
            mock.patch.object(StageRunner, "bind", listening),
            mock.patch.object(split_reductions, "PART_ALIGNMENT", 2),
            devices.override(torch.device("cpu"), self),
        ):
            yield self

    def offer(self, request):
        return Offer("checking", [heuristics.GENERATED if self.products else heuristics.LIBRARY])

    def convolves(self, x, weight):
        return Preferences(channels_last=True, separate_bias=True, channel_multiple=4)

    def attends(self, attention, sizes):
        return devices.Refusal("it evaluates no attention")

    def splits(self, outputs, length, contiguous):
        return self.parts if length > self.parts else 1

    def takes_prologue(self, product, side):
        return self.prologues

    def pack(self, kernel):
        return "all" if self.packs else None

    def schedule(self, kernels, sizes):
        pointers = tuple((which, at) for which, kernel in enumerate(kernels) for at in range(len(kernel.buffers)))
        aligned = tuple(int(buffer.aligned) for kernel in kernels for buffer in kernel.buffers)
        return [Launch("checking", "kernel", "", pointers, aligned, ())]

    def allocator(self, nbytes):
        def allocate(sizes, strides, dtype):
            tensor = torch.empty_strided(sizes, strides, dtype=dtype)
            assert tensor.untyped_storage().nbytes() == nbytes
            ctypes.memset(tensor.data_ptr(), 0x7B, nbytes)  # so that nothing is right by luck
            return tensor

        return allocate

    def launcher(self, launches, support):
        known, steps = self._known, [next(self._steps) for _ in launches]

        def run(*addresses):
            for launch, (kernels, extents) in zip(launches, steps, strict=True):
                starts = [addresses[which] + offset for which, offset in launch.pointers]
                assert not any(start % 16 and aligned for start, aligned in zip(starts, launch.values, strict=True))
                regions = iter([self._region(start, *extent) for start, extent in zip(starts, extents, strict=True)])
                runs = [_Run(kernel, [next(regions) for _ in kernel.buffers], known) for kernel in kernels]
                _check_races(runs)
                for finished in runs:
                    finished.commit()

        return run

    def _region(self, start, nbytes, memory):
        for storage in self.storages:
            if storage.data_ptr() <= start < storage.data_ptr() + storage.nbytes():
                return _Region(start, storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        return _Region(start, start, start + nbytes)


@dataclass
class _Region:
    start: int
    low: int
    high: int

    def locate(self, elements, dtype):
        """A tensor over the region, and the positions in it of these elements."""
        before, after = (self.start - self.low) // dtype.itemsize, (self.high - self.start) // dtype.itemsize
        assert -before <= elements.min() and elements.max() < after, "an access is outside its buffer"
        raw = (ctypes.c_char * ((before + after) * dtype.itemsize)).from_address(self.start - before * dtype.itemsize)
        return torch.frombuffer(raw, dtype=dtype), torch.from_numpy(elements + before)


@dataclass
class _Touch:
    kind: str
    region: _Region
    dtype: torch.dtype
    elements: np.ndarray  # at each point
    active: np.ndarray

    def bytes_and_points(self):
        points = np.flatnonzero(self.active)
        first = self.region.start + self.elements[self.active] * self.dtype.itemsize
        return (first[:, None] + np.arange(self.dtype.itemsize)).ravel(), points.repeat(self.dtype.itemsize)


class _Run:
    """One kernel, evaluated at all its points at once. Its stores wait for `commit`."""

    def __init__(self, kernel, regions, known):
        assert kernel.outer and bool(kernel.inner) <= bool(kernel.rounds or kernel.find(*SCANS))
        if scans := kernel.find(*SCANS):
            assert len(scans) == 1 and not kernel.rounds and not any(kernel.ops[at].attr.steps for at in kernel.stores)
        assert not (kernel.inner and kernel.find("accumulate")), "a kernel that accumulates has inner axes"
        assert kernel.extents == (1,) or 1 not in (kernel.inner if kernel.outer == (1,) else kernel.extents)
        self.kernel, self.regions, self.known = kernel, regions, known
        self.shape = tuple(map(self.size, kernel.extents))
        self.inner = tuple(range(len(kernel.outer), len(self.shape)))
        self.coordinates = np.indices(self.shape, sparse=True)
        self.values, self.touches, self.pending = [], [], []
        for position, op in enumerate(kernel.ops):
            self.values.append(self.evaluate(position, op))

    def size(self, size):
        assert not isinstance(size, Expr) or size.symbols <= self.known.keys(), f"{size} is not bound yet"
        return evaluate(size, self.known)

    def affine(self, place):
        steps = zip(self.coordinates, place.strides, strict=True)
        start = np.full([1] * len(self.shape), self.size(place.offset))
        return sum((axis * self.size(stride) for axis, stride in steps if stride != 0), start)

    def evaluate(self, position, op):
        args = [self.values[arg] for arg in op.args]
        mask = torch.tensor(True) if op.mask is None else self.values[op.mask]
        match op.kind:
            case "number" | "size":
                number = self.size(op.attr) if op.kind == "size" else eval(op.attr, vars(math).copy())
                return torch.tensor(number, dtype=op.dtype).view([1] * len(self.shape))
            case "position":
                return torch.from_numpy(self.affine(op.attr))
            case "inside":
                index = self.affine(op.attr[0])
                return torch.from_numpy((index >= 0) & (index < self.size(op.attr[1])))
            case "checked":
                bound = self.size(op.attr.size)
                index = torch.where(args[0] < 0, args[0] + bound, args[0]) if op.attr.wraps else args[0]
                if (mask & ((index < 0) | (index >= bound))).any() and all(self.shape):
                    raise op.attr.error("index out of range")
                return index
            case "load" | "store" | "accumulate":
                return self.access(position, op, args, mask)
            case "matmul":
                return (args[0].to(op.dtype) * args[1].to(op.dtype)).expand(self.shape).sum(self.inner, keepdim=True)
            case "quotient" | "rest":
                args[1] = torch.where(mask, args[1], 1)
        if op.kind in SCANS:
            rows = args[0].expand(self.shape).flatten(self.inner[0])
            return interpreter.prefixes(op.kind, rows, -1).reshape(self.shape).to(op.dtype)
        if op.kind in REDUCTIONS:
            result = args[0].expand(self.shape)
            for axis in self.inner:
                result = torch.cat(
                    [result, result.new_full(_with(result.shape, axis), identity(op.kind, op.dtype))], axis
                )
                result = getattr(result, op.kind)(axis, keepdim=True)
            return result.to(op.dtype)
        function = interpreter._SPECIAL.get(op.kind) or getattr(torch, op.kind)
        return function(*(arg.to(compute_type(arg.dtype)) for arg in args)).to(op.dtype)

    def access(self, position, op, args, mask):
        access, loads = op.attr, op.kind == "load"
        assert self.kernel.buffers[access.buffer].dtype == op.dtype
        assert loads or (self.kernel.buffers[access.buffer].written and args[0].dtype == op.dtype)
        shape = self.shape
        if not self.kernel.is_inner(position):  # it happens even if the inner axes are empty
            shape = tuple(min(size, 1) if loads and size else 1 for size in shape[len(self.kernel.outer) :])
            shape = self.shape[: len(self.kernel.outer)] + shape
        elements = self.affine(access.place)
        for index, step in zip(args[0 if loads else 1 :], access.steps, strict=True):
            elements = elements + index.numpy() * self.size(step)
        elements, active = np.broadcast_to(elements, shape), np.broadcast_to(mask.numpy(), shape)
        region, result = self.regions[access.buffer], torch.full(shape, 77, dtype=op.dtype)
        if active.any():
            memory, places = region.locate(elements[active], op.dtype)
            if loads:
                result[torch.from_numpy(active.copy())] = memory[places]
            else:
                fold = access.fold if op.kind == "accumulate" else None
                self.pending.append((memory, places, args[0].expand(shape).flatten(), fold))
                once = access.steps or len(np.unique(elements)) == elements.size
                assert once, "several points store one element"
            everywhere = (np.broadcast_to(part, self.shape) for part in (elements, active))
            self.touches.append(_Touch(op.kind, region, op.dtype, *everywhere))
        return result

    def commit(self):
        for write in self.pending:
            interpreter.put(*write)


def _with(shape, axis):
    return [1 if at == axis else size for at, size in enumerate(shape)]


def _check_races(runs):
    touches = [(run, touch) for run in runs for touch in run.touches]
    for writer, write in touches:
        for run, touch in touches if write.kind != "load" else ():
            if touch is not write and touch.region.low < write.region.high and write.region.low < touch.region.high:
                (written, owners), (touched, points) = write.bytes_and_points(), touch.bytes_and_points()
                if (shared := np.isin(touched, written)).any():
                    assert run is writer, "kernels of one step depend on each other"
                    assert touch.kind == "load", "two stores of a kernel overlap"
                    order = written.argsort()
                    same = np.array_equal(
                        owners[order[written.searchsorted(touched[shared], sorter=order)]], points[shared]
                    )
                    assert same and len(np.unique(written)) == len(written), "a point reads what another writes"
