"""Signatures that differ only in sizes and ints form a pattern. One program can serve them all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.jit.policy import PATIENCE
from fusewright.frontend.jit.situation import Situation
from fusewright.frontend.jit.structure import Plain, TensorKind
from fusewright.frontend.jit.versions import Version

# A version serves one side of each branch on a size, with 0 and 1 apart, and one set of values read from tensors.
MAX_GENERAL_VERSIONS = 12
# Rehearsals stop after this many failures in a row. One that may be due to its very sizes, such as those at which a
# sliding window fills, counts half.
MAX_FAILURES = 2
MAX_REHEARSALS = 2 * MAX_GENERAL_VERSIONS

# A place is the position of an argument, and the index of a number among its sizes and strides.
Labels = dict[tuple[int, int], Any]


class OnlyTheseSizes(Unsupported):
    """A rehearsal has come out holding for its own sizes alone."""


def pattern_key(situation: Situation) -> tuple[Any, ...]:
    modes, tokens, states = situation.key
    return modes, tuple(map(_without_sizes, tokens)), states


def _without_sizes(token: Any) -> Any:
    if type(token) is TensorKind:
        return token.kind, len(token.sizes), *token[3:]
    return int if type(token) is Plain and token.kind is int else token


def _numbers(situation: Situation) -> Iterator[tuple[tuple[int, int], int | None]]:
    for at, token in enumerate(situation.arguments.tokens):
        if type(token) is TensorKind:
            yield from (((at, index), number) for index, number in enumerate((*token.sizes, *token.strides)))
        elif type(token) is Plain and token.kind is int:
            yield (at, 0), token.value


def _numbers_read(version: Version) -> list[Any]:
    return [probe.read.outcome for probe in version.recording.probes if type(probe.read.value) is not bool]


class Pattern:
    def __init__(self) -> None:
        self.versions: list[Version] = []  # replaced, never changed in place: other threads read it without a lock
        self.signatures = 0  # how many different ones have needed a recording
        self.has_repeated = False  # whether one of them got a program of its own
        self.is_in_use = False  # whether one of its versions has served a call
        self.failures, self.rehearsals = 0.0, 0
        self.why: str | None = None  # the latest rehearsal has failed
        self.is_rehearsing = False
        self._misses = 0
        self._first: Labels = {}
        self._groups: Labels = {}  # places in one group have held equal numbers in every call
        self._varying: set[tuple[int, int]] = set()

    def see(self, situation: Situation) -> None:
        """Take note of a signature that no program serves."""
        numbers, groups = dict(_numbers(situation)), dict[Any, int]()
        self.signatures += 1
        known = ((place, number) for place, number in numbers.items() if number is not None)
        self._varying.update(place for place, number in known if number != self._first.setdefault(place, number))
        self._groups = {
            place: groups.setdefault((self._groups.get(place), number), len(groups))
            for place, number in numbers.items()
        }

    def labels(self, situation: Situation, dynamic: bool | None) -> Labels:
        """The places that should get symbols now, each with its group. Empty if the call is not to be rehearsed."""
        if self.is_closed or self.is_rehearsing:
            return {}
        places = set(self._varying)
        if dynamic and self.signatures == 1:
            for tensor in situation.arguments.tensors:
                if not isinstance(tensor, torch.nn.Parameter) and not compat.has_static_address(tensor):
                    places.update((situation.arguments.positions[id(tensor)], dim) for dim in range(tensor.ndim))
        elif not dynamic and self.signatures < 2 + self.has_repeated:  # a function may well have two fixed shapes
            return {}
        numbers = dict(_numbers(situation))
        return {place: self._groups[place] for place in places if (numbers[place] or 0) > 1}

    @property
    def is_busy(self) -> bool:
        return any(version.job and not version.job.done() for version in self.versions)

    @property
    def is_closed(self) -> bool:
        """Whether it will get no further versions."""
        is_full = len(self.versions) >= MAX_GENERAL_VERSIONS or self.rehearsals >= MAX_REHEARSALS
        return is_full or self.failures >= MAX_FAILURES

    def add(self, version: Version, pinned_at: str | None) -> None:
        """One that holds for a single value of a size, or of a number in a tensor, is kept but counts as a failure."""
        values, others = _numbers_read(version), [_numbers_read(other) for other in self.versions]
        self.versions, self.why = [*self.versions, version], None
        if pinned_at:
            self.fail(f"it needs a size as a plain number ({pinned_at})", 0.5)
        elif values and others and values not in others:
            self.fail("a number that it reads from a tensor keeps changing", 0.5)
        else:
            self.failures, self.rehearsals = 0, self.rehearsals + 1

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Meanwhile other threads leave it be. They would only make the same version again."""
        self.is_rehearsing = True
        try:
            yield
        finally:
            self.is_rehearsing = False

    def miss(self) -> None:
        """Count a call that no version has served. Those that never serve would only slow such calls down."""
        self._misses += self.is_closed
        if self._misses == PATIENCE:
            self.failures, self.versions = MAX_FAILURES, [each for each in self.versions if each.has_run()]

    def fail(self, why: str, weight: float = 1) -> None:
        self.failures, self.rehearsals, self.why = self.failures + weight, self.rehearsals + 1, why
