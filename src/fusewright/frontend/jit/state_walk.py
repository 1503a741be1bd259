"""A walk over all the Python state that a function or a module can reach, which notes how to test it for a change."""

import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from functools import cached_property, partial
from itertools import chain
from operator import is_
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.bytecode import is_users
from fusewright.frontend.jit.opaque import ABSENT, CACHED_FUNCTION
from fusewright.frontend.jit.structure import (
    Branch,
    Category,
    Identity,
    Plain,
    Walk,
    buffer_token,
    category,
    category_of,
    is_wrapper,
    is_written_in_c,
    slots_of,
    split,
    value_token,
)
from fusewright.frontend.jit.variables import Variable, variables_of

# A larger container is a data set or a vocabulary, and would take too long to compare on each call.
MAX_ITEMS = 10_000
_EMPTY = Branch(dict, 0, (), ())
_CARRIED = Plain(str, "carried")
_SETTLED_PACKAGES = frozenset({"abc", "collections", "fusewright", "os", "typing", "weakref"})
# Members of a class that play no part once it has its instances. PyTorch replaces some of them as it pleases.
_SET_UP = ("__init", "__new__", "__setstate__", "___", "_abc_")


class OwnHook:
    """A global module hook that a recording has installed, and that is no part of the user's state."""


class Places:
    """The root of a walk over separate variables."""

    def __init__(self, variables: dict[Any, Variable]) -> None:
        self.variables = variables


class Members:
    """A token for a class's members, which are compared by identity. It holds them, so that no id is used again."""

    def __init__(self, members: dict[str, Any]) -> None:
        self._names, self._values = tuple(members), tuple(members.values())

    def __hash__(self) -> int:
        return len(self._names)

    def __eq__(self, other: object) -> bool:
        return type(other) is Members and self._names == other._names and all(map(is_, self._values, other._values))


def _needs_gradients(tensor: Callable[[], Any]) -> bool:
    """Reading a subclass's flag runs its Python code, so inference leaves it unread."""
    return torch.is_grad_enabled() and getattr(tensor(), "requires_grad", False)


def _class_of(owner: Callable[[], Any]) -> type:
    return type(owner())


def _slot(tensor: Callable[[], Any], name: str) -> Any:
    return getattr(tensor(), name, ABSENT)


def _is_large(value: Any) -> bool:
    return issubclass(type(value), list | tuple | dict | set | frozenset) and len(value) > MAX_ITEMS


def _extent(large: Any) -> Any:
    return compat.dict_version(large) if isinstance(large, dict) else len(large)


def _are_plain(values: Iterable[Any]) -> bool:
    return all(category(kind) is Category.VALUE for kind in set(map(type, values)))


def has_parts(value: Any) -> bool:
    return category_of(value) in (Category.CONTAINER, Category.BUFFER)


def outline(value: Any, seen: set[int]) -> Any:
    """A container by value, down to the objects that are watched in their own right."""
    group = category_of(value)
    if group is Category.VALUE:
        return value_token(value)
    if group is Category.BUFFER:
        return buffer_token(value) or id(value)
    if group is not Category.CONTAINER:
        return id(value)
    if id(value) in seen or _is_large(value):
        return _extent(value) if _is_large(value) else None
    seen.add(id(value))
    branch, children = split(value)
    return branch, [outline(child, seen) for child in children]


