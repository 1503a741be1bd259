"""What a rehearsal knows of each tensor, and the dispatch mode that records its ops.

The function holds plain tensors, as in a real run, so it goes the same way. They are its real arguments, and empty
handles for all that it makes. Each has a shadow with symbolic sizes, and PyTorch works on fake tensors made from that.
"""

from collections.abc import Callable
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import shapes
from fusewright.errors import Unsupported
from fusewright.frontend.eager_strides import run_on_fakes
from fusewright.frontend.jit.observer import Observer, ValueRead
from fusewright.frontend.jit.structure import is_wrapper
from fusewright.frontend.jit.symbols import Symbols
from fusewright.frontend.jit.traits import traits_of
from fusewright.frontend.recorder import Recorder, caller_line
from fusewright.ir.graph import map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr
from fusewright.lower.schema import written_arguments
from fusewright.lower.trace import Call, TensorRef, tensor_refs


class Abandoned(BaseException):
    """Ends a rehearsal. It is no `Exception`, which the function might catch."""


class Shadow:
    """Two with one `kind` differ at most in their storage. The fake is made only when PyTorch needs it."""

    __slots__ = ("fake", "held", "kind", "ref", "requires_grad")

    def __init__(self, held: torch.Tensor, ref: TensorRef, requires_grad: bool, kind: int) -> None:
        self.held, self.ref, self.requires_grad, self.kind = held, ref, requires_grad, kind
        self.fake: torch.Tensor | None = None


