"""An operand of a tiled product that the copy engine cannot read: the windows of a convolution.

Its lines are made of 16-byte pieces, which may lie anywhere. A piece that falls on the image's padding is zeros.
"""

from typing import NamedTuple

from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.cuda.writing.lanes import MAX_LANES, Lanes, is_wide
from fusewright.fusion.kernel import Kernel, Op
from fusewright.ir.sizes import provably_le
from fusewright.plan.assumptions import Assumptions

# Shorter runs of channels share their sectors of memory with other windows, so they are copied through L1.
MIN_LONG_RUN = 64


class Windows(NamedTuple):
    load: Op
    tests: dict[Op, bool]  # a piece is loaded if each of these `inside` ops gives this answer


def find_windows(kernel: Kernel, operand: Op, sizes: Assumptions) -> Windows | None:
    """Describes the operand, if each of its pieces is either all loaded or all zeros."""
    last, tests = len(kernel.extents) - 1, {}
    while operand.kind == "where":
        test, inside, outside = (kernel.ops[at] for at in operand.args)
        if test.kind != "inside" or test.attr[0].strides[last] != 0 or _is_zero(inside) == _is_zero(outside):
            return None
        tests[test] = _is_zero(outside)
        operand = inside if tests[test] else outside
    is_whole = operand.kind == "load" and not operand.args and sizes.divides(MAX_LANES, kernel.extents[last])
    return Windows(operand, tests) if is_whole and is_wide(kernel, operand, Lanes(last, MAX_LANES), sizes) else None


def _is_zero(op: Op) -> bool:
    return op.kind == "number" and op.attr in ("0", "0.0")


def write_windows(body: Body, windows: Windows) -> None:
    """A piece lies at the sum of two distances in the image: that of its line, and that of its place along the sum."""
    kernel, access = body.kernel, windows.load.attr
    is_short = not provably_le(MIN_LONG_RUN, kernel.extents[-1])
    body.out.line(f"static constexpr bool short_runs = {str(is_short).lower()};")
    body.placer("place_depth", range(len(kernel.outer), len(kernel.extents)))
    with body.method("Index distance(const Point& at)"):
        body.out.line(f"return {body.affine(access.place._replace(offset=0))};")
    with body.method("const Element* image()"):
        body.out.line(f"return (const Element*)p[{access.buffer}] + {body.arguments.value(access.place.offset)};")
    with body.method("bool is_loaded(const Point& at)"):
        tests = [
            f"{'' if answer else '!'}fw::inside<Index>({body.affine(test.attr[0])}, {body.value(test.attr[1])})"
            for test, answer in windows.tests.items()
        ]
        body.out.line(f"return {' & '.join(tests) or 'true'};")
