"""The modes under which a rehearsal runs.

The function holds plain tensors, as in a real run, so it goes the same way. They are its real arguments, and empty
handles for all that it makes. Each has a shadow: a fake tensor with symbolic sizes, on which PyTorch's functions work.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import shapes
from fusewright.errors import Unsupported
from fusewright.frontend.eager_strides import in_order, with_eager_strides
from fusewright.frontend.jit.observer import Observer, Read
from fusewright.frontend.jit.sentry import TEXTS, FunctionWatcher
from fusewright.frontend.jit.structure import Symbolic, is_wrapper
from fusewright.frontend.jit.symbols import Symbols, unwrapped
from fusewright.frontend.jit.traits import traits_of
from fusewright.frontend.jit.transcript import Transcript, tensors_in
from fusewright.frontend.recorder import Recorder, caller_line
from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.layout import Layout
from fusewright.lower.trace import Call, TensorRef

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Abandoned(BaseException):
    """Ends a rehearsal. It is no `Exception`, which the function might catch."""


class ShadowObserver(Observer):
    """Records the ops on the shadows. A value that is read into Python is the one that the real run read."""

    is_rehearsal = True

    def __init__(self, symbols: Symbols, real: Observer) -> None:
        super().__init__(real.generators)
        self.reads_strides = real.reads_strides
        self.layouts: dict[int, tuple[Any, Any]] = {}  # by id, the sizes and strides of tensors with symbolic ones
        self.convert, self._is_finished = symbols.convert, False
        self.is_paused = False
        self._real, self._pending = real, list(reversed(real.reads))
        self._shadows: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id, each with the tensor itself
        self._holders: dict[int, torch.Tensor] = {}  # by the id of a shadow

    def shadow(self, tensor: torch.Tensor) -> torch.Tensor:
        if known := self._shadows.get(id(tensor)):
            return known[1]
        if compat.is_fake(tensor) or is_wrapper(type(tensor)):
            return tensor
        sizes, strides = self.layouts.get(id(tensor)) or (tensor.shape, tensor.stride())
        was_paused, self.is_paused = self.is_paused, True
        with torch.inference_mode(False):
            fake = torch.empty_strided(sizes, strides, dtype=tensor.dtype, device=tensor.device)
            compat.with_lazy_bits(fake, tensor.is_conj(), tensor.is_neg()).requires_grad_(tensor.requires_grad)
        self.is_paused = was_paused
        self._shadows[id(tensor)], self._holders[id(fake)] = (tensor, fake), tensor
        return fake

    def holder(self, fake: torch.Tensor) -> torch.Tensor:
        """What the function gets for a result."""
        if not compat.is_fake(fake):
            if id(fake) not in self._shadows and id(fake) not in self._real.sources:
                raise Unsupported(f"it makes a {type(fake).__name__}")
            return fake
        if id(fake) not in self._holders:
            handle = self._holders[id(fake)] = compat.EMPTY_STRIDED["cpu"]((0,), (1,), torch.uint8)
            self._shadows[id(handle)] = handle, fake
        return self._holders[id(fake)]

    def use(self, tensor: torch.Tensor) -> TensorRef:
        ref = self.describe(self.shadow(tensor))
        return self.convert(ref) if self._is_finished else ref

    def capture(self, tensor: torch.Tensor) -> None:
        """Each tensor from outside is an input of its own, even if it shares a storage with another."""
        original = self._holders.get(id(tensor))
        if (source := self._real.sources.get(id(original))) is None or source.tensor() is not original:
            raise Unsupported("it uses a tensor that the real run did not use")
        ref = self.add_input(tensor)
        if self._is_finished:
            ref = self.trace.inputs[-1] = self.convert(ref)
        self.sources[id(original)] = source._replace(ref=ref)
        self._inputs.add(ref.storage)

    def describe(self, tensor: torch.Tensor, fresh: bool = False) -> TensorRef:
        return Recorder.describe(self, tensor, fresh)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.is_paused or op.namespace in ("prim", "profiler"):
            return op(*args, **(kwargs or {}))
        if any(map(is_wrapper, types)):
            return NotImplemented
        if not self.is_in_function:
            raise Abandoned(f"it runs {op} from C++ code ({caller_line()})")
        with compat.without_torch_function():
            if op is not torch.ops.aten.lift_fresh.default:
                args, kwargs = replaced((tuple(args), kwargs), torch.Tensor, self.shadow)
            result = Recorder.__torch_dispatch__(self, op, (), args, kwargs)
        if self.problem:
            raise Abandoned(self.problem)
        return result

    def execute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if self._pending and self._pending[-1].call.op is op and traits_of(op).returns_values:
            return self._pending.pop().value
        return with_eager_strides(op, args, kwargs, op(*args, **kwargs))

    def read_listed(self, fake: torch.Tensor) -> Any:
        """`tolist`. The length of a list is a plain number."""
        read = self._pending.pop()
        if read.call.op is not torch.Tensor.tolist or tuple(map(int, fake.shape)) != read.call.args[0].layout.sizes:
            raise Unsupported("it reads other values than the real run did")
        call = Call(read.call.op, (self.use(fake),), {}, (), read.call.source)
        self.reads.append(Read(len(self.trace.calls), call, read.outcome, read.value))
        return map_leaves(lambda x: x, read.value)

    def finish(self, sizes: list[Any]) -> None:
        """Leave PyTorch's symbolic numbers behind. The symbols become the first inputs."""
        trace, convert = self.trace, self.convert

        def converted(call: Call) -> Call:
            return Call._make((call.op, *map_leaves(convert, call[1:4]), call.source))

        trace.inputs, trace.calls = [*sizes, *map(convert, trace.inputs)], list(map(converted, trace.calls))
        self.reads = [read._replace(call=converted(read.call)) for read in self.reads]
        self.sources = {key: source._replace(ref=convert(source.ref)) for key, source in self.sources.items()}
        self._is_finished = True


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


