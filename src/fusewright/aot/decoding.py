"""Reads the JSON of a .fw file into a Program that the ordinary runtime runs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusewright import compat
from fusewright.aot import extents, targets
from fusewright.aot.archive import Archive
from fusewright.aot.notation import Json, Saved, SizeReader, dtype_named, integer, read_constant, read_geometry
from fusewright.devices import device_for
from fusewright.devices.protocol import Device
from fusewright.errors import FusewrightError
from fusewright.fusion.geometry import Grid
from fusewright.fusion.kernel import Buffer, Kernel, Op
from fusewright.fusion.scheduler import SCRATCH, Launch
from fusewright.ir.graph import Fallback, Operand, Promise
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr
from fusewright.plan.assumptions import Assumptions
from fusewright.program.program import CallStep, KernelStep, Memory, Program, Stage, Step, Window
from fusewright.runtime.caches import kernel_cache


@dataclass(frozen=True)
class SavedDevice:
    """Schedules a kernel by choosing among the variants that its one op holds. A source is a binary's hash."""

    real: Device
    support: tuple[tuple[str, str], ...]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def schedule(self, kernels: Sequence[Kernel], sizes: Assumptions) -> Sequence[Launch]:
        for conditions, launches in kernels[0].ops[0].attr:
            if all(sizes.at_most(0, condition) for condition in conditions):
                return launches
        raise ValueError(
            "The file has no kernel for these sizes: they are too large, or its range is so wide that it was only "
            "sampled. Export the model again with narrower ranges for its dynamic dimensions."
        )


def _accepts_calls_of(op: Any, saved: str) -> bool:
    """Whether the op has the saved schema, or has since only gained parameters with defaults at its end."""
    current = compat.schema(op)
    (old, _, old_results), (new, _, results) = (text.partition(") -> ") for text in (saved, str(current)))
    if results != old_results or not f"{new}, ".startswith(f"{old}, "):
        return False
    added = [x for x in current.arguments if not re.search(rf" {x.name}(=|, |$)", old)]
    return all(x.has_default_value() for x in added)


def op_named(name: str, schema: str) -> Any:
    namespace, packet, overload = name.split(".")
    op = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(op, compat.OpOverload):
        raise FusewrightError(
            f"it calls the op {namespace}::{packet}, which is not registered. Import the module or load the library "
            "that defines it first"
        )
    # PyTorch keeps its own ops compatible with older calls.
    if namespace != "aten" and not _accepts_calls_of(op, schema):
        raise FusewrightError(f"it calls {schema}, but the op that is registered is {compat.schema(op)}")
    return op


def kept_results(step: Json) -> dict[int, Json]:
    """By position, the results of a call that become memories."""
    return {at: x for at, x in enumerate(step.get("results", ())) if x and x.get("memory") is not None}


