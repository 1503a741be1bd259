"""What it would cost to compute a node again where it is used, judged before any cut is made."""

from typing import NamedTuple

from fusewright.fusion.segment import is_fold
from fusewright.ir.attention import ATTENTIONS
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.primitives import ELEMENTWISE
from fusewright.ir.product import windows_of
from fusewright.ir.sizes import hint, product

INLINABLE = {*ELEMENTWISE, "full", "iota", "concat", "gather"}
# A subtraction and an exponential, as in a softmax, still hide behind a memory access.
CHEAP_INSTRUCTIONS = 12
# Computing again may read a little more than loading the result would: a bias, a row's statistics.
CHEAP_READ_RATIO = 1.25
MAX_TRACKED_READS = 8


class Cost(NamedTuple):
    instructions: int
    reads: dict[Node, int]  # bytes
    cheap: bool
    after_product: bool  # a product's only use, which belongs in its epilogue
    after_fold: bool
    product_elements: int  # of a product that it is elementwise work on, whatever other uses that has; or else 0

    @property
    def after_isolated(self) -> bool:
        return self.after_product and any(node.isolated for node in self.reads)

    @property
    def after_logsumexp(self) -> bool:
        """Such work, as an attention sink's, belongs in the attention's epilogue."""
        return any(node.op == "logsumexp" for node in self.reads)


def estimate(graph: Graph) -> dict[Node, Cost]:
    readers = graph.readers()
    stored = {view.node for view in graph.returned}
    for node in graph.nodes:
        if node.op in ("call", *ATTENTIONS):
            stored.update(arg.node for arg in node.args)
        elif node.op in ("gather", "scatter"):
            stored.add(node.args[0].node)
        stored.update(windows_of(node)[-1:])
    costs: dict[Node, Cost] = {}
    for node in graph.nodes:
        if is_fold(node):
            is_product = node.op == "matmul"
            costs[node] = Cost(
                0, {node: hint(node.nbytes)}, False, is_product, True, is_product * hint(node.layout.numel)
            )
        elif node.op in INLINABLE:
            instructions = ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else 0
            reads: dict[Node, int] = {}
            after_product = after_fold = False
            for arg in dict.fromkeys(node.args):
                cost, alone = costs.get(arg.node), len(readers[arg.node]) == 1
                ends_an_epilogue = cost is not None and node.op == "concat" and cost.after_isolated
                if cost is None or arg.node in stored or ends_an_epilogue or not (alone or cost.cheap):
                    reads[arg.node] = (
                        _bytes_read(arg) if node.op != "gather" else hint(node.nbytes) * (arg is node.args[0])
                    )
                    after_fold |= is_fold(arg.node)
                    continue
                instructions += cost.instructions
                reads |= cost.reads
                after_fold |= cost.after_fold
                after_product |= cost.after_product and arg.layout.numel == arg.node.layout.numel
            if len(reads) > MAX_TRACKED_READS:
                reads = {node: sum(reads.values())}
            light = sum(reads.values()) <= CHEAP_READ_RATIO * hint(node.nbytes)
            cheap = light and instructions <= CHEAP_INSTRUCTIONS and not after_product
            beside = max((costs[arg.node].product_elements for arg in node.args if arg.node in costs), default=0)
            costs[node] = Cost(min(instructions, 1 << 20), reads, cheap, after_product, after_fold, beside)
    return costs


def _bytes_read(view: View) -> int:
    distinct = (size for size, stride in zip(view.sizes, view.layout.strides, strict=True) if stride != 0)
    return hint(product(distinct)) * view.dtype.itemsize
