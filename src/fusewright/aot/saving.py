"""From a model to a .fw file."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch.fx.proxy import TraceError

from fusewright import compat
from fusewright.aot import archive, structure, targets, weights
from fusewright.aot.decoding import Decoder
from fusewright.aot.encoding import Encoder
from fusewright.aot.float_conditions import ADVICE
from fusewright.aot.notation import Json
from fusewright.aot.planning import SavedCase, plan
from fusewright.aot.tracing import Tracer
from fusewright.errors import FusewrightError, Unsupported
from fusewright.frontend.overlap import writes_overlap
from fusewright.ir.graph import leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import hint
from fusewright.lower.schema import written_arguments
from fusewright.options import Options
from fusewright.program.assemble import Devices
from fusewright.program.program import Window
from fusewright.runtime.caches import kernel_cache
from fusewright.runtime.compiled import collector_paused


def exported(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    if isinstance(model, torch.export.ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError("An exported program has its ranges already. Pass dynamic_shapes to torch.export.export.")
        return model
    if not callable(model):
        raise TypeError(f"export takes a module, a function or an ExportedProgram, not {type(model).__name__}.")
    if not isinstance(module := model, torch.nn.Module):
        module = torch.nn.Module()
        module.forward = model
    seen: set[int] = set()

    def distinct(x: torch.Tensor) -> torch.Tensor:
        """`torch.export` would read one argument in place of both, if the example gave it one tensor twice."""
        repeated = id(x) in seen
        seen.add(id(x))
        return x.detach().clone() if repeated else x

    example = (args,) if isinstance(args, torch.Tensor) else tuple(args or ()), dict(kwargs or {})
    example = compat.pytree.tree_map_only(torch.Tensor, distinct, example)
    with torch.no_grad(), collector_paused(), ExitStack() as undo, _RealWrites(undo):
        # Otherwise it refuses a range over a condition that it cannot prove, as of attention's padded mask on CUDA.
        settings: dict[str, Any] = {"strict": False, "prefer_deferred_runtime_asserts_over_guards": True}
        try:
            return torch.export.export(module, *example, dynamic_shapes=dynamic_shapes, **settings)
        except TraceError as error:
            raise FusewrightError(
                f"torch.export cannot write down a condition on sizes that the model computes in floats. {ADVICE}."
            ) from error


class _RealWrites(compat.DispatchMode):
    """`torch.export` really runs a write to a tensor that is no buffer, such as the counter of a cache object."""

    supports_higher_order_operators = True

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not types and isinstance(op, compat.OpOverload):  # no operand is fake
            for x in leaves(written_arguments(op, args, kwargs or {})):
                if isinstance(x, torch.Tensor):
                    with compat.without_modes(), compat.without_torch_function():
                        self._undo.callback(x.copy_, x.clone())
        return op(*args, **(kwargs or {}))


def save(
    program: torch.export.ExportedProgram,
    path: str | os.PathLike[str],
    options: Options,
    march: str | None = None,
    host: Callable[[Path], object] | None = None,
) -> None:
    """`host` builds a native host beside the finished file. No product is then left to a library."""
    path, devices = Path(path).expanduser(), cache(partial(targets.generator, march=march))
    with archive.staging(path) as folder:
        try:
            with collector_paused():
                tracer = Tracer(program)
                cases = plan(tracer, devices, options, libraries=host is None)
                archive.write(folder / path.name, _members(tracer, cases, devices))
                _read_back(folder / path.name)
            if host:
                host(folder / path.name)
        except Unsupported as reason:
            raise FusewrightError(f"The model cannot be exported, because {reason}.") from reason


def _read_back(path: Path) -> None:
    """Reads the description as loading would. The weights are left alone, since they are stored as plain bytes."""
    try:
        with archive.opened(path) as opened:
            decoder, file = Decoder(opened), opened.program
            structure.builder(file["results"])
            for saved in file["programs"]:
                decoder.program(saved, [torch.empty(0)] * len(file["state"]))
    except FusewrightError as reason:
        raise Unsupported(f"its file could not be loaded again: {str(reason).rstrip('.')}") from reason


class _State:
    """The weights and buffers that the programs use, each once however many names it has."""

    def __init__(self, tracer: Tracer, encoder: Encoder) -> None:
        self._tracer, self._encoder = tracer, encoder
        self._positions: dict[tuple[Any, ...], int] = {}
        self.tensors: list[torch.Tensor] = []
        self.entries: list[Json] = []

    def _add(self, name: str, tensor: torch.Tensor, written: bool) -> int:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported(f"{name} is a sparse, a nested or a quantized tensor, and a file holds only plain ones")
        if tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            raise Unsupported(f"{name} is on the meta device, or is a lazily conjugated or negated view")
        position = self._positions.setdefault(_identity(tensor), len(self.tensors))
        if position == len(self.tensors):
            layout = Layout(tuple(tensor.shape), tensor.stride())
            self.tensors.append(tensor)
            self.entries.append(self._encoder.tensor(layout, tensor.dtype, tensor.device))
            self.entries[-1] |= {"names": [], "written": False}
        entry = self.entries[position]
        entry["names"] = sorted(dict.fromkeys([*entry["names"], name]), key=lambda name: "lifted_tensor" in name)
        entry["written"] |= written
        return position

    def of(self, case: SavedCase) -> dict[int, int]:
        """From the program's memories to positions among the entries."""
        program, tensors = case.program, case.traced.recording.attributes
        used = {memory for stage in program.stages for memory in stage.takes} | {w.memory for w in program.returned}
        found, spans = {}, []
        pairs = zip(self._tracer.state_names, tensors, strict=True)
        for at, (name, tensor) in enumerate(pairs, len(program.inputs) - len(tensors)):
            window = program.inputs[at]
            if isinstance(window, Window) and window.memory in used:
                found[window.memory] = self._add(name, tensor, at in program.written)
                end = tensor.data_ptr() + hint(program.memories[window.memory].nbytes)
                spans.append((tensor.data_ptr(), end, at in program.written))
        if writes_overlap(spans):
            raise Unsupported("it writes to a buffer that shares its memory with another")
        for name, tensor in self._tracer.named_tensors.items():
            if _identity(tensor) in self._positions:
                self._add(name, tensor, False)
        for memory, tensor in program.constants.items():
            found[memory] = self._add(f"<constant {len(self.tensors)}>", tensor, False)
        return found


