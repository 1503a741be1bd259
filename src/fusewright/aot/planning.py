"""Compiles for a whole range of sizes: programs that cover it, and for each of their steps the variants that do."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fusewright.aot.coverage import Points
from fusewright.aot.tracing import Traced, Tracer
from fusewright.errors import Unsupported
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import Size, depends_on_data, evaluate, symbols_of
from fusewright.lower.trace import TensorRef, Trace
from fusewright.options import Options
from fusewright.plan.assumptions import Assumptions
from fusewright.program.assemble import Devices, Pipeline
from fusewright.program.cases import MAX_RANGES, plan_case
from fusewright.program.program import KernelStep, Program, Stage
from fusewright.runtime.autotune import Tuner

MAX_TRACES, MAX_VARIANTS = 16, 1024
# Sizes at which one tensor would be larger than this need no kernels.
MAX_TENSOR_BYTES = 1 << 38
_NARROW = "Give the dynamic dimensions narrower ranges, with torch.export.Dim(name, min=..., max=...)"


class Variant(NamedTuple):
    conditions: tuple[Size, ...]  # each is at least 0
    launches: tuple[Launch, ...]


class SavedCase(NamedTuple):
    """A program, for the sizes that meet its conditions and those of no earlier case."""

    traced: Traced
    program: Program
    conditions: tuple[Size, ...]
    variants: dict[tuple[torch.device, tuple[Kernel, ...]], list[Variant]]


def plan(tracer: Tracer, devices: Devices, options: Options, libraries: bool) -> list[SavedCase]:
    traces = [first := tracer.trace()]
    ranges = {name: (dimension.low, dimension.high) for name, dimension in first.dimensions.items()}
    example = {name: dimension.example for name, dimension in first.dimensions.items()}
    points, cases = Points(ranges, example), list[SavedCase]()
    pipeline = Pipeline(devices, options, Tuner() if options.autotune else None, libraries)

    if excluded := points.take_nearest(~points.where(first.required)):
        given = [(x, x.scale * excluded[name] + x.shift) for name, x in first.dimensions.items()]
        sizes = ", ".join(f"{tracer.name_of(x)} = {n}" for x, n in given)
        message = (
            f"torch.export traced the model under conditions on its sizes, so the file refuses some, such as {sizes}."
        )
        warnings.warn(message, stacklevel=1)

    def unclaimed(points: Points) -> torch.Tensor:
        mask = points.where(first.required)
        for case in cases:
            mask &= ~points.where(case.conditions)
        return mask

    def add(traced: Traced, values: Mapping[str, int], fixed: bool = False) -> set[Size]:
        trace = traced.recording.trace
        known = {symbol: values[symbol.text] for symbol in trace.symbols} if len(cases) < MAX_RANGES or fixed else {}
        conditions, program = plan_case(trace, known, pipeline, known if fixed else None)
        case = SavedCase(traced, program, (*traced.assumed, *conditions), {})
        limits = _limits(program)
        for stage in program.stages:
            # The ranges of sizes that depend on data are those that the program's own checks enforce.
            later = {s.text: traced.ranges.get(s.text, (None, None)) for s in stage.symbols if s.text not in ranges}
            own = Points(ranges | later, example) if later else points
            wanted = unclaimed(own) & own.where(filter(own.knows, (*case.conditions, *limits)))
            _add_variants(case, stage, own, wanted, devices)
        cases.append(case)
        return set(filter(points.knows, limits))

    # The example's sizes get the kernels that `jit` would choose. Those of other cases must suit a whole range.
    if example and not any(map(depends_on_data, _result_sizes(first.recording.trace))):
        add(first, example, fixed=True)
    limits = add(first, example)
    while (values := points.take_nearest(unclaimed(points) & points.where(limits))) is not None:
        traced = next((x for x in traces if _hold(x.assumed, values)), None)
        if traced is None:
            if len(traces) == MAX_TRACES:
                raise Unsupported(f"its range of sizes needs more than {MAX_TRACES} different programs. {_NARROW}")
            traces.append(traced := tracer.trace(list(values.values())))
        limits = add(traced, values)
    return cases


def _result_sizes(trace: Trace) -> Iterator[Any]:
    for result in (result for call in trace.calls for result in call.results):
        yield from result.layout.sizes if isinstance(result, TensorRef) else [result]


def _hold(conditions: Sequence[Size], values: Mapping[str, int]) -> bool:
    known = {symbol: values[symbol.text] for symbol in symbols_of(conditions) if symbol.text in values}
    return all(evaluate(condition, known) >= 0 for condition in conditions)


def _limits(program: Program) -> set[Size]:
    """Conditions that hold wherever the program can run at all."""
    sizes = {size for memory in program.memories for size in memory.layout.sizes}
    return sizes | {MAX_TENSOR_BYTES - memory.nbytes for memory in set(program.memories)}


def _add_variants(case: SavedCase, stage: Stage, points: Points, wanted: torch.Tensor, devices: Devices) -> None:
    for where, kernels in dict.fromkeys((s.device, s.kernels) for s in stage.steps if isinstance(s, KernelStep)):
        device, variants = devices(where), case.variants.setdefault((where, kernels), [])
        assert device is not None
        left = wanted & points.where({extent for kernel in kernels for extent in kernel.extents})
        for variant in variants:
            left &= ~points.where(variant.conditions)
        while (values := points.take_nearest(left)) is not None:
            if len(variants) == MAX_VARIANTS:
                lines = ", ".join(kernels[0].sources)
                raise Unsupported(f"the kernel of {lines} needs more than {MAX_VARIANTS} variants. {_NARROW}")
            sizes = Assumptions({symbol: values[symbol.text] for symbol in stage.symbols})
            launches = tuple(device.schedule(kernels, sizes))
            variants.append(Variant(tuple(sizes.conditions), launches))
            left &= ~points.where(sizes.conditions)