class Decoder:
    """Raises a FusewrightError, worded as a reason, if PyTorch lacks an op or a device that the file uses."""

    def __init__(self, archive: Archive) -> None:
        self._archive, self._file = archive, archive.program
        self.size = SizeReader(self._file["sizes"])
        self.symbols = tuple(self.size.symbol(name, integer(x["min"])) for name, x in self._file["symbols"].items())
        calls = [
            step for p in self._file["programs"] for stage in p["stages"] for step in stage["steps"] if "op" in step
        ]
        self._ops = {name: op_named(name, schema) for name, schema in {c["op"]: c["schema"] for c in calls}.items()}
        for name in (name for call in calls for name in call["binds"]):
            self.size.symbol(name)
        listed = self._file["devices"]
        alone = sum(entry["type"] == "cuda" for entry in listed) == 1
        self.places = [targets.place(entry["type"], entry["index"], alone) for entry in listed]
        self.devices: dict[torch.device, Any] = {}
        for where, entry in zip(self.places, listed, strict=True):
            device = device_for(where)
            self.devices[where] = device and SavedDevice(device, tuple(map(self._binary, entry["support"])))
        self._clustered: dict[int, Grid] = {}  # by binary, a launch of it in clusters
        self._kernels = [Op("saved", torch.bool, attr=tuple(map(self._variant, k))) for k in self._file["kernels"]]

    def load_binaries(self) -> None:
        with self._archive.refusing():
            for where, entry in zip(self.places, self._file["devices"], strict=True):
                if entry["target"]:
                    targets.require(entry["target"], where)
        for number, entry in enumerate(self._file["binaries"]):
            where = self.places[entry["device"]]
            source = kernel_cache.Source(self.devices[where], *self._binary(number))
            kernel_cache.provide(source, self._archive.read(entry["member"]))
            if grid := self._clustered.get(number):
                with self._archive.refusing():
                    targets.require_cluster(where, kernel_cache.load([source])[source], grid)

    def _binary(self, number: int) -> tuple[str, str]:
        entry = self._file["binaries"][number]
        return entry["function"], self._archive.digests[entry["member"]]

    def _variant(self, variant: Json) -> tuple[Any, ...]:
        return self.size.each(variant["conditions"]), tuple(map(self._launch, variant["launches"]))

    def _launch(self, launch: Json) -> Launch:
        pointers = tuple(SCRATCH if at is None else (0, integer(at)) for at in launch["pointers"])
        values, geometry = self.size.each(launch["values"]), read_geometry(launch["geometry"], self.size)
        if isinstance(geometry, Grid) and not all(0 <= own.pointer < len(pointers) for own in geometry.maps):
            raise ValueError("a tensor map refers to a pointer that its launch lacks")
        if isinstance(geometry, Grid) and geometry.cluster > 1:
            self._clustered[launch["binary"]] = geometry
        return Launch(
            launch["scheduler"],
            *self._binary(launch["binary"]),
            pointers,
            values,
            geometry,
            self.size(launch["scratch"]),
        )

    def layout(self, entry: Json) -> Layout:
        return Layout(
            self.size.each(entry["sizes"]), self.size.each(entry["strides"]), self.size(entry.get("offset", 0))
        )

    def memory(self, entry: Json) -> Memory:
        return Memory(self.layout(entry), dtype_named(entry["dtype"]), self.places[entry["device"]])

    def value(self, saved: Any, windows: list[Window]) -> Any:
        """The tensors that it mentions join `windows`."""
        if isinstance(saved, list):
            return [self.value(item, windows) for item in saved]
        match saved:
            case {"tensor": view} | {"item": view}:
                windows.append(Window(integer(view["memory"]), self.layout(view), dtype_named(view["dtype"])))
                return Operand(len(windows) - 1, bool(view.get("conj")), bool(view.get("neg")), "item" in saved)
            case {"size": size} | {"truth": size}:
                return self.size(size)
            case {"device": number}:
                return self.places[number]
        return read_constant(saved)

    def program(self, saved: Json, state: Sequence[torch.Tensor]) -> Program:
        """Its inputs are the file's symbols, and then those of the file's inputs that are tensors."""
        memories, returned = tuple(map(self.memory, saved["memories"])), list[Window]()
        outputs = tuple(self.value(saved["outputs"], returned))
        tensors = [(integer(m), x) for m, x in zip(saved["inputs"], self._file["inputs"], strict=True) if m is not None]
        inputs: tuple[Any, ...] = (
            *self.symbols,
            *(Window(m, memories[m].layout, memories[m].dtype) for m, _ in tensors),
        )
        written = tuple(at for at, (_, entry) in enumerate(tensors, len(self.symbols)) if entry["written"])
        constants = {integer(memory): state[position] for position, memory in saved["state"]}

        steps = [tuple(self._step(step, memories) for step in stage["steps"]) for stage in saved["stages"]]
        last_use = {memory: at for at, group in enumerate(steps) for step in group for memory in step.memories}
        last_use |= {window.memory: len(steps) for window in returned}
        existing, symbols, stages = {*constants, *(memory for memory, _ in tensors)}, self.symbols, []
        for at, (stage, group) in enumerate(zip(saved["stages"], steps, strict=True)):
            used = [memory for step in group for memory in step.memories]
            takes = tuple(memory for memory in dict.fromkeys(used) if memory in existing)
            gives = tuple(memory for memory in dict.fromkeys(used) if memory not in existing and last_use[memory] > at)
            offsets = {integer(memory): self.size(offset) for memory, offset in stage["offsets"]}
            arenas = {self.places[device]: self.size(nbytes) for device, nbytes in stage["arenas"]}
            changes = frozenset(memory for step in group for memory in step.written).intersection(takes)
            replayable = bool(stage["replayable"] and self.devices[group[0].device].graphs)
            traffic = sum(memory.nbytes * count for memory, count in Counter(memories[m] for m in used).items())
            stages.append(Stage(group, symbols, takes, gives, offsets, arenas, replayable, changes, traffic))
            existing.update(gives)
            symbols += stages[-1].binds
        program = Program(memories, inputs, constants, written, tuple(stages), tuple(returned), outputs, ())
        given = [*tensors, *((memory, self._file["state"][position]) for position, memory in saved["state"])]
        self._check_extents(program, {memory: self.memory(entry) for memory, entry in given}, saved["conditions"])
        return program

    def _check_extents(self, program: Program, given: dict[int, Memory], conditions: list[Saved]) -> None:
        ranges = {s: (x["min"], x["max"]) for s, x in zip(self.symbols, self._file["symbols"].values(), strict=True)}
        if fault := extents.fault(program, given, ranges, self.size.each([*self._file["conditions"], *conditions])):
            raise self._archive.damaged(fault)

    def _step(self, step: Json, memories: Sequence[Memory]) -> Step:
        where, written = self.places[step["device"]], tuple(map(integer, step["writes"]))
        if "kernel" in step:
            used = tuple(map(integer, step["memories"]))
            buffers = tuple(Buffer(memories[memory].dtype, memory in written, False) for memory in used)
            launches = (launch for variant in self._file["kernels"][step["kernel"]] for launch in variant["launches"])
            if not all(at is None or 0 <= at < len(used) for launch in launches for at in launch["pointers"]):
                raise self._archive.damaged("a launch points to a memory that its step lacks")
            return KernelStep(where, (Kernel((), (), buffers, (self._kernels[step["kernel"]],)),), (used,))
        operands: list[Window] = []
        args = tuple(self.value(step["args"], operands))
        kwargs = {name: self.value(value, operands) for name, value in step["kwargs"].items()}
        promises, binds = tuple(map(self._promise, step["results"])), tuple(map(self.size.symbol, step["binds"]))
        results = {at: integer(x["memory"]) for at, x in kept_results(step).items()}
        spec = Fallback(self._ops[step["op"]], args, kwargs, promises, step["reason"], True, binds)
        return CallStep(where, spec, tuple(operands), results, written, step["source"])

    def _promise(self, saved: Json | None) -> Promise | None:
        if saved is None:
            return None
        if "size" in saved:
            number = self.size(saved["size"])
            assert isinstance(number, Expr)
            return Promise(None, number=number)
        return Promise(*self.memory(saved), None, bool(saved["view"]), bool(saved["exact"]), bool(saved["conj"]))
