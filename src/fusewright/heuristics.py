"""Which way to compute a matrix product. Anyone may add a rule:

    @heuristics.register("tiled", device="sm_90", op="mm", when=lambda problem: problem.n == 768)
    def narrow_results(problem):
        return [heuristics.Tiling(128, 192, team=2), heuristics.LIBRARY]

A heuristic lists candidates, the best first. The default mode takes the first, and `max-autotune` times them all. It is
asked while a program is compiled, so it changes no program that is compiled already.

template   is asked about a product that                          its candidates, besides LIBRARY
"skinny"   has few rows or columns, and is bound by memory        GENERATED
"tiled"    is any other on Hopper, of aligned 16-bit floats       a Tiling, or a tuple of them
"blocked"  is any other on the CPU, of floats up to 32 bits       GENERATED
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, TypeAlias

import torch

__all__ = ["GENERATED", "LIBRARY", "Problem", "Tiling", "candidates", "register", "unregister"]

LIBRARY: Final = "library"  # the vendor's, with a separate kernel for what follows
GENERATED: Final = "generated"  # by a template that finds its own parameters
BY_SIZE: Final = "by size"  # by a template for large products, whose tiles are chosen anew for each size


@dataclass(frozen=True, kw_only=True)
class Problem:
    """`batch` products of `[m, k] @ [k, n]`."""

    batch: int
    m: int
    n: int
    k: int
    dtype: torch.dtype
    activation: bool  # an elementwise function follows, beyond a bias, a scale or a residual
    dynamic: bool  # some sizes vary, and each of those stands for a range
    cores: int  # a GPU's multiprocessors, or the CPU's threads
    paired: bool = False  # the two halves of the `n` columns meet in the activation, as a gate's and an up's do
    siblings: bool = False  # the `n` columns are those of several products of the same rows, which may share a launch
    convolution: bool = False  # it stands for a convolution, with a row for each pixel


@dataclass(frozen=True)
class Tiling:
    """How a block of the tiled template works."""

    rows: int
    columns: int
    team: int = 1  # warpgroups that share a tile
    teams: int = 1  # with two, one's epilogue hides behind the other's products
    cluster: int = 1  # blocks that share their loads of the right operand
    stages: int = 8  # of 64 elements of K, as far as shared memory allows

    def __post_init__(self) -> None:
        rules = {
            "every field is a positive int": all(type(x) is int and x > 0 for x in vars(self).values()),
            "a block has one or two warpgroups": (self.team, self.teams) in ((1, 1), (2, 1), (1, 2)),
            "a warpgroup has 64 or 128 rows": self.rows in (64 * self.team, 128 * self.team),
            "there are 32, 64, 128, 192 or 256 columns": self.columns in (32, 64, 128, 192, 256),
            "a warpgroup has at most 128 x 128 elements": self.rows * self.columns <= self.team * 128 * 128,
            "a cluster has one or two blocks": self.cluster in (1, 2),
            "there are 2 to 16 stages": self.stages in range(2, 17),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise ValueError(f"{self} is not a tiling: in one, {broken[0]}.")


# Of several tilings, each call takes the first that leaves every core at most one tile, or else the last.
Candidate: TypeAlias = str | Tiling | tuple[Tiling, ...]
Heuristic: TypeAlias = Callable[[Problem], Sequence[Candidate]]

_TEMPLATES: dict[str, Callable[[Any], bool]] = {
    "skinny": lambda candidate: candidate == GENERATED,
    "tiled": lambda candidate: {*map(type, candidate if type(candidate) is tuple else [candidate])} == {Tiling},
    "blocked": lambda candidate: candidate == GENERATED,
}
_OPS = ("mm", "bmm")


class _Registration(NamedTuple):
    heuristic: Heuristic
    when: Callable[[Problem], bool] | None


# By template, device and op, in the order of registration.
_entries: dict[tuple[str, str | None, str | None], list[_Registration]] = {}


def register(
    template: str, *, device: str | None = None, op: str | None = None, when: Callable[[Problem], bool] | None = None
) -> Callable[[Heuristic], Heuristic]:
    """A decorator. None stands for any device, any op or any problem.

    `device` is "cpu", "cuda" or an architecture such as "sm_90". `op` is "mm", which covers `addmm` and `linear`, or
    "bmm". The narrowest device wins, then a named op, then the latest registration.
    """
    if template not in _TEMPLATES:
        raise ValueError(f"Unknown template {template!r}. The templates are: {', '.join(_TEMPLATES)}.")
    if op not in (None, *_OPS):
        raise ValueError(f"Unknown op {op!r}. The ops are: {', '.join(_OPS)}.")
    if device is not None and not (isinstance(device, str) and re.fullmatch(r"cpu|cuda|sm_\d+", device)):
        raise ValueError(f"Unknown device {device!r}. Write 'cpu', 'cuda' or an architecture such as 'sm_90'.")

    def add(heuristic: Heuristic) -> Heuristic:
        _entries.setdefault((template, device, op), []).append(_Registration(heuristic, when))
        return heuristic

    return add


def unregister(heuristic: Heuristic) -> None:
    for entries in _entries.values():
        entries[:] = [entry for entry in entries if entry.heuristic is not heuristic]


def candidates(template: str, device: str, op: str, problem: Problem) -> list[Candidate]:
    """The answer of the heuristic that wins."""
    places = (device, "cuda", None) if device.startswith("sm_") else (device, None)
    keys = [(template, place, name) for place in places for name in (op, None)]
    for heuristic, when in (entry for key in keys for entry in reversed(_entries.get(key, ()))):
        if when is None or when(problem):
            found = heuristic(problem)
            listed = list(found) if isinstance(found, list | tuple) else []
            if not listed or not all(x == LIBRARY or _TEMPLATES[template](x) for x in listed):
                raise ValueError(f"{heuristic!r} must return a list of candidates for {template!r}, not {found!r}.")
            return listed
    raise ValueError(f"No heuristic serves template {template!r}, device {device!r} and op {op!r}.")


def is_customised() -> bool:
    """Whether a program may depend on code other than Fusewright's, so that no saved one stands for it."""
    modules = (getattr(entry.heuristic, "__module__", "") for entries in _entries.values() for entry in entries)
    return not all(module.startswith("fusewright.") for module in modules)


@register("skinny")
def _generate(problem: Problem) -> list[Candidate]:
    return [GENERATED, LIBRARY]


@register("tiled")
def _call_the_library(problem: Problem) -> list[Candidate]:
    return [LIBRARY]
