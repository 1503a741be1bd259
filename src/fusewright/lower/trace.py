"""What a door hands to the compiler: ATen calls on numbered storages.

View ops are absent. Each tensor is described as it was at the moment of the call, which says all that they did.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from fusewright.ir.graph import leaves, map_leaves
from fusewright.ir.layout import Layout
from fusewright.ir.sizes import Expr, Size, substitute, symbols_of


class TensorRef(NamedTuple):
    """The offset counts from the first element of the tensor with which the storage first appeared."""

    storage: int
    layout: Layout
    dtype: torch.dtype
    device: torch.device
    conj: bool = False
    neg: bool = False


def tensor_refs(tree: Any) -> list[TensorRef]:
    return [leaf for leaf in leaves(tree) if type(leaf) is TensorRef]


class Formula(NamedTuple):
    """A Python float that is known only at run time, as `function(*args)`.

    `function` is an elementwise primitive of formulas, sizes and numbers; or `item`, which names the result of an
    earlier `Tensor.item()`.
    """

    function: str
    args: tuple[Any, ...]


class Call(NamedTuple):
    """Arguments are plain containers of TensorRefs, sizes, formulas and constants. Results are flattened."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Any, ...]
    source: str


@dataclass
class Trace:
    # One for each argument. A tensor has a storage to itself, and None stands for an argument that is not used.
    inputs: list[TensorRef | Size | None] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    # Storages whose values are fixed, such as that of `torch.tensor([1, 2])`. No call writes to them.
    constants: dict[int, torch.Tensor] = field(default_factory=dict)
    # The storages of inputs that tend to stay at one address, like weights. This only guides graph replay.
    static: set[int] = field(default_factory=set)
    # The storages of results that began off their device's alignment.
    misaligned: set[int] = field(default_factory=set)
    # The storages of inputs whose tensor objects the caller gives up. The program empties each after its last use.
    released: set[int] = field(default_factory=set)
    # Those among them whose memory the caller gives up too. The program may store other values there.
    donated: set[int] = field(default_factory=set)

    @property
    def symbols(self) -> list[Expr]:
        """The symbols whose values the inputs give, in the order of their names."""
        described = [(*x.layout.sizes, *x.layout.strides) if isinstance(x, TensorRef) else (x,) for x in self.inputs]
        return sorted(symbols_of(leaves(described)), key=str)

    def with_sizes(self, values: Mapping[Expr, Size]) -> "Trace":
        """A copy with other sizes in place of some symbols."""
        if not (changed := {old: new for old, new in values.items() if new is not old}):
            return self
        size = cache(lambda old: substitute(old, changed))
        layout = cache(lambda old: Layout(*map_leaves(size, tuple(old))))

        def leaf(item: Any) -> Any:
            if type(item) is TensorRef:
                return item._replace(layout=layout(item.layout))
            if type(item) is Formula:
                return item._replace(args=map_leaves(leaf, item.args))
            return size(item) if isinstance(item, Expr) else item

        calls = [Call._make(map_leaves(leaf, tuple(call))) for call in self.calls]
        return replace(self, inputs=map_leaves(leaf, self.inputs), calls=calls, outputs=map_leaves(leaf, self.outputs))
