"""Python objects as a flat list of hashable tokens, in pre-order. No token keeps a tensor alive.

Equal lists mean that a function cannot tell the two objects apart, except by the elements of their tensors.
"""

import array
import datetime
import enum
import numbers
import pathlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch

from fusewright import compat
from fusewright.frontend.jit.refusal import Refused, Remedy

T = TypeVar("T")
_HEAP_TYPE = 1 << 9
# Deeper than any model, and well within Python's recursion limit.
MAX_DEPTH = 100
# An array is compared by its bytes on each call, so it has to be small.
MAX_BUFFER_BYTES = 64 * 1024
# From this rank on, the stride of a dimension of size 1 tells channels-last from contiguous.
EXACT_STRIDES_RANK = 4


class Category(enum.Enum):
    VALUE = enum.auto()  # immutable, compared by type and value
    BUFFER = enum.auto()
    TENSOR = enum.auto()
    CONTAINER = enum.auto()
    OBJECT = enum.auto()  # all of its state is in its `__dict__`
    MODULE = enum.auto()
    OPAQUE = enum.auto()  # compared by identity


class Value(NamedTuple):
    kind: type
    value: Any


class TensorKind(NamedTuple):
    kind: type
    sizes: tuple[int, ...]
    strides: tuple[int | None, ...]
    dtype: torch.dtype
    device: torch.device
    flags: tuple[bool, ...]
    attributes: tuple[str, ...]


class Node(NamedTuple):
    """Its children follow it: first the items, then the attributes. Keys that are not strings count as items."""

    kind: type
    length: int
    keys: tuple[str, ...] | None
    attributes: tuple[str, ...]


class Same(NamedTuple):
    """The object that was met before, at this position."""

    position: int


class Identity:
    """Equal only for one and the same living object, which it holds weakly if it can."""

    __slots__ = ("get", "_hash")

    def __init__(self, target: Any) -> None:
        self.get: Any = weakref.ref(target) if type(target).__weakrefoffset__ else lambda: target
        self._hash = id(target)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Identity and self.get() is other.get() is not None)


class Wrapper:
    """A callable of ours. To a walk it is only the function that it wraps."""

    __wrapped__: Any


_EXACT = (int, str, bytes, type(None), range, enum.Enum, pathlib.PurePath, datetime.date, datetime.timedelta)
_EXACT_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, type(...))
_SEQUENCES = (list, tuple, set, frozenset, deque)
_MAPPINGS = (dict, types.MappingProxyType)
_FIELDS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    slice: ("start", "stop", "step"),
    Wrapper: ("__wrapped__",),
}
# Loggers, locks, threads and files reach the whole process, and say nothing about what a function computes.
_CLOSED_PACKAGES = (sys.stdlib_module_names | {"fusewright"}) - {"__main__", "argparse", "collections", "types", "abc"}


def _for_each_type(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=4096)(function)


@_for_each_type
def category(kind: type) -> Category:
    if issubclass(kind, torch.Tensor):
        return Category.TENSOR
    if issubclass(kind, torch.nn.Module):
        return Category.MODULE
    if issubclass(kind, (*_EXACT, *_EXACT_TORCH, numbers.Number)):
        return Category.VALUE
    if issubclass(kind, (bytearray, array.array)) or hasattr(kind, "__array_struct__"):
        return Category.BUFFER
    if issubclass(kind, (*_SEQUENCES, *_MAPPINGS, *_FIELDS, types.SimpleNamespace)):
        return Category.CONTAINER
    package = str(kind.__module__)
    if issubclass(kind, type | types.ModuleType) or package.split(".")[0] in _CLOSED_PACKAGES:
        return Category.OPAQUE
    if package.startswith(("torch._", "torch.cuda", "torch.distributed")):
        return Category.OPAQUE
    if any(map(is_written_in_c, kind.__mro__[:-1])):  # its attributes may not be all of its state
        return Category.OPAQUE
    if _slots(kind):
        return Category.CONTAINER
    return Category.OBJECT if kind.__dictoffset__ and kind.__weakrefoffset__ else Category.OPAQUE


@_for_each_type
def _slots(kind: type) -> tuple[str, ...]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(n for base in declaring for n, v in vars(base).items() if isinstance(v, types.MemberDescriptorType))


