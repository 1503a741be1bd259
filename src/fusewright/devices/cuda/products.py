"""Which matrix products are generated rather than left to cuBLAS, and what is fused into them. All by hints."""

from fusewright.devices.cuda import skinny
from fusewright.devices.cuda.operands import Product, find_product
from fusewright.devices.prologues import may_follow, own_lines
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.ir.build import Value, broadcast_sizes
from fusewright.ir.graph import Node
from fusewright.ir.primitives import FLOAT8S
from fusewright.ir.sizes import hint, product, symbols_of

# Past this many rows, a product is no longer bound by reading its other operand.
MAX_ROWS = 64
# Between those and this many, cuBLAS is faster unless the columns are few too.
FEW_ROWS, FEW_COLUMNS = 32, 1024
# With operands and a result this small, a launch saved is worth more than wide accesses and full blocks.
SMALL_ELEMENTS = 1 << 18
# Shorter sums, and narrower results, leave most of a block idle.
MIN_DEPTH, MIN_COLUMNS = 256, 8
# A vector's sum is not split over the card, so a long one needs enough columns to fill it.
SHORT_VECTOR, LONG_VECTOR, DEPTH_FOR_A_COLUMN = 1 << 14, 1 << 16, 32


def multiplies(a: Value, b: Value) -> bool:
    if any(symbol.args[2] is None for symbol in symbols_of((*a.sizes, *b.sizes))):
        return False  # a size depends on data
    left, right = a.unsqueeze(-2), b.permute([*range(b.ndim - 2), b.ndim - 1, b.ndim - 2]).unsqueeze(-3)
    rows, columns = sorted(map(hint, (own_lines(left.layout, right.layout), own_lines(right.layout, left.layout))))
    depth, outputs = hint(a.sizes[-1]), hint(product(broadcast_sizes(left.sizes, right.sizes)[:-1]))
    is_narrow = outputs <= rows * FEW_COLUMNS
    if rows == 1:
        longest = min(max(SHORT_VECTOR, DEPTH_FOR_A_COLUMN * outputs), LONG_VECTOR)
        if a.dtype not in skinny.DTYPES or columns == 1 or depth > longest:
            return False
    elif a.dtype not in skinny.DTYPES or rows > (MAX_ROWS if is_narrow or a.dtype in FLOAT8S else FEW_ROWS):
        return False
    elif a.dtype.itemsize == 4 and (depth < MIN_DEPTH or rows > FEW_ROWS):
        return False  # the tensor cores drop an operand's last bit, which only a long sum's rounding hides
    if max(hint(a.numel), hint(b.numel), outputs) <= SMALL_ELEMENTS:
        return True
    return depth >= MIN_DEPTH and columns >= MIN_COLUMNS and _is_aligned(a) and _is_aligned(b)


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
