"""Python source that builds a function's result again, around new tensors."""

import types
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch

from fusewright.frontend.jit.obstacle import Refused, Remedy
from fusewright.frontend.jit.opaque import ABSENT
from fusewright.frontend.jit.structure import (
    MAX_DEPTH,
    Category,
    Identity,
    category,
    is_written_in_c,
    split,
    value_token,
)


class ResultBuilder:
    """`lines` assign the parts of the result, and `expression` is the whole. They refer to `constants` as `r0`, ...

    `existing` gives the expression for an object that the call did not make, and `tensor` that for a new tensor.
    """

    def __init__(self, existing: Callable[[Any], str | None], tensor: Callable[[Any], str]) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.tokens: list[Any] = []
        self.expression = ""
        self._existing, self._tensor = existing, tensor
        self._names: dict[int, tuple[str, Any]] = {}  # by id, with the object, so that the id stays its own

    def finish(self) -> None:
        """Let go of the objects of the recorded call."""
        del self._existing, self._tensor, self._names

    def constant(self, value: Any, token: Any = None) -> str:
        self.constants.append(value)
        self.tokens.append(token or Identity(value))
        return f"r{len(self.constants) - 1}"

    def build(self, value: Any, depth: int = 0) -> str:
        kind, group = type(value), category(type(value))
        if kind is torch.Size and any(type(size) is not int for size in value):
            return f"{self.constant(kind)}([{', '.join(map(self.build, value))}])"
        if group is Category.VALUE:
            return self.constant(value, value_token(value))
        if name := self._names.get(id(value), ("",))[0] or self._existing(value):
            return name
        if group is Category.TENSOR:
            expression = self._tensor(value)
        elif value is ABSENT or isinstance(value, type | types.ModuleType) or _is_global_function(value):
            return self.constant(value)
        elif group in (Category.CONTAINER, Category.OBJECT) and depth < MAX_DEPTH:
            branch, children = split(value)
            parts = [self.build(child, depth + 1) for child in children]
            attributes = dict(zip(branch.attributes, parts[branch.length :], strict=True))
            expression = self._container(value, branch.keys, parts[: branch.length], attributes)
        else:
            raise _cannot_build(kind)
        self._names[id(value)] = (name := f"p{len(self._names)}"), value
        self.lines.append(f"{name} = {expression}")
        return name

    def _container(self, value: Any, keys: Any, items: list[str], attributes: dict[str, str]) -> str:
        kind = type(value)
        if isinstance(value, dict):
            pairs = zip(map(repr, keys), items, strict=True) if keys else zip(items[::2], items[1::2], strict=True)
            contents = "{" + ", ".join(f"{key}: {item}" for key, item in pairs) + "}"
        else:
            contents = f"({''.join(f'{item}, ' for item in items)})"
        if kind in (tuple, dict):
            return contents
        if kind in (list, set, frozenset):
            return f"{kind.__name__}({contents})"
        if kind is slice:
            return f"slice({', '.join(attributes.values())})"
        if kind is defaultdict and isinstance(value.default_factory, type | None):
            factory = self.constant(value.default_factory, value_token(value.default_factory))
            return f"{self.constant(kind)}({factory}, {contents})"
        if isinstance(value, tuple) and hasattr(kind, "n_sequence_fields"):
            return f"{self.constant(kind)}({contents})"
        base = next(filter(is_written_in_c, kind.__mro__))
        if base not in (object, tuple, list, dict, OrderedDict, types.SimpleNamespace) or kind.__module__ == "weakref":
            raise _cannot_build(kind)
        named = "{" + ", ".join(f"{name!r}: {part}" for name, part in attributes.items()) + "}"
        return f"{self.constant(_rebuild)}({self.constant(kind)}, {self.constant(base)}, {contents}, {named})"


def _rebuild(kind: Any, base: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """An instance with this state. None of its class's own code runs: that ran while recording."""
    made = tuple.__new__(kind, items) if base is tuple else base.__new__(kind)
    if base is list:
        list.extend(made, items)
    elif base in (dict, OrderedDict):
        for key, item in items.items():
            base.__setitem__(made, key, item)
    for name, value in attributes.items():
        if isinstance(getattr(kind, name, None), types.MemberDescriptorType):
            object.__setattr__(made, name, value)
        else:
            vars(made)[name] = value
    return made


def _is_global_function(value: Any) -> bool:
    return type(value) is types.FunctionType and "<" not in value.__qualname__


def _cannot_build(kind: type) -> Refused:
    return Refused(f"it returns or stores a {kind.__name__}, which jit cannot build again", Remedy.UNSUPPORTED)
