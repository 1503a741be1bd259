"""Which matrix products are generated rather than left to cuBLAS, and what is fused into them."""

import math

import torch

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.products import codes, skinny
from fusewright.devices.cuda.products.skinny import MIN_DEPTH
from fusewright.devices.cuda.products.tilings import DECODING, why_not_tiled
from fusewright.devices.prologues import follows_groups, may_follow, only_moves
from fusewright.fusion.groups import sorts_rows
from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.fusion.product import find_product
from fusewright.heuristics import GENERATED, LIBRARY
from fusewright.ir.graph import Node
from fusewright.ir.product import Product, Side
from fusewright.ir.sizes import hint
from fusewright.plan.assumptions import Refusal
from fusewright.plan.target import Offer, Question

# Past this many rows, a product is no longer bound by reading its other operand.
MAX_ROWS = 64
# Up to this many rows, Hopper's tiles decode quantized weights for themselves.
MAX_DECODED_ROWS = 1024
# By the bytes of an element: up to these rows and columns, cuBLAS is slower. It gains where the columns fill the card.
REACH = {1: ((8, math.inf), (32, 8192), (MAX_ROWS, 4096)), 2: ((32, math.inf), (MAX_ROWS, 1024)), 4: ((32, math.inf),)}
# It also wins on a batch of matrices with this many elements, unless each meets one vector along its lines.
LARGE_BATCH = 1 << 22
# With operands and a result this small, a launch saved is worth more than wide accesses and full blocks.
SMALL_ELEMENTS = 1 << 18
# Narrower results leave most of a block idle.
MIN_COLUMNS = 8
# With so few, a long sum is split over the card, and beats cuBLAS even if it is read one element at a time.
MAX_RAGGED_COLUMNS = 32
# A vector's sum is not split over the card, so a long one needs enough columns to fill it.
SHORT_VECTOR, LONG_VECTOR, DEPTH_FOR_A_COLUMN = 1 << 14, 1 << 16, 32
# With more on average, a product in groups is bound by arithmetic. PyTorch has one kernel for that on some cards.
MAX_ROWS_OF_A_GROUP = 128
# Rows that a block computes for itself cannot be copied ahead of their use. For more than these, a launch costs less.
MAX_COMPUTED_GROUP_ROWS = 256


def offer(question: Question, card: Card) -> Offer | Refusal:
    architecture = f"sm_{card.capability[0]}{card.capability[1]}"
    if groups := question.product.groups:
        has_library = card.capability[0] in (9, 10) and question.dtype == torch.bfloat16
        many = has_library and question.sizes["batch"] > MAX_ROWS_OF_A_GROUP * hint(groups.matrices)
        return Refusal("its groups have many rows") if many else Offer("grouped", [GENERATED])
    if _is_quantized(question.product):
        return _offer_quantized(question, card)
    if (not_skinny := _why_not_skinny(question)) is None:
        return question.ask("skinny", architecture, card.multiprocessors)
    if not_tiled := why_not_tiled(question, card.capability):
        return Refusal(f"no template suits it: {not_skinny}, and {not_tiled}")
    template, candidates = question.ask("tiled", architecture, card.multiprocessors)
    if not question.varying.isdisjoint(question.product.depth):
        # A tuple of tilings follows the rows. Only the library splits a sum that has grown long.
        candidates = [x for x in candidates if type(x) is not tuple] or [LIBRARY]
    return Offer(template, candidates)


def _is_quantized(product: Product) -> bool:
    return product.is_quantized and product.left.dtypes <= set(codes.DTYPES)


def _offer_quantized(question: Question, card: Card) -> Offer | Refusal:
    """The library is no candidate, since timing it would leave out the unpacking that it needs."""
    rows = hint(question.product.m)
    if rows <= MAX_ROWS:
        return Offer("skinny", [GENERATED])
    if rows > MAX_DECODED_ROWS or why_not_tiled(question, card.capability):
        return Refusal("it has so many rows that its quantized weights are best unpacked once, before the product")
    return Offer("tiled", [DECODING])


def _why_not_skinny(question: Question) -> str | None:
    """For the templates whose time is that of reading their operands."""
    product, itemsize = question.product, question.dtype.itemsize
    if product.left.windows or product.right.windows:
        return "it convolves"
    if question.dtype not in skinny.DTYPES:
        return "it is in float64"
    rows, columns, depth, count = map(hint, (product.m, product.n, product.k, product.extent(product.batch)))
    outputs = count * rows * columns
    if rows == 1:
        if columns == 1 or depth > min(max(SHORT_VECTOR, DEPTH_FOR_A_COLUMN * outputs), LONG_VECTOR):
            return "it has too few results for so long a sum"
    elif not any(rows <= most and outputs <= rows * width for most, width in REACH[itemsize]):
        return "it has many rows"
    elif itemsize == 4 and depth < MIN_DEPTH and outputs * depth > skinny.MAX_EXACT_TERMS:
        return "the tensor cores drop a float32's last bit, which only a longer sum's rounding hides"
    matrices = count * columns * depth
    is_plain_batch = count > 1 and matrices >= LARGE_BATCH and not product.right.computed
    if is_plain_batch and not (rows == 1 and product.right.reads[0].strides[-1] == 1):
        return "it is a large batch of matrices"
    if max(matrices, outputs) <= SMALL_ELEMENTS:
        return None
    if depth < MIN_DEPTH or columns < MIN_COLUMNS:
        return "its sum is short or its result narrow"
    if count == 1 and columns <= MAX_RAGGED_COLUMNS:
        return None
    aligned = _is_aligned(product, product.left) and _is_aligned(product, product.right)
    return None if aligned else "its lines are not made of whole 16-byte vectors"


def _is_aligned(product: Product, side: Side) -> bool:
    (read,) = side.reads
    dims = [(hint(product.extents[axis]), hint(read.strides[axis])) for axis in sorted(side.axes)]
    dims = [(size, step) for size, step in dims if size != 1]
    unit = 16 // read.dtype.itemsize
    return any(step == 1 for _, step in dims[-2:]) and all((n if step == 1 else step) % unit == 0 for n, step in dims)


def takes_prologue(node: Node, side: int) -> bool:
    """Every block computes the smaller operand again, which pays only for a vector. The larger is computed once."""
    product = Product.of(node)
    if sorts_rows(product):
        if side in product.right.positions:
            return True
        many = hint(product.extent(product.batch)) > MAX_COMPUTED_GROUP_ROWS
        return only_moves(node.args[side].node) or not (many or may_follow(node.args[side].node, FOLDS))
    if product.groups and side in product.left.positions and follows_groups(node.args[side].node):
        return False  # no block starts before it knows its matrix, so nothing hides an activation that each repeats
    lines, other_lines = map(hint, product.lines(side))
    if _is_quantized(product) and side in product.right.positions:
        return True
    if node.isolated:
        return False
    if lines == 1:
        return True
    return lines > other_lines and other_lines <= MAX_ROWS and not may_follow(node.args[side].node, FOLDS)


def family(kernel: Kernel) -> str | None:
    """Products of one depth and as many rows have blocks of one shape."""
    found = find_product(kernel)
    return f"product {found.m} x {found.k}" if isinstance(found, Product) else None
