"""Replaces each `either` of a graph by generated work or by its library call."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch

from fusewright.heuristics import GENERATED, LIBRARY, Candidate
from fusewright.ir.build import Value
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import LIBRARY_WORK
from fusewright.ir.product import Product
from fusewright.ir.sizes import symbols_of
from fusewright.passes.dead_code import drop_dead_code
from fusewright.plan import attention, products
from fusewright.plan.assumptions import CaseAssumptions, Refusal
from fusewright.plan.epilogues import Epilogues
from fusewright.plan.target import Setting, Target
from fusewright.plan.written_out import fuse_written_out

# For each isolated product, the candidate that was chosen. Its scheduler finds that in the kernel's `matmul` op.
Choices = Mapping[Node, Candidate]
# Picks a candidate, given the product's `either` and the nodes of its epilogue.
Chooser = Callable[[Node, Sequence[Node], Sequence[Candidate]], Candidate]


class Strategy(NamedTuple):
    """What planning may choose from."""

    templates: bool = True
    libraries: bool = True  # if false, all that a template can do is generated
    chooser: Chooser | None = None  # with none, a heuristic's first candidate is taken


def choose(
    graph: Graph, targets: Callable[[torch.device], Target], sizes: CaseAssumptions, strategy: Strategy
) -> Choices:
    if not any(node.op == "either" for node in graph.nodes):
        return {}
    drop_dead_code(graph)  # a product that is never computed must not make a case of its own
    if strategy.templates:
        fuse_written_out(graph, lambda attention: not targets(attention.device).attends(attention, sizes))
    return _resolve(graph, _Planner(graph, targets, sizes, strategy).decide)


def force(graph: Graph, candidate: Candidate) -> Choices:
    return _resolve(graph, lambda either, work: Refusal("it is being timed") if candidate == LIBRARY else candidate)


def _works(graph: Graph) -> dict[Node, Node]:
    """For each `either`, the product or attention that it stands for."""
    works = {}
    for node in graph.nodes:
        if node.op in LIBRARY_WORK:
            work = node
        elif node.op == "either":
            works[node] = work
    return works


def _resolve(graph: Graph, decide: Callable[[Node, Node], Candidate | Refusal]) -> Choices:
    answers = {either: (work, decide(either, work)) for either, work in _works(graph).items()}
    nodes, graph.nodes, choices, isolated = graph.nodes, [], {}, {}
    for node in nodes:
        if node in answers:
            work, answer = answers[node]
            if isinstance(answer, Refusal):
                graph.nodes.append(_call_the_library(node, answer.reason))
            else:
                own = node.args[0].node
                node.op, node.args, node.attr, node.layout = own.op, own.args, own.attr, own.layout
                if answer != GENERATED:
                    isolated[work] = node if work is own else work
                    isolated[work].isolated, choices[isolated[work]] = True, answer
        graph.nodes.append(node)
    for work, final in isolated.items():
        final.partner = work.partner and isolated[work.partner]
    drop_dead_code(graph)
    return choices


def _call_the_library(node: Node, reason: str) -> Node:
    """Turns an `either` into the result of the call that is returned."""
    fallback = replace(node.fallback, reason=reason)
    call = Node("call", node.args[1:], fallback, torch.bool, Layout((), ()), node.device, node.source)
    node.op, node.args, node.attr = "result", (call.whole,), 0
    return call


class _Planner:
    def __init__(
        self, graph: Graph, targets: Callable[[torch.device], Target], sizes: CaseAssumptions, strategy: Strategy
    ) -> None:
        self.targets, self.sizes, self.strategy = targets, sizes, strategy
        self.epilogues = Epilogues(graph)
        self.products = {either: work for either, work in _works(graph).items() if work.op == "matmul"}
        self.offer = cache(self._offer)  # layers repeat their products
        self.shared: dict[Node, Candidate] = {}  # the tiles of products that were planned together
        for a, b in self.epilogues.partners(self.products) if strategy.templates else ():
            if tiles := self._tiles_for([*dict.fromkeys((a, b))], Setting(activation=True, paired=True)):
                self.shared[a] = self.shared[b] = tiles
                self.products[a].partner, self.products[b].partner = self.products[b], self.products[a]
        for siblings in self._siblings() if strategy.templates and not strategy.chooser else ():
            if tiles := self._tiles_for(siblings, Setting(activation=False, siblings=True)):
                self.shared |= dict.fromkeys(siblings, tiles)

    def decide(self, either: Node, work: Node) -> Candidate | Refusal:
        if not self.strategy.templates:
            return Refusal("templates are turned off")
        if work.op == "attention":
            refusal = attention.refusal_for(work, self.targets(work.device), self.sizes, self.strategy.libraries)
            return refusal or GENERATED
        if either in self.shared:
            return self.shared[either]
        product = Product.of(work)
        epilogue, convolves = self.epilogues.after(either), either.fallback.op is torch.ops.aten.convolution.default
        offer = self.offer(product, Setting(bool(epilogue), convolution=convolves), work.device)
        if isinstance(offer, Refusal) and product.groups and either.fallback.op is torch.ops.aten.bmm.default:
            return GENERATED  # the library would need a copy of its matrix for each row
        if isinstance(offer, Refusal):
            return offer
        first, chooser = offer.candidates[0], self.strategy.chooser
        if (chosen := chooser(either, epilogue, offer.candidates) if chooser else first) != LIBRARY:
            return chosen
        return Refusal("the vendor's library was timed, and is faster") if self.strategy.libraries else first

    def _siblings(self) -> list[list[Node]]:
        """Products of the same rows and of fixed sizes, such as those that give queries, keys and values."""
        found: defaultdict[View, list[Node]] = defaultdict(list)
        for either, work in self.products.items():
            if either not in self.shared and len(work.layout.sizes) == 3 and not symbols_of(work.args[0].sizes):
                found[Value(*work.args[0]).squeeze([1])].append(either)
        return [siblings for siblings in found.values() if len(siblings) > 1]

    def _tiles_for(self, together: Sequence[Node], setting: Setting) -> Candidate | None:
        """They are asked about as one product with the columns of all. They are not timed."""
        own = [Product.of(self.products[either]) for either in together]
        if any(x.groups or x.is_quantized for x in own):
            return None
        *others, _, depth = own[0].extents
        product = own[0]._replace(extents=(*others, sum(x.extents[-2] for x in own), depth))
        offer = self.offer(product, setting, together[0].device)
        if isinstance(offer, Refusal) or offer.template != "tiled" or offer.candidates[0] == LIBRARY:
            return None
        return offer.candidates[0]

    def _offer(self, product: Product, setting: Setting, where: torch.device) -> products.Answer:
        def narrow(answer: products.Answer) -> products.Answer:
            if not (self.strategy.libraries or setting.convolution):  # other convolutions need the library anyway
                answer = products.without_library(product, answer)
            return answer if self.strategy.chooser else products.first_choice(answer)

        return products.offer_for(product, setting, self.targets(where), self.sizes, narrow)
