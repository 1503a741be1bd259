"""Works out what a product's operand does with the bits that it loads, by following its ops on symbolic bits.

So it does not matter how the user spelled the unpacking: with shifts and masks, a stack of halves, or a table.
"""

import operator
from typing import Any, NamedTuple

import torch

from fusewright.fusion.kernel import Kernel, Op
from fusewright.ir.build import rounded
from fusewright.ir.primitives import FLOATS, INTEGERS
from fusewright.ir.sizes import provably_le

# An integer as its 64 bits from the lowest on. Each is the number of a bit of the loaded word, or None if it is 0.
Bits = list[int | None]
UNKNOWN_BIT = -99
# Both kinds of 16-bit floats hold every integer up to this one.
MAX_EXACT = 256
_WORD: Bits = [*range(64)]
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "bitwise_and": operator.and_}


class NotDecoding(Exception):
    """The operand is something other than a code, less a zero, times scales. The text says what is in the way."""


class Decoded(NamedTuple):
    """`(value + offset - zero) * scales`, where some bits of the word give the value. Ops are given by position."""

    shift: int
    bits: int
    signed: bool = False
    is_float8: bool = False
    table: int | None = None  # the load that the code indexes
    offset: int = 0
    zero: int | None = None
    scales: tuple[int, ...] = ()

    @property
    def is_whole(self) -> bool:
        """Whether it is a small integer, but for its zero."""
        return not (self.is_float8 or self.scales) and self.table is None


