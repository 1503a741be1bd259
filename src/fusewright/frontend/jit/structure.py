"""Python objects as a flat list of hashable tokens, in pre-order. No token keeps a tensor alive.

Equal lists mean that a function cannot tell the two objects apart, except by the elements of their tensors.
"""

import array
import datetime
import enum
import io
import numbers
import pathlib
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import torch

from fusewright import compat
from fusewright.frontend.jit import opaque
from fusewright.frontend.jit.bytecode import is_users
from fusewright.frontend.jit.obstacle import Refused, Remedy

T = TypeVar("T")
CLOCK = "the clock"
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


class Plain(NamedTuple):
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


class Branch(NamedTuple):
    """Its children follow it: first the items, then the attributes. Keys that are not strings count as items."""

    kind: type
    length: int
    keys: tuple[str, ...] | None
    attributes: tuple[str, ...]


class Same(NamedTuple):
    """The object that was met before, at this position."""

    position: int


class Unread(NamedTuple):
    """An attribute that holds only objects which cannot be looked into. A run that uses its name is not compiled."""

    name: str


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


class Symbolic:
    """A number in a rehearsal. It has the real run's `value`, and `source` computes it from the symbols."""

    value: Any
    source: str
    node: Any


class Wrapper:
    """A callable of ours. To a walk it is only the function that it wraps."""

    __wrapped__: Any


_EXACT = (int, str, bytes, type(None), range, enum.Enum, pathlib.PurePath, datetime.date, datetime.timedelta)
_EXACT_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, type(...))
_SEQUENCES = (list, tuple, set, frozenset, deque, weakref.WeakSet)
_MAPPINGS = (dict, types.MappingProxyType, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
_PARTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    **opaque.PARTS,
    Wrapper: lambda wrapper: {"__wrapped__": wrapper.__wrapped__},
}
# The standard library's other objects, such as loggers, threads and files, reach the whole process.
_OPEN_PACKAGES = {"__main__", "abc", "argparse", "collections", "configparser", "contextlib", "os", "string", "types"}
_CLOSED_PACKAGES = (sys.stdlib_module_names | {"fusewright"}) - _OPEN_PACKAGES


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
    if issubclass(kind, (bytearray, array.array, memoryview)) or hasattr(kind, "__array_struct__"):
        return Category.BUFFER
    if issubclass(kind, (*_SEQUENCES, *_MAPPINGS, *_PARTS, types.SimpleNamespace)):
        return Category.CONTAINER
    package = str(kind.__module__)
    if issubclass(kind, type | types.ModuleType) or package.split(".")[0] in _CLOSED_PACKAGES:
        return Category.OPAQUE
    if package.startswith(("torch._", "torch.cuda", "torch.distributed")):
        return Category.OPAQUE
    if any(map(is_written_in_c, kind.__mro__[:-1])):  # its attributes may not be all of its state
        return Category.OPAQUE
    if slots_of(kind):
        return Category.CONTAINER
    return Category.OBJECT if kind.__dictoffset__ and kind.__weakrefoffset__ else Category.OPAQUE


def category_of(value: Any) -> Category:
    """A method that is written in C is a container of the object that it is bound to."""
    group = category(type(value))
    return Category.CONTAINER if group is Category.OPAQUE and opaque.bound_object(value) is not None else group


@_for_each_type
def slots_of(kind: type) -> tuple[str, ...]:
    declaring = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return tuple(n for base in declaring for n, v in vars(base).items() if isinstance(v, types.MemberDescriptorType))


def is_written_in_c(kind: type) -> bool:
    return not kind.__flags__ & _HEAP_TYPE or isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)


def value_token(value: Any) -> Plain:
    """Floats go by their text, which tells 0.0 from -0.0 and makes a NaN equal to itself."""
    kind = type(value)
    token = value if isinstance(value, _EXACT) or kind in _EXACT_TORCH else repr(value)
    if kind.__dictoffset__:  # such as the member of an enum, which can have attributes
        own = [(name, x) for name, x in vars(value).items() if not name.startswith("_")]
        attributes = [(name, repr(x) if category(type(x)) is Category.VALUE else id(x)) for name, x in own]
        return Plain(kind, (token, *attributes) if attributes else token)
    return Plain(kind, token)


def buffer_token(value: Any) -> Plain | None:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        return None
    if view.nbytes > MAX_BUFFER_BYTES or "O" in view.format:
        return None
    return Plain(type(value), (view.format, view.shape, view.tobytes()))


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    kind = type(tensor)
    if kind is not torch.Tensor and (compat.has_torch_function(kind) or compat.is_subclass(tensor)):
        return False
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


