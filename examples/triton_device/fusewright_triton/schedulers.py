"""Three shapes of kernel. The last takes whatever the first two refuse."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusewright.devices import Assumptions, Code, Kernel, Refusal
from fusewright_triton.body import Body

TILE_POINTS = 1024
# A row up to the last of these lengths stays in registers. Each length costs a compilation.
ROW_LENGTHS = (16, 64, 256, 1024, 2048, 4096)


def pointwise(kernel: Kernel, sizes: Assumptions) -> Code | Refusal:
    if kernel.inner:
        return Refusal("it has reductions")
    body = Body(kernel, sizes, TILE_POINTS)
    if kernel.rounds:  # over axes of size 1, which a kernel leaves out
        body.line("r_in = x_in")
    return _single_pass(body, "pointwise")


def row(kernel: Kernel, sizes: Assumptions) -> Code | Refusal:
    """Every round of reductions works on a row that is read once."""
    length = math.prod(kernel.inner)
    if not _runs_along_rows(kernel):
        return Refusal("its rows are not contiguous")
    if not sizes.at_most(length, ROW_LENGTHS[-1]):
        return Refusal("a row does not fit in registers")
    columns = sizes.bucket(length, ROW_LENGTHS)
    body = Body(kernel, sizes, max(TILE_POINTS // columns, 1), columns)
    body.inner_points()
    return _single_pass(body, "row")


def reduction(kernel: Kernel, sizes: Assumptions) -> Code:
    """A loop over the inner points for each round of reductions, and one more for what is stored at each point."""
    body = Body(kernel, sizes, *((1, 2 * TILE_POINTS) if _runs_along_rows(kernel) else (32, TILE_POINTS // 32)))
    for folds in kernel.rounds:
        for fold in folds:
            body.line(f"tile{fold} = {body.start(fold)}")
        with _loop(body, body.operands(folds)):
            for fold in folds:
                body.take_in(fold)
        for fold in folds:
            body.finish(fold)
    outer = [at for at in kernel.stores if not kernel.is_inner(at)]
    body.compute(body.operands(outer))
    if inner := [at for at in kernel.stores if kernel.is_inner(at)]:
        with _loop(body, body.operands(inner)):
            body.store(inner)
    body.store(outer)
    return body.code("reduction")


def _single_pass(body: Body, name: str) -> Code:
    for folds in body.kernel.rounds:
        body.compute(body.operands(folds))
        for fold in folds:
            body.line(f"tile{fold} = {body.term(fold)}")
            body.finish(fold)
    body.store(body.kernel.stores)
    return body.code(name)


@contextmanager
def _loop(body: Body, roots: Sequence[int]) -> Iterator[None]:
    """A loop in which `roots` are known. What does not change along it is computed before it."""
    kernel = body.kernel
    body.compute(at for at in kernel.needed(roots) if not kernel.is_inner(at))
    outside, indent = set(body.known), body.indent
    body.line(f"for start in range(0, {body.size(math.prod(kernel.inner))}, {body.columns}):")
    body.indent += "    "
    body.inner_points("start")
    body.compute(roots)
    yield
    body.known, body.indent = outside, indent


def _runs_along_rows(kernel: Kernel) -> bool:
    return any(op.kind == "load" and op.attr.place.strides[-1] == 1 for op in kernel.ops)
