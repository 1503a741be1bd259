"""Records an FX graph on fake tensors."""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx.experimental import symbolic_shapes

from fusewright import compat
from fusewright.compat.higher_order import ZEROS_AND_SCATTER, definition, step_op
from fusewright.errors import Unsupported
from fusewright.frontend import flex, higher_order
from fusewright.frontend.eager_ops import EagerOps
from fusewright.frontend.eager_strides import with_eager_strides
from fusewright.frontend.recorder import LIBRARY_FOLDERS, Recorder, aten
from fusewright.frontend.symbolic import Converter, equal
from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.sizes import Expr, symbol, symbols_of
from fusewright.lower.schema import written_arguments
from fusewright.lower.trace import Call, TensorRef, Trace, tensor_refs

# `dynamic=True` makes every float a run-time value, each layer's epsilon too. A graph with more of them than this is
# first compiled for their present values.
MAX_VARYING_FLOATS = 4
CHANGES_LAYOUT = "it changes the sizes or strides of an argument in place"

Compiler = Callable[[torch.fx.GraphModule, Sequence[Any]], Callable[..., Any]]

# The fakes of some PyTorch versions keep an expanded operand's strides, which eager cannot write through.
_COPYING_SCATTERS = (aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter)


class FxRecording(NamedTuple):
    trace: Trace
    attributes: list[torch.Tensor]  # the module's own tensors, which follow the arguments as inputs
    at_offset_zero: list[int]  # inputs that are addressed by an absolute offset
    # By position: `detach` for an output that looks just like an input or an earlier output but is another object,
    # and `bool` for a truth value, which a program gives as 0 or 1.
    finishers: dict[int, Callable[[Any], Any]]


