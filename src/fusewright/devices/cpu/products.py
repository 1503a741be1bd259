"""Which products and attentions are generated rather than left to the vendor's library, and what is fused into them."""

import math
from collections.abc import Sequence

import torch

from fusewright import heuristics
from fusewright.devices.choice import ask
from fusewright.devices.cpu.attention import FLASH_QUERIES, MAX_QUERIES
from fusewright.devices.cpu.blocked import BLOCK_ROWS, PANEL
from fusewright.devices.cpu.product import MAX_ROWS
from fusewright.devices.prologues import may_follow, own_lines
from fusewright.fusion.kernel import FOLDS
from fusewright.heuristics import GENERATED, LIBRARY, Candidate, Problem
from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.ir.primitives import compute_type
from fusewright.ir.sizes import hint, provably_le, symbols_of

# If the matrix is not contiguous along the summed axis, blocked kernels win from fewer rows on.
MAX_ROWS_ACROSS = 8
# Each thread copies the rows, which pays only if the matrix is much larger.
MIN_COLUMNS_A_ROW = 4
# A large product is generated from this many multiplications on, where the gain repays compiling it, and only if the
# threads get about equal shares.
MIN_TERMS, TASKS_FOR_A_THREAD = 1 << 24, 4
# The blocked template computes an operand piece by piece, with no way to fold it or to report a failure.
_NOT_IN_BLOCKS = (*FOLDS, "gather", "quotient", "rest")


def candidates(a: Value, b: Value, activation: bool) -> Sequence[Candidate]:
    if compute_type(a.dtype) != torch.float32:
        return [LIBRARY]
    transposed = (value.permute([*range(value.ndim - 2), value.ndim - 1, value.ndim - 2]) for value in (b, a))
    template = "skinny" if _has_few_rows(a, b) or _has_few_rows(*transposed) else "blocked"
    return ask(template, "cpu", torch.get_num_threads(), a, b, activation)


def _has_few_rows(a: Value, b: Value) -> bool:
    rows, columns = a.sizes[-2], b.sizes[-1]
    limit = MAX_ROWS if b.strides[-2] == 1 else MAX_ROWS_ACROSS
    # A proof, since a graph that was traced with few rows may be called with thousands.
    return provably_le(rows, limit) and hint(columns) >= MIN_COLUMNS_A_ROW * hint(rows)


def _beats_the_library(terms: int, tasks: int) -> bool:
    """Of the templates for large operands. With more than AVX2 the library may have units that they do not use."""
    is_large = terms >= MIN_TERMS and tasks >= TASKS_FOR_A_THREAD * torch.get_num_threads()
    return is_large and torch.backends.cpu.get_cpu_capability() == "AVX2"


@heuristics.register("blocked")
def _blocked(problem: Problem) -> list[Candidate]:
    tasks = problem.batch * math.ceil(problem.m / BLOCK_ROWS) * math.ceil(problem.n / PANEL)
    wins = _beats_the_library(problem.batch * problem.m * problem.n * problem.k, tasks)
    return [GENERATED, LIBRARY] if wins else [LIBRARY, GENERATED]


def takes_prologue(product: Node, side: int) -> bool:
    own, other = product.args[side].layout, product.args[1 - side].layout
    few = provably_le(own_lines(own, other), MAX_ROWS) or provably_le(own_lines(other, own), MAX_ROWS)
    return few or not may_follow(product.args[side].node, _NOT_IN_BLOCKS)


def attends(q: Value, k: Value, v: Value) -> bool:
    if compute_type(q.dtype) != torch.float32 or k.strides[-1] != 1 or v.strides[-1] != 1:
        return False
    if provably_le(q.sizes[-2], MAX_QUERIES):
        return True
    *heads, queries, depth = map(hint, q.sizes)
    terms = math.prod(heads) * queries * hint(k.sizes[-2]) * (depth + hint(v.sizes[-1]))
    fixed = not symbols_of((q.sizes[-1], v.sizes[-1]))
    return fixed and _beats_the_library(terms, math.prod(heads) * math.ceil(queries / FLASH_QUERIES))
