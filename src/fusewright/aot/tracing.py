"""From a `torch.export` program to traces, each with the conditions on sizes under which it is right."""

from collections.abc import Container, Iterator, Mapping
from contextlib import nullcontext, suppress
from itertools import count
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import sympy
import torch

from fusewright import compat
from fusewright.aot import structure
from fusewright.aot.float_conditions import ADVICE, run_of
from fusewright.compat import export as private
from fusewright.errors import Unsupported
from fusewright.frontend import fx
from fusewright.frontend.symbolic import Converter, at_least
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size, provably_le, symbol
from fusewright.lower.trace import Call


class Dimension(NamedTuple):
    """A symbol. Dimension `dim` of an input, or with none the input itself, is `scale` times it, plus `shift`."""

    low: int
    high: int | None
    example: int
    input: int
    dim: int | None
    scale: int
    shift: int


class Traced(NamedTuple):
    """The trace's inputs are the symbols, the flat arguments, and then the module's own tensors."""

    recording: fx.FxRecording
    dimensions: dict[str, Dimension]
    arguments: list[Any]  # each a Layout, a size or a constant
    required: list[Size]  # by the exported program; each is at least 0
    assumed: list[Size]  # by this trace
    ranges: dict[str, tuple[int | None, int | None]]  # of the sizes that depend on data


class _Declared(Converter):
    """Knows only the declared ranges. Those that guards have narrowed would prove the guards themselves."""

    def __init__(self, env: Any) -> None:
        super().__init__(SimpleNamespace(backed_var_to_val=env.backed_var_to_val, var_to_range=dict(env.var_to_range)))

    def size(self, expr: Any) -> Size:
        return self._size(sympy.sympify(expr))


def _bound(number: Any) -> int | None:
    return int(number) if number.is_Integer else None


