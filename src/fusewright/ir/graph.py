"""The graph: nodes that each make one version of a buffer, and values that view them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from fusewright.ir.attention import Attending
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexing
from fusewright.ir.sizes import Expr, Shape, Size

# What a node knows besides its operands. `primitives.py` says which op has which, and `Node` has a property for each.
Attribute: TypeAlias = "bool | int | float | str | Expr | tuple[int, ...] | Indexing | Attending | Fallback | None"
_Kind = TypeVar("_Kind")


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One op of `primitives.py`. Its layout is the one its buffer has if it is stored, and the one views refer to."""

    op: str
    args: tuple[View, ...]
    attr: Attribute
    dtype: torch.dtype
    layout: Layout
    device: torch.device
    source: str | None = None  # the user's file and line, which a node gets when it joins a graph
    # Planning sets this on a `matmul` that must read its operands from memory unless they are quantized, and whose
    # kernel may have no other fold than its partner.
    isolated: bool = False
    # A `matmul` of the same rows whose result meets this one's, as a gate's meets an up's. It is the node itself if the
    # two halves of its columns meet.
    partner: Node | None = None

    @property
    def in_graph(self) -> bool:
        """False while a rule or a pass is still building on the node."""
        return self.source is not None

    def _attr(self, kind: type[_Kind]) -> _Kind:
        assert isinstance(self.attr, kind), f"{self} has no {kind.__name__}"
        return self.attr

    @property
    def position(self) -> int:
        """Which input, which constant, or which of its call's results the node is."""
        return self._attr(int)

    @property
    def number(self) -> bool | int | float | Expr:
        """What a `full` is filled with."""
        assert self.op == "full" and isinstance(self.attr, int | float | Expr)
        return self.attr

    @property
    def dims(self) -> tuple[int, ...]:
        """The dimensions that the node folds or scans."""
        return self._attr(tuple)

    @property
    def dim(self) -> int:
        """The dimension along which a `concat` joins its pieces."""
        return self._attr(int)

    @property
    def indexing(self) -> Indexing:
        return self._attr(Indexing)

    @property
    def attending(self) -> Attending:
        return self._attr(Attending)

    @property
    def fallback(self) -> Fallback:
        return self._attr(Fallback)

    @property
    def base(self) -> Node | None:
        """The version that this one overwrites. Nothing reads that version afterwards."""
        return self.args[0].node if self.op in ("scatter", "written") else None

    @property
    def nbytes(self) -> Size:
        return self.layout.span * self.dtype.itemsize

    @property
    def whole(self) -> View:
        return View(self, self.layout, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{self.layout}>"


class View(NamedTuple):
    """A tensor: a version of a buffer, and a layout in units of `dtype`, which need not be the node's."""

    node: Node
    layout: Layout
    dtype: torch.dtype

    @property
    def sizes(self) -> Shape:
        return self.layout.sizes


class Operand(NamedTuple):
    """Stands for the tensor `args[position]` among the arguments of a call, or in the outputs of a graph."""

    position: int
    conj: bool = False
    neg: bool = False
    item: bool = False  # whether the tensor's one element is meant, as a Python number


class Promise(NamedTuple):
    """What one result of a call will be. A symbol that first appears here takes its value from the real result."""

    layout: Layout | None  # None for a Python number
    dtype: torch.dtype | None = None
    device: torch.device | None = None
    number: Expr | None = None
    aliased: bool = False  # a view of an operand or of an earlier result
    exact: bool = True  # whether a result in another layout is an error; if not, it is copied
    conj: bool = False


@dataclass(frozen=True, eq=False)
class Fallback:
    """An op left to PyTorch. Its arguments hold an Operand for each tensor, and may hold sizes."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: tuple[Promise | None, ...]
    reason: str
    effectful: bool  # kept, and kept in order, even if nothing uses it
    binds: tuple[Expr, ...] = ()


@dataclass
class Graph:
    """Nodes in an order in which they can run."""

    nodes: list[Node]
    # One for each argument: an input node, a symbolic size, or None for an argument that is not used.
    inputs: list[Node | Size | None]
    # Tensors that the caller gets. Two of them share a node only if they share storage in eager.
    returned: list[View]
    # One for each result: an Operand into `returned`, a size, or a Python constant.
    outputs: list[Any]
    constants: list[torch.Tensor] = field(default_factory=list)

    def append(self, root: Node, source: str | None) -> Node:
        """Add `root`, after whatever it needs that is not in a graph yet."""
        pending = [root]
        while pending:
            node = pending[-1]
            if not node.in_graph and (missing := [arg.node for arg in node.args if not arg.node.in_graph]):
                pending += reversed(missing)
            elif not pending.pop().in_graph:
                node.source = source or ""
                self.nodes.append(node)
        return root

    def memories(self) -> dict[Node, Node]:
        """For each node, the first version of its buffer."""
        first: dict[Node, Node] = {}
        for node in self.nodes:
            first[node] = first[node.base] if node.base else node
        return first

    def readers(self) -> dict[Node, list[Node]]:
        found: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for producer in dict.fromkeys(arg.node for arg in node.args):
                found[producer].append(node)
        return found


def new_nodes(roots: Iterable[Node]) -> list[Node]:
    """Those of the roots, and of all that they need, that are not in a graph yet."""
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        if not (node := pending.pop()).in_graph and node not in found:
            found[node] = None
            pending += [arg.node for arg in node.args]
    return list(found)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuild plain lists, tuples and dicts with `function` applied to everything else."""
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(function, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if type(tree) in (list, tuple, dict):
        for item in tree.values() if type(tree) is dict else tree:
            yield from leaves(item)
    else:
        yield tree
