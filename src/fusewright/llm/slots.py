"""Writes each request's state back to its slot."""

import torch
from torch import Tensor

from fusewright.ir.build import Value
from fusewright.ir.graph import Node
from fusewright.lower.registry import mutates
from fusewright.lower.rules.indexing import select_by_indices

_library = torch.library.Library("fusewright", "FRAGMENT")
_library.define("write_slots(Tensor(a!) stored, Tensor slots, Tensor states) -> ()")
# `stored[slots] = states`, with the promise that nobody uses the results of rows that share a slot. One row's state may
# then be written before another's is read, so a single kernel can update them all in place.
write_slots = torch.ops.fusewright.write_slots.default


def _eager(stored: Tensor, slots: Tensor, states: Tensor) -> None:
    stored[slots] = states


_library.impl("write_slots", _eager, "CompositeExplicitAutograd")


@mutates(write_slots, scatters=True)
def _rule(stored: Value, slots: Value, states: Value) -> list[Node]:
    written = select_by_indices(stored, [slots]).write(states)
    written.attr = written.indexing._replace(distinct=True)
    return [written]