def _expr(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


class Tracer:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.module, self._check = private.unlifted(program)
        graph = self.module.graph
        placeholders = graph.find_nodes(op="placeholder")
        self.examples = [fx.example(node) for node in placeholders]
        # These tie results to the symbols of the export, and each recording makes its own.
        self._depends_on_data = any([node.meta.pop("unbacked_bindings", None) for node in graph.nodes])  # noqa: C419
        self._ones_matter = any(map(_squeezes_a_symbol, graph.nodes))
        self._dimensions = self._find_dimensions(program.range_constraints)
        with graph.inserting_before(next(iter(graph.nodes))):
            for number in range(len(self._dimensions)):
                graph.placeholder(f"symbol{number}")

        positional, keywords = structure.describe(program.call_spec.in_spec, count())["items"]
        signature = program.module_call_graph[0].signature
        declared = (signature and signature.forward_arg_names) or []
        names = [declared[at] if at < len(declared) else f"arg{at}" for at in range(len(positional["items"]))]
        self.positional = len(names)
        self.parameters = dict(zip(names + keywords["keys"], positional["items"] + keywords["items"], strict=True))
        self.input_names = [leaf for name, tree in self.parameters.items() for leaf in structure.names(tree, name)]
        self._float_conditions = self._find_float_conditions()
        self.results = structure.describe(program.call_spec.out_spec, count())
        attributes = [node.target for node in graph.nodes if node.op == "get_attr"]
        every = dict(self.module.named_parameters(remove_duplicate=False))
        self.state_names = [name for name in attributes if isinstance(attrgetter(name)(self.module), torch.Tensor)]
        self.named_tensors = every | dict(self.module.named_buffers(remove_duplicate=False))

    def _find_dimensions(self, ranges: Mapping[Any, Any]) -> dict[Any, Dimension]:
        found: dict[Any, Dimension] = {}
        for position, x in enumerate(self.examples):
            for dim, size in enumerate(x.shape) if isinstance(x, torch.Tensor) else [(None, x)]:
                if not isinstance(size, torch.SymInt) or not (new := _expr(size).free_symbols - found.keys()):
                    continue
                root = min(new, key=str)
                shift, scale = _expr(size).subs(root, 0), _expr(size).coeff(root)
                if not (shift.is_Integer and scale.is_Integer and scale > 0 and _expr(size) == scale * root + shift):
                    raise Unsupported(f"no input gives the value of {root} in the size {size}")
                span = ranges.get(root) or size.node.shape_env.var_to_range[root]
                low = max(_bound(span.lower) or 0, 1)
                example = max(low, 2) if size.node.hint is None else int((size.node.hint - shift) // scale)
                found[root] = Dimension(low, _bound(span.upper), example, position, dim, int(scale), int(shift))
        return found

    def _find_float_conditions(self) -> list[Any]:
        sizes = [size for x in self.examples for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
        env = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
        noted = private.conditions_in_floats(env) if env else []
        return [condition for condition in noted if condition.free_symbols <= self._dimensions.keys()]

    def _in_integers(self, condition: Any, symbols: Mapping[Any, Any], declared: _Declared) -> list[Size]:
        """Sizes that are all at least 0 only where the condition holds."""
        with suppress(Unsupported):
            return [declared.size(condition.xreplace(symbols)) - 1]
        root, *others = sorted(condition.free_symbols, key=str)
        if others:
            sizes = " and ".join(self.name_of(self._dimensions[each]) for each in (root, *others))
            raise Unsupported(f"it depends on a condition that it computes in floats from {sizes}. {ADVICE}")
        dimension, size = self._dimensions[root], declared.size(symbols[root])
        lowest, highest = run_of(condition, dimension.low, dimension.example, dimension.high)
        return [size - lowest, highest - size]

    def name_of(self, dimension: Dimension) -> str:
        return self.input_names[dimension.input] + f".size({dimension.dim})" * (dimension.dim is not None)

    def trace(self, values: list[int] | None = None) -> Traced:
        """Record with the symbols at these values, or at those of the example."""
        env = private.Sizes()
        values = values or [max(dimension.example, dimension.low) for dimension in self._dimensions.values()]
        symbols = {
            root: private.new_size(env, f"size{at}", value, dimension.low, dimension.high)
            for at, ((root, dimension), value) in enumerate(zip(self._dimensions.items(), values, strict=True))
        }
        declared, hints = _Declared(env), dict(zip(symbols.values(), values, strict=True))

        def symbolic(expr: Any) -> Any:
            return int(expr) if expr.is_Integer else env.create_symintnode(expr, hint=int(expr.subs(hints)))

        mode, examples, arguments = compat.new_fake_mode(env), [], list[Any]()
        with private.tracing_with(mode), torch.no_grad():
            for x in self.examples:
                if isinstance(x, torch.Tensor):
                    sizes, order = [_expr(size).xreplace(symbols) for size in x.shape], _order(x)
                    arguments.append(Layout.dense([*map(declared.size, sizes)], order))
                    shape, strides, _ = Layout.dense([*map(symbolic, sizes)], order)
                    with mode:
                        x = torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device)  # type: ignore[arg-type]
                elif isinstance(x, torch.SymInt):
                    arguments.append(declared.size(expr := _expr(x).xreplace(symbols)))
                    x = symbolic(expr)
                else:
                    arguments.append(x)
                examples.append(x)
            if self._check:
                self._check(*examples)
            env.asserted += [guard.expr for guard in env.guards]
            with (
                compat.python_dispatcher() if self._depends_on_data else nullcontext(),
                nullcontext() if self._ones_matter else private.ignoring_ones(env),
            ):
                recording = fx.record(self.module, [*map(symbolic, symbols.values()), *examples], functional=False)
        required = [declared.size(truth) - 1 for truth in env.asserted]
        for condition in self._float_conditions:
            required += self._in_integers(condition, symbols, declared)
        assumed = [declared.size(guard.expr) - 1 for guard in env.guards]
        dimensions = {symbols[root].name: dimension for root, dimension in self._dimensions.items()}
        recording.trace.calls[:] = _with_signs_checked(recording.trace.calls, dimensions)
        ranges = {s.name: (_bound(span.lower), _bound(span.upper)) for s, span in env.var_to_range.items()}
        return Traced(recording, dimensions, arguments, required, assumed, ranges)


def _with_signs_checked(calls: list[Call], given: Container[str]) -> Iterator[Call]:
    """A number that must not be negative gets a symbol that cannot be, which proves the model's own check true."""
    for call in calls:
        if call.op is not private.aten._assert_scalar.default or call.args[0] is not True:
            yield call
        for number in call.results:
            is_read = isinstance(number, Expr) and number.kind == "symbol" and number.text not in given
            if is_read and provably_le(0, number):
                unproved = symbol(number.text, None)  # in a file, a symbol is its name
                message = f"A number read from a tensor is negative, which the model does not allow ({call.source})."
                yield Call(
                    private.aten._assert_scalar.default, (at_least(unproved, 0), message), {}, (None,), call.source
                )


def _squeezes_a_symbol(node: torch.fx.Node) -> bool:
    """No other op means something else at a size of 1."""
    if getattr(node.target, "overloadpacket", None) not in (private.aten.squeeze, private.aten.squeeze_copy):
        return False
    shape = fx.example(node.all_input_nodes[0]).shape
    dims = compat.pytree.tree_leaves((node.args[1:], node.kwargs)) or range(len(shape))
    return bool(shape) and any(isinstance(shape[dim], torch.SymInt) for dim in dims)


def _order(x: torch.Tensor) -> tuple[int, ...]:
    """The example's dimensions, from the slowest in memory to the fastest."""
    hints = [[n if isinstance(n, int) else n.node.hint for n in part] for part in (x.shape, x.stride())]
    known = None not in (*hints[0], *hints[1])
    return Layout(tuple(hints[0]), tuple(hints[1])).order if known else tuple(range(x.ndim))
