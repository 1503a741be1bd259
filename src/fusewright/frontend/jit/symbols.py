"""The numbers that a function sees in a rehearsal. They pass for ints and floats, and note what it relies on."""

import math
import numbers
import operator
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import shapes
from fusewright.errors import Unsupported
from fusewright.frontend.jit.conditions import SizeConditions
from fusewright.frontend.jit.structure import Symbolic
from fusewright.frontend.recorder import caller_line
from fusewright.frontend.symbolic import Converter
from fusewright.ir.sizes import Expr

# PyTorch has no symbols for 0 and 1, which change what broadcasting and strides mean.
LOWEST = 2
_TRIALS = 8


class Symbols:
    """The symbols of one rehearsal. PyTorch follows arithmetic on ints. All else is kept as Python source."""

    def __init__(self) -> None:
        self.environment = shapes.Environment()
        self.convert = Converter(self.environment)
        self.given: list[torch.SymInt] = []  # those that a call's arguments give
        self.derived: list[torch.SymInt] = []
        self.pinned_at: str | None = None  # the first line that needed a plain number
        self.is_printing: Callable[[], bool] = bool
        self._originals: dict[int, Any] = {}
        self._definitions: list[str] = []
        self._required: dict[str, None] = {}

    def new(self, value: int, is_given: bool = True) -> torch.SymInt:
        size = shapes.new_size(self.environment, value)
        (self.given if is_given else self.derived).append(size)
        self._originals[id(size)] = self.convert(size)
        return size

    @property
    def sizes(self) -> list[Expr]:
        """The symbols as the compiler knows them."""
        return [self._originals[id(size)] for size in (*self.given, *self.derived)]

    def name(self, size: torch.SymInt) -> str:
        """The name that a symbol began with. PyTorch may since have found it equal to something else."""
        return str(self._originals[id(size)])

    def define(self, source: str) -> str:
        """A name for the value of this source."""
        self._definitions.append(f"{(name := f't{len(self._definitions)}')} = {source}")
        return name

    def require(self, source: str) -> None:
        self._required[source] = None

    def pin(self, number: Any) -> Any:
        """The plain value of a number. The rehearsal then holds only for sizes that give this value."""
        if not isinstance(number, Symbolic):
            return number
        if not self.is_printing():
            self.pinned_at = self.pinned_at or caller_line()
            if type(number) is SymbolicInt:
                int(torch.SymInt(number.node))
            else:
                self.require(f"repr({number.source}) == {repr(number.value)!r}")
        return number.value

    def shown(self, number: Any) -> Any:
        """What the function gets in place of one of PyTorch's symbolic numbers."""
        if type(number) is torch.SymInt:
            value = int(number.node.hint)
            return value if number.node.expr.is_number else SymbolicInt(self, number.node, value)
        if type(number) is torch.SymFloat:
            return SymbolicFloat(self, number.node, float(number.node.hint), self.define(shapes.source_of(number)))
        return bool(number)

    def computed(self, value: Any, source: str, node: Callable[[], Any] | None = None) -> Any:
        """A number that PyTorch cannot follow exactly. An int becomes a symbol of its own."""
        if type(value) is int and value >= LOWEST:
            size = self.new(value, is_given=False)
            self._definitions.append(f"{self.name(size)} = {source}")
            self.require(f"type({self.name(size)}) is int")
            return self.shown(size)
        if type(value) is float and node and isinstance(theirs := node(), torch.SymFloat):
            return SymbolicFloat(self, theirs.node, value, self.define(source))
        self.require(f"repr({source}) == {repr(value)!r}")
        return value

    def are_equal(self, a: str, b: str) -> bool:
        """Whether two sources agree at the present sizes and some others. PyTorch gets some remainders wrong."""
        sizes = (*self.given, *self.derived)
        for step in range(_TRIALS):
            names = {self.name(x): int(x.node.hint) + step * (step + at) for at, x in enumerate(sizes)}
            with suppress(ZeroDivisionError):
                if not eval(f"({a}) == ({b})", dict(shapes.FUNCTIONS), names):
                    return False
        return True

    def conditions(self, used: Collection[Expr]) -> SizeConditions:
        required = dict.fromkeys([*shapes.conditions(self.environment), *self._required])
        given, taken = [*map(self.name, self.given)], [str(size) for size in self.sizes if size in used]
        return SizeConditions(given, taken, self._definitions, list(required), shapes.FUNCTIONS, _source)


def unwrapped(number: Any) -> Any:
    """What PyTorch gets in place of a number that the function holds."""
    if isinstance(number, Symbolic):
        return (torch.SymInt if type(number) is SymbolicInt else torch.SymFloat)(number.node)
    return number


def _value(number: Any) -> Any:
    return number.value if isinstance(number, Symbolic) else number


def _source(number: Any) -> str:
    if isinstance(number, Symbolic):
        return number.source
    if isinstance(number, torch.SymInt):
        return shapes.source_of(number)
    return f"float({str(number)!r})" if type(number) is float else repr(number) if number >= 0 else f"({number})"


