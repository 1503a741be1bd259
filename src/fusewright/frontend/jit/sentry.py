"""A function mode for the ways to a tensor's memory that go around the dispatcher."""

from collections.abc import Callable
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright import compat
from fusewright.compat import higher_order
from fusewright.errors import Unsupported
from fusewright.frontend.jit.call_log import CallLog, tensors_in
from fusewright.frontend.jit.follower import Follower
from fusewright.frontend.jit.inlining import definition_of
from fusewright.frontend.jit.observer import Observer
from fusewright.frontend.jit.obstacle import Remedy
from fusewright.frontend.jit.structure import is_plain_tensor

_WRITTEN_IN_C = frozenset({BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType})


class FunctionWatcher(TorchFunctionMode):
    """Passes each call of one of PyTorch's functions to `observe`, with a name for it."""

    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_python = type(func) not in _WRITTEN_IN_C
        if is_python and (definition := definition_of(func)):
            with self:
                if (result := definition(*args, **(kwargs or {}))) is not NotImplemented:
                    return result
        # Python is twice as slow while it is followed. PyTorch's functions run no user's code, except for a subclass.
        if (types and types != (torch.Tensor,)) or (
            is_python and not str(getattr(func, "__module__", "")).startswith("torch")
        ):
            return self._named(func, args, kwargs or {})
        self._follower.pause()
        try:
            return self._named(func, args, kwargs or {})
        finally:
            self._follower.resume()

    def _named(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if higher_order.count_a_frame():  # the function calls one that was given to `torch.compile`
            higher_order.forgive_skipped_frames()
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        return self.observe(func, name, args, kwargs)

    def observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Sentry(FunctionWatcher):
    def __init__(self, observer: Observer, call_log: CallLog | None) -> None:
        super().__init__(observer.follower)
        self._observer, self._call_log = observer, call_log

    def observe(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        steps = self._call_log and self._observer.steps
        observer, reads = self._observer, len(self._observer.reads)
        observer.functions.append(name)
        if name in _RULES:
            self._apply(_RULES[name], name, (*args, *kwargs.values()))
        was_in_function, observer.is_in_function = observer.is_in_function, True
        observer.is_copying = func is torch.tensor
        try:
            result = func(*args, **kwargs)
        finally:
            observer.is_in_function, observer.is_copying = was_in_function, False
        if name in _CONVERSIONS and len(observer.reads) == reads:
            # C++ code that converts a tensor to a number, as `torch.Tensor([x])` does, may have turned modes off.
            self._apply(_reads_self, name, args)
        elif name in TEXTS and observer.follower.is_printing():
            del observer.reads[reads:]
            return result
        if self._call_log and not observer.problem and ((made := tensors_in(result)) or observer.steps != steps):
            with compat.without_torch_function():
                self._call_log.add(name, args, kwargs, made)
        return result

    def _apply(self, rule: Callable[[Observer, str, Any], None], name: str, args: Any) -> None:
        if not self._observer.problem:
            try:
                rule(self._observer, name, args)
            except Unsupported as error:
                self._observer.refuse(str(error), Remedy.UNSUPPORTED)


compat.hide_from_dynamo(FunctionWatcher.__torch_function__)


def _exposes_memory(observer: Observer, name: str, args: Any) -> None:
    observer.refuse(f"it reaches a tensor's memory through {name.removesuffix('.__get__')}", Remedy.MEMORY)


def _uses_autograd(observer: Observer, name: str, args: Any) -> None:
    observer.refuse("it needs gradients", Remedy.GRADIENTS)


def _reads_version(observer: Observer, name: str, args: Any) -> None:
    observer.refuse("it reads a tensor's version counter", Remedy.UNSEEN)


def _reads_self(observer: Observer, name: str, args: Any) -> None:
    observer.read_elements(args[0])


def _reads_as_text(observer: Observer, name: str, args: Any) -> None:
    if not observer.follower.is_printing():
        observer.read_elements(args[0])


def _reads_listed(observer: Observer, name: str, args: Any) -> None:
    """`torch.tensor([a, b])` and `x[[a, b]]` copy the values of the tensors in the list."""
    if name in ("__getitem__", "__setitem__"):
        args = [part for part in (args[1] if type(args[1]) is tuple else args[1:2]) if _is_sequence(part)]
    for sequence in filter(_is_sequence, args):
        for item in sequence:
            if isinstance(item, torch.Tensor):
                observer.read_elements(item)
            elif _is_sequence(item):
                _reads_listed(observer, "", [item])


def _is_sequence(value: Any) -> bool:
    kind = type(value)
    is_array = issubclass(kind, torch.Tensor | str | bytes | dict | range) or hasattr(kind, "__array_struct__")
    return hasattr(kind, "__len__") and hasattr(kind, "__getitem__") and not is_array


def _reads_integers(observer: Observer, name: str, args: Any) -> None:
    for arg in args[2:] if name == "ctc_loss" else args[1:]:
        if isinstance(arg, torch.Tensor) and arg.dtype in (torch.int64, torch.int32):
            observer.read_elements(arg)


def _sets_data(observer: Observer, name: str, args: Any) -> None:
    """`x.data += 1` ends by assigning the memory that `x` already has."""
    if not is_plain_tensor(args[0]) or observer.use(args[0]) != observer.use(args[1]):
        observer.refuse("it assigns to a tensor's .data", Remedy.LAYOUT)


def _reads_offset(observer: Observer, name: str, args: Any) -> None:
    observer.absolute.add(observer.use(args[0]).storage)


def _reads_strides(observer: Observer, name: str, args: Any) -> None:
    observer.use(args[0])
    observer.reads_strides = True


_CONVERSIONS = frozenset({"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"})
TEXTS = frozenset({"__format__", "__repr__"})
_MEMORY = ("numpy", "__array__", "data_ptr", "const_data_ptr", "__dlpack__", "__cuda_array_interface__.__get__")
_STORAGE = ("untyped_storage", "storage", "apply_", "map_", "map2_", "__reduce_ex__", "__deepcopy__", "share_memory_")
_RULES: dict[str, Callable[[Observer, str, Any], None]] = {
    **dict.fromkeys((*_MEMORY, *_STORAGE), _exposes_memory),
    **dict.fromkeys(("backward", "grad", "grad.__get__", "grad.__set__", "register_hook"), _uses_autograd),
    "_version.__get__": _reads_version,
    "tolist": _reads_self,
    "__repr__": _reads_as_text,
    **dict.fromkeys(("tensor", "as_tensor", "asarray", "new_tensor", "new"), _reads_listed),
    **dict.fromkeys(("__getitem__", "__setitem__"), _reads_listed),
    **dict.fromkeys(compat.READS_INTEGERS_UNSEEN, _reads_integers),
    "data.__set__": _sets_data,
    "storage_offset": _reads_offset,
    "stride": _reads_strides,
}
