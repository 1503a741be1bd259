"""The dispatch mode under which a recording runs."""

import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.compat import collectives
from fusewright.errors import Unsupported
from fusewright.frontend.jit.follower import Follower
from fusewright.frontend.jit.obstacle import Obstacle, Remedy
from fusewright.frontend.jit.structure import TensorKind, is_plain_tensor, is_wrapper, tensor_kind
from fusewright.frontend.jit.traits import Traits, is_sized_by_data, traits_of
from fusewright.frontend.recorder import Recorder, caller_line
from fusewright.ir.graph import leaves, map_leaves
from fusewright.lower.schema import argument, written_arguments
from fusewright.lower.trace import Call, TensorRef, tensor_refs

aten: Any = torch.ops.aten
# A larger tensor takes longer to compare in Python than to compute.
MAX_READ_ELEMENTS = 4096
_CONSTRUCTING = (aten.empty.memory_format, aten.lift_fresh.default, aten.alias.default)


class ValueRead(NamedTuple):
    """A call whose result Python saw: its value, or its size. It came after `position` calls of the trace."""

    position: int
    call: Call
    outcome: tuple[Any, ...]
    value: Any  # what a rehearsal reads in its place


class Outsider(NamedTuple):
    """A tensor that existed before the call, as it was when an op first used it."""

    tensor: "weakref.ref[torch.Tensor]"
    ref: TensorRef
    kind: TensorKind
    storage_offset: int
    line: str


def outcome_of(result: Any) -> tuple[Any, ...]:
    return tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in leaves(result))


def _has_integers(args: Any) -> bool:
    operands = [y for x in args for y in (x if type(x) is list else (x,))]
    return any(isinstance(x, torch.Tensor) and not x.dtype.is_floating_point for x in operands)


def _require_plain_source(tensor: torch.Tensor) -> None:
    if not is_plain_tensor(tensor):
        raise Unsupported(f"it uses a tensor that is not a plain one ({type(tensor).__name__})")


