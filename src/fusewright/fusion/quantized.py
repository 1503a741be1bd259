"""Finds products whose right operands are decoded from codes, and restates them in the form that templates take.

Unpacking splits the summed axis into groups, words and the fields of a word. Here it becomes one axis again.
"""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from fusewright.fusion.decoding import Decoded, Decoding, NotDecoding
from fusewright.fusion.kernel import FOLDS, Affine, Kernel, Op
from fusewright.fusion.product import ancestors, find_product
from fusewright.ir.primitives import FLOAT8S, INTEGERS, REDUCTIONS
from fusewright.ir.product import RUN, Coding, Product
from fusewright.ir.sizes import divide, product
from fusewright.plan.assumptions import Refusal

# With a larger one, a code's value might not be exact in 16 bits.
MAX_OFFSET = 112


class Weight(NamedTuple):
    """The ops from which one product's right operand is made, by position."""

    codes: int  # a load of 16 bits at a time, which is given the left side's dtype if that has 16 bits
    scales: tuple[int, ...]
    zero: int | None
    table: int | None  # a load with one index
    # How far to shift a word for each of its elements, if that comes from memory. `Coding.order` then holds for a word
    # whose codes have been put in the order of the elements, which a template does unless they are in it already.
    shifts: int | None

    @property
    def factors(self) -> tuple[int, ...]:
        return self.scales if self.zero is None else (*self.scales, self.zero)


class Quantized(NamedTuple):
    """`kernel` has one inner axis, and its `matmul` ops take the loads of the codes as their right operands.

    The coordinate along that axis counts elements for the left side, units of 16 bits for the codes, and groups for
    the scales and the zeros. For the shifts it counts the elements of a word.
    """

    kernel: Kernel
    product: Product
    coding: Coding
    weights: tuple[Weight, ...]  # one for each `matmul` op


@lru_cache(maxsize=64)
def find_quantized(kernel: Kernel) -> Quantized | Refusal:
    if isinstance(found := find_product(kernel), Refusal):
        return found
    if not found.right.computed:
        return Refusal("its matrix is not computed from codes")
    try:
        return _restated(kernel, found)
    except NotDecoding as reason:
        return Refusal(f"its matrix is not quantized in a way that a template knows: {reason}")


def _restated(kernel: Kernel, found: Product) -> Quantized:
    codings, weights = zip(*(_decoded(kernel, operand) for operand in found.right.positions), strict=True)
    factors = ancestors(kernel, [at for weight in weights for at in weight.factors])
    varying = [axis for at in factors for axis in kernel.axes[at] if axis in found.depth]
    group = product(kernel.extents[max(varying) + 1 :]) if varying else None
    if not isinstance(group, int | None) or (group or RUN) % RUN or divide(found.k, RUN) is None:
        raise NotDecoding(f"its sum or its groups are not known to be multiples of {RUN}")
    if len(set(codings)) > 1:
        raise NotDecoding("its products are quantized in different ways")
    coding, folds = codings[0]._replace(group=group), kernel.find("matmul")

    # Whatever is not needed below, such as the unpacking itself, becomes a number that nothing reads.
    ops = [Op("number", op.dtype, (), "0") for op in kernel.ops]
    for fold, left, weight in zip(folds, found.left.positions, weights, strict=True):
        ops[fold] = kernel.ops[fold]._replace(args=(left, weight.codes))
        ops[weight.codes] = _as_halves(kernel, kernel.ops[weight.codes], coding.bits, kernel.ops[left].dtype)
        if weight.table is not None:
            ops[weight.table] = _merged(kernel, kernel.ops[weight.table], 1)
    indices = [at for weight in weights for at in kernel.ops[weight.codes].operands]
    plain = {*kernel.needed(kernel.stores), *ancestors(kernel, [*found.left.positions, *indices])}
    plain.update(ancestors(kernel, kernel.find(*REDUCTIONS)))
    shifts = ancestors(kernel, [weight.shifts for weight in weights if weight.shifts is not None])
    if any(kernel.is_inner(at) for at in (*indices, *plain.intersection([*factors, *shifts]))):
        raise NotDecoding("its codes are gathered along the sum, or its scales or shifts have another use")
    if any(kernel.ops[at].kind in (*FOLDS, "checked", "quotient", "rest") for at in shifts):
        raise NotDecoding("its shifts come from a reduction, or computing them may fail")
    if any(kernel.ops[at].kind in FOLDS for at in (*factors, *ancestors(kernel, indices))):
        raise NotDecoding("its scales, or the choice of its matrix, come from a reduction")
    for at in shifts:
        place = (op := kernel.ops[at]).place
        ops[at] = op.at(Affine(place.offset, place.strides[: len(kernel.outer)] + place.strides[-1:])) if place else op
    for at in sorted({*plain, *factors}):
        ops[at] = _merged(kernel, kernel.ops[at], 1 if at in plain else group or 1)
    restated = replace(kernel, inner=(found.k,), ops=tuple(ops))
    sides = find_product(restated)
    if isinstance(sides, Refusal) or (sides.rows, sides.columns) != (found.rows, found.columns):
        raise NotDecoding("its columns share their codes")
    return Quantized(restated, sides, coding, weights)


