"""The table of lowering rules, and what a rule may know besides the op's arguments."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple, TypeVar

import torch

from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.lower.trace import TensorRef

aten: Any = torch.ops.aten
Rule = TypeVar("Rule", bound=Callable[..., Any])

# Keyed by overload, or by packet for a rule that serves all overloads, or by name for another package's op.
RULES: dict[Any, Callable[..., Any]] = {}
WRITING_RULES: set[Callable[..., Any]] = set()
FIRST_RESULT_RULES: set[Callable[..., Any]] = set()
MUTATING_RULES: set[Callable[..., Any]] = set()
SCATTERING_RULES: set[Callable[..., Any]] = set()

# A view of a written argument, and its new values.
Write = tuple[Value, Value]


class Context(NamedTuple):
    """Given to a rule that has a keyword parameter `context`."""

    results: tuple[TensorRef, ...]  # as eager made them
    overwritten: Container[Node | None]  # versions that are gone by now, which a rule that looks back must not read
    # Marks the rule's result as one that the call itself may give instead, if planning finds the library faster.
    or_library: Callable[[Value], Value]


def lowers(*ops: Any) -> Callable[[Rule], Rule]:
    """Register a rule. It also serves the op's in-place and `out=` forms.

    A rule takes the op's arguments as they were passed, with a Value for each tensor and a size for each SymInt. A
    float that is known only at run time comes as a `RuntimeNumber`. The rule returns a Value for each result (None
    for one that eager leaves empty); casting to eager's dtype and layout is done for it. It may raise `Unsupported`.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def writes(*ops: Any) -> Callable[[Rule], Rule]:
    """Register a rule that changes its first argument, and returns the `scatter` node that does so.

    Name the op's functional form. For that form the rule is given a copy.
    """

    def register(rule: Rule) -> Rule:
        WRITING_RULES.add(rule)
        return lowers(*ops)(rule)

    return register


def mutates(*ops: Any, scatters: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule for an op that returns nothing. It gives a list of `Write`, all computed from the old values.

    With `scatters`, the list may begin with `scatter` nodes on the written arguments, which happen first and in order.
    """

    def register(rule: Rule) -> Rule:
        MUTATING_RULES.add(rule)
        if scatters:
            SCATTERING_RULES.add(rule)
        return lowers(*ops)(rule)

    return register


def lowers_first_result(*ops: Any) -> Callable[[Rule], Rule]:
    """Register a rule that gives only the op's first result. It is applied only where nothing uses the others."""

    def register(rule: Rule) -> Rule:
        FIRST_RESULT_RULES.add(rule)
        return lowers(*ops)(rule)

    return register


class HostScalar(Value):
    """A zero-dimensional CPU tensor among the operands of an op on another device, already moved there."""

    __slots__ = ()


class RuntimeNumber(Value):
    """A Python float or bool as a zero-dimensional value. It promotes and rounds as a Python number does."""

    __slots__ = ()
