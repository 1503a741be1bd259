"""The Python state that a function or a module can reach, and a fast test that none of it has changed.

A snapshot walks the state once. From then on it compares the versions of the dicts that it met, which tells of any
assignment without holding the values. It holds no container through which a dead tensor would stay alive.
"""

import os
import site
import sys
import sysconfig
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain
from operator import call, is_
from typing import Any

import torch

from fusewright import compat
from fusewright.frontend.jit.structure import (
    Category,
    Identity,
    Node,
    Value,
    Walk,
    buffer_token,
    category,
    guard_for,
    is_wrapper,
    split,
    tensor_kind,
    value_token,
)

# A larger container is a data set or a vocabulary. Only its length is watched.
MAX_ITEMS = 10_000
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in (
        sysconfig.get_path("stdlib"),
        *site.getsitepackages(),
        site.getusersitepackages(),
        os.path.dirname(os.path.dirname(torch.__file__)),
        os.path.dirname(os.path.dirname(compat.__file__)),
    )
)
_EMPTY = Node(dict, 0, (), ())


class OwnHook:
    """A global module hook that a recording has installed, and that is no part of the user's state."""


def _is_users(thing: Any) -> bool:
    """Whether a function, a class or a Python module is the user's own. The globals of libraries are not followed."""
    if isinstance(thing, types.FunctionType):
        return not thing.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))
    name = thing.__module__ if isinstance(thing, type) else thing.__name__
    if path := getattr(sys.modules.get(name), "__file__", None):
        return not path.startswith(_INSTALLED)
    return name == "__main__" or name not in sys.modules


@lru_cache(maxsize=1024)
def _names(code: types.CodeType) -> tuple[str, ...]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType))
    return tuple(dict.fromkeys(chain(code.co_names, *inner)))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _needs_gradients(tensor: Callable[[], Any]) -> bool:
    """Reading a subclass's flag runs its Python code, so inference leaves it unread."""
    return torch.is_grad_enabled() and getattr(tensor(), "requires_grad", False)


def _is_large(value: Any) -> bool:
    return isinstance(value, list | tuple | dict | set | frozenset) and len(value) > MAX_ITEMS


def _has_parts(value: Any) -> bool:
    return category(type(value)) in (Category.CONTAINER, Category.BUFFER)


def _outline(value: Any, seen: set[int]) -> Any:
    """A container by value, down to the objects that are watched in their own right."""
    group = category(type(value))
    if group is Category.VALUE:
        return value_token(value)
    if group is Category.BUFFER:
        return buffer_token(value) or id(value)
    if group is not Category.CONTAINER:
        return id(value)
    if id(value) in seen or _is_large(value):
        return len(value) if _is_large(value) else None
    seen.add(id(value))
    node, children = split(value)
    return node, [_outline(child, seen) for child in children]


