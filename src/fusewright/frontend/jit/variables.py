"""The places outside of itself that a function reads by name: cells of its closure, globals, attributes of modules."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from fusewright.frontend.jit.bytecode import all_spelled_names, is_users, names_of
from fusewright.frontend.jit.opaque import ABSENT, contents

# Their attributes are functions and constants, and the settings among them are checked as modes.
_STATELESS_PACKAGES = ("torch", "numpy", "fusewright", "sys")


class Variable(NamedTuple):
    """`name` is what code calls it, and `label` what a message does. `holder` is a dict or a cell."""

    label: str
    name: str
    holder: Any
    get: Callable[[], Any]

    @staticmethod
    def in_dict(holder: dict[str, Any], name: str, prefix: str = "") -> "Variable":
        return Variable(prefix + name, name, holder, partial(holder.get, name, ABSENT))

    @property
    def key(self) -> tuple[int, str]:
        return id(self.holder), self.name

    def set(self, value: Any) -> None:
        if type(self.holder) is CellType:
            if value is not ABSENT:
                self.holder.cell_contents = value
        elif value is ABSENT:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = value


def variables_of(function: FunctionType) -> Iterator[Variable]:
    """Those of its closure and, if it is the user's own, the globals that it or a function inside it names."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield Variable(name, name, cell, partial(contents, cell))
    if is_users(function):
        yield from globals_of(function.__code__, function.__globals__, all_spelled_names(function.__code__))


def globals_of(code: CodeType, space: dict[str, Any], names: Collection[str]) -> Iterator[Variable]:
    """Code that calls `globals()` may ask for a name that is absent."""
    return (Variable.in_dict(space, name) for name in names if name in space or "globals" in code.co_names)


def imported_by(code: CodeType, space: dict[str, Any]) -> Iterator[ModuleType]:
    """The modules that the code imports as it runs, and the packages around them."""
    for name in names_of(code).imports:
        with suppress(ImportError, ValueError):
            name = importlib.util.resolve_name(name, space.get("__package__"))
        while name:
            if isinstance(module := sys.modules.get(name), ModuleType):
                yield module
            name = name.rpartition(".")[0]


def attributes_of(
    module: ModuleType, names: Collection[str], optional: Collection[str], dotted: Collection[str]
) -> Iterator[Variable]:
    """What the user's code may read of a Python module.

    A module of the user's counts with each of `names` that it has, and with the `optional` ones even while it lacks
    them. A library's has so many common words as names that it counts only with those that followed its own in code.
    """
    space, prefix = vars(module), f"{module.__name__}."
    if is_users(module):
        chosen = [name for name in names if name in space or name in optional]
    else:
        chosen = (
            [] if module.__name__.partition(".")[0] in _STATELESS_PACKAGES else [*filter(space.__contains__, dotted)]
        )
    return (Variable.in_dict(space, name, prefix) for name in sorted(chosen) if not name.startswith("__"))
