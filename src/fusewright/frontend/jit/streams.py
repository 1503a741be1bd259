"""State that C keeps: random generators. Two recordings may well agree on `random.random() < 0.1`."""

import pickle
import random
import sys
from typing import Any

import torch

from fusewright.frontend.jit.obstacle import Obstacle, Remedy
from fusewright.frontend.jit.opaque import is_generator


def torch_generators(objects: list[Any]) -> list[torch.Generator]:
    found = [torch.default_generator, *(value for value in objects if isinstance(value, torch.Generator))]
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        found += torch.cuda.default_generators
    return found


class Streams:
    """A context that notes whether the global streams, or those among `objects`, move while it is open.

    With `closely` it follows this thread's calls, which is slow, but does not mistake another thread's `random()`.
    """

    def __init__(self, objects: list[Any], closely: bool) -> None:
        self.moved: Obstacle | None = None
        self._objects = objects
        self._closely = closely and sys.getprofile() is None
        self._has_drawn = False

    def __enter__(self) -> None:
        self._seed, self._before = torch.initial_seed(), self._positions()
        if self._closely:
            sys.setprofile(self._follow)

    def __exit__(self, *error: Any) -> None:
        if self._closely:
            sys.setprofile(None)
        if self._seed != torch.initial_seed():
            self.moved = Obstacle("it sets the state of a random generator", Remedy.SEED)
        elif self._has_drawn or self._before != self._positions():
            self.moved = Obstacle("it draws from a random generator of Python's or NumPy's", Remedy.UNSTABLE)

    def _follow(self, frame: Any, event: str, callee: Any) -> None:
        if event == "c_call" and isinstance(getattr(callee, "__self__", None), random.Random):
            self._has_drawn = True

    def _positions(self) -> list[Any]:
        positions: list[Any] = [] if self._closely else [random.getstate()]
        if numpy_random := sys.modules.get("numpy.random"):
            _, key, *rest = numpy_random.get_state()
            positions.append((key.tobytes(), rest))
        for value in self._objects:
            if isinstance(value, random.Random) and is_generator(value):
                positions.append(value.getstate())
            elif is_generator(value):
                positions.append(pickle.dumps(value))
        return positions
