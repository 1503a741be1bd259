"""The private PyTorch names that reading a `torch.export` program takes. Importing this is slow."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter

from fusewright import compat

aten: Any = torch.ops.aten
# These only run a subgraph under another grad mode or autocast.
_MODE_WRAPPERS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def unlifted(program: torch.export.ExportedProgram) -> tuple[torch.fx.GraphModule, Callable[..., None] | None]:
    """A graph that reads its weights as attributes and writes in place, and the check of its flat arguments.

    The graph can be recorded with other symbols than it was traced with. Its generated code is out of date.
    """
    module, check = program.module(), None
    for node in list(module.graph.nodes):
        if node.op == "call_module" and node.target == "_guards_fn":
            check = module._guards_fn
            module.graph.erase_node(node)
        elif node.target is aten._assert_tensor_metadata.default:  # true of the examples, and so of every call
            module.graph.erase_node(node)
        elif node.target is aten._assert_scalar.default:
            node.target = _assert_and_assume
        elif isinstance(node.target, compat.HigherOrderOperator) and node.target.name() in _MODE_WRAPPERS:
            node.args, node.target = (node.target, *node.args), _call
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)
    return module, check  # type: ignore[return-value]


def conditions_in_floats(env: Any) -> list[Any]:
    """What the model's Python was traced under, of which the exported graph has no assertion."""
    noted = [*env.guards, *env.deferred_runtime_asserts.get(None, ())]
    simplified = dict.fromkeys(env.replace(each.expr) for each in noted)
    return [each for each in simplified if each.free_symbols and any(map(_is_float, sympy.preorder_traversal(each)))]


def _is_float(expr: Any) -> bool:
    return bool(expr.is_Float) or type(expr).__name__ in ("ToFloat", "IntTrueDiv")


def as_function(condition: Any, symbol: Any) -> Callable[[int], bool]:
    """In Python's arithmetic, which is what the model used."""
    source = PythonPrinter().doprint(condition).replace("torch.sym_float", "float").replace("torch._sym_", "math.")
    return eval(f"lambda {symbol}: {source}", {"math": math, "torch": torch})


def _call(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _assert_and_assume(condition: Any, message: str) -> None:
    if isinstance(condition, torch.SymBool) and not free_unbacked_symbols(condition):
        condition.node.shape_env.asserted.append(condition.node.expr)
    elif condition is not True:
        aten._assert_scalar.default(condition, message)
    torch._check(condition)


class Sizes(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(specialize_zero_one=False, duck_shape=False)
        self.ignores_ones = False
        self.asserted: list[Any] = []  # what the graph asserts of its inputs' sizes, which is checked before it runs

    def evaluate_expr(self, expr: Any, hint: Any = None, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        asks = isinstance(expr, sympy.Eq | sympy.Ne) and expr.rhs == 1 and expr.lhs.is_positive
        if (
            self.ignores_ones
            and asks
            and (expr.lhs.is_Symbol or expr.lhs.is_Mul)
            and hint is isinstance(expr, sympy.Ne)
        ):
            return sympy.sympify(hint)
        return super().evaluate_expr(expr, hint, *args, **kwargs)


def new_size(env: Any, label: str, value: int, low: int, high: int | None) -> Any:
    """A SymPy symbol. Its name depends on the label alone."""
    made = env.create_symbol(value, ConstantSource(label), DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    env.constrain_symbol_range(made, compiler_min=low, compiler_max=int_oo if high is None else high)
    return made


@contextmanager
def tracing_with(mode: Any) -> Iterator[None]:
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        yield


@contextmanager
def ignoring_ones(env: Any) -> Iterator[None]:
    """Meanwhile an op that has a shortcut for a size of 1 takes its general path, with no guard."""
    env.ignores_ones = True
    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        yield
