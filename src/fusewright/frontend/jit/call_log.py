"""The calls that a run makes to PyTorch's functions, with the layouts of their results.

A rehearsal is trusted only if its log equals that of a real run. The ops could not be compared, because PyTorch
breaks a function into other ops when sizes are symbolic.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.frontend.jit.situation import Situation
from fusewright.frontend.jit.structure import Category, Identity, Symbolic, Walk, category
from fusewright.frontend.recorder import caller_line


class Made(NamedTuple):
    """A tensor that a function returned."""

    label: Any
    dtype: torch.dtype
    shares_with: int | None  # the first operand that is on the same storage
    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]


class LoggedCall(NamedTuple):
    name: str
    operands: list[Any]
    made: list[Made]
    source: str

    def matches(self, real: "LoggedCall", value: Callable[[Any], Any]) -> bool:
        """`value` gives a plain number for a symbolic one."""
        return (
            self.name == real.name
            and [repr(value(x)) if isinstance(x, Symbolic) else x for x in self.operands] == real.operands
            and [_settled(each, value) for each in self.made] == [_settled(each, value) for each in real.made]
        )


def _settled(made: Made, value: Callable[[Any], Any]) -> tuple[Any, ...]:
    sizes, strides = ([x if type(x) is int else value(x) for x in part] for part in made[3:])
    if 0 in sizes:
        return made.label, made.dtype, sizes
    return made[:3], sizes, [stride for size, stride in zip(sizes, strides, strict=True) if size > 1]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, list | tuple):
        return [x for part in tree for x in tensors_in(part)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class CallLog:
    def __init__(self, situation: Situation) -> None:
        self.entries: list[LoggedCall] = []
        self._labels: dict[int, Any] = {id(tensor): name for name, tensor in situation.named_tensors().items()}
        self._count = 0

    def add(self, name: str, args: Any, kwargs: Any, results: list[torch.Tensor], describe: Any = None) -> LoggedCall:
        """`describe` gives the storage, dtype, sizes and strides of a tensor, or None if it is no plain one."""
        operands: list[Any] = []
        tensors: list[torch.Tensor] = []
        self._flatten((args, tuple(kwargs.items())), operands, tensors)
        describe, made = describe or _describe, []
        storages = [described and described[0] for described in map(describe, tensors)]
        for result in results:
            if not any(result is x for x in tensors):
                self._labels[id(result)] = self._count = self._count + 1
            storage, dtype, sizes, strides = describe(result) or (-1, result.dtype, (), ())
            shares_with = storages.index(storage) if storage in storages else None
            made.append(Made(self._label(result), dtype, shares_with, sizes, strides))
        self.entries.append(entry := LoggedCall(name, operands, made, caller_line()))
        return entry

    def close(self, result: Any, situation: Situation) -> LoggedCall:
        """The last entry has the result, and the state in which the call has left its arguments."""
        walk = _EndWalk(self)
        walk.visit((result, situation.args, situation.kwargs, [variable.get() for variable in situation.carried]))
        self.entries.append(entry := LoggedCall("its result", walk.tokens, [], ""))
        return entry

    def first_difference(self, real: "CallLog", value: Callable[[Any], Any]) -> LoggedCall | None:
        pairs = zip_longest(self.entries, real.entries)
        return next((other or own for own, other in pairs if not (own and other and own.matches(other, value))), None)

    def _label(self, tensor: torch.Tensor) -> Any:
        if id(tensor) not in self._labels:
            self._labels[id(tensor)] = self._count = self._count + 1
        return self._labels[id(tensor)]

    def _flatten(self, x: Any, operands: list[Any], tensors: list[torch.Tensor]) -> None:
        """A plain value goes by its text, which tells 1 from 1.0 and makes a NaN equal to itself."""
        if isinstance(x, list | tuple | slice):
            operands.append(len(parts := (x.start, x.stop, x.step) if isinstance(x, slice) else x))
            for part in parts:
                self._flatten(part, operands, tensors)
        elif isinstance(x, torch.Tensor):
            operands.append((self._label(x),))
            tensors.append(x)
        elif isinstance(x, Symbolic):
            operands.append(x)
        else:
            operands.append(repr(x) if category(type(x)) is Category.VALUE else type(x))


def _describe(x: torch.Tensor) -> tuple[Any, ...] | None:
    if (
        x.layout is not torch.strided or compat.is_subclass(x) or compat.is_transforming()
    ):  # those of `vmap` have no storage
        return None
    return compat.storage_identity(x), x.dtype, tuple(x.shape), x.stride()


class _EndWalk(Walk):
    def __init__(self, call_log: CallLog) -> None:
        super().__init__()
        self._call_log = call_log

    def visit(self, value: Any, depth: int = 0, name: str | None = None) -> None:
        if isinstance(value, int | float | torch.Size | torch.Tensor):
            tokens: list[Any] = []
            self._call_log._flatten(value, tokens, [])
            for token in tokens:
                self.emit(token, None)
        else:
            super().visit(value, depth, name)

    def visit_unreadable(self, value: Any, name: str | None) -> None:
        self.emit(Identity(value), None)
