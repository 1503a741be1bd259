"""Which products are generated rather than left to the vendor's library, and what is fused into them."""

import math

import torch

from fusewright import heuristics
from fusewright.devices.cpu import quantized
from fusewright.devices.cpu.blocked import BLOCK_ROWS, PANEL
from fusewright.devices.cpu.grouped import MAX_SORTED_ROWS
from fusewright.devices.cpu.libraries import beats_the_library
from fusewright.devices.cpu.product import MAX_ROWS
from fusewright.devices.prologues import may_follow
from fusewright.fusion.groups import sorts_rows
from fusewright.fusion.kernel import FOLDS
from fusewright.heuristics import GENERATED, LIBRARY, Candidate, Problem
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.product import Product
from fusewright.ir.sizes import hint
from fusewright.plan.assumptions import Refusal
from fusewright.plan.target import Offer, Question

# If the matrix is not contiguous along the summed axis, blocked kernels win from fewer rows on.
MAX_ROWS_ACROSS = 8
# Each thread copies the rows, which pays only if the matrix is much larger.
MIN_COLUMNS_A_ROW = 4
# One kernel serves all sizes, so where they vary it repays its compilation as if it had this many rows.
VARYING_ROWS = 512
# The blocked template computes an operand piece by piece, with no way to fold it or to report a failure.
_NOT_IN_BLOCKS = (*FOLDS, "gather", "quotient", "rest")


def offer(question: Question) -> Offer | Refusal:
    if compute_type(question.dtype) != torch.float32:
        return Refusal("it multiplies in float64")
    product = question.product
    if groups := product.groups:
        many = question.sizes["batch"] > min(MAX_ROWS * hint(groups.matrices), MAX_SORTED_ROWS)
        return Refusal("its groups have many rows") if many else Offer("grouped", [GENERATED])
    if _unpacks(product):  # timing the library would leave out the unpacking that it needs
        return Offer("skinny", [GENERATED])
    rows, (matrix,) = hint(product.m), product.right.reads
    few = rows <= (MAX_ROWS if matrix.strides[-1] == 1 else MAX_ROWS_ACROSS)
    template = "skinny" if few and hint(product.n) >= MIN_COLUMNS_A_ROW * rows else "blocked"
    return question.ask(template, "cpu", torch.get_num_threads())


@heuristics.register("blocked")
def _blocked(problem: Problem) -> list[Candidate]:
    tasks = problem.batch * math.ceil(problem.m / BLOCK_ROWS) * math.ceil(problem.n / PANEL)
    rows = max(problem.m, VARYING_ROWS) if problem.dynamic else problem.m
    wins = beats_the_library(problem.batch * rows * problem.n * problem.k, tasks, problem.dtype)
    return [GENERATED, LIBRARY] if wins else [LIBRARY, GENERATED]


def _unpacks(product: Product) -> bool:
    """Whether the template for quantized weights should get it."""
    return product.is_quantized and hint(product.m) <= quantized.MAX_ROWS


def takes_prologue(node: Node, side: int) -> bool:
    product = Product.of(node)
    if sorts_rows(product):
        return side in product.right.positions or not may_follow(node.args[side].node, FOLDS)
    if node.isolated:
        return False
    if _unpacks(product):  # a gather's indices would halve the lanes of the whole kernel
        return side in product.right.positions or node.args[side].node.op != "gather"
    if product.side(side).code_bits == 4:  # the other templates would unpack it a word at a time
        return False
    return hint(product.m) <= MAX_ROWS or not may_follow(node.args[side].node, _NOT_IN_BLOCKS)
