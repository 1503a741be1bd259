"""A function mode for the ways to a tensor's memory that go around the dispatcher."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright import compat
from fusewright.compat import higher_order
from fusewright.errors import Unsupported
from fusewright.frontend.jit.inlining import is_inlined, run_inline
from fusewright.frontend.jit.observer import Observer
from fusewright.frontend.jit.refusal import Remedy
from fusewright.frontend.jit.structure import is_plain_tensor
from fusewright.ir.graph import leaves


class Sentry(TorchFunctionMode):
    def __init__(self, observer: Observer) -> None:
        super().__init__()
        self._observer = observer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(func, compat.HigherOrderOperator) and is_inlined(func):
            with self:
                return run_inline(func, args, kwargs or {})
        if higher_order.count_a_frame():  # the function calls one that was given to `torch.compile`
            higher_order.forgive_skipped_frames()
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            name = f"{getattr(func.__self__, '__name__', '')}.{name}"
        if name in _RULES and not self._observer.problem:
            try:
                _RULES[name](self._observer, name, (*args, *(kwargs or {}).values()))
            except Unsupported as error:
                self._observer.refuse(str(error), Remedy.UNSUPPORTED)
        self._observer.is_copying = func is torch.tensor
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._observer.is_copying = False


compat.hide_from_dynamo(Sentry.__torch_function__)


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
    if not is_plain_tensor(args[0]) or observer.use(args[0]) != observer.use(args[1]):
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
