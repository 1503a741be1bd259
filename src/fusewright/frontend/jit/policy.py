"""Which calls are worth a recording, which costs several eager calls, or a compilation, which costs hundreds."""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

from fusewright.frontend.jit.structure import Plain, TensorKind

# After this many new signatures of one family with none compiled, a first sighting is not recorded.
PATIENCE = 8
# Once there are more signatures than the cache holds, a repeat may be chance. It counts if it comes within
# this many calls (at once, where repeats are rare), or if the signature keeps coming back.
BURST = 3
REGULAR = 16


@dataclass
class Family:
    """Signatures that differ only in sizes and numbers. A decode step and a prefill are of different families."""

    novelties: int = 0
    forgiven: bool = False
    has_just_set_up: bool = False
    is_unstable: bool = False
    # Outlines of recordings, with their numbers; and without, of those that a second recording has confirmed.
    recorded: set[int] = field(default_factory=set)
    confirmed: set[int] = field(default_factory=set)


@dataclass
class Sighting:
    family: Family
    count: int = 0
    last: int = 0
    is_promising: bool = False
    is_new: bool = True


class Policy:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sightings: OrderedDict[int, Sighting] = OrderedDict()
        self._families: OrderedDict[int, Family] = OrderedDict()
        self._clock = self._novelties = 0
        self._has_overflowed = False

    def see(self, key: tuple[Any, ...]) -> Sighting:
        """Count a call that did not run compiled."""
        self._clock += 1
        code = hash(key)
        sighting = self._sightings.pop(code, None)
        if sighting is None:
            family = self.family(key)
            sighting = Sighting(family, count=family.has_just_set_up)
            sighting.is_promising = family.novelties < PATIENCE and self._novelties < 4 * PATIENCE
            family.has_just_set_up = False
            family.novelties += 1
            self._novelties += 1
        else:
            sighting.is_new = False
            is_burst = self._clock - sighting.last <= (1 if self.repeats_rarely(sighting.family) else BURST)
            sighting.is_promising = is_burst or sighting.count >= REGULAR or not self._has_overflowed
        sighting.count += 1
        sighting.last = self._clock
        self._sightings[code] = sighting
        if len(self._sightings) > self._capacity:
            self._sightings.popitem(last=False)
            self._has_overflowed = True
        return sighting

    def rename(self, sighting: Sighting, key: tuple[Any, ...]) -> None:
        self._sightings[hash(key)] = sighting

    def reward(self, family: Family) -> None:
        family.novelties = self._novelties = 0

    def repeats_rarely(self, family: Family) -> bool:
        limit = max(2 * PATIENCE, self._capacity // 3)
        return family.novelties > limit or self._novelties > 3 * limit

    def family(self, key: tuple[Any, ...]) -> Family:
        modes, tokens, _ = key
        code = hash((modes, *map(_without_numbers, tokens)))
        family = self._families[code] = self._families.pop(code, Family())
        if len(self._families) > self._capacity:
            self._families.popitem(last=False)
        return family


def _without_numbers(token: Any) -> Any:
    if type(token) is TensorKind:
        return token.dtype, token.device, token.flags, tuple(size == 1 for size in token.sizes[1:])
    return token.kind if type(token) is Plain and token.kind in (int, float) else token