class StateWalk(Walk):
    """Goes into modules, classes, closures and the user's globals too.

    It passes over the `carried` places, which the function is known to write to: those count as arguments. One is
    the key of a variable, or a class with the name of its instances' attribute.
    """

    opens_shapes = False

    def __init__(self, carried: Collection[Any] = ()) -> None:
        super().__init__()
        self.dicts: list[dict[Any, Any]] = []
        self.fetched_dicts: list[Callable[[], Any]] = []  # not held, because of what they hold
        self.partial_dicts: list[tuple[dict[str, Any], list[str]]] = []  # each with its carried keys
        self.lists: list[Any] = []
        self.bindings: list[Callable[[], Any]] = []
        self.outlined: list[Callable[[], Any]] = []
        self.fixed: list[Variable] = []
        self.carried: list[Variable] = []
        self.holders: list[tuple[type, dict[str, Any]]] = []  # the dicts of attributes, with their owners' classes
        self.containers: list[tuple[Any, Variable]] = []  # the variables that hold one, each as it would be carried
        self.extra_roots: list[tuple[str, Any]] = []
        self._carried = carried
        self._carried_names: dict[Any, list[str]] = {}
        for owner, name in carried:
            self._carried_names.setdefault(owner, []).append(name)

    def visit_root(self, root: Any) -> list[str]:
        """Walk the root and the classes that it brings. Returns a label for each."""
        labels = ["" if type(root) is Places else getattr(root, "__name__", type(root).__name__)]
        self.visit(root)
        for label, value in self.extra_roots:
            labels.append(label)
            if type(value) is Plain:
                self.emit(value, None)
            else:
                self.visit(value, 0, label.partition(".")[2] or None)
        return labels

    def visit_new(self, value: Any, group: Category, depth: int, name: str | None) -> None:
        kind = type(value)
        if kind is Places:
            self._visit_variables(value, value.variables.values(), {}, depth)
        elif group in (Category.MODULE, Category.OBJECT) or is_wrapper(kind):
            self._note_class(kind)
            self._visit_attributes(value, group is Category.MODULE, depth)
        elif kind is types.FunctionType:
            self._visit_function(value, depth)
        elif _is_large(value):
            self.emit(Plain(kind, _extent(value)), value)
            if issubclass(kind, list | set) or not _are_plain(value.values() if isinstance(value, dict) else value):
                self.encounters.seal(name, f"a {kind.__name__} of {len(value)} items")
        else:
            if issubclass(kind, type) and is_users(value):
                self._note_class(value)
            elif group is Category.TENSOR:
                self.dicts.append(vars(value))
            super().visit_new(value, group, depth, name)

    def visit_attribute(self, value: Any, depth: int, name: str) -> None:
        self.visit(value, depth, name)

    def visit_class(self, kind: type) -> None:
        self._note_class(kind)

    def visit_unreadable(self, value: Any, name: str | None) -> None:
        self.visit_opaque(value, name)

    def _visit_attributes(self, owner: Any, is_module: bool, depth: int) -> None:
        held, kind = vars(owner), type(owner)
        attributes = {k: v for k, v in held.copy().items() if not (is_module and k in compat.MODULE_BOOKKEEPING)}
        buffers = held.get(compat.MODULE_BUFFERS, {}) if is_module else {}
        carried = self._carried_names.get(kind, [])
        self._watch_holder(kind, held, [name for name in carried if name not in buffers], attributes)
        if is_users(kind):
            self.bindings.append(partial(_class_of, weakref.ref(owner)))
        if is_module and "training" not in held:  # TorchScript keeps it in C++
            attributes["training"] = owner.training
            self.bindings.append(partial(getattr, weakref.proxy(owner), "training"))
        if isinstance(owner, torch.Tensor):
            for name in slots_of(kind):
                self.bindings.append(partial(_slot, weakref.ref(owner), name))
                attributes[name] = self.bindings[-1]()
            attributes["shape"] = repr((owner.shape, owner.stride(), owner.dtype, owner.device))
            self.bindings.append(partial(_needs_gradients, weakref.ref(owner)))
            attributes["requires_grad"] = self.bindings[-1]()
        self.emit(Branch(kind, 0, None, tuple(attributes)), owner)
        for name, value in attributes.items():
            if is_module and name in compat.MODULE_REGISTRIES and isinstance(value, dict):
                if not value:
                    self.dicts.append(value)
                    self.emit(_EMPTY, None)
                    continue
                if value is buffers:
                    names = [key for key in carried if key in value]
                    self._watch_holder(kind, value, names, shown := dict(value))
                    value = tuple(shown.items()) if names else value
                else:
                    self.dicts.append(value)
                    if any(map(has_parts, list(value.values()))):  # a hook that is a method or a partial
                        self.outlined.append(partial(held.get, name))
            elif has_parts(value):
                self.containers.append(((kind, name), Variable.in_dict(held, name, f"{kind.__name__}.")))
                if not self._hold(value):
                    is_flat = type(value) is dict and not any(map(has_parts, value.values()))
                    (self.fetched_dicts if is_flat else self.outlined).append(partial(held.get, name))
            self.visit(value, depth, name)

    def _watch_holder(self, kind: type, held: dict[str, Any], carried: list[str], shown: dict[str, Any]) -> None:
        """Watch a dict of attributes, and take the carried ones out of the copy `shown`."""
        self.holders.append((kind, held))
        if not carried:
            return self.dicts.append(held)
        self.partial_dicts.append((held, carried))
        for name in carried:
            shown.pop(name, None)
            self.carried.append(Variable.in_dict(held, name, f"{kind.__name__}."))
        return None

    def _hold(self, container: Any, depth: int = 0) -> bool:
        """Watch a container directly, if it has nothing but plain values in it."""
        kind = type(container)
        # Such as the configurations of `diffusers`. Its version does not show a change of order.
        is_ordered = issubclass(kind, OrderedDict) and not hasattr(kind, "__slots__")
        if is_ordered and self._hold(vars(container), depth + 1):
            kind = dict
        if kind not in (dict, list, set, tuple, frozenset) or len(container) > MAX_ITEMS or depth > 8:
            return False
        for item in list(chain(container, container.values()) if kind is dict else container):
            if category(type(item)) is not Category.VALUE and not self._hold(item, depth + 1):
                return False
        if kind in (dict, list, set):
            (self.dicts if kind is dict else self.lists).append(container)
        if is_ordered:
            self.lists.append(container)
        return True

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        own: dict[str, Any] = {"__identity__": Plain(Identity, Identity(function))}
        self.encounters.codes.append(function.__code__)
        if is_users(function):
            for name in ("__defaults__", "__kwdefaults__"):
                defaults = getattr(function, name) or ()
                if not _are_plain(defaults.values() if isinstance(defaults, dict) else defaults):
                    own[name] = defaults
                    self.outlined.append(partial(getattr, weakref.proxy(function), name))
            # Attributes of a function are read as `function.name`, or with `getattr` by code that can name it.
            if vars(function) or function.__name__ != "<lambda>" or depth > 1:
                self.dicts.append(vars(function))
                own |= {name: value for name, value in vars(function).items() if name != "__signature__"}
                self.outlined += [partial(vars(function).get, k) for k, v in vars(function).items() if has_parts(v)]
        self._visit_variables(function, variables_of(function), own, depth)

    def _visit_variables(self, owner: Any, variables: Iterable[Variable], own: dict[str, Any], depth: int) -> None:
        followed = {label: (owner.__name__ if label.startswith("__") else label, x) for label, x in own.items()}
        for variable in variables:
            value, label = variable.get(), variable.label
            self.encounters.variables.add(variable.key)
            if variable.key in self._carried:
                self.carried.append(variable)
                followed[label] = variable.name, _CARRIED
            elif category(type(value)) is Category.VALUE:
                self.fixed.append(variable._replace(label=f"{label} (in {getattr(owner, '__name__', 'a global')})"))
            else:
                followed[label if label not in followed else f"{label}#{len(followed)}"] = variable.name, value
                if has_parts(value):
                    self.outlined.append(variable.get)
                    self.containers += [(variable.key, variable)] * (variable.holder is not None)
                elif variable.holder is None and isinstance(value, type):
                    self._note_class(value)
                elif variable.holder is not None and _may_be_rebound(value):
                    self.bindings.append(variable.get)
        self.emit(Branch(type(owner), 0, None, tuple(followed)), owner)
        for name, value in followed.values():
            if type(value) is Plain:
                self.emit(value, None)
            else:
                self.visit(value, depth, name)

    def _note_class(self, kind: type) -> None:
        """A class brings its members. The user's also bring what is in them, and what their methods read."""
        watched = self.encounters.watched_classes
        metaclass: type = type(kind)
        for base in () if kind in watched else (*kind.__mro__, *(metaclass.__mro__ if is_users(metaclass) else ())):
            if base in watched:
                continue
            watched.add(base)
            if is_written_in_c(base) or str(base.__module__).partition(".")[0] in _SETTLED_PACKAGES:
                continue
            self.dicts.append(compat.class_dict(base))
            members = {name: value for name, value in list(vars(base).items()) if _is_member(name, value)}
            if is_users(base):
                for name, value in list(members.items()):
                    self.extra_roots += [(f"{base.__name__}.{name}", part) for part in _inside_member(value)]
                    if has_parts(value):
                        self.outlined.append(partial(vars(base).get, name))
                    if category_of(value) is not Category.OPAQUE:
                        members[name] = None  # the walk tells more than its identity would
            self.extra_roots.append((f"the class {base.__name__}", Plain(Members, Members(members))))
            if base is torch.nn.Module:
                self.dicts += compat.GLOBAL_FORWARD_HOOKS
                for hooks in compat.GLOBAL_FORWARD_HOOKS:
                    users = tuple(hook for hook in list(hooks.values()) if not isinstance(hook, OwnHook))
                    self.extra_roots.append(("the global module hooks", users))


def _may_be_rebound(value: Any) -> bool:
    """Functions are fixed like plain values, and so are the modules and classes of libraries."""
    if issubclass(type(value), type | types.ModuleType):
        return is_users(value)
    return value is ABSENT or type(value) not in (types.FunctionType, types.BuiltinFunctionType, CACHED_FUNCTION)


def _is_member(name: str, value: Any) -> bool:
    return not name.startswith(_SET_UP) and (not name.startswith("__") or type(value) is types.FunctionType)


def _inside_member(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, property):
        return [part for part in (value.fget, value.fset) if part]
    if issubclass(kind, cached_property):
        return [value.func]
    return [value.__func__ if issubclass(kind, staticmethod | classmethod) else value]