def example(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value", node.meta.get("val"))


def name_of(node: Any) -> str:
    """The same for an operator, a function of PyTorch's and a method."""
    if not isinstance(node, torch.fx.Node) or not node.op.startswith("call"):
        return ""
    if isinstance(node.target, str):
        return node.target
    module = getattr(node.target, "__module__", None)
    return node.target.__name__ if module in (operator.add.__module__, "torch", "torch.nn.functional") else ""


def is_laid_out_like(fake: Any, real: Any) -> bool:
    if not isinstance(real, torch.Tensor) or real.layout != torch.strided or real.is_nested:
        return True
    hints = [size if isinstance(size, int) else size.node.hint for size in (*fake.shape, *fake.stride())]
    actual = (*real.shape, *real.stride())
    return len(hints) == len(actual) and all(hint in (None, size) for hint, size in zip(hints, actual, strict=True))


def record(
    module: torch.fx.GraphModule, examples: Sequence[Any], functional: bool, compiler: Compiler | None = None
) -> FxRecording:
    """A `functional` graph comes from AOTAutograd, whose other half relies on the strides that fake tensors gave.

    `compiler` is for the bodies of control flow. Without one, no higher-order op becomes a step.
    """
    numbers: list[Any] = [size for x in examples for size in (x.shape if isinstance(x, torch.Tensor) else [x])]
    symbolic = [number for number in numbers if isinstance(number, torch.SymInt)]
    outer = compat.tracing_fake_mode()
    shape_env = symbolic[0].node.shape_env if symbolic else outer.shape_env if outer else None
    recorder = _FxRecorder(shape_env, corrects_strides=not functional, compiler=compiler)
    state = _global_state()
    try:
        with (
            compat.without_modes(),
            compat.new_fake_mode(shape_env),
            compat.python_dispatcher() if symbolic or _has_data_dependent_sizes(module) else nullcontext(),
            shape_env.ignore_fresh_unbacked_symbols() if shape_env else nullcontext(),
        ):
            recording = recorder.run(module, examples)
        if _global_state() != state:
            raise Unsupported("it leaves the grad mode or autocast changed")
    except symbolic_shapes.GuardOnDataDependentSymNode as error:
        raise Unsupported("an op needs the value of a size that depends on data") from error
    finally:
        torch.set_grad_enabled(state[0])
    return recording


def _compile_body(
    compiler: Compiler, body: torch.fx.GraphModule, examples: Sequence[Any]
) -> tuple[Callable[..., Any], list[int]]:
    trace, _, at_offset_zero, _ = record(body, examples, True, lambda inner, _: inner.forward)
    if at_offset_zero:
        raise Unsupported("a body of its control flow addresses an operand by an absolute offset")
    written = {x.storage for call in trace.calls for x in tensor_refs(written_arguments(*call[:3]))}
    positions = [at for at, x in enumerate(trace.inputs) if isinstance(x, TensorRef) and x.storage in written]
    with compat.without_modes():
        run = compiler(body, examples)
    is_single = not isinstance(body.graph.output_node().args[0], list | tuple)

    def call(*operands: Any) -> Any:
        results = run(*operands)
        return (results[0] if is_single else tuple(results)) if isinstance(results, list | tuple) else results

    return call, [at for at in positions if at < len(examples)]


def _global_state() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")


def _has_value(node: torch.fx.Node) -> bool:
    """Dynamo follows the number in a zero-dimensional argument as it does a size, with guards."""
    return isinstance(value := example(node), torch.SymInt | torch.SymFloat) and value.node.has_hint()


def _is_python_float(node: torch.fx.Node) -> bool:
    """Dynamo passes a float that may vary as a tensor, and reads it with `item`."""
    return isinstance(example(node), torch.SymFloat) and _has_value(node)


def _has_data_dependent_sizes(module: torch.fx.GraphModule) -> bool:
    nodes = module.graph.nodes
    return any(node.meta.get("unbacked_bindings") or isinstance(example(node), torch.SymInt) for node in nodes)


@lru_cache(maxsize=1024)
def _user_line(stack: str) -> str:
    frames = re.findall(r'File "(.*)", line (\d+)', stack)
    return next((f"{file}:{line}" for file, line in reversed(frames) if not file.startswith(LIBRARY_FOLDERS)), "")


class _FxRecorder(Recorder):
    supports_higher_order_operators = True

    def __init__(self, shape_env: Any, corrects_strides: bool, compiler: Compiler | None) -> None:
        super().__init__(lambda: self.line)
        self.line, self.shape_env, self.corrects_strides = "", shape_env, corrects_strides
        self.compile_body = partial(_compile_body, compiler) if compiler else None
        self.unbacked: set[Any] = set()

    def stand_in(self, tensor: torch.Tensor, static: bool) -> torch.Tensor:
        """A fake on a storage of its own: Dynamo guards neither on offsets nor on which arguments share memory."""
        self.require_plain(tensor)
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        self.add_input(compat.with_lazy_bits(fake, tensor.is_conj(), tensor.is_neg()), static)
        return fake

    def run(self, module: torch.fx.GraphModule, examples: Sequence[Any]) -> FxRecording:
        floats = sum(map(_is_python_float, module.graph.find_nodes(op="call_method", target="item")))
        self.fixes_floats = floats > MAX_VARYING_FLOATS and compat.is_first_compilation()
        values: dict[torch.fx.Node, Any] = {}
        for node, given in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
            if any(higher_order_name(user.target) == "with_effects" and user.args[0] is node for user in node.users):
                given = None  # a token, which only orders effects, and is None at run time
            if isinstance(given, torch.Tensor):
                values[node] = self.stand_in(given, compat.is_static_input(node))
            elif isinstance(given, torch.SymInt | int | None) or not node.users:
                values[node] = given
                self.trace.inputs.append(given if isinstance(given, torch.SymInt) else None)  # type: ignore[arg-type]
            else:
                raise Unsupported(f"it takes an argument of type {type(given).__name__}")
        attributes = []
        for owner in (inner for inner in module.modules() if isinstance(inner, torch.fx.GraphModule)):
            for node in owner.graph.nodes:
                if node.op == "get_attr":
                    values[node] = found = operator.attrgetter(node.target)(owner)
                    if isinstance(found, torch.Tensor):
                        attributes.append(found)
                        values[node] = self.stand_in(found, static=True)
                elif node.op == "call_module" or (
                    owner is not module and higher_order_name(node.target) == "with_effects"
                ):
                    raise Unsupported(f"it uses {node.target}")
        inputs = [x for x in values.values() if isinstance(x, torch.Tensor)]
        originals = [*map(self.describe, inputs)]

        with self, EagerOps():
            outputs = self.run_graph(module, values)
        if self.problem:
            raise Unsupported(self.problem)
        # Symbolic ints have no hash. They are printed only now, because a guard may have replaced one by another.
        seen = {repr(self.describe(x)): x for x in inputs}
        if list(seen) != [*map(repr, originals)]:
            raise Unsupported(CHANGES_LAYOUT)

        finishers: dict[int, Callable[[Any], Any]] = {}
        for position, output in enumerate(outputs if isinstance(outputs, list | tuple) else [outputs]):
            self.trace.outputs.append(ref := self._describe_leaf(output))
            if isinstance(output, torch.Tensor) and seen.setdefault(repr(ref), output) is not output:
                finishers[position] = torch.Tensor.detach
            elif isinstance(output, torch.SymBool):
                finishers[position] = bool
        described = enumerate(self.trace.inputs)
        absolute = [at for at, x in described if isinstance(x, TensorRef) and x.storage in self.absolute]
        return FxRecording(self.converted(), attributes, absolute, finishers)

    def run_graph(self, module: torch.fx.GraphModule, values: dict[torch.fx.Node, Any]) -> Any:
        for node in module.graph.nodes:
            if node.op.startswith("call"):
                values[node] = self.run_node(node, values)
        return _plain(torch.fx.map_arg(module.graph.output_node().args[0], values.get))

    def run_node(self, node: torch.fx.Node, values: dict[torch.fx.Node, Any]) -> Any:
        self.line = _user_line(node.stack_trace or "")
        args: Any = _plain(torch.fx.map_arg(node.args, values.__getitem__))
        kwargs = _plain(torch.fx.map_arg(node.kwargs, values.__getitem__))
        if node.target in (torch.nn.functional.scaled_dot_product_attention, aten.scaled_dot_product_attention.default):
            args = (*args[:3], *map(_with_whole_rows, args[3:4]), *args[4:])
            kwargs |= {name: _with_whole_rows(mask) for name, mask in kwargs.items() if name == "attn_mask"}
        if node.op == "call_method":
            result = getattr(args[0], str(node.target))(*args[1:], **kwargs)
        elif region := higher_order.REGIONS.get(name := higher_order_name(node.target)):
            body, operands = region(*args, **kwargs)
            values |= zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)
            result = self.run_graph(body, values)
        elif name in flex.DEFINITIONS:
            result = flex.DEFINITIONS[name](*map_leaves(partial(self.as_function, values), args), **kwargs)
        elif name in higher_order.WRAPPERS:
            result = definition(node.target)(*args, **kwargs)
        else:
            result = node.target(*args, **kwargs)  # type: ignore[operator]
        if node.target == "item" and _has_value(node):
            # Dynamo's own symbol has a value, so an op that needs one can guard on it.
            result = float(example(node)) if self.fixes_floats and _is_python_float(node) else example(node)
            self.trace.calls[-1] = self.trace.calls[-1]._replace(results=(result,))
        elif node.meta.get("unbacked_bindings"):
            symbolic_shapes.rebind_unbacked(self.shape_env, node, result)
        return result

    def as_function(self, values: dict[torch.fx.Node, Any], leaf: Any) -> Any:
        """A graph among an op's arguments becomes a function whose ops are recorded with the rest."""
        line = self.line

        def call(*operands: Any) -> Any:
            given = zip(leaf.graph.find_nodes(op="placeholder"), operands, strict=True)
            result, self.line = self.run_graph(leaf, values | dict(given)), line
            return result[0] if isinstance(result, list | tuple) and len(result) == 1 else result

        return call if isinstance(leaf, torch.fx.GraphModule) else leaf

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.name() == ZEROS_AND_SCATTER:
            with self:
                return flex.scatter_into_zeros(*args)
        if not (name := higher_order_name(op)):
            return super().__torch_dispatch__(op, types, args, kwargs)
        step = higher_order.step_for(op, args, kwargs or {}, self.compile_body, self.line)
        results = higher_order.fake_results(op, args, kwargs or {})
        operands = map_leaves(self._describe_leaf, tuple(step))
        self.record(step_op(name), operands, {}, compat.pytree.tree_leaves(results))
        return results

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        try:
            result = op(*args, **kwargs)
        except RuntimeError as error:
            if op is aten.view.dtype:  # it worked on Dynamo's fakes, which have the arguments' offsets
                raise Unsupported("it views an argument in a wider dtype, at an offset that must line up") from error
            raise
        if op.overloadpacket in _COPYING_SCATTERS and any(isinstance(s, int) and s == 0 for s in result.stride()):
            return result.new_empty(result.shape)
        return with_eager_strides(op, args, kwargs, result) if self.corrects_strides else result

    def binds_sizes(self, results: tuple[Any, ...]) -> bool:
        layouts = [ref.layout for ref in results if isinstance(ref, TensorRef)]
        numbers = [*results, *(size for layout in layouts for size in (*layout.sizes, *layout.strides, layout.offset))]
        symbolic = [x for x in numbers if isinstance(x, torch.SymInt | torch.SymBool) and not x.node.has_hint()]
        new = {self.shape_env.replace(s) for x in symbolic for s in x.node.expr.free_symbols}
        new -= {self.shape_env.replace(s) for s in self.unbacked}
        self.unbacked |= new
        return any(self.shape_env.is_unbacked_symint(s) for s in new if s.is_Symbol)

    def converted(self) -> Trace:
        trace, convert = self.trace, Converter(self.shape_env)
        inputs, outputs = map_leaves(convert, (trace.inputs, trace.outputs))
        given = [(*x.layout.sizes, *x.layout.strides) if isinstance(x, TensorRef) else (x,) for x in inputs]
        calls, named = [], set(symbols_of(leaves(given)))
        for op, args, kwargs, results, source in trace.calls:
            call = Call._make((op, *map_leaves(convert, (args, kwargs, results)), source))
            calls.append(call)
            if results and isinstance(results[0], torch.SymInt | torch.SymBool):
                # PyTorch may have replaced the number by what checks equate it to, and so proved those checks true.
                raw = results[0].node.expr
                number = (
                    convert(self.shape_env.create_symintnode(raw.lhs, hint=None))
                    if raw.is_Equality
                    else call.results[0]
                )
                if not (isinstance(number, Expr) and number.kind == "symbol") or number in named:
                    read = symbol(f"read{len(calls)}", None)
                    message = f"A number read from a tensor is not {number}, as the program requires ({source})."
                    calls.append(Call(aten._assert_scalar.default, (equal(read, number), message), {}, (None,), source))
                    number = read
                named.add(number)
                calls[calls.index(call, -2)] = call._replace(results=(number, *call.results[1:]))
        return Trace(inputs, calls, outputs, trace.constants, trace.static, trace.misaligned)


def higher_order_name(op: Any) -> str:
    return op.name() if isinstance(op, compat.HigherOrderOperator) else ""


def _with_whole_rows(mask: Any) -> Any:
    """For a mask that repeats along the keys, PyTorch on CUDA gives up on fused attention and multiplies in float32."""
    return mask.contiguous() if mask is not None and mask.ndim and str(mask.stride(-1)) == "0" else mask


def _plain(tree: Any) -> Any:
    """FX's immutable lists and dicts as ordinary ones."""
    if isinstance(tree, dict):
        return {key: _plain(item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_plain(item) for item in tree]
    return tuple(map(_plain, tree)) if type(tree) is tuple else tree
