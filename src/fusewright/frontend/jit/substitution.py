"""Gives a call's arguments symbols in place of the sizes and ints that vary."""

from collections import OrderedDict, deque
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch

from fusewright.frontend.jit.conditions import SizedLayout
from fusewright.frontend.jit.patterns import Labels
from fusewright.frontend.jit.situation import Situation
from fusewright.frontend.jit.structure import Branch, Plain, TensorKind, has_own_parts
from fusewright.frontend.jit.symbols import LOWEST, Symbols
from fusewright.frontend.jit.writes import Contents, base_of, put

# An int beyond this is no size but a seed or a mask of bits, and would overflow in a kernel's arithmetic.
MAX_INT = (1 << 31) - 1
_EDITABLE = (object, SimpleNamespace, list, deque, dict, OrderedDict)


class Substitution:
    """An int is replaced in the object that holds it, which the caller must put back. A tensor only gets a layout."""

    def __init__(self, situation: Situation, labels: Labels, symbols: Symbols, reads_strides: bool) -> None:
        self.layouts: dict[int, tuple[Any, Any]] = {}  # by the tensor's id
        self.tensors: dict[int, SizedLayout] = {}  # by position, like `ints`
        self.ints: dict[int, str] = {}
        self._walk, self._labels, self._symbols, self._reads_strides = (
            situation.arguments,
            labels,
            symbols,
            reads_strides,
        )
        self._known: dict[Any, torch.SymInt] = {}
        self._position = 0
        args, _, carried = (self._next(True) for _ in range(3))
        for variable, value in zip(situation.carried, carried, strict=True):
            if variable.get() is not value:
                variable.set(value)
        self.situation = replace(situation, args=args)

    def _symbol(self, label: Any, value: int) -> tuple[Any, int | str]:
        """The number for a place, and its source. Places with one label have always held equal numbers."""
        if label is None or value < LOWEST:
            return value, value
        if label not in self._known:
            self._known[label] = self._symbols.new(value)
        return self._known[label], self._symbols.name(self._known[label])

    def _next(self, is_editable: bool) -> Any:
        at, self._position = self._position, self._position + 1
        token, item = self._walk.tokens[at], self._walk.items[at]
        if type(token) is Plain and token.kind is int and is_editable and item <= MAX_INT:
            number, source = self._symbol(self._labels.get((at, 0)), item)
            if isinstance(source, str):
                self.ints[at] = source
                self._symbols.require(f"{source} <= {MAX_INT}")
                return self._symbols.shown(number)
        elif type(token) is TensorKind:
            self._lay_out(at, token, item)
            for _ in token.attributes:
                self._next(False)
        elif type(token) is Branch:
            return self._branch(token, item, is_editable)
        return item

    def _branch(self, branch: Branch, item: Any, is_editable: bool) -> Any:
        kind, old, new = branch.kind, [], []
        is_tuple = kind in (tuple, torch.Size) or (
            hasattr(kind, "_make") and issubclass(kind, tuple) and not branch.attributes
        )
        if not is_tuple:
            has_plain_keys = branch.keys is not None or not issubclass(kind, dict)
            is_editable = base_of(kind) in _EDITABLE and has_plain_keys and not has_own_parts(item)
        for _ in range(branch.length + len(branch.attributes)):
            old.append(self._walk.items[self._position])
            new.append(self._next(is_editable))
        if all(a is b for a, b in zip(old, new, strict=True)):
            return item
        if is_tuple:
            return kind(new) if kind is torch.Size else tuple.__new__(kind, new)
        put(item, Contents(branch, old), Contents(branch, new))
        return item

    def _lay_out(self, at: int, kind: TensorKind, tensor: torch.Tensor) -> None:
        """A stride that is another dimension's extent in memory is taken to stay so."""
        rank, real = len(kind.sizes), tensor.stride()
        sizes = [self._symbol(self._labels.get((at, dim)), size) for dim, size in enumerate(kind.sizes)]
        strides: list[Any] = [None] * rank
        extents: dict[int, tuple[Any, int | str]] = {0: (0, 0), 1: (1, 1)}
        for dim in sorted(range(rank), key=lambda dim: (real[dim], kind.sizes[dim] > 1, -dim)):
            label = self._labels.get((at, rank + dim)) if kind.strides[dim] is not None else None
            strides[dim] = step, source = extents.get(real[dim]) or self._symbol(label, real[dim])
            if real[dim] and kind.sizes[dim] > 1:
                extent = step * sizes[dim][0]
                extents[real[dim] * kind.sizes[dim]] = (
                    extent,
                    extent if type(extent) is int else f"{source}*{sizes[dim][1]}",
                )
        if any(isinstance(source, str) for _, source in (*sizes, *strides)):
            self.layouts[id(tensor)] = [size for size, _ in sizes], [step for step, _ in strides]
            matters = [self._reads_strides or stride is not None for stride in kind.strides]
            checked = (source if is_checked else None for (_, source), is_checked in zip(strides, matters, strict=True))
            self.tensors[at] = SizedLayout(tuple(source for _, source in sizes), tuple(checked))
