"""The two modes under which a recording runs: one sees ATen ops, the other what goes around the dispatcher."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.jit.refusal import Refusal, Remedy
from fusewright.frontend.jit.structure import TensorKind, is_plain_tensor, tensor_kind
from fusewright.frontend.recorder import Recorder, caller_line
from fusewright.ir.graph import leaves, map_leaves
from fusewright.lower.schema import written_arguments
from fusewright.lower.trace import Call, TensorRef

aten: Any = torch.ops.aten
# A larger tensor takes longer to compare in Python than to compute.
MAX_READ_ELEMENTS = 4096
_EMPTY = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}


class Read(NamedTuple):
    """A call whose result Python saw: its value, or its size. It came after `position` calls of the trace."""

    position: int
    call: Call
    outcome: tuple[Any, ...]


class Source(NamedTuple):
    """A tensor that existed before the call, as it was when an op first used it."""

    tensor: "weakref.ref[torch.Tensor]"
    ref: TensorRef
    kind: TensorKind
    storage_offset: int
    line: str


def outcome_of(result: Any) -> tuple[Any, ...]:
    return tuple((x.shape, x.stride()) if isinstance(x, torch.Tensor) else repr(x) for x in leaves(result))


def tensor_refs(tree: Any) -> list[TensorRef]:
    return [leaf for leaf in leaves(tree) if type(leaf) is TensorRef]


def stand_in(ref: Any, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(ref.layout.sizes, ref.layout.strides, dtype=ref.dtype, device=device)


def argument(op: Any, args: Any, kwargs: dict[str, Any], name: str) -> Any:
    for position, parameter in enumerate(compat.schema(op).arguments):
        if parameter.name == name:
            return args[position] if position < len(args) else kwargs.get(name, parameter.default_value)
    return None


class _Traits(NamedTuple):
    writes: bool
    is_random: bool
    has_dynamic_sizes: bool
    returns_values: bool
    reads_elements: bool


@cache
def _traits(op: Any) -> _Traits:
    name, returns = compat.schema(op).name, compat.schema(op).returns
    return _Traits(
        compat.schema(op).is_mutable,
        torch.Tag.nondeterministic_seeded in op.tags,
        torch.Tag.dynamic_output_shape in op.tags or name in compat.UNTAGGED_DYNAMIC_OPS or op.namespace != "aten",
        any("Tensor" not in str(result.type) for result in returns),
        not (op.namespace == "aten" and (name.endswith("_like") or name.startswith("aten::new_"))),
    )


def _is_sized_by_data(call: Call) -> bool:
    if call.op.overloadpacket is aten.index:
        return any(ref.dtype in (torch.bool, torch.uint8) for ref in tensor_refs(call.args[1]))
    if call.op.namespace == "aten":
        return call.kwargs.get("output_size") is None
    if torch.Tag.dynamic_output_shape in call.op.tags or not call.results:
        return bool(call.results)

    def on_meta(leaf: Any) -> Any:
        return stand_in(leaf, "meta") if type(leaf) is TensorRef else leaf

    # Only its fake kernel can tell for a custom op. Without one, the compiled program checks the sizes.
    if tensor_refs((call.args, call.kwargs)) and compat.has_meta_kernel(call.op):
        try:
            call.op(*map_leaves(on_meta, call.args), **map_leaves(on_meta, call.kwargs))
        except Exception as error:
            return "data-dependent" in str(error)
    return False


class Observer(Recorder):
    """Every tensor from outside becomes an input, and calls whose results reach Python become `reads`."""

    def __init__(self, generators: Sequence[torch.Generator]) -> None:
        super().__init__()
        self.refusal: Refusal | None = None
        self.reads: list[Read] = []
        self.sources: dict[int, Source] = {}  # by the tensor's id
        self.written: set[int] = set()
        self.reads_strides = False
        self.reseeded: str | None = None
        self._inputs: set[int] = set()
        self._made: set[int] = set()  # ids; no tensor from before the call can share one while it lives
        self._unwritten: dict[int, str] = {}
        self._generators = {compat.generator_identity(generator): generator for generator in generators}
        self._random_states = self._read_random_states()

    @property
    def storage_count(self) -> int:
        return len(self._storages)

    def refuse(self, cause: str, remedy: Remedy, source: str | None = None) -> None:
        if not self.problem:
            self.problem, self.refusal = cause, Refusal(cause, remedy, source or caller_line())

    def capture(self, tensor: torch.Tensor) -> None:
        self._inputs.add(self.add_input(tensor).storage)

    def describe(self, tensor: torch.Tensor, fresh: bool = False) -> TensorRef:
        ref = super().describe(tensor, fresh)
        if fresh:
            self._made.add(id(tensor))
        return ref

    def use(self, tensor: torch.Tensor) -> TensorRef:
        """Describe a tensor that an op takes or that the function returns."""
        identity = id(tensor)
        is_new, inputs = identity not in self._made, len(self._inputs)
        ref = self.describe(tensor)
        if (is_new and ref.storage in self._inputs) or len(self._inputs) > inputs:
            if not is_plain_tensor(tensor):
                raise Unsupported(f"it uses a tensor that is not a plain one ({type(tensor).__name__})")
            offset = int(tensor.storage_offset())
            if identity in self.sources:
                raise Unsupported("it uses a tensor that no op made and that does not outlive it")
            self.sources[identity] = Source(weakref.ref(tensor), ref, tensor_kind(tensor), offset, caller_line())
            self._made.add(identity)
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
        with compat.without_torch_function():
            traits = _traits(op)
            is_random = traits.is_random and argument(op, args, kwargs or {}, "dropout_p") != 0
            if is_random and not all(map(torch.equal, self._random_states, self._read_random_states())):
                self.reseeded = caller_line()
            if op is aten.lift_fresh.default and not args[0].untyped_storage().resizable():
                self.refuse("it makes a tensor on NumPy's memory", Remedy.MEMORY)
            if traits.writes and torch.is_grad_enabled():
                self._refuse_gradient_write(op, args, kwargs or {})
            try:
                result = super().__torch_dispatch__(op, types, args, kwargs)
            except Exception as error:
                if not isinstance(error, NotImplementedError):  # that one does not depend on the data
                    self.refuse(f"it catches an error that {op} raised", Remedy.VALUE)
                raise
            if is_random:
                self._random_states = self._read_random_states()
            return result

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
        call, traits = calls[-1], _traits(op)
        written = {ref.storage for ref in tensor_refs(written_arguments(op, args, kwargs))}
        self.written |= written
        if self._unwritten:
            for storage in written:
                self._unwritten.pop(storage, None)
            if traits.reads_elements:
                self.check_written(tensor_refs((args, kwargs)))
        if op.overloadpacket in _EMPTY and call.results[0].layout.numel:
            self._unwritten[call.results[0].storage] = call.source
        if traits.returns_values and op.namespace == "aten" and tensor_refs(call.results):
            # Beside their tensors, the attention ops return sizes for their backward passes.
            calls[-1] = call._replace(results=tuple(x if type(x) is TensorRef else None for x in call.results))
        elif traits.returns_values or (traits.has_dynamic_sizes and _is_sized_by_data(call)):
            calls.pop()
            if written:
                self.refuse(f"the result of {op} depends on data, and that op writes to a tensor", Remedy.VALUE)
            elif compat.schema(op).name not in compat.METADATA_OPS:
                self.reads.append(Read(position, call, outcome_of(result)))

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
            return self.reads.append(Read(len(self.trace.calls), call, outcome_of(tensor.tolist())))


class Sentry(TorchFunctionMode):
    """Tells the observer of the ways to a tensor's memory that no dispatch mode sees."""

    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in _RULES and not self._observer.problem:
            try:
                _RULES[name](self._observer, name, (*args, *(kwargs or {}).values()))
            except Unsupported as error:
                self._observer.refuse(str(error), Remedy.UNSUPPORTED)
        return func(*args, **(kwargs or {}))