def is_written_in_c(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def value_token(value: Any) -> Value:
    """Floats go by their text, which tells 0.0 from -0.0 and makes a NaN equal to itself."""
    kind = type(value)
    return Value(kind, value if isinstance(value, _EXACT) or kind in _EXACT_TORCH else repr(value))


def buffer_token(value: Any) -> Value | None:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        return None
    if view.nbytes > MAX_BUFFER_BYTES or "O" in view.format:
        return None
    return Value(type(value), (view.format, view.shape, view.tobytes()))


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind is not torch.Tensor and (compat.has_torch_function(kind) or compat.is_subclass(tensor)):
        return False
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


@_for_each_type
def is_wrapper(kind: type) -> bool:
    """Whether it is a tensor subclass that works on the plain tensors in its `__dict__`, as a quantised weight does."""
    return issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_flatten__") and not _slots(kind)


def tensor_kind(tensor: torch.Tensor) -> TensorKind:
    """The stride of a dimension of size 1 is left open: it differs between `ids[:, -1:]` of a growing `ids`."""
    sizes = tuple(tensor.shape)
    strides: tuple[int | None, ...] = tensor.stride()
    if 1 in sizes and len(sizes) < EXACT_STRIDES_RANK:
        strides = tuple(None if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
    flags = (tensor.requires_grad, tensor.is_inference(), tensor.is_conj(), tensor.is_neg())
    attributes = tuple(name for name in vars(tensor) if not name.startswith("_"))
    return TensorKind(type(tensor), sizes, strides, tensor.dtype, tensor.device, flags, attributes)


def guard_for(tensors: Sequence[Any], kinds: Sequence[TensorKind] = ()) -> Any:
    """A fast test that its arguments have the kinds of these tensors."""
    return compat.tensor_guard(tensors, [list(kind.strides) for kind in kinds or map(tensor_kind, tensors)])


def split(value: Any) -> tuple[Node, list[Any]]:
    """The token and the children of a container or an object."""
    kind, keys, items = type(value), None, []
    if isinstance(value, _MAPPINGS):
        pairs = list(value.items())
        if all(type(key) is str for key, _ in pairs):
            keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]
        else:
            items = [part for pair in pairs for part in pair]
    elif isinstance(value, _SEQUENCES):
        items = list(value)
    else:
        for base, names in _FIELDS.items():
            if isinstance(value, base):
                return Node(kind, 0, None, names), [getattr(value, name) for name in names]
    attributes = dict(vars(value)) if kind.__dictoffset__ else {}
    attributes.update((name, getattr(value, name)) for name in _slots(kind) if hasattr(value, name))
    return Node(kind, len(items), keys, tuple(attributes)), [*items, *attributes.values()]


class Walk:
    """`items[i]` is the object that `tokens[i]` stands for."""

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.items: list[Any] = []
        self.positions: dict[int, int] = {}  # by id, of all that can change
        self.tensors: list[torch.Tensor] = []
        self.opaque: list[Any] = []

    def visit(self, value: Any, depth: int = 0) -> None:
        kind = type(value)
        group = category(kind)
        if group is Category.VALUE:
            return self.emit(value_token(value), value)
        if kind is not tuple:
            if id(value) in self.positions:
                return self.emit(Same(self.positions[id(value)]), value)
            self.positions[id(value)] = len(self.tokens)
        if depth > MAX_DEPTH:
            return self.visit_unreadable(value)
        return self.visit_new(value, group, depth + 1)

    def visit_new(self, value: Any, group: Category, depth: int) -> None:
        children: list[Any] = []
        if group is Category.TENSOR and is_plain_tensor(value):
            self.emit(kind := tensor_kind(value), value)
            self.tensors.append(value)
            children = [vars(value)[name] for name in kind.attributes]
        elif group in (Category.CONTAINER, Category.OBJECT):
            node, children = split(value)
            self.emit(node, value)
        elif group is Category.BUFFER and (token := buffer_token(value)):
            self.emit(token, value)
        elif group in (Category.MODULE, Category.OPAQUE) and not isinstance(value, Iterator):
            self.visit_opaque(value)
        else:
            self.visit_unreadable(value)
        for child in children:
            self.visit(child, depth)

    def visit_opaque(self, value: Any) -> None:
        self.emit(Identity(value), value)
        self.opaque.append(value)

    def visit_unreadable(self, value: Any) -> None:
        raise Refused(f"it takes or returns a {type(value).__name__} that jit cannot look into", Remedy.UNSUPPORTED)

    def emit(self, token: Any, value: Any) -> None:
        self.tokens.append(token)
        self.items.append(value)


def walk_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Walk:
    walk = Walk()
    walk.visit(args)
    walk.visit(kwargs)
    return walk


def child_names(token: Any) -> list[str]:
    attributes = [f".{name}" for name in getattr(token, "attributes", ())]
    if type(token) is not Node:
        return attributes
    return [*(f"[{key!r}]" for key in token.keys or range(token.length)), *attributes]


def path_to(tokens: Sequence[Any], position: int, roots: Sequence[str]) -> str:
    """Such as `args[1].layers[0].keys`."""
    pending = list(reversed(roots))
    for token in tokens[:position]:
        parent = pending.pop()
        pending += [parent + name for name in reversed(child_names(token))]
    return pending[-1] if pending else roots[-1]


def difference(old: Sequence[Any], new: Sequence[Any], roots: Sequence[str]) -> str | None:
    """The first place at which two lists of tokens differ, in words."""
    for position, (a, b) in enumerate(zip(old, new, strict=False)):
        if a != b:
            before, after = _in_words(a, b), _in_words(b, a)
            return path_to(new, position, roots) + (f" (from {before} to {after})" if before != after else "")
    return None


def _in_words(token: Any, other: Any) -> str:
    if type(token) is TensorKind:
        if type(other) is not TensorKind:
            return "a tensor"
        labels = ("type", "shape", "strides", "dtype", "device", "(requires_grad, inference, conj, neg)", "attributes")
        return next(f"{label} {a}" for label, a, b in zip(labels, token, other, strict=True) if a != b)
    if type(token) is Node:
        own = [name for name in child_names(token) if name not in set(child_names(other))]
        return f"a {token.kind.__name__}" + (f" with {own[0]}" if own else "")
    return f"{token.value!s:.40}" if type(token) is Value else "another object"
