"""All that is known of a call before it runs."""

from dataclasses import dataclass
from typing import Any

import torch

from fusewright.frontend.jit.modes import Modes
from fusewright.frontend.jit.structure import Walk
from fusewright.frontend.jit.variables import Variable
from fusewright.frontend.jit.watch import Snapshot, Watch

# The third root has the values of the places that the function carries from call to call, such as a module's counter.
ARGUMENT_ROOTS = ("args", "kwargs", "carried")


@dataclass
class Watched:
    """A watch as a call found it."""

    watch: Watch
    snapshot: Snapshot
    tensors: list[Any]

    @staticmethod
    def now(watch: Watch) -> "Watched":
        return Watched(watch, *watch.refresh())


@dataclass
class Situation:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    arguments: Walk
    carried: list[Variable]
    watched: list[Watched]

    @property
    def key(self) -> tuple[Any, ...]:
        return self.modes, tuple(self.arguments.tokens), tuple(each.snapshot.state for each in self.watched)

    def named_tensors(self, beyond: Watched | None = None) -> dict[str, torch.Tensor]:
        """By their names in the source of a hot path."""
        named = {f"v{self.arguments.positions[id(tensor)]}": tensor for tensor in self.arguments.tensors}
        for number, each in enumerate([*self.watched, *filter(None, [beyond])]):
            named.update((f"s{number}[{index}]", tensor) for index, tensor in enumerate(each.tensors))
        return named
