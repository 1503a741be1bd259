"""Writes compiled cases as the JSON of a .fw file."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewright.aot.notation import Json, SizeWriter, name_of, write_constant, write_geometry
from fusewright.aot.planning import SavedCase, Variant
from fusewright.compat import OpOverload, schema
from fusewright.errors import Unsupported
from fusewright.fusion.scheduler import SCRATCH, Launch
from fusewright.ir.graph import Operand, Promise
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr
from fusewright.program.assemble import Devices
from fusewright.program.program import CallStep, KernelStep, Stage, Window
from fusewright.runtime.caches.kernel_cache import Source, source_of


class Encoder:
    """Gathers the tables that the programs of a file share."""

    def __init__(self, generators: Devices) -> None:
        self._generators = generators
        self.size = SizeWriter()
        self.devices: dict[torch.device, int] = {}
        self.binaries: dict[tuple[torch.device, Source], int] = {}
        self.kernels: list[list[Json]] = []
        self._kernel_numbers: dict[int, int] = {}  # by the identity of a list of variants

    def device(self, where: torch.device) -> int:
        return self.devices.setdefault(where, len(self.devices))

    def binary(self, where: torch.device, source: Source) -> int:
        return self.binaries.setdefault((where, source), len(self.binaries))

    def tensor(self, layout: Layout, dtype: torch.dtype, where: torch.device | None = None) -> Json:
        sizes, strides = map(self.size.each, layout[:2])
        described = {"dtype": name_of(dtype), "sizes": sizes, "strides": strides}
        return described if where is None else described | {"device": self.device(where)}

    def value(self, value: Any, windows: Sequence[Window]) -> Any:
        """An argument of a call, or a result of the program."""
        if type(value) is Operand:
            memory, layout, dtype = windows[value.position]
            view = self.tensor(layout, dtype) | {"memory": memory, "offset": self.size(layout.offset)}
            view |= {bit: True for bit in ("conj", "neg") if getattr(value, bit)}
            return {"item" if value.item else "tensor": view}
        if isinstance(value, list | tuple):
            return [self.value(item, windows) for item in value]
        if isinstance(value, torch.device):
            current = torch.device("cuda", torch.cuda.current_device()) if value == torch.device("cuda") else value
            return {"device": self.device(current)}
        return {"size": self.size(value)} if isinstance(value, Expr) else write_constant(value)

    def program(self, case: SavedCase, inputs: Sequence[Any], state: dict[int, int]) -> Json:
        """`state` gives, for the memories of weights and buffers, their places in the file's list of those."""
        program, finishers = case.program, case.traced.recording.finishers
        outputs = [self.value(output, program.returned) for output in program.outputs]
        return {
            "conditions": self.size.each(case.conditions),
            "memories": [self.tensor(*memory) for memory in program.memories],
            "inputs": [window.memory if isinstance(window, Window) else None for window in inputs],
            "state": [[position, memory] for memory, position in state.items()],
            "stages": [self._stage(stage, case) for stage in program.stages],
            "outputs": [
                {"truth": self.size(program.outputs[at])} if finishers.get(at) is bool else output
                for at, output in enumerate(outputs)
            ],
        }

    def _stage(self, stage: Stage, case: SavedCase) -> Json:
        return {
            "arenas": [[self.device(where), self.size(nbytes)] for where, nbytes in stage.arenas.items()],
            "offsets": [[memory, self.size(offset)] for memory, offset in stage.offsets.items()],
            "replayable": stage.replayable,
            "steps": [self._launches(s, case) if isinstance(s, KernelStep) else self._call(s) for s in stage.steps],
        }

    def _launches(self, step: KernelStep, case: SavedCase) -> Json:
        variants = case.variants[step.device, step.kernels]
        starts = [sum(map(len, step.buffers[:at])) for at in range(len(step.buffers))]
        if (number := self._kernel_numbers.setdefault(id(variants), len(self.kernels))) == len(self.kernels):
            self.kernels.append([self._variant(variant, step.device, starts) for variant in variants])
        written = sorted(set(step.written))
        return {"kernel": number, "device": self.device(step.device), "memories": step.memories, "writes": written}

    def _variant(self, variant: Variant, where: torch.device, starts: list[int]) -> Json:
        device = self._generators(where)
        assert device is not None

        def described(launch: Launch) -> Json:
            return {
                "scheduler": launch.scheduler,
                "binary": self.binary(where, source_of(device, launch)),
                "pointers": [None if at == SCRATCH else starts[at[0]] + at[1] for at in launch.pointers],
                "values": self.size.each(launch.values),
                "geometry": write_geometry(launch.geometry, self.size),
                "scratch": self.size(launch.scratch),
            }

        return {"conditions": self.size.each(variant.conditions), "launches": [*map(described, variant.launches)]}

    def _call(self, step: CallStep) -> Json:
        spec = step.fallback
        if not isinstance(spec.op, OpOverload):
            raise Unsupported(f"it uses {spec.op}, which a file cannot hold ({step.source})")
        try:
            args = self.value(spec.args, step.operands)
            kwargs = {name: self.value(value, step.operands) for name, value in spec.kwargs.items()}
        except Unsupported as error:
            raise Unsupported(f"among the arguments of {spec.op}, {error} ({step.source})") from error
        return {
            "op": str(spec.op),
            "schema": str(schema(spec.op)),
            "device": self.device(step.device),
            "args": args,
            "kwargs": kwargs,
            "results": [self._result(promise, step.results.get(at)) for at, promise in enumerate(spec.results)],
            "binds": self.size.each(spec.binds),
            "writes": list(step.written),
            "reason": spec.reason,
            "source": step.source,
        }

    def _result(self, promise: Promise | None, memory: int | None) -> Json | None:
        if promise is None or promise.layout is None:
            return None if promise is None or promise.number is None else {"size": self.size(promise.number)}
        assert promise.dtype is not None
        return self.tensor(promise.layout, promise.dtype, promise.device) | {
            "offset": self.size(promise.layout.offset),
            "memory": memory,
            "view": promise.aliased,
            "exact": promise.exact,
            "conj": promise.conj,
        }
