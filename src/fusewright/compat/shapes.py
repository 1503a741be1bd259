"""The private names behind symbolic sizes. Importing this module imports SymPy, which takes a while."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._guards import SLoc
from torch._guards import Source as _Source
from torch.fx.experimental import symbolic_shapes

_printer = symbolic_shapes.SymExprPrinter()
# What the Python source of an expression may name.
FUNCTIONS: dict[str, Any] = {**symbolic_shapes.SYMPY_INTERP, "math": math, "torch": torch}


@dataclass(frozen=True)
class _Numbered(_Source):
    number: int

    @property
    def _name_template(self) -> str:
        return f"size{self.number}"


class Environment(symbolic_shapes.ShapeEnv):
    """Follows which conditions on its symbols the running code relies on."""

    def _get_stack_summary(self, *args: Any, **kwargs: Any) -> Any:
        """PyTorch's own way to a source line, for its logs, first imports Inductor and the exporter."""
        return SLoc(None, None), ""


def new_size(environment: Any, value: int) -> torch.SymInt:
    """A symbol for a size of at least 2, whose value is this one for now."""
    source = _Numbered(len(environment.var_to_range))
    symbol = environment.create_symbol(value, source, symbolic_shapes.DimDynamic.DYNAMIC)
    return environment.create_symintnode(symbol, hint=value, source=source)


def identity(number: Any) -> Any:
    """A hashable value that is equal only for equal numbers."""
    return number if type(number) is int else number.node._expr


def source_of(size: torch.SymInt | torch.SymFloat) -> str:
    source = _printer.doprint(size.node.expr)
    return source if source.isalnum() else f"({source})"


def conditions(environment: Any) -> Iterator[str]:
    """As Python source, all that the environment has assumed."""
    for symbol, bounds in environment.var_to_range.items():
        if symbol in environment.backed_var_to_val:
            yield from [f"{symbol} >= {bounds.lower}"] * bool(bounds.lower.is_Integer)
            yield from [f"{symbol} <= {bounds.upper}"] * bool(bounds.upper.is_Integer)
    deferred = (each for checks in environment.deferred_runtime_asserts.values() for each in checks)
    yield from (_printer.doprint(each.expr) for each in (*environment.guards, *deferred))
    yield from (f"{old} == {_printer.doprint(new)}" for old, new in environment.replacements.items())


def tensor_from_numbers(data: Any, **settings: Any) -> torch.Tensor:
    """`torch.tensor`, whose C++ code would fix the symbolic numbers in `data`."""
    return torch._refs.tensor(data, **settings)