class Observer(Recorder):
    """Every tensor from outside becomes an input, and calls whose results reach Python become `reads`."""

    supports_higher_order_operators = True
    is_rehearsal = False

    def __init__(self, generators: Sequence[torch.Generator], sealed_names: Collection[str] = ()) -> None:
        super().__init__()
        self.obstacle: Obstacle | None = None
        self.reads: list[ValueRead] = []
        self.sources: dict[int, Outsider] = {}  # by the tensor's id
        self.written: set[int] = set()
        self.reads_strides = False
        self.is_copying = False  # within `torch.tensor`, which shares no memory with its argument
        self.reseeded: str | None = None
        self.follower = Follower(lambda obstacle: self.refuse(*obstacle), sealed_names)
        self.is_in_function = False  # whether the sentry has seen the call that the ops now come from
        self.functions: list[str] = []  # the names of those calls
        self._inputs: set[int] = set()
        self._met: set[int] = set()  # ids of sources and results; no other tensor from before the call shares one
        self._described: dict[int, tuple[weakref.ref[torch.Tensor], TensorRef]] = {}
        self._unwritten: dict[int, str] = {}
        self.generators = generators
        self._generators = {compat.generator_identity(generator): generator for generator in generators}
        self._random_states = self._read_random_states()

    @property
    def storage_count(self) -> int:
        return len(self._storages)

    @property
    def steps(self) -> int:
        return len(self.trace.calls) + len(self.reads)

    def refuse(self, cause: str, remedy: Remedy, source: str | None = None) -> None:
        if not self.problem:
            self.problem, self.obstacle = cause, Obstacle(cause, remedy, source or caller_line())

    def capture(self, tensor: torch.Tensor) -> None:
        _require_plain_source(tensor)
        self._inputs.add(self.add_input(tensor).storage)

    def describe(self, tensor: torch.Tensor, fresh: bool = False) -> TensorRef:
        ref = super().describe(tensor, fresh)
        if fresh:
            self._met.add(id(tensor))
        self._described[id(tensor)] = weakref.ref(tensor), ref
        return ref

    def use(self, tensor: torch.Tensor) -> TensorRef:
        """Describe a tensor that an op takes or that the function returns."""
        identity = id(tensor)
        if (known := self._described.get(identity)) and known[0]() is tensor:
            return known[1]
        is_new, inputs = identity not in self._met, len(self._inputs)
        ref = self.describe(tensor)
        if (is_new and ref.storage in self._inputs) or len(self._inputs) > inputs:
            _require_plain_source(tensor)
            if identity in self.sources:
                raise Unsupported("it uses a tensor that no op made and that does not outlive it")
            offset = int(tensor.storage_offset())
            self.sources[identity] = Outsider(weakref.ref(tensor), ref, tensor_kind(tensor), offset, caller_line())
            self._met.add(identity)
        return ref

    def _describe_leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return self.use(leaf)
        if isinstance(leaf, torch.Generator):
            if compat.generator_identity(leaf) not in self._generators:
                raise Unsupported("it draws from a generator that is neither an argument nor a captured variable")
            return self._generators[compat.generator_identity(leaf)]
        return leaf

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, compat.HigherOrderOperator):
            self.refuse(f"it calls {op.name()}, which runs functions of its own", Remedy.UNSUPPORTED)
            return op(*args, **(kwargs or {}))
        if types and any(map(is_wrapper, types)):
            return NotImplemented  # the subclass turns the op into plain ones, which come back here
        traits, kwargs = traits_of(op), kwargs or {}
        if is_followed := not self.follower.pauses:
            self.follower.pause()
        try:
            with compat.without_torch_function():
                if traits.is_plain_view and id(args[0]) in self._met:
                    # Half of all ops. Such a view is described if and when another op takes it.
                    result = traits.run(*args, **kwargs)
                    self._met.update(map(id, result if type(result) is list else (result,)))
                else:
                    may_fail = traits.may_fail or (traits.checks_integers and _has_integers(args))
                    if may_fail and not self.problem and self.follower.catches_errors():
                        self.refuse(f"it catches an error that {op} may raise for other data", Remedy.VALUE)
                    if traits.is_ordinary and not (self.problem or self._unwritten):
                        result = self._observe_ordinary(traits, args, kwargs)
                    else:
                        result = self._observe(op, traits, args, kwargs)
                return result if self.is_in_function else self._as_constructed(op, result)
        except Exception as error:
            if not isinstance(error, NotImplementedError):  # that one does not depend on the data
                self.refuse(f"it catches an error that {op} raised", Remedy.VALUE)
            raise
        finally:
            if is_followed:
                self.follower.resume()

    def _as_constructed(self, op: Any, result: Any) -> Any:
        """`Subclass(...)` fails if the tensor that it makes has come back from Python as a plain one."""
        if op not in _CONSTRUCTING or (kind := self.follower.subclass_in_construction()) is None:
            return result
        with compat.without_modes():
            made = result.as_subclass(kind)
        self._met.add(id(made))
        return made

    def _observe_ordinary(self, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        """What `_observe` comes to for most ops, in a third of the time: start-up is mostly spent here."""
        result = traits.run(*args, **kwargs)
        try:
            use, leaf = self.use, self._describe_leaf
            described = tuple([use(x) if type(x) is torch.Tensor else map_leaves(leaf, x) for x in args])
            keywords = kwargs and map_leaves(leaf, kwargs)
            results = (self.describe(result, True),)
            self.trace.calls.append(Call(traits.op, described, keywords, results, caller_line()))
        except Unsupported as error:
            self.refuse(str(error), Remedy.UNSUPPORTED)
        return result

    def _observe(self, op: Any, traits: Traits, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.name() == collectives.DEFERS_WAIT:
            with self:
                return collectives.wait(args[0])
        is_random = traits.is_random and argument(op, args, kwargs, "dropout_p") != 0
        if is_random and not all(map(torch.equal, self._random_states, self._read_random_states())):
            self.reseeded = caller_line()
        if op is aten.lift_fresh.default and not (self.is_copying or args[0].untyped_storage().resizable()):
            self.refuse("it makes a tensor on NumPy's memory", Remedy.MEMORY)
        if traits.writes and torch.is_grad_enabled():
            self._refuse_gradient_write(op, args, kwargs)
        result = super().__torch_dispatch__(op, (), args, kwargs)
        if is_random:
            self._random_states = self._read_random_states()
        return result

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        return compat.direct_call(op)(*args, **kwargs)

    def _refuse_gradient_write(self, op: Any, args: Any, kwargs: Any) -> None:
        """A write can tie a tensor from outside into the autograd graph, although no result requires gradients."""
        if any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves((tuple(args), kwargs))):
            for target in leaves(written_arguments(op, args, kwargs)):
                if isinstance(target, torch.Tensor) and not self.problem and self.use(target).storage in self._inputs:
                    self.refuse("it needs gradients", Remedy.GRADIENTS)

    def _read_random_states(self) -> list[torch.Tensor]:
        return [generator.get_state() for generator in self._generators.values()]

    def record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        calls = self.trace.calls
        position = len(calls)
        super().record(op, args, kwargs, result)
        if len(calls) == position:
            return
        call, traits = calls[-1], traits_of(op)
        targets = written_arguments(op, args, kwargs)
        written = {ref.storage for ref in tensor_refs(targets)} if targets else set()
        self.written |= written
        if self._unwritten:
            for storage in written:
                self._unwritten.pop(storage, None)
            if traits.reads_elements:
                self.check_written(tensor_refs((args, kwargs)))
        if traits.makes_empty and call.results[0].layout.numel:
            self._unwritten[call.results[0].storage] = call.source
        if traits.returns_values and op.namespace == "aten" and tensor_refs(call.results):
            # Beside their tensors, the attention ops return sizes for their backward passes.
            calls[-1] = call._replace(results=tuple(x if type(x) is TensorRef else None for x in call.results))
        elif traits.returns_values or (traits.may_be_sized_by_data and is_sized_by_data(call)):
            calls.pop()
            if written:
                self.refuse(f"the result of {op} depends on data, and that op writes to a tensor", Remedy.VALUE)
            elif compat.schema(op).name not in compat.METADATA_OPS:
                self.reads.append(
                    ValueRead(position, call, outcome_of(result), None if tensor_refs(call.results) else result)
                )

    def check_written(self, refs: list[TensorRef]) -> None:
        for ref in refs:
            if ref.storage in self._unwritten:
                cause = "it uses an empty tensor that no op wrote, so something else must fill it"
                self.refuse(cause, Remedy.MEMORY, self._unwritten[ref.storage])

    def read_elements(self, tensor: torch.Tensor) -> None:
        if tensor.numel() > MAX_READ_ELEMENTS:
            return self.refuse(f"it reads {tensor.numel()} elements of a tensor into Python", Remedy.VALUE)
        call = Call(torch.Tensor.tolist, (self.use(tensor),), {}, (), caller_line())
        self.check_written(list(call.args))
        with compat.without_modes():
            values = tensor.tolist()
        return self.reads.append(ValueRead(len(self.trace.calls), call, outcome_of(values), values))


# Inside a function that the user has given to torch.compile, Dynamo would otherwise compile the mode itself.
compat.hide_from_dynamo(Observer.__torch_dispatch__)
