"""What a call has changed in Python objects, and the source that makes the same changes after a compiled call."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from fusewright.frontend.jit.obstacle import Refused, Remedy
from fusewright.frontend.jit.opaque import ABSENT
from fusewright.frontend.jit.results import ResultBuilder
from fusewright.frontend.jit.situation import ARGUMENT_ROOTS, Situation
from fusewright.frontend.jit.state_walk import StateWalk, outline
from fusewright.frontend.jit.structure import (
    Branch,
    Category,
    Plain,
    Symbolic,
    TensorKind,
    Walk,
    buffer_token,
    category,
    has_own_parts,
    is_written_in_c,
    path_to,
    split,
    tensor_kind,
    value_token,
)
from fusewright.frontend.jit.variables import Variable
from fusewright.frontend.jit.watch import Snapshot

_NESTED = (Category.CONTAINER, Category.OBJECT)
_LEAK_DEPTH = 6


def changed(what: str, remedy: Remedy = Remedy.STATE) -> Refused:
    return Refused(f"it changes Python state: {what}", remedy)


def is_same(a: Any, b: Any) -> bool:
    if type(a) is torch.Size is type(b):  # which may hold symbolic numbers
        return len(a) == len(b) and all(map(is_same, a, b))
    return a is b or (type(a) is type(b) and category(type(a)) is Category.VALUE and value_token(a) == value_token(b))


class Contents(NamedTuple):
    """One container or object, without what is inside its children."""

    branch: Branch
    children: list[Any]

    @property
    def items(self) -> list[Any]:
        return self.children[: self.branch.length]

    @property
    def entries(self) -> dict[Any, Any]:
        keys, items = self.branch.keys, self.items
        return dict(zip(items[::2], items[1::2], strict=True) if keys is None else zip(keys, items, strict=True))

    @property
    def attributes(self) -> dict[str, Any]:
        return dict(zip(self.branch.attributes, self.children[self.branch.length :], strict=True))

    def equals(self, other: "Contents") -> bool:
        return self.branch == other.branch and all(map(is_same, self.children, other.children))


def base_of(kind: type) -> Any:
    """The class, written in C, that decides how the instances keep their items."""
    return next(filter(is_written_in_c, kind.__mro__))


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """None of the class's own code runs: what that does was seen while recording."""
    if isinstance(slot := getattr(type(owner), name, None), MemberDescriptorType):
        slot.__delete__(owner) if value is ABSENT else slot.__set__(owner, value)
    elif value is ABSENT:
        del vars(owner)[name]
    else:
        vars(owner)[name] = value


def refill(container: Any, base: Any, items: Any) -> None:
    base.clear(container)
    if base in (dict, OrderedDict):
        for key, item in items:
            base.__setitem__(container, key, item)
    else:
        (base.update if base is set else base.extend)(container, items)


def put(owner: Any, old: Contents, new: Contents) -> None:
    """Take an object from the one contents to the other."""
    base, attributes = base_of(type(owner)), new.attributes
    if base in (dict, OrderedDict, list, deque, set):
        refill(owner, base, new.entries.items() if base in (dict, OrderedDict) else new.items)
    for name, value in (dict.fromkeys(old.attributes, ABSENT) | attributes).items():
        set_attribute(owner, name, value)


class ArgumentState:
    """The contents of the arguments and of the carried places at one moment."""

    def __init__(self, situation: Situation) -> None:
        self._situation, walk = situation, situation.arguments
        mutable = (at for at in walk.positions.values() if type(walk.tokens[at]) is Branch)
        self.contents = {at: Contents(*split(walk.items[at])) for at in mutable}
        self.carried = [variable.get() for variable in situation.carried]

    def restore(self) -> None:
        items = self._situation.arguments.items
        for at, saved in self.contents.items():
            if not saved.equals(now := Contents(*split(items[at]))):
                put(items[at], now, saved)
        for variable, value in zip(self._situation.carried, self.carried, strict=True):
            if variable.get() is not value:
                variable.set(value)

    def _changes(self, after: "ArgumentState") -> Iterator[tuple[int, Contents, Contents]]:
        return (
            (at, old, after.contents[at]) for at, old in self.contents.items() if not old.equals(after.contents[at])
        )

    def path(self, position: int) -> str:
        path = path_to(self._situation.arguments.tokens, position, ARGUMENT_ROOTS)
        for index, variable in enumerate(self._situation.carried):
            path = path.replace(f"{ARGUMENT_ROOTS[2]}[{index}]", variable.label)
        return path

    def check_leaves(self) -> None:
        """A change to a tensor's layout or attributes, or to an array, is not made again."""
        walk = self._situation.arguments
        for at in walk.positions.values():
            token, item = walk.tokens[at], walk.items[at]
            if type(token) is TensorKind:
                values = [vars(item).get(name) for name in token.attributes]
                is_kept = tensor_kind(item) == token and all(map(is_same, values, walk.attributes_of(at)))
            else:
                is_kept = type(token) is not Plain or buffer_token(item) == token
            if not is_kept:
                raise changed(self.path(at))

    def growth(self, after: "ArgumentState") -> Iterator[tuple[int, int, int]]:
        """The position, the old length and the new one of each container that has become longer."""
        lengths = ((at, old.branch.length, new.branch.length) for at, old, new in self._changes(after))
        return (each for each in lengths if each[2] > each[1])

    def dropped(self, after: "ArgumentState") -> set[int]:
        """The ids of the objects that the call has taken out of their places."""
        changes = list(self._changes(after))
        kept = {*map(id, after.carried), *(id(child) for _, _, new in changes for child in new.children)}
        return {*map(id, self.carried), *(id(child) for _, old, _ in changes for child in old.children)} - kept

    def write(self, after: "ArgumentState", result: ResultBuilder) -> None:
        """Add the lines that lead from this state to the other. They follow all the lines that build values."""
        lines: list[str] = []
        for at, old, new in self._changes(after):
            lines += self._lines(f"v{at}", old, new, result, at)
        for index, (before, now) in enumerate(zip(self.carried, after.carried, strict=True)):
            if not is_same(before, now):
                lines.append(f"places[{index}].set({result.build(now)})")
        result.lines += lines

    def _lines(self, name: str, old: Contents, new: Contents, result: ResultBuilder, at: int) -> Iterator[str]:
        kind = old.branch.kind
        base = base_of(kind)
        is_writable = base in (object, SimpleNamespace, list, deque, set, dict, OrderedDict, tuple)
        if new.branch.kind is not kind or not is_writable or kind.__module__ == "weakref":
            raise changed(self.path(at))
        if old.branch.keys != new.branch.keys or not _are_same(old.items, new.items):
            if base in (dict, OrderedDict):
                items = [f"({result.build(key)}, {result.build(item)})" for key, item in new.entries.items()]
            else:
                items = list(map(result.build, new.items))
            listed = "".join(f"{item}, " for item in items)
            yield f"{result.constant(refill)}({name}, {result.constant(base)}, ({listed}))"
        before = old.attributes
        for attribute, value in (dict.fromkeys(before, ABSENT) | new.attributes).items():
            if not is_same(before.get(attribute, ABSENT), value):
                if category(kind) is Category.OBJECT and value is not ABSENT:
                    yield f"{name}_[{attribute!r}] = {result.build(value)}"
                else:
                    yield f"{result.constant(set_attribute)}({name}, {attribute!r}, {result.build(value)})"


