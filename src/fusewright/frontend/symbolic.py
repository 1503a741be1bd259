"""From PyTorch's symbolic numbers to sizes and formulas. SymPy stops here."""

from contextlib import suppress
from functools import reduce
from typing import Any

import sympy
import torch

from fusewright.errors import Unsupported
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Size, ceil_div, maximum, minimum, product, provably_le, symbol
from fusewright.lower.trace import Formula, TensorRef

# Times any size below 2^40, this still fits a float's 53 bits.
MAX_EXACT_NUMERATOR = 1 << 13

_FLOAT_FUNCTIONS = {
    "Add": "add",
    "Mul": "mul",
    "Pow": "pow",
    "FloatPow": "pow",
    "FloatTrueDiv": "div",
    "IntTrueDiv": "div",
    "Abs": "abs",
    "Max": "maximum",
    "Min": "minimum",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "log2", "sin", "cos", "tan", "tanh")},
}


def at_least(a: Size, b: Size) -> Size:
    """A truth value is the size 0 or 1."""
    return minimum(maximum(a - b + 1, 0), 1)


def equal(a: Size, b: Size) -> Size:
    return at_least(a, b) * at_least(b, a)


class Converter:
    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env
        self._sizes: dict[Any, Size] = {}

    def __call__(self, leaf: Any) -> Any:
        """An item of a trace, with its symbolic numbers converted."""
        if type(leaf) is TensorRef:
            sizes, strides, offset = leaf.layout
            steps = [self(x) if isinstance(x, int) else self._step(x) for x in (*strides, offset)]
            return leaf._replace(layout=Layout(tuple(map(self, sizes)), tuple(steps[:-1]), steps[-1]))
        if not isinstance(leaf, torch.SymInt | torch.SymBool | torch.SymFloat):
            return leaf
        try:
            if isinstance(leaf, torch.SymFloat):
                return float(leaf.node.expr) if leaf.node.expr.is_number else self._formula(leaf.node.expr)
            size = self._size(leaf.node.expr)
            return bool(size) if isinstance(leaf, torch.SymBool) and isinstance(size, int) else size
        except Unsupported:
            if not leaf.node.has_hint():
                raise
            return leaf.node.pytype(leaf)  # this adds a guard, so another value compiles again

    def _step(self, stride: Any) -> Size:
        """PyTorch writes max(1, n) in strides, which differs from n only where there are no elements."""
        expr = stride.node.expr
        clamps = [f for f in expr.atoms(sympy.Function, sympy.core.function.Application) if type(f).__name__ == "Max"]
        plain = {f: f.args[1] for f in clamps if len(f.args) == 2 and f.args[0] == 1}
        with suppress(Unsupported):
            return self._size(expr.xreplace(plain))
        return self(stride)

    def _size(self, expr: Any) -> Size:
        if expr not in self._sizes:
            self._sizes[expr] = self._convert(expr)
        return self._sizes[expr]

    def _convert(self, expr: Any) -> Size:
        if expr in (sympy.true, sympy.false) or expr.is_Integer:
            return int(bool(expr)) if expr.is_Boolean else int(expr)
        if expr.is_Symbol and expr.is_integer:
            known = self._env.backed_var_to_val.get(expr)
            low = self._env.var_to_range[expr].lower
            # The range of a data-dependent symbol rests on checks that may not have run yet.
            trusted = int(min(low, 0 if known is None else 2)) if low >= 0 else None
            return symbol(expr.name, trusted, None if known is None else int(known))
        name = type(expr).__name__
        if name == "Piecewise":
            choices = [(self._size(value), self._size(condition)) for value, condition in reversed(expr.args)]
            return reduce(lambda other, choice: other + choice[1] * (choice[0] - other), choices, 0)  # type: ignore[return-value,arg-type]
        if name in ("TruncToInt", "FloorToInt") and (scaled := self._scaled(expr.args[0])) is not None:
            return scaled
        args = [self._size(arg) for arg in expr.args]
        match name, args:
            case "Add", _:
                return sum(args)
            case "Mul" | "And", _:
                return product(args)
            case "Max" | "Or", _:
                return reduce(maximum, args)
            case "Min", _:
                return reduce(minimum, args)
            case "Pow" | "PowByNatural", [a, int(b)] if b >= 0:
                return product([a] * b)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return a // b
            case "CeilDiv", [a, b] if provably_le(1, b):
                return ceil_div(a, b)
            case "Mod" | "PythonMod", [a, b]:
                return a % b
            case "Abs", [a]:
                return maximum(a, -a)
            case "Not", [a]:
                return 1 - a
            case "Equality" | "Unequality", [a, b]:
                return equal(a, b) if name == "Equality" else 1 - equal(a, b)
            case "GreaterThan" | "StrictGreaterThan", [a, b]:
                return at_least(a, b + name.startswith("Strict"))
            case "LessThan" | "StrictLessThan", [a, b]:
                return at_least(b, a + name.startswith("Strict"))
        raise Unsupported(f"it computes the size {expr}")

    def _scaled(self, expr: Any) -> Size | None:
        """The whole part of a size times a factor such as 1.5, whose product has no rounding error in a float."""
        factor, rest = expr.as_coeff_Mul()
        if type(rest).__name__ != "ToFloat":
            return None
        (numerator, denominator), size = float(factor).as_integer_ratio(), self._size(rest.args[0])
        exact = 0 < numerator <= MAX_EXACT_NUMERATOR and provably_le(0, size)
        return size * numerator // denominator if exact else None

    def _formula(self, expr: Any) -> Any:
        if expr.is_number:
            return float(expr)
        if expr.is_integer:
            return Formula("cast", (self._size(expr),))
        if expr.is_Symbol:
            return Formula("item", (expr.name,))
        name, args = type(expr).__name__, [self._formula(arg) for arg in expr.args]
        if name == "ToFloat":
            return args[0]
        if name not in _FLOAT_FUNCTIONS:
            raise Unsupported(f"it computes the number {expr}")
        function = _FLOAT_FUNCTIONS[name]
        return Formula(function, (args[0],)) if len(args) == 1 else reduce(lambda a, b: Formula(function, (a, b)), args)