def _exposes_memory(observer: Observer, name: str, args: Any) -> None:
    observer.refuse(f"it reaches a tensor's memory through {name.removesuffix('.__get__')}", Remedy.MEMORY)


def _uses_autograd(observer: Observer, name: str, args: Any) -> None:
    observer.refuse("it needs gradients", Remedy.GRADIENTS)


def _reads_self(observer: Observer, name: str, args: Any) -> None:
    observer.read_elements(args[0])


def _reads_listed(observer: Observer, name: str, args: Any) -> None:
    """`torch.tensor([a, b])` and `x[[a, b]]` copy the values of the tensors in the list."""
    if name in ("__getitem__", "__setitem__"):
        args = [part for part in (args[1] if type(args[1]) is tuple else args[1:2]) if type(part) is list]
    for leaf in leaves([arg for arg in args if type(arg) in (list, tuple)]):
        if isinstance(leaf, torch.Tensor):
            observer.read_elements(leaf)


def _reads_integers(observer: Observer, name: str, args: Any) -> None:
    for arg in args[1:]:
        if isinstance(arg, torch.Tensor) and arg.dtype == torch.int64:
            observer.read_elements(arg)


def _sets_data(observer: Observer, name: str, args: Any) -> None:
    """`x.data += 1` ends by assigning the memory that `x` already has."""
    if observer.use(args[0]) != observer.use(args[1]):
        observer.refuse("it assigns to a tensor's .data", Remedy.STATE)


def _reads_offset(observer: Observer, name: str, args: Any) -> None:
    observer.absolute.add(observer.use(args[0]).storage)


def _reads_strides(observer: Observer, name: str, args: Any) -> None:
    observer.use(args[0])
    observer.reads_strides = True


_MEMORY = ("numpy", "__array__", "data_ptr", "const_data_ptr", "__dlpack__", "__cuda_array_interface__.__get__")
_STORAGE = ("untyped_storage", "storage", "apply_", "map_", "map2_", "__reduce_ex__", "__deepcopy__", "share_memory_")
_RULES: dict[str, Callable[[Observer, str, Any], None]] = {
    **dict.fromkeys((*_MEMORY, *_STORAGE), _exposes_memory),
    **dict.fromkeys(("backward", "grad", "grad.__get__", "grad.__set__", "register_hook"), _uses_autograd),
    **dict.fromkeys(("tolist", "__repr__"), _reads_self),
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor", "new"), _reads_listed),
    **dict.fromkeys(("__getitem__", "__setitem__"), _reads_listed),
    **dict.fromkeys(compat.READS_INTEGERS_UNSEEN, _reads_integers),
    "data.__set__": _sets_data,
    "storage_offset": _reads_offset,
    "stride": _reads_strides,
}
