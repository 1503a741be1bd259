"""Walks a trace, and gives each call to its rule or makes it a fallback."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch

import fusewright.lower.rules  # noqa: F401  (fills the table)
from fusewright.errors import Unsupported
from fusewright.ir.build import Value, either, elementwise, full, make
from fusewright.ir.graph import Attribute, Fallback, Graph, Node, Operand, Promise, View, leaves, map_leaves, new_nodes
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import DTYPES, FLOAT8S, LIBRARY_WORK
from fusewright.ir.sizes import Expr, provably_le, symbols_of
from fusewright.lower import complex_numbers, schema
from fusewright.lower.ranges import AtMost, floats_to_check, require_in_range
from fusewright.lower.registry import (
    FIRST_RESULT_RULES,
    MUTATING_RULES,
    RULES,
    SCATTERING_RULES,
    WRITING_RULES,
    Context,
    HostScalar,
    RuntimeNumber,
    aten,
)
from fusewright.lower.storages import Storages
from fusewright.lower.trace import Call, Formula, TensorRef, Trace, tensor_refs

CPU = torch.device("cpu")
SCALAR = Layout((), ())

# A device's reason to leave an op to PyTorch, from its forms, the results of its rule and its tensors' dtypes.
Veto = Callable[[Iterable[Any], Iterable[Node], Iterable[torch.dtype]], str | None]


def lower(
    trace: Trace,
    generates: Callable[[torch.device], object] = lambda device: True,
    stays_a_call: Callable[[Any], bool] = lambda op: False,
    vetoes: Callable[[torch.device], Veto | None] = lambda device: None,
    at_most: AtMost = provably_le,
) -> Graph:
    """`generates` says whether a device has a code generator. Raises Unsupported if no graph stands for the trace."""
    return _Lowering(trace, generates, stays_a_call, vetoes, at_most).run()


def _sizes(item: Any) -> tuple[Any, ...]:
    return (*item.layout.sizes, *item.layout.strides, item.layout.offset) if type(item) is TensorRef else (item,)


@cache
def _wants_context(rule: Callable[..., Any]) -> bool:
    return "context" in inspect.signature(rule).parameters


class _Lowering:
    def __init__(
        self,
        trace: Trace,
        generates: Callable[[torch.device], object],
        stays_a_call: Callable[[Any], bool],
        vetoes: Callable[[torch.device], Veto | None],
        at_most: AtMost,
    ) -> None:
        self.stays_a_call, self.vetoes, self.at_most = stays_a_call, cache(vetoes), at_most
        self.trace, self.generates = trace, generates
        self.graph = Graph([], [], [], [])
        self.storages = Storages()
        self.source = ""
        self.symbols = set(symbols_of(size for item in trace.inputs for size in _sizes(item)))
        self.floats: dict[Formula, Value] = {}
        self.checked: set[tuple[Formula, torch.dtype]] = set()
        self.moved: dict[tuple[View, torch.device], Value] = {}
        self.used = {
            ref.storage for ref in tensor_refs((trace.outputs, [(call.args, call.kwargs) for call in trace.calls]))
        }
        self.overwritten: set[Node | None] = set()

    def run(self) -> Graph:
        graph = self.graph
        for position, item in enumerate(self.trace.inputs):
            graph.inputs.append(self.leaf("input", position, item) if isinstance(item, TensorRef) else item)
        for call in self.trace.calls:
            self.source = call.source
            self.lower_call(call)
        returned: dict[TensorRef, Operand] = {}
        for output in self.trace.outputs:
            if isinstance(output, TensorRef) and output not in returned:
                self.find_constants(output)
                returned[output] = self.operand(output, graph.returned)
            graph.outputs.append(
                returned[output] if type(output) is TensorRef else self.operand(output, graph.returned)
            )
        graph.nodes = [node for node in graph.nodes if node not in self.storages.superseded]
        return graph

    def emit(self, root: Node) -> Node:
        known = len(self.graph.nodes)
        self.graph.append(root, self.source)
        self.overwritten.update(node.base for node in self.graph.nodes[known:])
        return root

    def leaf(self, op: str, attr: Attribute, ref: TensorRef, args: tuple[View, ...] = ()) -> Node:
        node = self.emit(Node(op, args, attr, ref.dtype, ref.layout, ref.device))
        self.storages.define(ref, node)
        return node

    def find_constants(self, tree: Any) -> None:
        for ref in tensor_refs(tree):
            if ref not in self.storages:
                tensor = self.trace.constants[ref.storage]
                own = ref._replace(layout=Layout(tuple(tensor.shape), tensor.stride()), dtype=tensor.dtype)
                if tensor.numel() == 1 and self.copies(own):
                    self.storages.define(
                        ref, self.emit(full((), tensor.item(), own.dtype, ref.device).copy(own.layout).node)
                    )
                else:
                    self.leaf("constant", len(self.graph.constants), own)
                    self.graph.constants.append(tensor)

    def copies(self, ref: TensorRef) -> bool:
        """Whether the tensor's device generates a copy of it."""
        veto = self.vetoes(ref.device)
        return ref.dtype in DTYPES and bool(self.generates(ref.device)) and not (veto and veto((), (), [ref.dtype]))

    def check_veto(self, call: Call, device: torch.device, roots: Iterable[Node]) -> None:
        if veto := self.vetoes(device):
            dtypes = [ref.dtype for ref in tensor_refs(call[1:4])]
            if reason := veto((call.op, schema.functional_form(call.op)), roots, dtypes):
                raise Unsupported(reason)

    def lower_call(self, call: Call) -> None:
        self.find_constants((call.args, call.kwargs))
        if call.results and type(call.results[0]) is Formula:
            if call.op is not aten._local_scalar_dense.default or not self.copies(call.args[0]):
                raise Unsupported(f"{call.op} returns a Python float ({call.source})")
            number = self.storages.read(call.args[0]).restride((), ()).copy()
            self.floats[call.results[0]] = number
            self.emit(number.node)
            return
        call = self.with_resized_outs(call)
        try:
            if self.stays_a_call(call.op):
                raise Unsupported("it is named in split_at")
            self.apply_rule(call)
        except Unsupported as refusal:
            self.fall_back(call, str(refusal))

    def with_resized_outs(self, call: Call) -> Call:
        """An empty `out=` tensor grows to fit. From here on it is a new buffer."""
        for name, result in zip(schema.out_parameters(call.op), call.results, strict=False):
            given = call.kwargs[name]
            if isinstance(given, TensorRef) and given.layout.sizes != result.layout.sizes:
                if self.storages.is_input(given) or self.storages.read(given).node.layout.numel != 0:
                    raise Unsupported(f"{call.op} resizes its argument {name} ({call.source})")
                self.leaf("empty", None, result)
                call = call._replace(kwargs={**call.kwargs, name: result})
        return call

    def apply_rule(self, call: Call) -> None:
        op = schema.functional_form(call.op)
        rule = RULES.get(op) or RULES.get(op.overloadpacket) or RULES.get(op.name())
        if complex_numbers.is_defined(call):
            call, rule = complex_numbers.on_pairs(call)
        if rule in MUTATING_RULES:
            self.apply_mutation(call, rule)
            return
        if (
            rule is None
            or tensor_refs(schema.written_arguments(op, call.args, call.kwargs))
            or not tensor_refs(call.results)
        ):
            raise Unsupported("no lowering rule")
        if rule in FIRST_RESULT_RULES:
            if any(ref.storage in self.used for ref in tensor_refs(call.results[1:])):
                raise Unsupported("more than its first result is used")
            call = call._replace(results=call.results[:1])
        results = tensor_refs(call.results)
        device = results[0].device
        self.check_operands(call, device)
        fresh = [ref not in self.storages for ref in results]
        if all(ref.layout.numel == 0 for ref in results):
            for ref in results:
                if ref not in self.storages:
                    self.leaf("empty", None, ref)
            return
        if op is call.op and not all(fresh):
            raise Unsupported("it returns one of its operands")
        self.check_numbers(call)

        kwargs = {key: value for key, value in call.kwargs.items() if key not in schema.out_parameters(call.op)}
        or_library = partial(self.or_library, call._replace(op=op, kwargs=kwargs), fresh[0])
        args, kwargs = map_leaves(lambda leaf: self.value(leaf, device), (call.args, kwargs))
        if _wants_context(rule):
            kwargs["context"] = Context(call.results, self.overwritten, or_library)
        if rule in WRITING_RULES:
            in_place = results[0] == call.args[0]
            home = self.storages.in_memory(results[0]) if in_place else args[0].copy(_dense(results[0].layout))
            made = rule(home, *args[1:], **kwargs)
            if in_place and isinstance(made, Node):
                self.check_veto(call, device, [made])
                self.storages.advance(results[0], self.emit(made))
                return
            made = Value(made, home.layout, home.dtype) if isinstance(made, Node) else made
        else:
            made = rule(*args, **kwargs)
        values = [made] if isinstance(made, Value) else list(made)
        pairs = [(ref, x) for ref, x in zip(call.results, values, strict=True) if isinstance(ref, TensorRef)]
        if any(x is None and ref.layout.numel != 0 for ref, x in pairs):
            raise Unsupported("eager fills a result that the rule leaves empty")
        self.check_veto(call, device, (x.node for _, x in pairs if x is not None))
        # All results are computed from the old values before any is written.
        made_nodes = [
            None if x is None else self.finish(ref, x, new) for (ref, x), new in zip(pairs, fresh, strict=True)
        ]
        for (ref, _), x, new in zip(pairs, made_nodes, fresh, strict=True):
            if x is None:
                if new:
                    self.leaf("empty", None, ref)
            elif new:
                self.storages.define(ref, x.node)
            else:
                self.emit(self.storages.assign(ref, x))

    def apply_mutation(self, call: Call, rule: Any) -> None:
        written = tensor_refs(schema.written_arguments(call.op, call.args, call.kwargs))
        device, operands = written[0].device, list(leaves((call.args, call.kwargs)))
        self.check_operands(call, device)
        if any(isinstance(leaf, Formula | Expr) for leaf in operands):
            raise Unsupported("one of its numbers is known only at run time")
        for ref in written if rule in SCATTERING_RULES else ():  # a scatter needs the memory itself
            self.storages.advance(ref, self.storages.in_memory(ref).node)
        args, kwargs = map_leaves(lambda leaf: self.value(leaf, device), (call.args, call.kwargs))
        owners = {self.storages.read(ref).node: ref for ref in written}
        made = rule(*args, **kwargs)
        versions = [item for item in made if isinstance(item, Node)]
        writes = [
            (owners[part.node]._replace(layout=part.layout, dtype=part.dtype), x.to(part.dtype))
            for part, x in made[len(versions) :]
            if part.numel != 0
        ]
        self.check_veto(call, device, (*versions, *(x.node for _, x in writes)))
        for version in versions:
            owners[version] = owners[version.args[0].node]
            self.storages.advance(owners[version], self.emit(version))
        # Writing each storage as soon as its values are there lets it fuse with the next, which must not read it.
        storages = [ref.storage for ref in tensor_refs(operands)]
        shared = any(storages.count(ref.storage) > 1 for ref in written)
        for _, group in groupby(writes, lambda write: shared or write[0].storage):
            for ref, x in [(ref, self.finish(ref, x, fresh=False)) for ref, x in group]:
                self.emit(self.storages.assign(ref, x))

    def or_library(self, call: Call, fresh: bool, x: Value) -> Value:
        """`call` is in its functional form."""
        if not any(node.op in LIBRARY_WORK for node in new_nodes([x.node])):
            return x
        x, views = _conformed(call.results[0], x, fresh), list[View]()
        args, kwargs = map_leaves(lambda leaf: self.operand(leaf, views), (call.args, call.kwargs))
        return either(x, schema.library_call(call.op, args, kwargs, x), views)

    def finish(self, ref: TensorRef, x: Value, fresh: bool) -> Value:
        x = _conformed(ref, x, fresh)
        self.emit(x.node)
        return x

    def check_operands(self, call: Call, device: torch.device) -> None:
        if not self.generates(device):
            raise Unsupported(f"no code generator for {device.type}")
        takes_float8 = call.op.overloadpacket in (aten._to_copy, aten.clone, aten._scaled_mm)
        for leaf in leaves((call.args, call.kwargs, call.results)):
            if type(leaf) is TensorRef:
                if leaf.conj or leaf.neg or not (leaf.dtype in DTYPES or (takes_float8 and leaf.dtype in FLOAT8S)):
                    raise Unsupported(f"{leaf.dtype} is not generated" if not leaf.neg else "a lazily negated operand")
                if leaf.device != device and (leaf.device != CPU or leaf.layout.sizes):
                    raise Unsupported("its tensors are on several devices")
            elif isinstance(leaf, complex):
                raise Unsupported("a complex scalar")
        if call.kwargs.get("pin_memory"):
            raise Unsupported("pinned memory")
        for ref in tensor_refs(call.results):
            repeats = any(stride == 0 and size not in (0, 1) for size, stride in zip(*ref.layout[:2], strict=True))
            # PyTorch leaves a write to overlapping windows undefined, but `slice_scatter` may return such a tensor.
            if repeats or (ref not in self.storages and ref.layout.may_overlap):
                raise Unsupported("several elements of the result share memory")
            if not symbols_of(_sizes(ref)) <= self.symbols:
                raise Unsupported("the result's size depends on data")

    def check_numbers(self, call: Call) -> None:
        require_in_range(call, self.at_most)
        for number, dtype in floats_to_check(call):
            if (number, dtype) not in self.checked:
                self.checked.add((number, dtype))
                # Filling a tensor on the host raises eager's error. With one element PyTorch would not check.
                views: list[View] = []
                args, kwargs = ([2], self.operand(number, views)), {"dtype": dtype, "device": CPU}
                reason = f"it checks that {dtype} can hold a number"
                spec = Fallback(aten.full.default, args, kwargs, (None,), reason, effectful=True)
                self.emit(Node("call", tuple(views), spec, torch.bool, SCALAR, CPU))

    def value(self, leaf: Any, device: torch.device) -> Any:
        if type(leaf) is TensorRef:
            x = self.storages.read(leaf)
            return x if leaf.device == device else HostScalar(*self.move(x, device))
        return RuntimeNumber(*self.formula(leaf, device)) if type(leaf) is Formula else leaf

    def formula(self, term: Any, device: torch.device) -> Value:
        if not isinstance(term, Formula):
            return full((), term, torch.float64, device)
        if term.function == "item":
            return self.move(self.floats[term], device).to(torch.float64)
        return elementwise(term.function, *(self.formula(arg, device) for arg in term.args))

    def move(self, x: Value, device: torch.device) -> Value:
        """A scalar on another device. It travels as a kernel's argument, which unlike a copy never waits."""
        node = x.node
        while node.op == "cast" and node.dtype == node.args[0].dtype == x.dtype and node.layout.numel == 1:
            node = node.args[0].node
        if node.op == "full" and node.dtype == x.dtype:
            return full((), node.number, x.dtype, device)
        if x.device != device and (x, device) not in self.moved:
            kwargs = {"dtype": x.dtype, "device": device}
            promise, reason = Promise(SCALAR, x.dtype, device), "a scalar moves between devices"
            spec = Fallback(aten.scalar_tensor.default, (Operand(0, item=True),), kwargs, (promise,), reason, False)
            call = make("call", [x], spec, torch.bool, SCALAR, device)
            self.moved[x, device] = make("result", [call], 0, x.dtype, SCALAR, device)
        return self.moved.get((x, device), x)

    def operand(self, leaf: Any, views: list[View]) -> Any:
        """What stands for `leaf` in a fallback's arguments or the graph's outputs. Its tensor joins `views`."""
        if type(leaf) is TensorRef:
            views.append(self.storages.in_memory(leaf))
            return Operand(len(views) - 1, leaf.conj, leaf.neg)
        if type(leaf) is Formula:
            views.append(self.formula(leaf, CPU))
            self.emit(views[-1].node)
            return Operand(len(views) - 1, item=True)
        return leaf

    def fall_back(self, call: Call, reason: str) -> None:
        views: list[View] = []
        args, kwargs = map_leaves(lambda leaf: self.operand(leaf, views), (call.args, call.kwargs))
        new = symbols_of(size for result in call.results for size in _sizes(result)) - self.symbols
        if not new <= {size for result in call.results for size in _sizes(result) if isinstance(size, Expr)}:
            raise Unsupported(f"{call.op} has a result whose size cannot be bound ({call.source})")
        self.symbols |= new

        promises: list[Promise | None] = []
        fresh: dict[int, int] = {}
        for position, result in enumerate(call.results):
            if isinstance(result, TensorRef):
                aliased = result in self.storages or fresh.setdefault(result.storage, position) != position
                # PyTorch's own fake kernels are sometimes wrong about strides, and users cannot correct those.
                exact = (
                    call.op.namespace not in ("aten", "higher_order") and result.storage not in self.trace.misaligned
                )
                promises.append(Promise(result.layout, result.dtype, result.device, None, aliased, exact, result.conj))
            else:
                promises.append(Promise(None, number=result) if isinstance(result, Expr) and result in new else None)

        effectful = schema.is_effectful(call.op) or bool(new)
        spec = Fallback(call.op, args, kwargs, tuple(promises), reason, effectful, tuple(sorted(new, key=str)))
        devices = [ref.device for ref in tensor_refs((call.results, call.args, call.kwargs))]
        node = self.emit(Node("call", tuple(views), spec, torch.bool, SCALAR, devices[0] if devices else CPU))
        written = {ref.storage: ref for ref in tensor_refs(schema.written_arguments(call.op, call.args, call.kwargs))}
        for ref in written.values():
            old = self.storages.in_memory(ref)
            version = Node("written", (old, node.whole), None, old.node.dtype, old.node.layout, old.device)
            self.storages.advance(ref, self.emit(version))
        for position in fresh.values():
            self.leaf("result", position, call.results[position], (node.whole,))


def _conformed(ref: TensorRef, x: Value, fresh: bool) -> Value:
    """`x` with eager's dtype and layout, on a node that stands for no other storage."""
    node = x.node
    if fresh and node.op == "empty" and not node.in_graph:
        return make("empty", (), None, ref.dtype, ref.layout, ref.device)
    is_whole = x.layout.same_elements(ref.layout) and node.layout.numel == ref.layout.numel
    if is_whole and not node.in_graph and x.dtype == node.dtype == ref.dtype:
        return Value(node, ref.layout, x.dtype)
    return x.copy(ref.layout if fresh else _dense(ref.layout), ref.dtype)


def _dense(layout: Layout) -> Layout:
    return Layout.dense(layout.sizes, layout.order)