@_for_each_type
def is_wrapper(kind: type) -> bool:
    """Whether it is a tensor subclass that works on the plain tensors in its attributes, as a `DTensor` does."""
    return issubclass(kind, torch.Tensor) and hasattr(kind, "__tensor_flatten__")


def tensor_kind(tensor: torch.Tensor) -> TensorKind:
    """The stride of a dimension of size 1 is left open: it differs between `ids[:, -1:]` of a growing `ids`."""
    sizes = tuple(tensor.shape)
    strides: tuple[int | None, ...] = tensor.stride()
    if 1 in sizes and len(sizes) < EXACT_STRIDES_RANK:
        strides = tuple(None if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
    flags = (tensor.requires_grad, tensor.is_inference(), tensor.is_conj(), tensor.is_neg())
    return TensorKind(type(tensor), sizes, strides, tensor.dtype, tensor.device, flags, attribute_names(tensor))


def attribute_names(tensor: torch.Tensor) -> tuple[str, ...]:
    return tuple(name for name in vars(tensor) if not name.startswith("_dynamo"))


def guard_for(tensors: Sequence[Any], kinds: Sequence[TensorKind] = ()) -> Any:
    """A fast test that its arguments have the kinds of these tensors."""
    kinds = kinds or list(map(tensor_kind, tensors))
    return compat.tensor_guard(tensors, [list(kind.sizes) for kind in kinds], [list(kind.strides) for kind in kinds])


def split(value: Any) -> tuple[Branch, list[Any]]:
    """The token and the children of a container or an object."""
    kind, keys, items = type(value), None, []
    attributes: dict[str, Any] = {}
    if issubclass(kind, _MAPPINGS):
        pairs = list(value.items())
        if all(type(key) is str for key, _ in pairs):
            keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]
        else:
            items = [part for pair in pairs for part in pair]
    elif issubclass(kind, _SEQUENCES):
        items = list(value)
    elif parts := _parts_reader(kind):
        attributes = parts(value)
    elif (owner := opaque.bound_object(value)) is not None:
        attributes = {"__self__": owner, "__name__": value.__name__}
    if not attributes and kind.__module__ != "weakref" and kind is not weakref.WeakSet:
        attributes = dict(vars(value)) if kind.__dictoffset__ else {}
        attributes.update((name, getattr(value, name)) for name in slots_of(kind) if hasattr(value, name))
    return Branch(kind, len(items), keys, tuple(attributes)), [*items, *attributes.values()]


@_for_each_type
def _parts_reader(kind: type) -> Callable[[Any], dict[str, Any]] | None:
    return next((reader for base, reader in _PARTS.items() if issubclass(kind, base)), None)


def has_own_parts(value: Any) -> bool:
    """Whether its children are read in a way of its own, and are no attributes that could be assigned."""
    return bool(_parts_reader(type(value))) or opaque.bound_object(value) is not None


@dataclass
class Encounters:
    """What a walk has met whose bearing only a run can tell. A name is that of the nearest attribute or variable."""

    # Objects that cannot be looked into: the name, the object in words, and whether it is only a place to print to.
    sealed: list[tuple[str | None, str, bool]] = field(default_factory=list)
    modules: list[tuple[str | None, types.ModuleType]] = field(default_factory=list)
    cached: list[tuple[str | None, Any]] = field(default_factory=list)
    classes: set[type] = field(default_factory=set)  # of objects whose class the walk does not watch
    watched_classes: set[type] = field(default_factory=set)
    variables: set[Any] = field(default_factory=set)  # their keys
    codes: list[types.CodeType] = field(default_factory=list)

    def seal(self, name: str | None, words: str, is_output: bool = False) -> None:
        self.sealed.append((name, words, is_output))

    def note(self, value: Any, name: str | None) -> None:
        """Take note of an object that is compared by identity."""
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            self.modules.append((name, value))
        elif kind is opaque.CACHED_FUNCTION:
            self.cached.append((name, value))
            self.codes += filter(None, [getattr(value.__wrapped__, "__code__", None)])
        elif issubclass(kind, type):
            self.classes.update([value] * is_users(value))
            self.sealed += [(clock, CLOCK, True) for clock in opaque.clocks_of(value)]
        elif kind is types.BuiltinFunctionType and not opaque.is_harmless(value):
            is_clock = value.__module__ == "time" and value.__name__ != "sleep"
            self.seal(name, CLOCK if is_clock else f"the C function {value.__qualname__}", is_clock)
        elif _is_sealed(value):
            words = f"an iterator of type {kind.__name__}" if isinstance(value, Iterator) else f"a {kind.__name__}"
            self.seal(name, words, isinstance(value, io.IOBase))


def _is_sealed(value: Any) -> bool:
    kind = type(value)
    return kind is not types.FunctionType and category(kind) is not Category.MODULE and not opaque.is_harmless(value)


