"""The rules that every graph keeps from lowering to fusion."""

import torch

from fusewright.ir.attention import ATTENTIONS
from fusewright.ir.graph import Graph, Node
from fusewright.ir.primitives import COMPARISONS, ELEMENTWISE, REDUCTIONS, SCANS, compute_type

_OTHERS = {"input", "constant", "empty", "full", "iota", "concat", "gather", "scatter", "matmul", *ATTENTIONS}
_CALLS = {"either", "call", "result", "written"}


class InvalidGraph(AssertionError):
    """A bug in the compiler."""


def verify(graph: Graph) -> None:
    defined: set[Node] = set()
    overwritten: set[Node] = set()
    for node in graph.nodes:
        if any(arg.node not in defined for arg in node.args):
            problem: str | None = "reads a node that does not come before it"
        elif any(arg.node in overwritten for arg in node.args):
            problem = "reads a version that has been overwritten"
        else:
            problem = _problem(node)
        if problem:
            raise InvalidGraph(f"{node} ({node.source}) {problem}; its operands are {node.args}")
        defined.add(node)
        if node.base:
            overwritten.add(node.base)
    if any(view.node not in defined or view.node in overwritten for view in graph.returned):
        raise InvalidGraph("the graph returns a missing or overwritten node")


def _problem(node: Node) -> str | None:
    op, args = node.op, node.args
    if op in _CALLS:
        return None
    if any(arg.node.device != node.device for arg in args):
        return "has an operand on another device"
    if op in ELEMENTWISE:
        data = args[1:] if op == "where" else args
        if len(args) != ELEMENTWISE[op].arity:
            return "has the wrong number of operands"
        if any(arg.sizes != node.layout.sizes for arg in args):
            return "has an operand of other sizes"
        if any(arg.dtype != data[0].dtype for arg in data) or data[0].dtype not in ELEMENTWISE[op].dtypes:
            return "has an operand of the wrong dtype"
        if op == "where" and args[0].dtype != torch.bool:
            return "has a condition that is not bool"
        if op != "cast" and node.dtype != (torch.bool if op in COMPARISONS else data[0].dtype):
            return "has the wrong dtype"
    elif op in REDUCTIONS or op in SCANS or op == "matmul":
        kept = tuple(1 if dim in node.dims and op not in SCANS else size for dim, size in enumerate(args[0].sizes))
        if kept != node.layout.sizes or any(arg.sizes != args[0].sizes for arg in args):
            return "has sizes that do not follow from its operands'"
        if node.dtype != compute_type(args[-1].dtype) or node.dtype.itemsize < 4:
            return "accumulates in a narrow or foreign dtype"
    elif op in ("gather", "scatter"):
        indices, dims = args[1 if op == "gather" else 2 :], node.indexing.dims
        if any(arg.sizes != args[0].sizes for arg in args):
            return "has operands of different sizes"
        if len(indices) != len(dims) or any(index.dtype != torch.int64 for index in indices):
            return "needs one int64 index for each indexed dimension"
    elif op == "concat":
        if any(arg.dtype != node.dtype for arg in args):
            return "has a piece of another dtype"
    elif op not in _OTHERS:
        return "is not a primitive"
    return None
