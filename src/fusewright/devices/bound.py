"""Launches at known sizes. Layers repeat, so many launches share a few sets of numbers and a few offsets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple


class BoundLaunch(NamedTuple):
    """A launch at known sizes."""

    function: Any
    pointers: tuple[tuple[int, int], ...]  # (which argument of the launcher, bytes to add to it)
    values: tuple[int, ...]
    geometry: Any  # the launch's `Grid`, `Tasks` or plain sizes, with an int for every size
    first: bool  # no kernel of this program comes before it


class Slot(NamedTuple):
    """A launch whose sizes are not known yet."""

    function: Any
    pointers: tuple[tuple[int, int], ...]  # (which argument of the launcher, which offset to add to it)
    kind: int  # which numbers it takes; slots of one kind have one function
    first: bool


@dataclass(eq=False)
class Outline:
    """All of some launches that stays the same when the sizes change."""

    slots: Sequence[Slot]
    prepared: dict[Any, Any] = field(default_factory=dict)  # what a launcher has worked out about them


@dataclass
class BoundLaunches(Sequence[BoundLaunch]):
    """A launcher may read this as a plain sequence, or bind a new shape sooner by keeping its work on the outline."""

    outline: Outline
    numbers: Sequence[Sequence[Any]]  # for each kind, the values and then the geometry
    offsets: Sequence[int]

    @staticmethod
    def of(launches: Sequence[BoundLaunch]) -> "BoundLaunches":
        if isinstance(launches, BoundLaunches):
            return launches
        places = {offset: 0 for launch in launches for _, offset in launch.pointers}
        places = {offset: place for place, offset in enumerate(places)}
        slots = [
            Slot(x.function, tuple((argument, places[offset]) for argument, offset in x.pointers), kind, x.first)
            for kind, x in enumerate(launches)
        ]
        return BoundLaunches(Outline(slots), [(x.values, x.geometry) for x in launches], list(places))

    def __len__(self) -> int:
        return len(self.outline.slots)

    def __getitem__(self, position: Any) -> Any:
        function, pointers, kind, first = self.outline.slots[position]
        shifted = tuple([(argument, self.offsets[place]) for argument, place in pointers])
        return BoundLaunch(function, shifted, self.numbers[kind][0], self.numbers[kind][1], first)


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A quick function that gives the items at these positions."""
    return itemgetter(*positions) if len(positions) > 1 else lambda given: tuple([given[at] for at in positions])
