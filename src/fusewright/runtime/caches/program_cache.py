"""Keeps large programs on disk, by a hash of their trace, so that a warm start neither lowers nor fuses."""

import io
import pickle
from contextlib import suppress
from dataclasses import replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from fusewright import compat, heuristics
from fusewright.ir.graph import map_leaves
from fusewright.ir.sizes import symbols_of
from fusewright.lower.trace import TensorRef, Trace
from fusewright.options import Options
from fusewright.program import dump
from fusewright.program.assemble import Devices, Pipeline
from fusewright.program.cases import Case, Values, plan_case
from fusewright.runtime.caches import disk_cache

# A shorter trace is assembled about as fast as a file is found and read.
MIN_CALLS = 100


def case_for(trace: Trace, values: Values, pipeline: Pipeline) -> Case:
    if len(trace.calls) < MIN_CALLS or heuristics.is_customised() or dump.folder():
        return plan_case(trace, values, pipeline)
    key = _key(trace, values, pipeline.devices, pipeline.options)
    if saved := disk_cache.read(key):
        conditions, bare, constants = pickle.loads(saved)
        tensors = {memory: trace.constants[storage] for memory, storage in constants.items()}
        return Case(conditions, replace(bare, constants=tensors))
    conditions, program = case = plan_case(trace, values, pipeline)
    storages = {id(tensor): storage for storage, tensor in trace.constants.items()}
    constants = {memory: storages[id(tensor)] for memory, tensor in program.constants.items()}
    with suppress(pickle.PicklingError, TypeError):  # an argument of a fallback has no lasting form
        _Pickler(file := io.BytesIO()).dump((conditions, replace(program, constants={}), constants))
        disk_cache.write({key: file.getvalue()})
    return case


def _key(trace: Trace, values: Values, devices: Devices, options: Options) -> str:
    kinds: dict[tuple[Any, ...], int] = {}  # few tensors differ in more than their storage, and printing is slow

    def short(leaf: Any) -> Any:
        return {leaf.storage: kinds.setdefault(leaf[1:], len(kinds))} if type(leaf) is TensorRef else leaf

    ops: dict[Any, int] = {}
    described = [map_leaves(short, (trace.inputs, trace.outputs))]
    for op, args, kwargs, results, source in trace.calls:
        flat = [short(x) if type(x) is TensorRef else map_leaves(short, x) for x in (*args, *results)]
        described += [ops.setdefault(op, len(ops)), len(args), flat, kwargs and map_leaves(short, kwargs), source]
    sizes = [*trace.inputs, *(size for layout, *_ in kinds for size in (*layout.sizes, *layout.strides))]
    targets = [devices(where) for where in dict.fromkeys(kind[2] for kind in kinds)]
    given_up = sorted(trace.released), sorted(trace.donated)
    facts = (
        [str(compat.schema(op)) for op in ops],
        [*kinds, *sorted(trace.misaligned), *sorted(repr(symbol.args) for symbol in symbols_of(sizes))],
        [(at, x.shape, x.stride(), x.dtype, x.numel() == 1 and x.item()) for at, x in trace.constants.items()],
        [target and (type(target).__name__, target.toolchain.identity) for target in targets],
        (torch.__version__, torch.are_deterministic_algorithms_enabled(), options, given_up, values),
    )
    return disk_cache.key(_compiler_version(), repr(described), repr(facts))


@cache
def _compiler_version() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return repr([(file.name, status.st_size, status.st_mtime_ns) for file in files if (status := file.stat())])


def _op(name: str) -> Any:
    return attrgetter(name)(torch.ops)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if type(item) in (torch.Generator, torch.ScriptObject, torch.Stream):
            raise pickle.PicklingError("a copy would not be the same object")
        return (_op, (str(item),)) if isinstance(item, compat.OpOverload) else NotImplemented
