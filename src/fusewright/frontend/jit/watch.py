"""The Python state that a function or a module can reach, and a fast test that none of it has changed.

A snapshot walks the state once. From then on it compares the versions of the dicts that it met, which tells of any
assignment without holding the values. It holds no container through which a dead tensor would stay alive.
"""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from itertools import chain
from operator import call, is_
from typing import Any

from fusewright import compat
from fusewright.frontend.jit.state_walk import Places, StateWalk, outline
from fusewright.frontend.jit.structure import Category, Identity, category, guard_for, is_wrapper, tensor_kind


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

    def __init__(self, root: Any, carried: Collection[Any] = ()) -> None:
        walk = StateWalk(carried)
        roots = walk.visit_root(root)
        self.state = State.of(tuple(walk.tokens), roots)
        self.tensor_refs = [weakref.ref(tensor) for tensor in walk.tensors]
        self.positions = walk.positions
        self.opaque = [Identity(value) for value in walk.opaque]
        self.encounters, self.fixed, self.carried = walk.encounters, walk.fixed, walk.carried
        self.holders, self.containers = walk.holders, walk.containers
        self._kinds = [walk.tokens[walk.positions[id(tensor)]] for tensor in walk.tensors]
        self._guards = [guard_for(walk.tensors, self._kinds)]
        self._tests = _tests(walk)
        # The death of an object ends the snapshot: its id may be reused, and its dict must not outlive it.
        release = partial(_release, self._tests, [self.fixed, self.carried, self.holders, self.containers])
        self.objects = {
            position: weakref.ref(item, release)
            for position in walk.positions.values()
            if type(item := walk.items[position]).__weakrefoffset__
            and (category(type(item)) not in (Category.CONTAINER, Category.TENSOR) or is_wrapper(type(item)))
        }
        self.is_constant = not (self._tests or self.tensor_refs or self.carried)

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


def _release(tests: list[Callable[[], bool]], held: list[list[Any]], _: Any) -> None:
    # The list keeps its length, so that a loop over it in another thread cannot end early and pass.
    tests[:] = [bool] * max(len(tests), 1)
    for each in held:
        each.clear()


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
    tests += [_rest_test(held, carried) for held, carried in walk.partial_dicts]
    if outlined:
        outlines = [outline(get(), set()) for get in outlined]
        tests.append(lambda: [outline(get(), set()) for get in outlined] == outlines)
    return tests


def _rest_test(held: dict[str, Any], carried: list[str]) -> Callable[[], bool]:
    """A test that a dict has changed in its carried keys at most."""
    keys = [key for key in held if key not in carried]
    # A tensor is not held, and its death fails the test on tensors. The id of any other value must stay its own.
    kept = [value for value in map(held.get, keys) if category(type(value)) is not Category.TENSOR]
    ids, count, has = list(map(id, map(held.get, keys))), len(keys), held.__contains__

    def test(kept: list[Any] = kept) -> bool:
        return len(held) - sum(map(has, carried)) == count and list(map(id, map(held.get, keys))) == ids

    return test


class Watch:
    """The latest snapshot of one root, which it does not keep alive."""

    def __init__(self, root: Any, carried: Collection[Any] = ()) -> None:
        self.root, self._carried = Identity(root), carried
        self._places = root if type(root) is Places else None  # which nothing else would keep
        self.snapshot = Snapshot(root, carried)

    def renew(self) -> None:
        """Call this when more places are carried."""
        if (root := self.root.get()) is not None:
            self.snapshot = Snapshot(root, self._carried)

    def refresh(self) -> tuple[Snapshot, list[Any]]:
        snapshot = self.snapshot
        while (tensors := snapshot.tensors()) is None:
            root = self.root.get()
            snapshot = self.snapshot = Snapshot(root, self._carried)
            tensors = list(map(call, snapshot.tensor_refs))
            if not any(tensor is None for tensor in tensors):
                break
        return snapshot, tensors
