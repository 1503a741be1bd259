"""Sizes: ints, or interned integer polynomials over symbols, floor divisions, remainders, minima and maxima.

Equal expressions are one object, so `==` asks whether two sizes are the same for every value of their symbols.
`provably_le` and `divide` are proofs. `hint` is a guess, and may only steer heuristics.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

# What heuristics assume of a size that depends on data.
DEFAULT_HINT = 1024
# The search for a proof is exponential in the number of minima, maxima and divisions, so it gives up at these.
MAX_PROOF_STEPS, MAX_PROOF_TERMS = 24, 24


class Expr:
    """A symbol `(name, lowest value, hint)`, a sum of `(factors, coefficient)` terms, or a function of sizes."""

    __slots__ = ("args", "kind", "symbols", "text")
    kind: str
    args: tuple[Any, ...]
    text: str  # Python source, given the names in FUNCTIONS
    symbols: frozenset[Expr]

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        return _mod(self, other)

    def __rmod__(self, other: Size) -> Size:
        return _mod(other, self)

    def __bool__(self) -> bool:
        raise TypeError(f"the truth of the symbolic size {self} is unknown")

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return _intern, (self.kind, self.args)


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]
_Terms: TypeAlias = dict[tuple[Expr, ...], int]

FUNCTIONS: dict[str, Callable[..., int]] = {
    # A divisor is zero only in the sizes of an empty tensor, where the result is not used.
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "min": min,
    "max": max,
    "ceil_log2": lambda a: max(a - 1, 0).bit_length(),
    "exp2": lambda a: 1 << a,
}

_interned: dict[tuple[str, tuple[Any, ...]], Expr] = {}


def _intern(kind: str, args: tuple[Any, ...]) -> Expr:
    if (found := _interned.get((kind, args))) is not None:
        return found
    expr = Expr()
    expr.kind, expr.args = kind, args
    if kind == "symbol":
        expr.text, expr.symbols = args[0], frozenset([expr])
    elif kind == "sum":
        terms = (
            "*".join(map(str, factors if scale == 1 and factors else (scale, *factors))) for factors, scale in args
        )
        expr.text = " + ".join(terms).replace("+ -", "- ")
        expr.symbols = symbols_of(factor for factors, _ in args for factor in factors)
    else:
        expr.text, expr.symbols = f"{kind}({', '.join(map(str, args))})", symbols_of(args)
    return _interned.setdefault((kind, args), expr)


def symbol(name: str, low: int | None = 0, hint: int | None = None) -> Expr:
    """An unknown that is at least `low`. It has no hint if it depends on data."""
    assert name.isidentifier() and name not in FUNCTIONS
    return _intern("symbol", (name, low, hint))


def symbols_of(sizes: Iterable[Any]) -> frozenset[Expr]:
    return frozenset().union(*(size.symbols for size in sizes if isinstance(size, Expr)))


def evaluate(size: Size, values: Mapping[Expr, int]) -> int:
    """The value of `size`. A symbol that `values` lacks counts as its hint."""
    if isinstance(size, int):
        return size
    if size.kind == "symbol":
        return values.get(size, DEFAULT_HINT if size.args[2] is None else size.args[2])
    if size.kind == "sum":
        return sum(scale * math.prod(evaluate(factor, values) for factor in factors) for factors, scale in size.args)
    return FUNCTIONS[size.kind](*(evaluate(arg, values) for arg in size.args))


def substitute(size: Size, values: Mapping[Expr, Size]) -> Size:
    """`size` with other sizes in place of some symbols."""
    if isinstance(size, int) or size.symbols.isdisjoint(values):
        return size
    if size.kind == "symbol":
        return values[size]
    if size.kind == "sum":
        return sum(scale * product(substitute(factor, values) for factor in factors) for factors, scale in size.args)
    args = [substitute(arg, values) for arg in size.args]
    if all(isinstance(arg, int) for arg in args):
        return FUNCTIONS[size.kind](*args)
    functions = {"floordiv": _floordiv, "mod": _mod, "min": minimum, "max": maximum}
    return functions[size.kind](*args) if size.kind in functions else apply(size.kind, *args)


def with_hint(unknown: Expr, value: int) -> Expr:
    """The same symbol, for which heuristics assume another value."""
    return symbol(unknown.text, unknown.args[1], value)


def depends_on_data(size: Size) -> bool:
    return any(unknown.args[2] is None for unknown in symbols_of([size]))


def evaluator(tree: Any, symbols: Sequence[Expr]) -> Callable[..., Any]:
    """A fast function from the values of `symbols` to those of `tree`, which is nested plain tuples of sizes."""
    if not symbols:
        return lambda: tree
    return eval(f"lambda {', '.join(map(str, symbols))}: {tree!r}", dict(FUNCTIONS))


def hint(size: Size) -> int:
    return size if isinstance(size, int) else evaluate(size, {})


def product(sizes: Iterable[Size]) -> Size:
    return math.prod(sizes)


def ceil_div(a: Size, b: Size) -> Size:
    return (a + b - 1) // b


def minimum(a: Size, b: Size) -> Size:
    return a if provably_le(a, b) else b if provably_le(b, a) else _intern("min", tuple(sorted((a, b), key=str)))


def maximum(a: Size, b: Size) -> Size:
    return b if provably_le(a, b) else a if provably_le(b, a) else _intern("max", tuple(sorted((a, b), key=str)))


def apply(function: str, size: Size) -> Size:
    """`ceil_log2` or `exp2` of a size."""
    return FUNCTIONS[function](size) if isinstance(size, int) else _intern(function, (size,))


def divide(a: Size, b: Size) -> Size | None:
    """`a / b` if `b` provably divides `a`, else None."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    quotient, rest = long_division(a, b)
    return quotient if rest == 0 else None


