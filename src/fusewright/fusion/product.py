"""Finds the matrix products in a fused kernel, for the schedulers of every device."""

from collections.abc import Iterable, Sequence

import torch

from fusewright.fusion.kernel import FOLDS, Kernel
from fusewright.ir.product import Product, Read, Side
from fusewright.plan.assumptions import Assumptions, Refusal


def find_product(kernel: Kernel, sizes: Assumptions | None = None) -> Product | Refusal:
    """Each side has an operand for each `matmul` op, in their order. Without `sizes`, hints say which side is left."""
    folds, ops = kernel.find("matmul"), kernel.ops
    if not folds:
        return Refusal("it has no matrix product")
    if any(ops[fold].dtype != torch.float32 for fold in folds):
        return Refusal("its products do not accumulate in float32")
    if any(map(kernel.is_inner, kernel.stores)):
        return Refusal("it stores along the product's inner axes")
    if any(not set(ancestors(kernel, ops[at].args)).isdisjoint(folds) for at in kernel.find(*FOLDS)):
        return Refusal("a reduction needs the result of a product")

    depth = range(len(kernel.outer), len(kernel.extents))
    first = Product.between(kernel.extents, depth, *(side_of(kernel, [arg]) for arg in ops[folds[0]].args))
    if not (wide := first.oriented((sizes or Assumptions({})).at_most).columns):
        return Refusal("its operands vary along the same axes")
    pairs = [sorted(ops[fold].args, key=lambda arg: not kernel.axes[arg].isdisjoint(wide)) for fold in folds]
    left, right = (side_of(kernel, operands) for operands in zip(*pairs, strict=True))
    # Any other reduction, such as a norm's, is computed with the left side.
    beside = (kernel.axes[at] for at in kernel.find(*FOLDS) if at not in folds)
    found = Product.between(kernel.extents, depth, left._replace(axes=left.axes.union(*beside)), right)
    return found if found.columns else Refusal("no operand is shared by many results")


def side_of(kernel: Kernel, operands: Sequence[int]) -> Side:
    ops = kernel.ops
    reads = [
        Read(at, ops[at].dtype, ops[at].attr.place.offset, ops[at].attr.place.strides, kernel.axes[at])
        for at in kernel.needed(operands)
        if ops[at].kind == "load"
    ]
    return Side(
        positions=tuple(operands),
        dtypes=frozenset(ops[at].dtype for at in operands),
        axes=frozenset().union(*(kernel.axes[at] for at in operands)),
        reads=tuple(reads),
        computed=any(ops[at].kind != "load" for at in operands),
    )


def ancestors(kernel: Kernel, roots: Iterable[int]) -> list[int]:
    """`roots` and all that they need, folds included."""
    found = set(roots)
    for at in reversed(range(len(kernel.ops))):
        if at in found:
            found.update(kernel.ops[at].operands)
    return sorted(found)