def _apply(symbols: Symbols, function: Any, pattern: str, *operands: Any) -> Any:
    if any(type(x) not in (int, float, bool, SymbolicInt, SymbolicFloat) for x in operands):
        is_numeric = all(isinstance(x, numbers.Number) for x in operands)
        return function(*map(symbols.pin, operands)) if is_numeric else NotImplemented
    with compat.without_torch_function():
        return _on_numbers(symbols, function, pattern, operands)


def _on_numbers(symbols: Symbols, function: Any, pattern: str, operands: tuple[Any, ...]) -> Any:
    value, theirs = function(*map(_value, operands)), [int(x) if type(x) is bool else unwrapped(x) for x in operands]
    source = pattern.format(*map(_source, operands))
    if all(isinstance(x, int) for x in operands):
        if function is operator.abs:
            return operands[0] if operands[0] >= 0 else -operands[0]
        if function in _DIVISIONS:
            bool(operands[1] != 0)
        if function in _EXACT or (function is operator.pow and type(theirs[1]) is int and 0 <= theirs[1] <= 8):
            result = function(*theirs)
            if type(value) is bool:
                if bool(result) != value:
                    raise Unsupported(f"PyTorch misjudges {source}")
                if _source(operands[0]) != _source(operands[1]):
                    symbols.require(source if value else f"not {source}")
                return value
            if function not in _DIVISIONS or symbols.are_equal(source, _source(result)):
                return symbols.shown(result) if isinstance(result, torch.SymInt) else result
    if function not in _IN_KERNELS:
        return symbols.computed(value, source)
    return symbols.computed(value, source, lambda: function(*map(torch.sym_float, theirs)))


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BINARY = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_BITWISE = {"lshift": "<<", "rshift": ">>", "and": "&", "or": "|", "xor": "^"}
_UNARY = {
    **{name: (getattr(math, name), f"math.{name}({{}})") for name in ("ceil", "floor", "trunc")},
    "neg": (operator.neg, "-{}"),
    "abs": (operator.abs, "abs({})"),
    "invert": (operator.invert, "~{}"),
}
_DIVISIONS = (operator.floordiv, operator.mod)
_RING = (operator.add, operator.sub, operator.mul, operator.neg)
_EXACT = (*_RING, *_DIVISIONS, *(getattr(operator, name) for name in _COMPARISONS))
# A kernel can compute these on floats.
_IN_KERNELS = (*_RING, operator.abs, operator.truediv, operator.pow)


class _Number(Symbolic):
    symbols: Symbols

    def __bool__(self) -> bool:
        return bool(operator.ne(self, 0))

    def __int__(self) -> int:
        return self.symbols.pin(math.trunc(self))

    def __float__(self) -> float:
        return float(self.symbols.pin(self))

    def __hash__(self) -> int:
        return hash(self.symbols.pin(self))

    def __repr__(self) -> str:
        return repr(self.symbols.pin(self))

    def __format__(self, spec: str) -> str:
        return format(self.symbols.pin(self), spec)

    def __round__(self, digits: Any = None) -> Any:
        if digits is None:
            return _apply(self.symbols, round, "round({})", self)
        return _apply(self.symbols, round, "round({}, {})", self, digits)

    def __divmod__(self, other: Any) -> Any:
        return operator.floordiv(self, other), operator.mod(self, other)

    def __rdivmod__(self, other: Any) -> Any:
        return operator.floordiv(other, self), operator.mod(other, self)

    def __pos__(self, *memo: Any) -> Any:
        return self

    __copy__ = __deepcopy__ = __pos__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (self.symbols.pin(self),)

    def __getattr__(self, name: str) -> Any:
        getattr(self.__class__, name)  # an attribute that plain numbers lack must not fix this one
        return getattr(self.symbols.pin(self), name)


def _add_operators() -> None:
    def method(function: Any, pattern: str, step: int = 1) -> Any:
        return lambda self, *other: _apply(self.symbols, function, pattern, *(self, *other)[::step])

    for name, sign in (_COMPARISONS | _BINARY | _BITWISE).items():
        function, pattern = getattr(operator, f"__{name}__"), f"{{}} {sign} {{}}"
        setattr(_Number, f"__{name}__", method(function, pattern))
        if name not in _COMPARISONS:
            setattr(_Number, f"__r{name}__", method(function, pattern, -1))
    for name, (function, pattern) in _UNARY.items():
        setattr(_Number, f"__{name}__", method(function, pattern))


_add_operators()


class SymbolicInt(_Number, torch.SymInt):
    """PyTorch's functions take it for a `SymInt`, and `isinstance` for an int as well."""

    __class__ = int  # type: ignore[assignment]

    def __init__(self, symbols: Symbols, node: Any, value: int) -> None:
        self.symbols, self.node, self.value = symbols, node, value

    @property
    def source(self) -> str:  # type: ignore[override]
        return shapes.source_of(self)

    def __index__(self) -> int:
        return self.symbols.pin(self)

    def __trunc__(self) -> Any:
        return self

    __ceil__ = __floor__ = __trunc__


class SymbolicFloat(_Number, torch.SymFloat):
    __class__ = float  # type: ignore[assignment]

    def __init__(self, symbols: Symbols, node: Any, value: float, source: str) -> None:
        self.symbols, self.node, self.value, self.source = symbols, node, value, source