class StateWalk(Walk):
    """Goes into modules, closures and the user's globals too, and notes how to test each place for a change."""

    def __init__(self) -> None:
        super().__init__()
        self.dicts: list[dict[Any, Any]] = []
        self.fetched_dicts: list[Callable[[], Any]] = []  # not held, because of what they hold
        self.lists: list[Any] = []
        self.bindings: list[Callable[[], Any]] = []
        self.outlined: list[Callable[[], Any]] = []
        self.fixed: dict[str, Callable[[], Any]] = {}
        self.extra_roots: list[tuple[str, Any]] = []
        self._classes: set[type] = set()

    def visit_new(self, value: Any, group: Category, depth: int) -> None:
        if group in (Category.MODULE, Category.OBJECT) or is_wrapper(type(value)):
            self._note_class(type(value))
            self._visit_attributes(value, group is Category.MODULE, depth)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif _is_large(value):
            self.emit(Value(type(value), len(value)), value)
        else:
            if isinstance(value, type):
                self._note_class(value)
            elif group is Category.TENSOR and any(not name.startswith("_") for name in vars(value)):
                self.dicts.append(vars(value))
            super().visit_new(value, group, depth)

    def visit_unreadable(self, value: Any) -> None:
        self.visit_opaque(value)

    def _visit_attributes(self, owner: Any, is_module: bool, depth: int) -> None:
        held = vars(owner)
        self.dicts.append(held)
        attributes = {k: v for k, v in held.copy().items() if not (is_module and k in compat.MODULE_BOOKKEEPING)}
        if is_module and "training" not in held:  # TorchScript keeps it in C++
            attributes["training"] = owner.training
            self.bindings.append(partial(getattr, weakref.proxy(owner), "training"))
        if isinstance(owner, torch.Tensor):
            attributes["shape"] = repr((owner.shape, owner.stride(), owner.dtype, owner.device))
            self.bindings.append(partial(_needs_gradients, weakref.ref(owner)))
            attributes["requires_grad"] = self.bindings[-1]()
        self.emit(Node(type(owner), 0, None, tuple(attributes)), owner)
        for name, value in attributes.items():
            if is_module and name in compat.MODULE_REGISTRIES and isinstance(value, dict):
                self.dicts.append(value)
                if not value:
                    self.emit(_EMPTY, None)
                    continue
                if any(map(_has_parts, list(value.values()))):  # a hook that is a method or a partial
                    self.outlined.append(partial(held.get, name))
            elif _has_parts(value) and not self._hold(value):
                is_flat = type(value) is dict and not any(map(_has_parts, value.values()))
                (self.fetched_dicts if is_flat else self.outlined).append(partial(held.get, name))
            self.visit(value, depth)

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
        followed: dict[str, Any] = {"__identity__": Identity(function)}
        for name, get in _variables(function):
            value = get()
            if category(type(value)) is Category.VALUE:
                self.fixed[f"{name} (in {function.__name__})"] = get
            elif not isinstance(value, types.ModuleType | types.BuiltinFunctionType):
                followed[name] = value
                if _has_parts(value):
                    self.outlined.append(get)
                elif not isinstance(value, types.FunctionType | type):
                    self.bindings.append(get)
        self.emit(Node(types.FunctionType, 0, None, tuple(followed)), function)
        self.emit(followed.pop("__identity__"), function)
        for value in followed.values():
            self.visit(value, depth)

    def _note_class(self, kind: type) -> None:
        """The user's classes bring their methods, which read globals, and their class attributes."""
        if kind in self._classes:
            return
        for base in kind.__mro__:
            if base not in self._classes and _is_users(base):
                for name, value in list(vars(base).items()):
                    value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                    if isinstance(value, types.FunctionType):
                        if name != "__init__":
                            self.extra_roots.append((f"{base.__name__}.{name}", value))
                    elif not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
                        self.outlined.append(partial(vars(base).get, name))
                        self.extra_roots.append((f"{base.__name__}.{name}", value))
            if base is torch.nn.Module and base not in self._classes:
                self.dicts += compat.GLOBAL_FORWARD_HOOKS
                for hooks in compat.GLOBAL_FORWARD_HOOKS:
                    users = tuple(hook for hook in list(hooks.values()) if not isinstance(hook, OwnHook))
                    self.extra_roots.append(("the global module hooks", users))
            self._classes.add(base)


