"""A .fw file as a function: checks each new signature against the exported range, and picks its program."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.aot import archive, structure, weights
from fusewright.aot.decoding import Decoder
from fusewright.aot.notation import Json, integer, range_text
from fusewright.errors import UntracedSizeError
from fusewright.frontend.overlap import writes_overlap
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, evaluate
from fusewright.options import Options
from fusewright.program.cases import Cases
from fusewright.program.program import Memory, Program
from fusewright.runtime.compiled import collector_paused
from fusewright.runtime.executable import Executable
from fusewright.runtime.inspect.logbook import Logbook

_OPTIONS = Options()
_Tensor = torch.Tensor


class _Binding(NamedTuple):
    """How to run calls of one signature."""

    run: Callable[..., tuple[Any, ...]]  # takes the tensors
    strides: list[tuple[int, ...]]  # that the program wants of each
    nbytes: list[int]
    fits: bool  # whether they have those strides


class Loaded:
    """Call it like the model. `state` holds the weights and buffers by name, which may be changed in place."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._logbook = Logbook(Path(path).name, notes_runs=True)
        options = replace(_OPTIONS, logbook=self._logbook)
        with archive.opened(path) as opened, collector_paused(), torch.inference_mode(False):
            file = opened.program
            with opened.refusing():
                decoder = Decoder(opened)
            decoder.load_binaries()
            state = weights.read(opened, decoder.places)
            self._cases = Cases[Callable[[], Callable[..., tuple[Any, ...]]]](decoder.symbols)
            for number, saved in enumerate(file["programs"]):
                runner = cache(partial(_runner, decoder.program(saved, state), decoder.devices, options))
                self._cases.add(decoder.size.each(saved["conditions"]), runner)
                if number == 0:
                    runner()  # the others get their scripts when they are first needed
            self._read_signature(file, decoder)
            pairs = list(zip(file["state"], state, strict=True))
            self.state: Mapping[str, torch.Tensor] = MappingProxyType({n: x for e, x in pairs for n in e["names"]})
            self._written_state = {compat.storage_identity(x) for entry, x in pairs if entry["written"]}
        self._bindings: dict[tuple[Any, ...], _Binding] = {}

    def _read_signature(self, file: Json, decoder: Decoder) -> None:
        self._parameters, self._positional = dict(file["parameters"]), integer(file["positional"])
        is_flat = all(isinstance(tree, int) for tree in self._parameters.values())
        self._flat_count = self._positional if is_flat and len(self._parameters) == self._positional else None
        self._names = [entry["name"] for entry in file["inputs"]]
        self._inputs = [decoder.value(x["value"], []) if "value" in x else decoder.memory(x) for x in file["inputs"]]
        self._tensors = [at for at, wanted in enumerate(self._inputs) if isinstance(wanted, Memory)]
        self._written = [bool(file["inputs"][at]["written"]) for at in self._tensors]
        self._writes = any(self._written)
        self._symbols = dict(zip(decoder.symbols, file["symbols"].values(), strict=True))
        self._conditions = decoder.size.each(file["conditions"])
        self._build = structure.builder(file["results"])
        outputs = [pair for program in file["programs"] for pair in enumerate(program["outputs"])]
        self._truths = {at for at, output in outputs if isinstance(output, dict) and "truth" in output}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves = args if len(args) == self._flat_count and not kwargs else self._flatten(args, kwargs)
        key = tuple([
            (type(x), x.shape, x.stride(), x.dtype, x.device, x.is_conj(), x.is_neg())
            if isinstance(x, _Tensor) else repr(x) for x in leaves
        ])  # fmt: skip
        if (binding := self._bindings.get(key)) is None:
            binding = self._bind(leaves)
            # Threads share the table, so it is replaced rather than changed.
            self._bindings = dict([*list(self._bindings.items())[1 - _OPTIONS.signature_cache_size :], (key, binding)])
        tensors, fits = [leaves[at] for at in self._tensors], binding.fits
        for x in tensors:
            if x.data_ptr() & 15 or (self._written_state and compat.storage_identity(x) in self._written_state):
                fits = False
        if self._writes:
            self._refuse_overlap(tensors, binding)
        outputs = binding.run(*tensors) if fits else self._run_on_copies(binding, tensors)
        if self._truths:
            outputs = tuple(bool(x) if at in self._truths else x for at, x in enumerate(outputs))
        return self._build(outputs)

    def _flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        given = dict(zip(self._parameters, args, strict=False)) | kwargs
        too_many = len(args) > self._positional or len(args) + len(kwargs) > len(given)
        if too_many or given.keys() != self._parameters.keys():
            names = list(self._parameters)
            wanted = names[: self._positional] + [f"{name}=" for name in names[self._positional :]]
            raise TypeError(
                f"The exported function takes ({', '.join(wanted)}), and was given {len(args)} positional arguments"
                f" and the keywords {list(kwargs)}."
            )
        return [leaf for name, tree in self._parameters.items() for leaf in structure.flatten(tree, given[name], name)]

    def _bind(self, leaves: Sequence[Any]) -> _Binding:
        for name, wanted, x in zip(self._names, self._inputs, leaves, strict=True):
            _check_kind(name, wanted, x)
        values = {symbol: self._read_symbol(source, leaves) for symbol, source in self._symbols.items()}
        strides, nbytes, fits = [], [], True
        for name, wanted, x in zip(self._names, self._inputs, leaves, strict=True):
            if isinstance(wanted, Memory):
                sizes, steps = (tuple(evaluate(size, values) for size in part) for part in wanted.layout[:2])
                if x.shape != sizes:
                    raise ValueError(f"{name} has sizes {list(x.shape)}, where the export needs {list(sizes)}.")
                strides.append(steps)
                given = Layout(sizes, x.stride())
                nbytes.append(evaluate(given.span, {}) * x.itemsize)
                fits &= given.same_elements(Layout(sizes, steps)) and not (x.is_conj() or x.is_neg())
            elif isinstance(wanted, Expr) and x != evaluate(wanted, values):
                raise ValueError(f"{name} is {x}, where the export needs {evaluate(wanted, values)}.")
        is_allowed = all(evaluate(condition, values) >= 0 for condition in self._conditions)
        if is_allowed and (runner := self._cases.find(list(values.values()))):
            return _Binding(partial(runner(), *values.values()), strides, nbytes, fits)
        sizes_given = ", ".join(f"{self._names[at]} {list(leaves[at].shape)}" for at in self._tensors)
        raise UntracedSizeError(
            f"The sizes {sizes_given} are outside the exported range: the model was traced for others."
        )

    def _read_symbol(self, source: Json, leaves: Sequence[Any]) -> int:
        x, dim, scale, shift = leaves[source["input"]], source["dim"], source["scale"], source["shift"]
        size = x if dim is None else x.shape[dim]
        value, rest = divmod(size - shift, scale)
        if rest or value < source["min"] or (source["max"] is not None and value > source["max"]):
            name = self._names[source["input"]]
            what = name if dim is None else f"Dimension {dim} of {name}"
            raise ValueError(f"{what} is {size}, which is outside the exported range, {range_text(source)}.")
        return value

    def _refuse_overlap(self, tensors: Sequence[torch.Tensor], binding: _Binding) -> None:
        placed = zip(map(_Tensor.data_ptr, tensors), binding.nbytes, self._written, strict=True)
        if writes_overlap((start, start + nbytes, written) for start, nbytes, written in placed):
            raise ValueError("An input that the model writes to shares its memory with another input.")

    def _run_on_copies(self, binding: _Binding, tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        """The file's kernels take only aligned tensors with the example's order of dimensions."""
        copies = list(tensors)
        with torch.no_grad():
            for at, (x, strides) in enumerate(zip(tensors, binding.strides, strict=True)):
                if compat.storage_identity(x) in self._written_state:
                    raise ValueError(
                        f"{self._names[self._tensors[at]]} is a buffer that the model writes to. Clone it."
                    )
                if x.stride() != strides or x.data_ptr() & 15 or x.is_conj() or x.is_neg():
                    copies[at] = torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)
            outputs = binding.run(*copies)
            for x, copy, written in zip(tensors, copies, self._written, strict=True):
                if written and copy is not x:
                    x.copy_(copy)
        return outputs


def _check_kind(name: str, wanted: Any, x: Any) -> None:
    if isinstance(wanted, Memory):
        if not isinstance(x, _Tensor) or compat.is_subclass(x):
            raise TypeError(f"{name} must be a plain tensor, not {type(x).__name__}.")
        described = [("dtype", x.dtype, wanted.dtype), ("device", x.device, wanted.device)]
        for what, given, needed in *described, ("rank", x.ndim, len(wanted.layout.sizes)):
            if given != needed:
                raise ValueError(f"{name} has {what} {given}, where the export needs {needed}.")
    elif isinstance(wanted, Expr):
        if type(x) is not int:
            raise TypeError(f"{name} must be an int, not {type(x).__name__}.")
    elif repr(x) != repr(wanted):
        raise ValueError(f"{name} was fixed at {wanted!r} by the export, and cannot be {x!r}.")


def _runner(program: Program, devices: dict[torch.device, Any], options: Options) -> Callable[..., tuple[Any, ...]]:
    return Executable(program, devices.get, options).run
