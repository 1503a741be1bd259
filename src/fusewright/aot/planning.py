"""Compiles for a whole range of sizes: programs that cover it, and for each of their steps the variants that do."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusewright.aot.coverage import Points
from fusewright.aot.tracing import Traced, Tracer
from fusewright.errors import Unsupported
from fusewright.frontend.reach import FEW_ROWS, product_extents
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import Assumptions, Launch
from fusewright.heuristics import LIBRARY, Candidate
from fusewright.ir.graph import map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size, hint, product, symbols_of
from fusewright.lower.trace import Call, Formula, TensorRef, Trace
from fusewright.options import Options
from fusewright.program.assemble import Devices, assemble
from fusewright.program.program import KernelStep, Program, Stage
from fusewright.runtime.autotune import Tuner
from fusewright.runtime.compiled import with_candidate

MAX_PROGRAMS, MAX_VARIANTS = 16, 1024
# Sizes at which one tensor would be larger than this need no kernels.
MAX_TENSOR_BYTES = 1 << 38
_NARROW = "Give the dynamic dimensions narrower ranges, with torch.export.Dim(name, min=..., max=...)"


class Variant(NamedTuple):
    conditions: tuple[Size, ...]  # each is at least 0
    launches: tuple[Launch, ...]


class Case(NamedTuple):
    """A program, for the sizes that meet its conditions and those of no earlier case."""

    traced: Traced
    program: Program
    conditions: tuple[Size, ...]
    variants: dict[tuple[torch.device, tuple[Kernel, ...]], list[Variant]]


def plan(tracer: Tracer, devices: Devices, options: Options, libraries: bool) -> list[Case]:
    traced = first = tracer.trace()
    ranges = {name: (dimension.low, dimension.high) for name, dimension in first.dimensions.items()}
    example = {name: dimension.example for name, dimension in first.dimensions.items()}
    points, cases = Points(ranges, example), list[Case]()

    if excluded := points.take_nearest(~points.where(first.required)):
        given = [(x, x.scale * excluded[name] + x.shift) for name, x in first.dimensions.items()]
        sizes = ", ".join(
            f"{tracer.input_names[x.input]}{f'.size({x.dim})' * (x.dim is not None)} = {n}" for x, n in given
        )
        message = (
            f"torch.export traced the model under conditions on its sizes, so the file refuses some, such as {sizes}."
        )
        warnings.warn(message, stacklevel=1)

    def unclaimed(points: Points) -> torch.Tensor:
        mask = points.where(first.required)
        for case in cases:
            mask &= ~points.where(case.conditions)
        return mask

    def add(traced: Traced) -> set[Size]:
        program = _assemble(traced.recording.trace, devices, options, libraries)
        case = Case(traced, program, (*traced.assumed, *_reach(program, points)), {})
        limits = _limits(program)
        for stage in program.stages:
            # The ranges of sizes that depend on data are those that the program's own checks enforce.
            later = {s.text: traced.ranges.get(s.text, (None, None)) for s in stage.symbols if s.text not in ranges}
            own = Points(ranges | later, example) if later else points
            wanted = unclaimed(own) & own.where(filter(own.knows, (*case.conditions, *limits)))
            _add_variants(case, stage, own, wanted, devices)
        cases.append(case)
        return set(filter(points.knows, limits))

    if fixed := _at_the_example(first):
        add(fixed)
    while True:
        limits = add(traced)
        values = points.take_nearest(unclaimed(points) & points.where(limits))
        if values is None:
            return cases
        if len(cases) == MAX_PROGRAMS:
            raise Unsupported(f"its range of sizes needs more than {MAX_PROGRAMS} different programs. {_NARROW}")
        traced = tracer.trace(list(values.values()))


def _at_the_example(traced: Traced) -> Traced | None:
    """With fixed sizes a trace gets the kernels that `jit` would choose. Symbolic ones must suit a whole range."""
    trace, seen = traced.recording.trace, set[Expr]()

    def fixed(leaf: Any) -> Any:
        if type(leaf) is TensorRef:
            return leaf._replace(layout=Layout(*map_leaves(fixed, tuple(leaf.layout))))
        if type(leaf) is Formula:
            return leaf._replace(args=map_leaves(fixed, leaf.args))
        seen.update(symbols_of([leaf]))
        return hint(leaf) if isinstance(leaf, Expr) else leaf

    calls = [Call._make(map_leaves(fixed, tuple(call))) for call in trace.calls]
    trace = replace(
        trace, inputs=map_leaves(fixed, trace.inputs), calls=calls, outputs=map_leaves(fixed, trace.outputs)
    )
    if not seen or any(symbol.text not in traced.dimensions for symbol in seen):
        return None  # nothing varies, or a size depends on data
    exactly = [sign * (symbol - hint(symbol)) for symbol in sorted(seen, key=str) for sign in (1, -1)]
    return traced._replace(recording=traced.recording._replace(trace=trace), assumed=[*traced.assumed, *exactly])


def _assemble(trace: Trace, devices: Devices, options: Options, libraries: bool) -> Program:
    tuner = Tuner(trace, with_candidate)

    def tuned(position: int, candidates: Sequence[Candidate]) -> Candidate:
        winner = tuner(position, candidates)
        return winner if libraries or winner != LIBRARY else candidates[0]

    return assemble(trace, devices, options, tuned if options.autotune else None, libraries=libraries)


def _reach(program: Program, points: Points) -> list[Size]:
    """A product that was generated for few rows is left to another program once they are many."""
    rows = {product(sorted(outer, key=hint)[:-1]) for outer in product_extents(program)}
    return sorted((FEW_ROWS - n for n in rows if symbols_of([n]) and points.knows(n) and hint(n) <= FEW_ROWS), key=str)


def _limits(program: Program) -> set[Size]:
    """Conditions that hold wherever the program can run at all."""
    sizes = {size for memory in program.memories for size in memory.layout.sizes}
    return sizes | {MAX_TENSOR_BYTES - memory.nbytes for memory in set(program.memories)}


def _add_variants(case: Case, stage: Stage, points: Points, wanted: torch.Tensor, devices: Devices) -> None:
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