def _are_same(old: list[Any], new: list[Any]) -> bool:
    return len(old) == len(new) and all(map(is_same, old, new))


class LeakGuard:
    """Takes a rehearsal's symbolic numbers back out of the watched state.

    The real run changed nothing there. But it may have stored a size in a place that held the same size before.
    """

    def __init__(self, roots: list[Any]) -> None:
        walk = StateWalk()
        for root in roots:
            walk.visit_root(root)
        containers = (x for x in walk.items if category(type(x)) is Category.CONTAINER and not has_own_parts(x))
        editable = [
            *(x for x in containers if base_of(type(x)) not in (tuple, frozenset)),
            *(x for _, x in walk.holders),
        ]
        self._contents = [(x, Contents(*split(x))) for x in editable]
        self._variables = [(each, each.get()) for each in (*walk.fixed, *(each for _, each in walk.containers))]

    def undo(self) -> bool:
        """Returns whether there was anything to undo."""
        leaks = [
            (x, now, old)
            for x, old in self._contents
            if _is_symbolic((now := Contents(*split(x))).children, old.children)
        ]
        for owner, now, old in leaks:
            put(owner, now, old)
        variables = [(each, old) for each, old in self._variables if _is_symbolic([each.get()], [old])]
        for variable, old in variables:
            variable.set(old)
        return bool(leaks or variables)


def _is_symbolic(values: list[Any], old: list[Any]) -> bool:
    """Whether one of the values that are new has a symbolic number in it."""
    known = set(map(id, old))
    return any(id(x) not in known and _holds_symbolic(x, 0) for x in values)


def _holds_symbolic(x: Any, depth: int) -> bool:
    parts = x if type(x) is torch.Size else split(x)[1] if category(type(x)) in _NESTED and depth < _LEAK_DEPTH else ()
    return isinstance(x, Symbolic) or any(_holds_symbolic(part, depth + 1) for part in parts)


class WatchedState:
    """A copy of the attributes and containers of a snapshot, which tells where a call has changed them."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._holders = [(kind, held, held.copy()) for kind, held in list(snapshot.holders)]
        self._containers = [(key, each, each.get(), outline(each.get(), set())) for key, each in snapshot.containers]
        self._sizes = [_size(value) for _, _, value, _ in self._containers]
        self._fixed = [(variable, variable.get()) for variable in list(snapshot.fixed)]

    def changed_constant(self) -> Variable | None:
        """Plain values in closures and globals are fixed. Only a change that the function itself makes is noticed."""
        return next((variable for variable, value in self._fixed if not is_same(variable.get(), value)), None)

    def places_to_carry(self, is_first_change: bool) -> set[Any]:
        """The changed places whose contents can be treated as arguments from now on.

        The first change may be a set-up that never comes again, so it counts only where a tensor or a number has
        replaced another. A container that keeps growing would give each call a signature of its own.
        """
        found = set()
        for kind, held, saved in self._holders:
            for name in held.keys() | saved.keys():
                old, new = saved.get(name, ABSENT), held.get(name, ABSENT)
                if not is_same(old, new) and _is_simple(new) and (not is_first_change or _is_update(old, new)):
                    found.add((kind, name))
        for (key, variable, value, old), size in zip(self._containers, self._sizes, strict=True):
            may_stay = _size(value) <= size or (size == 0 and not is_first_change)
            if may_stay and variable.get() is value and outline(value, set()) != old and _is_simple(value):
                found.add(key)
        return found


def _size(value: Any) -> int:
    return len(value) if isinstance(value, list | dict | deque | set) else 0


def _is_update(old: Any, new: Any) -> bool:
    return type(old) is type(new) and (type(old) in (int, tuple, torch.Size) or category(type(old)) is Category.TENSOR)


def _is_simple(value: Any) -> bool:
    walk = Walk()
    try:
        walk.visit(value)
    except Refused:
        return False
    return all(each is ABSENT for each in walk.opaque)
