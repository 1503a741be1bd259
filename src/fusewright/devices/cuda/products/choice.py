"""Which matrix products are generated rather than left to cuBLAS, and what is fused into them. All by hints."""

import math

from fusewright.devices.cuda.products import skinny
from fusewright.devices.cuda.products.operands import Product, find_product
from fusewright.devices.prologues import may_follow, own_lines
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.ir.build import Value, broadcast_sizes
from fusewright.ir.graph import Node
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.sizes import hint, product, symbols_of

# Past this many rows, a product is no longer bound by reading its other operand.
MAX_ROWS = 64
# By the bytes of an element: up to these rows and columns, cuBLAS is slower. It gains where the columns fill the card.
REACH = {1: ((8, math.inf), (32, 8192), (MAX_ROWS, 4096)), 2: ((32, math.inf), (MAX_ROWS, 1024)), 4: ((32, math.inf),)}
# It also wins on a batch of matrices with this many elements, unless each meets one vector along its lines.
LARGE_BATCH = 1 << 22
# With operands and a result this small, a launch saved is worth more than wide accesses and full blocks.
SMALL_ELEMENTS = 1 << 18
# Shorter sums, and narrower results, leave most of a block idle.
MIN_DEPTH, MIN_COLUMNS = 256, 8
# A vector's sum is not split over the card, so a long one needs enough columns to fill it.
SHORT_VECTOR, LONG_VECTOR, DEPTH_FOR_A_COLUMN = 1 << 14, 1 << 16, 32


def multiplies(a: Value, b: Value) -> bool:
    if a.dtype not in skinny.DTYPES:
        return False
    if any(symbol.args[2] is None for symbol in symbols_of((*a.sizes, *b.sizes))):
        return False  # a size depends on data
    left, right = a.unsqueeze(-2), b.permute([*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]).unsqueeze(-3)
    rows, columns = sorted(map(hint, (own_lines(left.layout, right.layout), own_lines(right.layout, left.layout))))
    depth, outputs = hint(a.sizes[-1]), hint(product(broadcast_sizes(left.sizes, right.sizes)[:-1]))
    if rows == 1:
        longest = min(max(SHORT_VECTOR, DEPTH_FOR_A_COLUMN * outputs), LONG_VECTOR)
        if columns == 1 or depth > longest:
            return False
    elif not any(rows <= most and outputs <= rows * width for most, width in REACH[a.dtype.itemsize]):
        return False
    elif a.dtype.itemsize == 4 and depth < MIN_DEPTH:
        return False  # the tensor cores drop an operand's last bit, which only a long sum's rounding hides
    large = max(left, right, key=lambda operand: hint(operand.numel))
    if outputs > rows * columns and _is_large_and_plain(large) and not (rows == 1 and large.strides[-1] == 1):
        return False
    if max(hint(a.numel), hint(b.numel), outputs) <= SMALL_ELEMENTS:
        return True
    return depth >= MIN_DEPTH and columns >= MIN_COLUMNS and _is_aligned(a) and _is_aligned(b)


def _is_large_and_plain(operand: Value) -> bool:
    """Whether the library would read it just once, as it is."""
    repeats = any(step == 0 and size != 1 for size, step in zip(operand.sizes, operand.strides, strict=True))
    is_computed = operand.node.op in (*ELEMENTWISE, "gather", "concat")
    return hint(operand.numel) >= LARGE_BATCH and not (repeats or is_computed)


def _is_aligned(operand: Value) -> bool:
    """Whether it is made of runs of whole 16-byte vectors."""
    dims = [(hint(size), hint(step)) for size, step in zip(operand.sizes, operand.strides, strict=True) if size != 1]
    runs = [size if step == 1 else step for size, step in dims]
    unit = 16 // operand.dtype.itemsize
    return any(step == 1 for _, step in dims[-2:]) and all(run % unit == 0 for run in runs)


def takes_prologue(node: Node, side: int) -> bool:
    """Every block computes the smaller operand again, which pays only for a vector. The larger is computed once."""
    own, other = node.args[side].layout, node.args[1 - side].layout
    lines, other_lines = hint(own_lines(own, other)), hint(own_lines(other, own))
    if lines == 1:
        return True
    return lines > other_lines and other_lines <= MAX_ROWS and not may_follow(node.args[side].node, FOLDS)


def family(kernel: Kernel) -> str | None:
    """Products of one depth and as many rows have blocks of one shape."""
    found = find_product(kernel)
    if not isinstance(found, Product):
        return None
    return f"product {product(kernel.outer[axis] for axis in found.rows)} x {product(kernel.inner)}"