class Decoding:
    """For one of the elements that a word holds, which is the one at `field` along the kernel's last axis.

    If the word is shifted by an amount from memory, that is taken to be `field * bits`, and `shifts` is its op.
    """

    def __init__(self, kernel: Kernel, codes: int, field: int, bits: int) -> None:
        self._kernel, self._ops, self._codes, self._field, self._bits = kernel, kernel.ops, codes, field, bits
        self.shifts: int | None = None
        self._coded = {codes}  # the ops that depend on the word
        for at, op in enumerate(kernel.ops):
            if not self._coded.isdisjoint(op.operands):
                self._coded.add(at)

    def operand(self, at: int) -> Decoded:
        self._precision = torch.finfo(self._ops[at].dtype).eps
        return self._term(at)

    def _term(self, at: int) -> Decoded:
        if isinstance(value := self._value(at), Decoded):
            return value
        width = next((n for n in range(1, 64) if value[0] is None or value[n] != value[0] + n), 64)
        if (
            value[0] is None
            or UNKNOWN_BIT in value
            or width > 8
            or {*value[width:]} not in ({None}, {value[width - 1]})
        ):
            raise NotDecoding("its codes are not runs of at most 8 bits")
        return Decoded(value[0], width, signed=value[-1] is not None)

    def _value(self, at: int) -> Bits | Decoded:
        op = self._ops[at]
        if at not in self._coded or op.mask is not None:
            raise NotDecoding("a part of it is not made from the codes")
        if at == self._codes:
            return Decoded(0, 8, is_float8=True) if op.dtype.is_floating_point else _held(_WORD, op.dtype)
        if op.kind == "where" and (condition := self._constant(op.args[0])) is not None:
            return self._value(op.args[1 if condition else 2])
        if op.kind == "load":
            return self._looked_up(at)
        own, *others = sorted(op.args, key=lambda arg: arg not in self._coded)
        if not self._coded.isdisjoint(others) or (own != op.args[0] and op.kind not in ("add", "mul", "bitwise_and")):
            raise NotDecoding(f"it applies {op.kind} to codes")
        if op.dtype in INTEGERS and isinstance(bits := self._value(own), list) and op.kind not in ("add", "sub"):
            return _held(self._moved(op, bits, *map(self._constant, others)), op.dtype)
        return self._checked(self._combined(op, self._term(own), *others), op.dtype)

    def _moved(self, op: Op, bits: Bits, number: Any = 0) -> Bits:
        if op.kind == "bitwise_and" and number is not None:
            return [bit if number >> place & 1 else None for place, bit in enumerate(bits)]
        if op.kind in ("cast", "bitwise_left_shift", "bitwise_right_shift") and number in range(8 * op.dtype.itemsize):
            is_left = op.kind == "bitwise_left_shift"
            return [None] * number + bits[: 64 - number] if is_left else bits[number:] + bits[-1:] * number
        is_by_field = self._kernel.axes[op.args[-1]] == {len(self._kernel.extents) - 1}
        if op.kind == "bitwise_right_shift" and number is None and is_by_field and bits == _held(_WORD, torch.int32):
            self.shifts = op.args[1]
            return [*bits[self._field * self._bits :][: self._bits], *[UNKNOWN_BIT] * (64 - self._bits)]
        raise NotDecoding(f"it applies {op.kind} to codes, with a number that is not known when it is compiled")

    def _combined(self, op: Op, term: Decoded, other: int | None = None) -> Decoded:
        if other is None and op.kind == "cast":
            return term
        if other is not None and op.kind == "mul" and op.dtype in FLOATS:
            return term._replace(scales=(*term.scales, other))
        if other is not None and op.kind in ("add", "sub") and term.is_whole:
            if (number := self._constant(other)) is not None and abs(number) <= MAX_EXACT and number == int(number):
                return term._replace(offset=_ARITHMETIC[op.kind](term.offset, int(number)))
            if op.kind == "sub" and term.zero is None:
                return term._replace(zero=other)
        raise NotDecoding(f"it applies {op.kind} to the codes' values")

    def _checked(self, term: Decoded, dtype: torch.dtype) -> Decoded:
        """The templates skip the roundings of a weight, so none may matter more than that to the product's dtype."""
        low = term.offset - (term.signed << term.bits - 1)
        high = low + (1 << term.bits) - 1
        if term.zero is not None:
            least, most = integer_range(self._kernel, term.zero) or (-torch.inf, torch.inf)
            low, high = low - most, high - least  # type: ignore[assignment]
        if dtype in INTEGERS:
            is_exact = term.is_whole and torch.iinfo(dtype).min <= low and high <= torch.iinfo(dtype).max
        else:
            is_small = term.table is None and not term.scales and max(-low, high) <= MAX_EXACT
            is_exact = dtype in FLOATS and (is_small or torch.finfo(dtype).eps <= self._precision)
        if not is_exact:
            raise NotDecoding(f"its values pass through {dtype}, which may not hold them")
        return term

    def _looked_up(self, at: int) -> Decoded:
        op = self._ops[at]
        index = self._ops[op.args[0]]
        term = self._term(index.args[0]) if len(op.args) == 1 and op.dtype in FLOATS else None
        if not term or term != Decoded(term.shift, 4) or not provably_le(16, index.attr.size):
            raise NotDecoding("it looks up something other than a code of 4 bits")
        if any(stride != 0 for stride in op.attr.place.strides):
            raise NotDecoding("it has several tables")
        return term._replace(table=at)

    def _constant(self, at: int) -> Any:
        """The op's value for this field, if that is known."""
        op = self._ops[at]
        if op.kind == "number":
            return op.attr == "True" if op.dtype == torch.bool else (float if op.dtype in FLOATS else int)(op.attr)
        if op.kind in ("position", "inside") and op.place and all(stride == 0 for stride in op.place.strides[:-1]):
            number = op.place.offset + op.place.strides[-1] * self._field
            if op.kind == "position" or not isinstance(number, int):
                return number if isinstance(number, int) else None
            return 0 <= number < op.attr[1] if isinstance(op.attr[1], int) else None
        numbers = [*map(self._constant, op.args)] if op.kind in ("cast", *_ARITHMETIC) else [None]
        if None in numbers or (op.dtype not in FLOATS and any(isinstance(number, float) for number in numbers)):
            return None
        return rounded(_ARITHMETIC.get(op.kind, lambda x: x)(*numbers), op.dtype)


def integer_range(kernel: Kernel, at: int) -> tuple[int, int] | None:
    """Bounds on an op's values, if they are all integers."""
    op = kernel.ops[at]
    if op.kind == "number" and op.dtype in INTEGERS:
        return int(op.attr), int(op.attr)
    ranges = [integer_range(kernel, arg) for arg in op.args] if op.kind in ("cast", "add", "bitwise_and") else []
    known, found = [own for own in ranges if own], None
    if op.kind == "bitwise_and":
        found = min(((0, high) for low, high in known if low >= 0), default=None)
    elif known and known == ranges:
        found = sum(low for low, _ in known), sum(high for _, high in known)
    if op.dtype not in INTEGERS:
        return found if found and op.dtype in FLOATS and max(-found[0], found[1]) <= MAX_EXACT else None
    whole = torch.iinfo(op.dtype).min, torch.iinfo(op.dtype).max
    return found if found and whole[0] <= found[0] and found[1] <= whole[1] else whole


def _held(bits: Bits, dtype: torch.dtype) -> Bits:
    width = 8 * dtype.itemsize
    return bits[:width] + [bits[width - 1] if dtype.is_signed else None] * (64 - width)