class ShadowObserver(Observer):
    """A value that is read into Python is the one that the real run read."""

    is_rehearsal = True

    def __init__(self, symbols: Symbols, real: Observer) -> None:
        super().__init__(real.generators)
        self.reads_strides = real.reads_strides
        self.layouts: dict[int, tuple[Any, Any]] = {}  # by id, the sizes and strides of tensors with symbolic ones
        self.used_symbols: set[Expr] = set()
        self._convert, self._is_finished, self._is_paused = symbols.convert, False, False
        self._real, self._pending = real, list(reversed(real.reads))
        self._shadows: dict[int, Shadow] = {}  # by the ids of what the function holds, and of the fakes
        self._outside: dict[int, Shadow] = {}  # by storage, those from before the call that are no inputs yet
        self._kinds: dict[Any, int] = {}
        self._converted: dict[int, tuple[Layout, Layout]] = {}

    def new_storage(self) -> int:
        number = len(self._storages)
        self._storages[-1 - number] = number, 0, None  # type: ignore[assignment]
        return number

    def kind_of(self, ref: TensorRef, requires_grad: bool) -> int:
        sizes, strides, offset = ref.layout
        key = (*map(shapes.identity, (*sizes, *strides, offset)), *ref[2:], requires_grad)
        return self._kinds.setdefault(key, len(self._kinds))

    def shadow(self, tensor: torch.Tensor) -> Shadow:
        """Each tensor from outside gets a storage of its own, even if it shares one with another."""
        if known := self._shadows.get(id(tensor)):
            return known
        sizes, strides = self.layouts.get(id(tensor)) or (tensor.shape, tensor.stride())
        layout, bits = Layout(tuple(sizes), tuple(strides)), (tensor.is_conj(), tensor.is_neg())
        ref = TensorRef(self.new_storage(), layout, tensor.dtype, tensor.device, *bits)
        made = Shadow(tensor, ref, tensor.requires_grad, self.kind_of(ref, tensor.requires_grad))
        self._shadows[id(tensor)] = self._outside[ref.storage] = made
        return made

    def new_handle(self, ref: TensorRef, requires_grad: bool, kind: int) -> Shadow:
        handle = compat.EMPTY_STRIDED["cpu"]((0,), (1,), torch.uint8)
        made = self._shadows[id(handle)] = Shadow(handle, ref, requires_grad, kind)
        return made

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        """What PyTorch gets in place of a tensor that the function holds."""
        if compat.is_fake(tensor) or is_wrapper(type(tensor)):
            return tensor
        if (shadow := self.shadow(tensor)).fake is None:
            storage, (sizes, strides, offset), dtype, device, conj, neg = shadow.ref
            self._is_paused = True
            with torch.inference_mode(False):
                fake = torch.empty_strided(sizes, strides, dtype=dtype, device=device)  # type: ignore[arg-type]
                shadow.fake = compat.with_lazy_bits(fake, conj, neg).requires_grad_(shadow.requires_grad)
            self._is_paused = False
            self._shadows[id(fake)] = shadow
            keeper = compat.StorageWeakRef(fake.untyped_storage())
            self._storages[compat.storage_identity(fake)] = storage, -offset * dtype.itemsize, keeper
        return shadow.fake

    def held(self, result: torch.Tensor) -> torch.Tensor:
        """What the function gets in place of a tensor that PyTorch returns."""
        if not compat.is_fake(result):
            if id(result) not in self._shadows and id(result) not in self._real.sources:
                raise Unsupported(f"it makes a {type(result).__name__}")
            return result
        ref = self.describe(result)
        kind = self.kind_of(ref, result.requires_grad)
        shadow = self._shadows.get(id(result)) or self.new_handle(ref, result.requires_grad, kind)
        shadow.ref, shadow.requires_grad, shadow.kind = ref, result.requires_grad, kind  # `unsqueeze_` changes them
        shadow.fake, self._shadows[id(result)] = result, shadow
        return shadow.held

    def use(self, tensor: torch.Tensor) -> TensorRef:
        if not self._is_finished:
            return self.describe(self.fake(tensor))
        ref = self.shadow(tensor).ref
        self._take_as_input(ref.storage)
        return self._leaf(ref)

    def _take_as_input(self, storage: int) -> None:
        if shadow := self._outside.pop(storage, None):
            source = self._real.sources.get(id(shadow.held))
            if source is None or source.tensor() is not shadow.held:
                raise Unsupported("it uses a tensor that the real run did not use")
            self.trace.inputs.append(ref := self._leaf(shadow.ref))
            self.sources[id(shadow.held)] = source._replace(ref=ref)

    def capture(self, tensor: torch.Tensor) -> None:
        raise Unsupported("it uses a tensor that no op made")

    def check_written(self, refs: list[TensorRef]) -> None:
        """The real run has shown that."""

    def describe(self, tensor: torch.Tensor, fresh: bool = False) -> TensorRef:
        return Recorder.describe(self, tensor, fresh)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._is_paused or op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        if any(map(is_wrapper, types)):
            return NotImplemented
        if not self.is_in_function:
            raise Abandoned(f"it runs {op} from C++ code ({caller_line()})")
        with compat.without_torch_function():
            if op is not torch.ops.aten.lift_fresh.default:
                args, kwargs = replaced((tuple(args), kwargs), torch.Tensor, self.fake)
            result = Recorder.__torch_dispatch__(self, op, (), args, kwargs)
        if self.problem:
            raise Abandoned(self.problem)
        return result

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._pending and self._pending[-1].call.op is op and traits_of(op).returns_values:
            return self._pending.pop().value
        return run_on_fakes(op, args, kwargs)

    def add(self, call: Call) -> None:
        """Record a call without running it."""
        self.trace.calls.append(call)
        if traits_of(call.op).writes:
            self.written.update(ref.storage for ref in tensor_refs(written_arguments(*call[:3])))

    def read_listed(self, fake: torch.Tensor) -> Any:
        """`tolist`. The length of a list is a plain number."""
        read = self._pending.pop()
        if read.call.op is not torch.Tensor.tolist or tuple(map(int, fake.shape)) != read.call.args[0].layout.sizes:
            raise Unsupported("it reads other values than the real run did")
        call = Call(read.call.op, (self.use(fake),), {}, (), read.call.source)
        self.reads.append(ValueRead(len(self.trace.calls), call, read.outcome, read.value))
        return map_leaves(lambda x: x, read.value)

    def finish(self, sizes: list[Any]) -> None:
        """Leave PyTorch's symbolic numbers behind. The symbols become the first inputs."""

        def converted(call: Call) -> Call:
            for ref in tensor_refs((call.args, call.kwargs)):
                self._take_as_input(ref.storage)
            return Call._make((call.op, *map_leaves(self._leaf, call[1:4]), call.source))

        self.trace.inputs = [*sizes]
        self.trace.calls = list(map(converted, self.trace.calls))
        self.reads = [read._replace(call=converted(read.call)) for read in self.reads]
        self._is_finished = True

    def _leaf(self, leaf: Any) -> Any:
        if type(leaf) is not TensorRef:
            return self._noted(self._convert(leaf))
        if id(leaf.layout) not in self._converted:
            self._converted[id(leaf.layout)] = leaf.layout, self._noted(self._convert(leaf).layout)
        return TensorRef(leaf.storage, self._converted[id(leaf.layout)][1], *leaf[2:])

    def _noted(self, item: Any) -> Any:
        if isinstance(item, Expr):
            self.used_symbols |= item.symbols
        elif isinstance(item, tuple):  # a layout or a formula
            for part in item:
                self._noted(part)
        return item


compat.hide_from_dynamo(ShadowObserver.__torch_dispatch__)


def replaced(tree: Any, kinds: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested arguments or results, with the leaves of some types changed."""
    kind = type(tree)
    if issubclass(kind, kinds):
        return change(tree)
    if issubclass(kind, list | tuple):
        items = [replaced(item, kinds, change) for item in tree]
        return kind(*items) if hasattr(kind, "_make") else kind(items)
    if kind is slice:
        return slice(*replaced((tree.start, tree.stop, tree.step), kinds, change))
    return {key: replaced(item, kinds, change) for key, item in tree.items()} if kind is dict else tree