class Shadows(FunctionWatcher):
    """Calls each function on the shadows, and checks that the real run made the same call."""

    def __init__(self, observer: ShadowObserver, symbols: Symbols, script: Transcript, real: Transcript) -> None:
        super().__init__()
        self._observer, self._symbols, self._script, self._real = observer, symbols, script, real

    def observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        observer = self._observer
        if name in TEXTS and observer.follower.is_printing():
            return ""
        observer.follower.pause()
        observer.is_in_function = True
        try:
            return self._observe(func, name, args, kwargs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Abandoned(f"{name} fails on symbolic sizes, with {reason!r} ({caller_line()})") from error
        finally:
            observer.is_in_function = False
            observer.follower.resume()

    def _observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        observer, steps = self._observer, self._observer.steps
        with compat.without_torch_function():
            operands, keywords = replaced((args, kwargs), (torch.Tensor, Symbolic), self._inward)
        with _outside_inference_mode() if torch.is_inference_mode_enabled() and name[:5] != "_set_" else nullcontext():
            result = self._call(func, name, operands, keywords)
        with compat.without_torch_function():
            if not (tensors_in(result) or observer.steps != steps):
                return replaced(result, _SYMBOLIC, self._symbols.shown)
            real = self._real.entries[len(self._script.entries)]
            layouts = iter(real.made)
            result = replaced(result, torch.Tensor, lambda x: observer.holder(_laid_out(x, next(layouts, None))))
            entry = self._script.add(name, args, kwargs, tensors_in(result), observer.shadow)
        if not entry.matches(real, present_value):
            raise Abandoned(f"its call to {name} is not the real run's ({entry.source})")
        return result

    def _inward(self, leaf: Any) -> Any:
        return unwrapped(leaf) if isinstance(leaf, Symbolic) else self._observer.shadow(leaf)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "tolist":
            return self._observer.read_listed(args[0])
        if name == "storage_offset":
            self._observer.absolute.add(self._observer.use(args[0]).storage)
        if func in (torch.tensor, torch.as_tensor) and any(isinstance(x, _SYMBOLIC) for x in leaves(args)):
            return shapes.tensor_from_numbers(*args, **kwargs)
        return func(*args, **kwargs)


@contextmanager
def _outside_inference_mode() -> Iterator[None]:
    """In inference mode, ops would reach the recorder whole, and their C++ code needs concrete sizes."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def present_value(number: Any) -> Any:
    return number.value if isinstance(number, Symbolic) else int(number.node.hint)


def _laid_out(fake: torch.Tensor, real: Any) -> torch.Tensor:
    """A new tensor, with its dimensions in the order in memory that the real run's had."""
    if real is None or real.shares_with is not None or len(real.sizes) < 2 or not compat.is_fake(fake):
        return fake
    return in_order(fake, Layout(real.sizes, real.strides).order)