def provably_le(a: Size, b: Size) -> bool:
    difference = b - a
    return difference >= 0 if isinstance(difference, int) else _nonnegative(difference)


@lru_cache(maxsize=1 << 14)
def long_division(a: Size, b: Size) -> tuple[Size, Size]:
    """`(q, r)` with `a = q * b + r`, taking into `q` every term that `b` divides. `r` need not be below `b`."""
    if b == 0:
        return 0, a
    if isinstance(a, int) and isinstance(b, int):
        return divmod(a, b)
    lead, lead_scale = next(iter(_terms(b).items()))
    for factors, scale in _terms(a).items():
        if all(factors.count(factor) >= lead.count(factor) for factor in lead) and scale % lead_scale == 0:
            left = list(factors)
            for factor in lead:
                left.remove(factor)
            part = _sum({tuple(left): scale // lead_scale})
            quotient, rest = long_division(a - part * b, b)
            return quotient + part, rest
    return 0, a


def _terms(size: Size) -> _Terms:
    if isinstance(size, int):
        return {(): size} if size else {}
    return dict(size.args) if size.kind == "sum" else {(size,): 1}


def _sum(terms: _Terms) -> Size:
    kept = sorted((term for term in terms.items() if term[1]), key=lambda t: (-len(t[0]), [f.text for f in t[0]]))
    if not kept or not kept[0][0]:
        return kept[0][1] if kept else 0
    if len(kept) == 1 and kept[0][1] == 1 and len(kept[0][0]) == 1:
        return kept[0][0][0]
    return _intern("sum", tuple(kept))


@lru_cache(maxsize=1 << 14)
def _add(a: Size, b: Size) -> Size:
    terms = _terms(a)
    for factors, scale in _terms(b).items():
        terms[factors] = terms.get(factors, 0) + scale
    return _sum(terms)


@lru_cache(maxsize=1 << 14)
def _multiply(a: Size, b: Size) -> Size:
    terms: _Terms = {}
    for left, left_scale in _terms(a).items():
        for right, right_scale in _terms(b).items():
            factors = tuple(sorted(left + right, key=str))
            terms[factors] = terms.get(factors, 0) + left_scale * right_scale
    return _sum(terms)


def _floordiv(a: Size, b: Size) -> Size:
    quotient, rest = long_division(a, b)
    if rest == 0 or (provably_le(0, rest) and provably_le(rest + 1, b)):
        return quotient
    return quotient + (rest // b if isinstance(rest, int) and isinstance(b, int) else _intern("floordiv", (rest, b)))


def _mod(a: Size, b: Size) -> Size:
    rest = long_division(a, b)[1]
    if rest == 0 or (provably_le(0, rest) and provably_le(rest + 1, b)):
        return rest
    return rest % b if isinstance(rest, int) and isinstance(b, int) else _intern("mod", (rest, b))


def _lowest(atom: Expr) -> int | None:
    """A constant that a symbol or function is never below."""
    if atom.kind == "symbol":
        return atom.args[1]
    args = atom.args
    for low in (2, 1, 0):
        holds = {
            "min": lambda low: all(provably_le(low, arg) for arg in args),
            "max": lambda low: any(provably_le(low, arg) for arg in args),
            "floordiv": lambda low: provably_le(min(low, 1), args[1]) and provably_le(low * args[1], args[0]),
            "mod": lambda low: low == 0 and provably_le(0, args[1]),
        }.get(atom.kind, lambda low: low == 0)
        if holds(low):
            return low
    return None


def _bounds(atom: Expr, above: bool) -> tuple[Size, ...]:
    """Simpler sizes that lie above or below a function."""
    if atom.kind == ("min" if above else "max"):
        return atom.args
    if above and atom.kind in ("floordiv", "mod") and provably_le(1, atom.args[1]):
        if atom.kind == "mod":
            return (atom.args[1] - 1,)
        return (atom.args[0],) if provably_le(0, atom.args[0]) else ()
    return ()


@lru_cache(maxsize=1 << 14)
def _nonnegative(size: Expr) -> bool:
    """Searches for a smaller size that is plainly nonnegative, by replacing functions with their bounds."""
    pending: list[Size] = [size]
    tried: set[Size] = set()
    while pending and len(tried) < MAX_PROOF_STEPS:
        candidate = pending.pop()
        if candidate in tried or hint(candidate) < 0:  # one counterexample is enough
            continue
        tried.add(candidate)
        terms = _terms(candidate)
        lows = {factor: _lowest(factor) for factors in terms for factor in factors}
        if None not in lows.values():
            # Write each factor as its lowest value plus something nonnegative. No coefficient may then be negative.
            shifted = sum(scale * product(f + (lows[f] or 0) for f in factors) for factors, scale in terms.items())
            if all(scale >= 0 for scale in _terms(shifted).values()):
                return True
        for factors, scale in terms.items() if len(terms) <= MAX_PROOF_TERMS else ():
            for position, factor in enumerate(factors):
                others = factors[:position] + factors[position + 1 :]
                if all((low := lows[other]) is not None and low >= 0 for other in others):
                    bounds = _bounds(factor, above=scale < 0)
                    pending += [candidate + scale * product(others) * (bound - factor) for bound in bounds]
    return False
