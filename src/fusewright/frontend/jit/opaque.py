"""Objects whose state Python does not show as attributes or items: a way to look into each, or a verdict on it."""

import _thread
import contextvars
import datetime
import functools
import gc
import io
import logging
import operator
import random
import re
import sys
import threading
import types
import weakref
from collections import namedtuple
from collections.abc import Callable
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.follower import PURE_MODULES

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing", "__slots__": ()})()
CACHED_FUNCTION: type = type(functools.cache(int))
_BOUND = (types.BuiltinMethodType, types.MethodWrapperType)
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))


def _referent(proxy: Any) -> Any:
    try:
        return proxy.__sizeof__.__self__
    except (ReferenceError, AttributeError):
        return ABSENT


def _named(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, name) for name in names}


# For each of these types, the parts of an instance by name. Those of a thread-local are the present thread's.
PARTS: dict[type, Callable[[Any], dict[str, Any]]] = {
    types.MethodType: _named("__func__", "__self__"),
    functools.partial: _named("func", "args", "keywords"),
    functools.partialmethod: _named("func", "args", "keywords"),
    slice: _named("start", "stop", "step"),
    threading.local: lambda local: dict(local.__dict__),
    contextvars.ContextVar: lambda variable: {"value": _value_of(variable)},
    weakref.ref: lambda ref: {"referent": ref()},
    **dict.fromkeys(weakref.ProxyTypes, lambda proxy: {"referent": _referent(proxy)}),
    **dict.fromkeys(_VIEWS, _named("mapping")),
    types.CellType: lambda cell: {"contents": contents(cell)},
}

_HARMLESS_TYPES = (
    *(logging.Logger, logging.LoggerAdapter, logging.Handler, logging.Filter, logging.Formatter),
    *(re.Pattern, types.CodeType, types.GenericAlias, types.UnionType, type(NotImplemented), type(ABSENT)),
    *(_thread.LockType, _thread.RLock, operator.attrgetter, operator.itemgetter, operator.methodcaller),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
    type(namedtuple("Pair", "first").first),  # type: ignore[attr-defined]
    *(property, staticmethod, classmethod, functools.cached_property, types.ModuleType, type),
)
_HARMLESS_PACKAGES = frozenset({"torch", "fusewright", "typing", "typing_extensions", "dataclasses", "_abc", "inspect"})
_HARMLESS_IN_NUMPY = ("dtype", "ufunc", "_ArrayFunctionDispatcher", "finfo", "iinfo")
# The functions of pure modules that are not pure.
_IMPURE = frozenset({"open", "input", "breakpoint", "get_objects", "getrefcount", "_getframe"})
_CLOCKS = ("now", "utcnow", "today")


def contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def bound_object(value: Any) -> Any:
    """The object behind a method that is written in C, such as the list behind `log.append`. Else None."""
    owner = value.__self__ if type(value) in _BOUND else None
    is_global = owner is random.random.__self__ or owner is _global_numpy_generator()  # type: ignore[attr-defined]
    is_record = type(owner).__name__.startswith(("PyCapsule", "pybind11"))  # where pybind11 describes a function
    return None if is_global or is_record or isinstance(owner, types.ModuleType | type) else owner


def _global_numpy_generator() -> Any:
    return getattr(getattr(sys.modules.get("numpy.random"), "rand", None), "__self__", None)


def is_generator(value: Any) -> bool:
    """Whether it is a random generator whose position `streams` can read."""
    numpy_random = sys.modules.get("numpy.random")
    kinds = (random.Random, numpy_random.Generator, numpy_random.RandomState) if numpy_random else random.Random
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


def is_harmless(value: Any) -> bool:
    """Whether using this object, which has no parts to follow, neither reads nor changes anything that can vary."""
    kind = type(value)
    if kind is object or issubclass(kind, _HARMLESS_TYPES) or kind is CACHED_FUNCTION or is_generator(value):
        return True
    if issubclass(kind, io.IOBase):
        return any(value is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    if kind in _BOUND:
        owner = value.__self__
        if isinstance(owner, type):
            return not (issubclass(owner, datetime.date) and value.__name__ in _CLOCKS)
        if is_generator(owner):
            return True
        package = str(getattr(value, "__module__", None) or getattr(owner, "__name__", "")).partition(".")[0]
        return value.__name__ not in _IMPURE and (package in PURE_MODULES or package in ("torch", "numpy"))
    package = str(kind.__module__).partition(".")[0]
    if package == "numpy":
        return any(base.__name__ in _HARMLESS_IN_NUMPY for base in kind.__mro__)
    return package in _HARMLESS_PACKAGES or str(getattr(value, "__module__", "")).startswith("numpy.random")


def clocks_of(kind: type) -> tuple[str, ...]:
    """The methods of a class that read the time."""
    return _CLOCKS if issubclass(kind, datetime.date) else ()


class Memo:
    """The results that a function under `functools.cache` or `lru_cache` holds now. Later ones do not change it."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self.table = next(part for part in self._parts()[::-1] if type(part) is dict and part is not vars(function))
        self._version, self._results = compat.dict_version(self.table), self._present()

    def __call__(self) -> tuple[Any, ...]:
        """The same results for as long as the function keeps them all, and then the ones that it has instead."""
        if (version := compat.dict_version(self.table)) != self._version:
            present = self._present()
            if not {*map(id, self._results)} <= {*map(id, present)}:
                self._results = present
            self._version = version
        return self._results

    def _parts(self) -> list[Any]:
        """The cache has no public way in, but it shows the garbage collector what it holds."""
        return gc.get_referents(self._function)

    def _present(self) -> tuple[Any, ...]:
        if self._function.cache_parameters()["maxsize"] is None:
            return tuple(self.table.values())
        # A bounded cache shows each link's key and result, and in most versions of Python the link's type after them.
        parts, keys = self._parts(), {*map(id, self.table)}
        link = type(next(iter(self.table.values()), None))
        end = next(at for at, part in enumerate(parts) if part is self.table)
        fields = [part for part in parts[1:end] if part is not link]
        return tuple(result for key, result in zip(fields[::2], fields[1::2], strict=False) if id(key) in keys)