def _identity(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _members(tracer: Tracer, cases: Sequence[SavedCase], devices: Devices) -> Iterator[tuple[str, bytes]]:
    encoder, first = Encoder(devices), cases[0].traced
    state = _State(tracer, encoder)
    arguments = range(len(first.dimensions), len(first.dimensions) + len(first.arguments))
    if any(at in arguments for case in cases for at in case.traced.recording.at_offset_zero):
        raise Unsupported("it addresses an input by its offset in a storage, with as_strided")
    described: Json = {
        "producer": f"fusewright {metadata.version('fusewright')}, torch {torch.__version__}",
        "parameters": tracer.parameters,
        "positional": tracer.positional,
        "inputs": _inputs(tracer, cases, encoder),
        "results": tracer.results,
        "symbols": {
            name: {"min": x.low, "max": x.high, "input": x.input, "dim": x.dim, "scale": x.scale, "shift": x.shift}
            for name, x in first.dimensions.items()
        },
        "conditions": encoder.size.each(first.required),
        "programs": [encoder.program(c, [c.program.inputs[at] for at in arguments], state.of(c)) for c in cases],
        "kernels": encoder.kernels,
        "state": state.entries,
    }
    described["devices"] = [_device(where, devices, encoder) for where in encoder.devices]
    pool = ThreadPoolExecutor(1)
    compiling = pool.submit(kernel_cache.binaries, [source for _, source in encoder.binaries])
    pool.shutdown(wait=False)  # the weights are written meanwhile
    yield from weights.members(state.entries, state.tensors)
    binaries, described["binaries"] = compiling.result(), []
    for number, (where, source) in enumerate(encoder.binaries):
        entry = {"member": f"binaries/{number}", "function": source.name, "device": encoder.device(where)}
        described["binaries"].append(entry)
        yield f"binaries/{number}", binaries[source]
    described["sizes"] = encoder.size.definitions
    yield archive.PROGRAM, json.dumps(described, separators=(",", ":")).encode()


def _inputs(tracer: Tracer, cases: Sequence[SavedCase], encoder: Encoder) -> list[Json]:
    traced, described = cases[0].traced, []
    for at, (name, x, argument) in enumerate(zip(tracer.input_names, tracer.examples, traced.arguments, strict=True)):
        if isinstance(argument, Layout):
            written = any(len(traced.dimensions) + at in case.program.written for case in cases)
            described.append({"name": name, **encoder.tensor(argument, x.dtype, x.device), "written": written})
        else:
            described.append({"name": name, "value": encoder.value(argument, ())})
    return described


def _device(where: torch.device, devices: Devices, encoder: Encoder) -> Json:
    """A device that runs no kernel of the file has no target."""
    device = devices(where) if any(place == where for place, _ in encoder.binaries) else None
    support = [encoder.binary(where, kernel_cache.Source(device, *f)) for f in device.support] if device else []
    return {"type": where.type, "index": where.index, "target": targets.describe(device), "support": support}