def _decoded(kernel: Kernel, operand: int) -> tuple[Coding, Weight]:
    ops, last = kernel.ops, len(kernel.extents) - 1
    loads = [at for at in kernel.needed([operand]) if ops[at].kind == "load" and ops[at].dtype in (*INTEGERS, *FLOAT8S)]
    if not loads or ops[operand].dtype in FLOAT8S:
        raise NotDecoding("it loads no codes")
    codes = max(loads, key=lambda at: len(kernel.axes[at]))
    fields, word_bits = 1 if last in kernel.axes[codes] else kernel.extents[last], 8 * ops[codes].dtype.itemsize
    if not isinstance(fields, int) or word_bits > 32 or word_bits not in (4 * fields, 8 * fields):
        raise NotDecoding("its codes do not have 4 or 8 bits, side by side along the sum")
    decodings = [Decoding(kernel, codes, field, word_bits // fields) for field in range(fields)]
    terms, bits = [decoding.operand(operand) for decoding in decodings], word_bits // fields
    first, shifts = terms[0], [term.shift for term in terms]
    if (
        any(term != first._replace(shift=term.shift, bits=bits) for term in terms)
        or len({x.shifts for x in decodings}) > 1
    ):
        raise NotDecoding("the fields of a word are not decoded alike")
    if sorted(shifts) != list(range(0, word_bits, bits)) or abs(_centred(first)) > MAX_OFFSET + (bits == 8) * 16:
        raise NotDecoding("the fields do not fill their word, or their offset is large")
    order = tuple(slot // fields * fields + shifts.index(slot % fields * bits) for slot in range(32 // bits))
    kind = "e4m3" if first.is_float8 else "integer" if first.table is None else "table"
    coding = Coding(kind, bits, first.signed, first.offset, order, None)  # type: ignore[arg-type]
    return coding, Weight(codes, first.scales, first.zero, first.table, decodings[0].shifts)


def _centred(term: Decoded) -> int:
    """The value in the middle of the codes' range."""
    return term.offset + (0 if term.signed or term.is_float8 else 1 << term.bits - 1)


def _merged(kernel: Kernel, op: Op, unit: int) -> Op:
    """The op over one inner axis, whose coordinate steps once for each `unit` elements of the sum."""
    if op.place is None:
        return op
    outer = len(kernel.outer)
    passed = (divide(product(kernel.inner[axis + 1 :]), unit) for axis in range(len(kernel.inner)))
    steps = [step for step in passed if step is not None]  # for the axes along which a step passes whole units
    inner = op.place.strides[outer:]
    stride = inner[len(steps) - 1] if steps else 0
    if list(inner) != [stride * step for step in steps] + [0] * (len(inner) - len(steps)):
        raise NotDecoding("something that it reads does not run evenly along the sum")
    return op.at(Affine(op.place.offset, (*op.place.strides[:outer], stride)))


def _as_halves(kernel: Kernel, load: Op, bits: int, dtype: torch.dtype) -> Op:
    access = _merged(kernel, load, 8 * load.dtype.itemsize // bits).attr
    *strides, along = access.place.strides
    counts = [divide(count * load.dtype.itemsize, 2) for count in (access.place.offset, *strides, *access.steps)]
    halves = [count for count in counts if count is not None]
    if along != 1 or halves != counts:
        raise NotDecoding("its codes do not lie side by side along the sum")
    place = Affine(halves[0], (*halves[1 : len(strides) + 1], 1))
    dtype = dtype if dtype.itemsize == 2 else torch.int16
    return load._replace(dtype=dtype, attr=access._replace(place=place, steps=tuple(halves[len(strides) + 1 :])))