def _variables(function: types.FunctionType) -> Iterator[tuple[str, Callable[[], Any]]]:
    """The names outside of itself that a function may read, each with a way to get its present value."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield name, partial(_contents, cell)
    if not _is_users(function):
        return
    for name in ("__defaults__", "__kwdefaults__"):
        defaults = getattr(function, name) or ()
        values = defaults.values() if isinstance(defaults, dict) else defaults
        if any(category(type(value)) is not Category.VALUE for value in values):
            yield name, partial(getattr, weakref.proxy(function), name)
    names = _names(function.__code__)
    spaces = [("", function.__globals__), ("__dict__.", vars(function))]
    for prefix, space in spaces:
        for name in filter(space.__contains__, names):
            yield prefix + name, partial(space.get, name)
            value = space[name]
            is_own_module = isinstance(value, types.ModuleType) and _is_users(value)
            if is_own_module and not any(vars(value) is other for _, other in spaces):
                spaces.append((f"{prefix}{name}.", vars(value)))


class State:
    """The tokens of a snapshot, interned so that states compare by identity."""

    _known: "weakref.WeakValueDictionary[tuple[Any, ...], State]" = weakref.WeakValueDictionary()

    def __init__(self, tokens: tuple[Any, ...], roots: list[str]) -> None:
        self.tokens, self.roots = tokens, roots

    @staticmethod
    def of(tokens: tuple[Any, ...], roots: list[str]) -> "State":
        return State._known.setdefault(tokens, State(tokens, roots))


class Snapshot:
    """Tensors count by position, so a snapshot with an equal `state` serves the same recordings with its own."""

    def __init__(self, root: Any) -> None:
        walk, roots = StateWalk(), [getattr(root, "__name__", type(root).__name__)]
        walk.visit(root)
        for name, value in walk.extra_roots:
            roots.append(name)
            walk.visit(value)
        self.state = State.of(tuple(walk.tokens), roots)
        self.tensor_refs = [weakref.ref(tensor) for tensor in walk.tensors]
        self.positions = walk.positions
        self.opaque = [Identity(value) for value in walk.opaque]
        self.fixed = walk.fixed
        self._kinds = [walk.tokens[walk.positions[id(tensor)]] for tensor in walk.tensors]
        self._guards = [guard_for(walk.tensors, self._kinds)]
        self._tests = _tests(walk)
        # The death of an object ends the snapshot: its id may be reused, and its dict must not outlive it.
        release = partial(_release, self._tests, self.fixed)
        self.objects = {
            position: weakref.ref(item, release)
            for position in walk.positions.values()
            if type(item := walk.items[position]).__weakrefoffset__
            and (category(type(item)) not in (Category.CONTAINER, Category.TENSOR) or is_wrapper(type(item)))
        }
        self.is_constant = not (self._tests or self.tensor_refs)

    def tensors(self) -> list[Any] | None:
        """The tensors of the state, or None if anything may have changed."""
        for test in self._tests:
            if not test():
                return None
        tensors = list(map(call, self.tensor_refs))
        for guard in self._guards:
            if guard(*tensors):
                return tensors
        # A guard also fails under another dispatch state, such as inference mode, so there is one for each.
        if any(t is None or tensor_kind(t) != kind for t, kind in zip(tensors, self._kinds, strict=True)):
            return None
        self._guards = [guard_for(tensors, self._kinds), *self._guards[:3]]
        return tensors


def _release(tests: list[Callable[[], bool]], fixed: dict[str, Any], _: Any) -> None:
    # The list keeps its length, so that a loop over it in another thread cannot end early and pass.
    tests[:] = [bool] * max(len(tests), 1)
    fixed.clear()


def _tests(walk: StateWalk) -> list[Callable[[], bool]]:
    """One test for each way of watching. All but the last loop in C."""
    tests: list[Callable[[], bool]] = []
    version, bindings, outlined = compat.dict_version, walk.bindings, walk.outlined
    if dicts := [held for held in walk.dicts if held]:
        versions = list(map(version, dicts))
        tests.append(lambda: list(map(version, dicts)) == versions)
    if fetched := walk.fetched_dicts:  # the test above has shown that their owners still have them
        fetched_versions = list(map(version, map(call, fetched)))
        tests.append(lambda: list(map(version, map(call, fetched))) == fetched_versions)
    if empty := [held for held in (*walk.dicts, *walk.lists) if not held]:
        tests.append(lambda: not any(empty))
    if lists := [held for held in walk.lists if held]:
        lengths, items = list(map(len, lists)), list(chain(*lists))
        tests.append(lambda: list(map(len, lists)) == lengths and all(map(is_, chain(*lists), items)))
    if bindings:
        ids = list(map(id, map(call, bindings)))
        tests.append(lambda: list(map(id, map(call, bindings))) == ids)
    if outlined:
        outlines = [_outline(get(), set()) for get in outlined]
        tests.append(lambda: [_outline(get(), set()) for get in outlined] == outlines)
    return tests


class Watch:
    """The latest snapshot of one root, which it does not keep alive."""

    def __init__(self, root: Any) -> None:
        self.root = Identity(root)
        self.snapshot = Snapshot(root)

    def refresh(self) -> tuple[Snapshot, list[Any]]:
        snapshot = self.snapshot
        while (tensors := snapshot.tensors()) is None:
            root = self.root.get()
            snapshot = self.snapshot = Snapshot(root)
            tensors = list(map(call, snapshot.tensor_refs))
            if not any(tensor is None for tensor in tensors):
                break
        return snapshot, tensors


def read_fixed(snapshot: Snapshot) -> dict[str, Any]:
    """The plain values in closures and globals. Only a change that the function itself makes to them is noticed."""
    return {name: _outline(get(), set()) for name, get in list(snapshot.fixed.items())}