class Walk:
    """`items[i]` is the object that `tokens[i]` stands for."""

    opens_shapes = True  # whether each size in a `torch.Size` gets a token, so that it can become a symbol

    def __init__(self) -> None:
        self.tokens: list[Any] = []
        self.items: list[Any] = []
        self.positions: dict[int, int] = {}  # by id, of all that can change
        self.tensors: list[torch.Tensor] = []
        self.opaque: list[Any] = []
        self.encounters = Encounters()
        self._attributes: dict[int, list[Any]] = {}

    def visit(self, value: Any, depth: int = 0, name: str | None = None) -> None:
        kind = type(value)
        group = category(kind)
        if kind is torch.Size and self.opens_shapes:
            return self.visit_new(value, Category.CONTAINER, depth, name)
        if group is Category.VALUE:
            return self.emit(value_token(value), value)
        if kind is not tuple and value is not opaque.ABSENT:
            if id(value) in self.positions:
                if type(self.tokens[position := self.positions[id(value)]]) is Identity:
                    self.encounters.note(value, name)
                return self.emit(Same(position), value)
            self.positions[id(value)] = len(self.tokens)
        if depth > MAX_DEPTH:
            return self.visit_unreadable(value, name)
        return self.visit_new(value, category_of(value) if group is Category.OPAQUE else group, depth + 1, name)

    def visit_new(self, value: Any, group: Category, depth: int, name: str | None) -> None:
        if group is Category.TENSOR and is_plain_tensor(value):
            self.emit(kind := tensor_kind(value), value)
            self.tensors.append(value)
            if kind.attributes:
                self._attributes[len(self.tokens) - 1] = [vars(value)[attribute] for attribute in kind.attributes]
            for attribute in kind.attributes:
                self.visit(vars(value)[attribute], depth, attribute)
        elif group in (Category.CONTAINER, Category.OBJECT):
            branch, children = split(value)
            self.emit(branch, value)
            if not is_written_in_c(branch.kind):
                self.visit_class(branch.kind)
            own = () if has_own_parts(value) else branch.attributes
            for index, child in enumerate(children, -branch.length):
                if own and index >= 0:
                    self.visit_attribute(child, depth, own[index])
                else:
                    self.visit(child, depth, name)
        elif group is Category.BUFFER and (token := buffer_token(value)):
            self.emit(token, value)
        elif group in (Category.MODULE, Category.OPAQUE) and not issubclass(type(value), Iterator):
            self.visit_opaque(value, name)
        else:
            self.visit_unreadable(value, name)

    def visit_attribute(self, value: Any, depth: int, name: str) -> None:
        """Objects that are sealed and unused must not make a new signature. A tokenizer's output has new ones."""
        items = value if type(value) in (list, tuple) and value else [value]
        if not all(category_of(x) is Category.OPAQUE and _is_sealed(x) for x in items):
            return self.visit(value, depth, name)
        self.encounters.note(items[0], name)
        return self.emit(Unread(name), value)

    def visit_class(self, kind: type) -> None:
        self.encounters.classes.add(kind)

    def visit_opaque(self, value: Any, name: str | None) -> None:
        self.emit(Identity(value), value)
        self.opaque.append(value)
        self.encounters.note(value, name)

    def visit_unreadable(self, value: Any, name: str | None) -> None:
        raise Refused(f"it takes or returns a {type(value).__name__} that jit cannot look into", Remedy.UNSUPPORTED)

    def attributes_of(self, position: int) -> list[Any]:
        """The values that the attributes of the tensor at this position had."""
        return self._attributes.get(position, [])

    def emit(self, token: Any, value: Any) -> None:
        self.tokens.append(token)
        self.items.append(value)


def child_names(token: Any) -> list[str]:
    attributes = [f".{name}" for name in getattr(token, "attributes", ())]
    if type(token) is not Branch:
        return attributes
    return [*(f"[{key!r}]" for key in token.keys or range(token.length)), *attributes]


def path_to(tokens: Sequence[Any], position: int, roots: Sequence[str]) -> str:
    """Such as `args[1].layers[0].keys`."""
    pending = list(reversed(roots))
    for token in tokens[:position]:
        parent = pending.pop()
        pending += [parent + name for name in reversed(child_names(token))]
    return (pending[-1] if pending else roots[-1]).lstrip(".")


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
    if type(token) is Branch:
        own = [name for name in child_names(token) if name not in set(child_names(other))]
        return f"a {token.kind.__name__}" + (f" with {own[0]}" if own else "")
    return (
        f"{token.value!s:.40}"
        if type(token) is Plain and category(token.kind) is not Category.OPAQUE
        else "another object"
    )
