"""The function mode of a rehearsal. It makes each call on fake tensors, and checks it against the real run's.

Fake tensors with symbolic sizes are slow, and a model's layers repeat. So a call that is like an earlier one in all but
its storages takes that one's ops and results.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.compat import shapes
from fusewright.frontend.eager_strides import in_order
from fusewright.frontend.jit.call_log import CallLog, Made, tensors_in
from fusewright.frontend.jit.sentry import TEXTS, FunctionWatcher
from fusewright.frontend.jit.shadows import Abandoned, Shadow, ShadowObserver, replaced
from fusewright.frontend.jit.structure import Category, Symbolic, category, is_wrapper
from fusewright.frontend.jit.symbols import Symbols, unwrapped
from fusewright.frontend.recorder import caller_line
from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.layout import Layout
from fusewright.lower.trace import Call, TensorRef, tensor_refs

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_AUTOCAST = ("cpu", "cuda")


class Precedent(NamedTuple):
    operands: list[Shadow]
    calls: list[Call]
    made: list[int]  # the storages
    result: Any  # with a Shadow for each tensor


class Director(FunctionWatcher):
    def __init__(
        self, observer: ShadowObserver, symbols: Symbols, log: CallLog, real: CallLog, uses_offsets: bool
    ) -> None:
        """A fake that is made from a precedent starts its storage, so there are none if the function `uses_offsets`."""
        super().__init__(observer.follower)
        self._observer, self._symbols, self._log, self._real = observer, symbols, log, real
        self._precedents: dict[Any, Precedent] | None = None if uses_offsets else {}

    def observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        observer = self._observer
        if name in TEXTS and observer.follower.is_printing():
            return ""
        if compat.is_transforming():
            raise Abandoned(f"it uses vmap or another transform ({caller_line()})")
        observer.is_in_function = True
        try:
            return self._observe(func, name, args, kwargs)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Abandoned(f"{name} fails on symbolic sizes, with {reason!r} ({caller_line()})") from error
        finally:
            observer.is_in_function = False

    def _observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        observer, steps = self._observer, self._observer.steps
        operands: list[Shadow] = []
        with compat.without_torch_function():
            key = self._key(func, name, args, kwargs, operands)
        if key and self._precedents and (precedent := self._precedents.get(key)):
            result = self._follow(precedent, operands)
        else:
            result = self._set_precedent(key, operands, func, name, args, kwargs)
        if (made := tensors_in(result)) or observer.steps != steps:
            real = self._real.entries[len(self._log.entries)]
            with compat.without_torch_function():
                entry = self._log.add(name, args, kwargs, made, self._describe)
            if not entry.matches(real, present_value):
                raise Abandoned(f"its call to {name} is not the real run's ({entry.source})")
        return result

    def _describe(self, tensor: torch.Tensor) -> tuple[Any, ...] | None:
        if is_wrapper(type(tensor)):
            return None
        ref = self._observer.shadow(tensor).ref
        return ref.storage, ref.dtype, *ref.layout[:2]

    def _key(self, func: Any, name: str, args: Any, kwargs: dict[str, Any], operands: list[Shadow]) -> Any:
        """All that the ops of a call depend on, or None if that cannot be told. It fills `operands`."""
        modes = (
            torch.is_grad_enabled(),
            *(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in _AUTOCAST),
        )
        parts: list[Any] = [func, caller_line(), modes]
        pending: list[Any] = [args, tuple(kwargs.items())]
        storages: dict[int, int] = {}
        while pending:
            if isinstance(x := pending.pop(), list | tuple | slice):
                pending += (items := (x.start, x.stop, x.step) if isinstance(x, slice) else x)
                parts += type(x), len(items)
            elif isinstance(x, torch.Tensor) and not is_wrapper(type(x)):
                operands.append(shadow := self._observer.shadow(x))
                parts += shadow.kind, operands.index(shadow), storages.setdefault(shadow.ref.storage, len(storages))
            elif isinstance(x, Symbolic):
                parts += type(x), shapes.identity(x)
            elif category(type(x)) is Category.VALUE:
                parts += type(x), repr(x)
            else:
                return None
        return None if name.endswith("__set__") else tuple(parts)

    def _follow(self, precedent: Precedent, operands: list[Shadow]) -> Any:
        observer = self._observer
        numbers = {old.ref.storage: new.ref.storage for old, new in zip(precedent.operands, operands, strict=True)}
        numbers.update((old, observer.new_storage()) for old in precedent.made)
        observer.trace.misaligned.update(numbers[old] for old in observer.trace.misaligned.intersection(precedent.made))
        held = {id(old): new.held for old, new in zip(precedent.operands, operands, strict=True)}

        def moved(leaf: Any) -> Any:
            return TensorRef(numbers[leaf.storage], *leaf[1:]) if type(leaf) is TensorRef else leaf

        def handle(old: Shadow) -> torch.Tensor:
            if id(old) not in held:
                held[id(old)] = observer.new_handle(moved(old.ref), old.requires_grad, old.kind).held
            return held[id(old)]

        for call in precedent.calls:
            observer.add(Call._make((call.op, *map_leaves(moved, call[1:4]), call.source)))
        return replaced(precedent.result, Shadow, handle)

    def _set_precedent(self, key: Any, operands: list[Shadow], func: Any, name: str, args: Any, kwargs: Any) -> Any:
        observer, trace = self._observer, self._observer.trace
        with compat.without_torch_function():
            args, kwargs = replaced((args, kwargs), (torch.Tensor, Symbolic), self._inward)
        start, first_storage, kinds = len(trace.calls), observer.storage_count, [each.kind for each in operands]
        reads, constants = len(observer.reads), len(trace.constants)
        with _outside_inference_mode() if torch.is_inference_mode_enabled() and name[:5] != "_set_" else nullcontext():
            result = self._call(func, name, args, kwargs)
        with compat.without_torch_function():
            real = iter(self._real.entries[len(self._log.entries)].made)
            result = replaced(result, torch.Tensor, lambda x: observer.held(_laid_out(x, next(real, None))))
            result = replaced(result, _SYMBOLIC, self._symbols.shown)
            if name.endswith("__set__"):
                observer.held(args[0])
            is_plain = (reads, constants, kinds) == (
                len(observer.reads),
                len(trace.constants),
                [x.kind for x in operands],
            )
            if key and is_plain and self._precedents is not None and (operands or tensors_in(result)):
                self._keep(self._precedents, key, operands, trace.calls[start:], first_storage, result)
        return result

    def _keep(
        self, table: dict[Any, Precedent], key: Any, operands: list[Shadow], calls: list[Call], first: int, result: Any
    ) -> None:
        """A call is no precedent if it uses a tensor that it was not given, as it does from autocast's cache."""
        shadows = [self._observer.shadow(x) for x in tensors_in(result)]
        made = {ref.storage: None for call in calls for ref in tensor_refs(call.results) if ref.storage >= first}
        used = [*tensor_refs([call[1:4] for call in calls]), *(each.ref for each in shadows)]
        has_history = torch.is_grad_enabled() and any(each.requires_grad for each in shadows)
        if not has_history and {ref.storage for ref in used} <= {*made, *(each.ref.storage for each in operands)}:
            copies = {
                id(each): Shadow(each.held, each.ref, each.requires_grad, each.kind) for each in (*operands, *shadows)
            }
            kept = replaced(result, torch.Tensor, lambda x: copies[id(self._observer.shadow(x))])
            table[key] = Precedent([copies[id(each)] for each in operands], calls, list(made), kept)

    def _inward(self, leaf: Any) -> Any:
        return unwrapped(leaf) if isinstance(leaf, Symbolic) else self._observer.fake(leaf)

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


def _laid_out(fake: torch.Tensor, real: Made | None) -> torch.Tensor:
    """A new tensor, with its dimensions in the order in memory that the real run's had."""
    if real is None or real.shares_with is not None or len(real.sizes) < 2 or not compat.is_fake(fake):
        return fake
    return in_order(fake, Layout(real.sizes, real.strides).order)
