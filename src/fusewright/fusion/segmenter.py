"""Cuts a graph into segments, in one sweep from its results back to its inputs.

When a node's turn comes, every use of it is known, with its segment and its index. The node is then computed in
those places; or it is stored, by the first segment that uses it, by one that reads the same data, or by a new one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch

from fusewright.fusion.costs import CHEAP_INSTRUCTIONS, INLINABLE, estimate
from fusewright.fusion.epilogues import are_partners, why_no_epilogue
from fusewright.fusion.indexing import ZERO, Point, address, axes_in, covers, leaves_of, locate
from fusewright.fusion.notes import RETURNED, why_loaded
from fusewright.fusion.scheduler import Limits
from fusewright.fusion.segment import Member, Place, Segment, Use, domain, is_fold
from fusewright.ir.attention import ATTENTIONS, WIDTH
from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import ELEMENTWISE, REDUCTIONS
from fusewright.ir.product import Product, windows_of
from fusewright.ir.sizes import Size, hint, product, provably_le
from fusewright.lower.origins import operands_of
from fusewright.passes.updates import is_update, names_each_element_once

# Compile time and register use grow faster than a kernel does.
MAX_MEMBERS = 192
MAX_STORES = 12
# A node is computed in this many places at most. RoPE needs three; a chain of stencils would need ever more.
MAX_PLACES = 4
# A costly node that is broadcast this widely, over a kernel long enough to hide another launch, is stored first.
WIDE_BROADCAST, LONG_KERNEL = 8, 1 << 20
MAX_PROLOGUE_INSTRUCTIONS, FREE_INSTRUCTIONS = 40, 4
# How many nodes to look through for an operand that another segment reads too.
SIBLING_SEARCH = 8
_PRODUCT_AGAIN = "it comes from a product, which would be computed more than once"
_NO_EPILOGUE = "what reads it cannot be the attention's epilogue"


def segment(graph: Graph, limits: Callable[[torch.device], Limits], reasons: dict[Node, str]) -> list[Segment]:
    """The segments, in the order in which they run. `reasons` is filled with why each node is stored."""
    barred: set[Node] = set()
    while True:
        segmenter = _Segmenter(graph, limits, dict(reasons), barred)
        segments = segmenter.run()
        stored = ((member, home) for home in segments for member in home.members if member.stored)
        if not (failed := {x.node for x, home in stored if x.node in segmenter.hopeful and not _visits_once(x, home)}):
            reasons.update(segmenter.reasons)
            return segments
        barred = segmenter.returned if barred else failed  # so there are three sweeps at most


def _visits_once(member: Member, home: Segment) -> bool:
    return any(covers(member.point, member.node.layout.sizes, axes) for axes in (leaves_of(home.axes), home.outer))


class _Segmenter:
    def __init__(
        self, graph: Graph, limits: Callable[[torch.device], Limits], reasons: dict[Node, str], barred: set[Node]
    ) -> None:
        self.graph, self.limits, self.reasons, self.why = graph, limits, reasons, ""
        self.costs = estimate(graph)
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.returned = {view.node for view in graph.returned}
        # Results such as a norm's statistics. They are stored once a row, in the hope that their fold joins in.
        self.hopeful = {x for x in self.returned - barred if x.op in ELEMENTWISE and self.costs[x].after_fold}
        self.uses: defaultdict[Node, list[Use]] = defaultdict(list)
        self.segments: dict[Node, Segment] = {}  # by root
        # For a version that is overwritten: where, and by which scatter if it is one.
        self.overwrites: dict[Node, tuple[Segment, Member | None]] = {}
        # For a scatter: the next one into its buffer, if the two run at the same point.
        self.twins: dict[Member, Member] = {}
        # The results of one attention are placed together, when the turn of the first has come.
        self.attentions: dict[object, Node] = {_attention_of(x): x for x in reversed(graph.nodes) if x.op in ATTENTIONS}
        self.attention_uses: defaultdict[object, dict[Node, list[Use]]] = defaultdict(dict)
        self.prologues: dict[tuple[Node, int], bool] = {}

    def run(self) -> list[Segment]:
        for node in reversed(self.graph.nodes):
            uses = self.uses.pop(node, [])
            if node.op == "written":
                self.overwrites[node.args[0].node] = (self.segment_at(node.args[1].node), None)
            elif node.op in ATTENTIONS:
                self.attend(node, uses)
            elif node.op == "call":
                for arg in node.args:
                    self.uses[arg.node].append(Use(self.segment_at(node), arg, None))
                self.segment_at(node)
            elif node.op in INLINABLE or is_fold(node):
                self.decide(node, uses)
            elif node.op == "scatter" and not self.join_twin(node, uses):
                self.store(node, uses, {})
        return sorted(self.segments.values(), key=lambda found: found.position)

    def segment_at(self, root: Node) -> Segment:
        if root not in self.segments:
            self.segments[root] = Segment(root, self.positions[root])
        return self.segments[root]

    def attend(self, node: Node, uses: list[Use]) -> None:
        results = self.attention_uses[_attention_of(node)]
        results[node] = uses
        if self.attentions[_attention_of(node)] is not node:
            return
        widest = min(results, key=lambda result: ATTENTIONS.index(result.op))
        inlined = self.epilogue_places(widest, results)
        if inlined:
            home, point, *_ = next(iter(inlined[widest]))
        else:
            home = self.segments[widest] = Segment(widest, self.positions[node])
            point = home.root_point()
        home.attention_dims = home.dims_for_attention(point)
        for axis in home.outer:
            axis.may_split = False
        for result in results:
            place = Place(home, point if result.op == widest.op else _without(point, (WIDTH,)))
            (member,) = self.compute_at(result, inlined.get(result) or {place: []})
            if result not in inlined:
                member.stored = True
                self.reasons.setdefault(result, RETURNED if result in self.returned else _NO_EPILOGUE)

    def epilogue_places(self, widest: Node, results: dict[Node, list[Use]]) -> dict[Node, dict[Place, list[Use]]]:
        """Where an attention's only reader reads each result that no other kernel does, if it can be the epilogue."""
        readers = {use.segment for use in results[widest]}
        if len(readers) != 1 or (home := readers.pop()).folded or widest in self.returned:
            return {}
        found = {}
        for result, uses in results.items():
            if result in self.returned or any(use.segment is not home for use in uses):
                if any(use.segment.position <= home.position for use in uses):
                    return {}
                continue  # the kernel stores it for later ones
            found[result], loaded = self.places(result, uses)
            if loaded or len(found[result]) != 1:
                return {}
        places = {result: place for result, (place,) in found.items()}
        point = places[widest].point
        if home.dims_for_attention(point) is None or not covers(point, widest.layout.sizes, home.outer):
            return {}
        for result, place in places.items():
            own, wanted = ([x.current() for x in at[:WIDTH]] for at in (place.point, point))
            if place.mask or own != wanted or not self.fits(result, place):
                return {}
        return found

    def join_twin(self, node: Node, uses: list[Use]) -> bool:
        """Writes to two like parts of a buffer share a kernel, so that each may read the other, as a rotation does."""
        home, later = self.overwrites.get(node, (None, None))
        if (
            home is None
            or later is None
            or later in self.twins
            or len(uses) > 1
            or node.indexing.dims
            or later.node.indexing.dims
        ):
            return False
        own, other, place = node.args[0], later.node.args[0], Place(home, later.point)
        alike = own.dtype == other.dtype and not node.indexing.fold and _side_by_side(own.layout, other.layout)
        if not (alike and self.can_store(node, place) and self.fits(node, place)):
            return False
        (member,) = self.compute_at(node, {place: []})
        member.stored, self.twins[member], self.overwrites[own.node] = True, later, (home, member)
        home.stores += 1
        return True

    def decide(self, node: Node, uses: list[Use]) -> None:
        places, loaded = self.places(node, uses)
        if node.op in ("full", "iota"):  # free anywhere
            self.compute_at(node, places)
            uses, places = loaded, {}
            if not loaded and node not in self.returned:
                return
        if loaded or node in self.returned or not (self.worth_inlining(node, places) and self.admits(node, places)):
            why = RETURNED if node in self.returned else why_loaded(loaded[0]) if loaded else self.why
            self.reasons.setdefault(node, why)
            self.store(node, uses, places)
        else:
            self.compute_at(node, places)

    def no(self, why: str) -> bool:
        """Refuse, with the reason that `explain` shows if the node is then stored."""
        self.why = why
        return False

    def places(self, node: Node, uses: list[Use]) -> tuple[dict[Place, list[Use]], list[Use]]:
        """Where each use would have the node computed, and the uses that need it in memory."""
        located, loaded = [], []
        for use in uses:
            point = None
            if use.point is not None and use.view.dtype == node.dtype:
                everywhere = node.op == "full"
                point = () if everywhere else locate(use.view.layout, node.layout, use.point)
            if point is None:
                loaded.append(use)
            else:
                located.append((use, point))
        places: dict[Place, list[Use]] = {}
        merged: dict[tuple[object, ...], Place] = {}
        for use, point in located:
            if len(located) > 1:  # locating a later use may have split an axis
                point = tuple([index.current() for index in point])
            # Any element of the node is safe to compute, so a mask matters only if it keeps the point inside.
            inside = not use.mask or all(map(lambda i, size: i.lies_within(size), point, node.layout.sizes))
            mask = () if inside else tuple((index.current(), bound) for index, bound in use.mask)
            place = merged.setdefault((use.segment, point, mask), Place(use.segment, point, mask, use.prologue))
            places.setdefault(place, []).append(use)
        return places, loaded

    def worth_inlining(self, node: Node, places: dict[Place, list[Use]]) -> bool:
        cost, elements = self.costs[node], hint(node.layout.numel)
        if cost.after_isolated:
            shares = [_distinct(place) for place in places]
            in_halves = [2 * share for share in shares] == [elements] * 2 and are_partners(node, cost, *places)
            return shares == [elements] or in_halves or self.no(_PRODUCT_AGAIN)
        if cost.after_product:
            return sum(_distinct(place) for place in places) <= elements or self.no(_PRODUCT_AGAIN)
        if cost.after_logsumexp and any(place.prologue for place in places):
            return self.no("it belongs in the epilogue of an attention")
        if cost.cheap and cost.instructions <= 1 and len(places) <= 8 * MAX_PLACES:
            return True
        if cost.cheap and not cost.reads and all(place.prologue for place in places):
            return True  # the shifts that unpack the weights of every layer
        if len(places) > MAX_PLACES:
            return self.no("it would be computed in too many places")
        if all(place.prologue for place in places):
            return cost.instructions <= MAX_PROLOGUE_INSTRUCTIONS or self.no("it costs too much inside a product")
        widely = any(x.segment.points >= WIDE_BROADCAST * elements and not x.segment.has_product for x in places)
        if widely and cost.product_elements == elements and cost.instructions > FREE_INSTRUCTIONS:
            return self.no("it is broadcast widely, and costs nothing in the epilogue of a product")
        if cost.cheap:
            return True
        home = next(iter(places)).segment
        if any(place.segment is not home for place in places):
            return self.no("several kernels read it, and computing it again costs more")
        repeated = home.points >= max(LONG_KERNEL, WIDE_BROADCAST * elements) and not home.has_product
        cheap = cost.instructions <= CHEAP_INSTRUCTIONS or cost.after_fold or cost.after_logsumexp
        return not repeated or cheap or self.no("it is costly, and broadcast widely")

    def admits(self, node: Node, places: dict[Place, list[Use]]) -> bool:
        if is_fold(node) and node.op != "matmul" and len({place.segment for place in places}) < len(places):
            # The first might change which axes the second can have.
            return self.no("it is a reduction that one kernel reads in several ways")
        return all(self.fits(node, place) for place in places)

    def fits(self, node: Node, place: Place) -> bool:
        home, cost = place.segment, self.costs.get(node)
        if len(home.members) >= MAX_MEMBERS:
            return self.no("the kernel that reads it is full")
        if place.prologue and not self.takes_prologue(home, node, *place.prologue):
            return self.no("the product that reads it takes its operand from memory")
        if cost and cost.after_product and (why := why_no_epilogue(node, cost, place)):
            return self.no(why)
        if is_fold(node) and home.inner_axes_for(node, place) is None:
            return self.no("it is reduced over other axes than the kernel that reads it has")
        operands = node.args[1:] if node.op == "scatter" else node.args
        in_time = all(self.reads_in_time(node, arg, place) for arg in operands if arg.node in self.overwrites)
        return in_time or self.no("its operand is overwritten before it is read")

    def takes_prologue(self, home: Segment, node: Node, product: Node, side: int) -> bool:
        if windows := windows_of(product.args[side].node):
            return node in windows[:-1]
        if (product, side) not in self.prologues:
            is_open = not home.isolated or Product.of(product).side(side).code_bits is not None
            self.prologues[product, side] = is_open and self.limits(product.device).takes_prologue(product, side)
        return self.prologues[product, side]

    def reads_in_time(self, node: Node, arg: View, place: Place) -> bool:
        """Whether a version that is overwritten later is still there when `node` reads it at `place`."""
        home, (writer, scatter) = place.segment, self.overwrites[arg.node]
        if home is not writer or scatter is None:
            return home.position < writer.position
        # In the writer's own kernel, only the point that overwrites an element may read it.
        target = scatter.node.args[0]
        is_direct = node.op in ELEMENTWISE and len(scatter.operands) == 2
        if not (is_direct or _gathers_what_it_writes(node, arg, scatter.node)) or arg.dtype != target.dtype:
            return False
        if not covers(scatter.point, target.sizes, leaves_of(home.axes)):
            return False
        parts = (target, self.twins.get(scatter, scatter).node.args[0])
        same = address(arg.layout, place.point) in [address(part.layout, scatter.point) for part in parts]
        home.sealed |= same
        return same

    def compute_at(self, node: Node, places: dict[Place, list[Use]]) -> list[Member]:
        members = []
        for place, uses in places.items():
            members.append(member := place.segment.add(node, place))
            for use in uses:
                use.computed_by = member
            for use in member.operands:
                self.uses[use.view.node].append(use)
        return members

    def store(self, node: Node, uses: list[Use], places: dict[Place, list[Use]]) -> None:
        first = min((use.segment for use in uses), key=lambda user: user.position, default=None)
        there = {place: served for place, served in places.items() if place.segment is first}
        all_placed = sum(map(len, there.values())) == sum(use.segment is first for use in uses)
        writer = next((place for place in there if self.can_store(node, place)), None)
        if not (writer and all_placed and len(there) <= MAX_PLACES and self.admits(node, there)) or (
            len(there) > 1 and self.costs[node].after_product
        ):
            deadline = first.position if first else len(self.positions)
            writer = next(
                (
                    place
                    for place in self.siblings(node)
                    if place.segment.position < deadline and self.can_store(node, place) and self.fits(node, place)
                ),
                None,
            )
            if writer is None:
                home = self.segment_at(node)
                writer = Place(home, home.root_point())
            there = {writer: []}
        member = self.compute_at(node, there)[list(there).index(writer)]
        member.stored = True
        writer.segment.stores += 1
        if node.op == "scatter":
            self.overwrites[node.args[0].node] = (writer.segment, member)

    def can_store(self, node: Node, place: Place) -> bool:
        home, sizes = place.segment, domain(node).sizes
        if place.mask or place.prologue or home.stores >= MAX_STORES:
            return False
        is_long = node.op in ELEMENTWISE and home.outer and not home.folded and hint(node.layout.numel) >= LONG_KERNEL
        if is_long and not place.runs_along(node):
            return False  # its stores would be scattered, which costs more than reading it back
        if is_fold(node) or (node in self.hopeful and not home.folded):
            kept = axes_in(place.point)
            return covers(place.point, sizes, home.outer if home.folded else list(kept))
        return covers(place.point, sizes, leaves_of(home.axes)) or covers(place.point, sizes, home.outer)

    def siblings(self, node: Node) -> Iterator[Place]:
        """Places in later segments that read, element for element, something that `node` is made from."""
        if node.op == "scatter" and node.indexing.dims and not is_update(node):
            return
        if node.op in ("concat", "gather", "matmul"):
            return
        if node.op == "cast" and node.layout.order != node.args[0].layout.order:
            return  # in another kernel's order of axes, a transposing copy would scatter its stores
        pending = list(node.args[1:] if node.op == "scatter" else node.args)
        for arg in pending:
            if arg.layout.numel != arg.node.layout.numel or arg.node.op == "full":
                continue
            for use in self.uses.get(arg.node, [])[-MAX_PLACES:]:
                point = None if use.mask or use.prologue else use.point
                if point is not None and not use.view.layout.same_elements(arg.layout):
                    # What is written back to a buffer, or folded in parts, is often read in another shape too.
                    both_fold = node.op in REDUCTIONS and use.segment.root.op in REDUCTIONS
                    is_written = "scatter" in (node.op, use.segment.root.op)
                    may_differ = (is_written or both_fold) and arg.layout.offset == 0
                    point = locate(use.view.layout, arg.layout, point) if may_differ else None
                if point is not None:
                    yield Place(use.segment, _without(point, node.dims) if is_fold(node) else point)
            if arg.node.op in ELEMENTWISE and len(pending) < SIBLING_SEARCH:
                if arg.layout == arg.node.layout:
                    pending += arg.node.args
                elif is_fold(node):  # the first fold of a split reduction regroups its operand
                    pending += operands_of(arg) or ()


def _attention_of(result: Node) -> object:
    return result.args, result.attr


def _gathers_what_it_writes(node: Node, source: View, scatter: Node) -> bool:
    if node.op != "gather" or source is not node.args[0] or not names_each_element_once(scatter):
        return False
    return (
        source == scatter.args[0] and node.args[1:] == scatter.args[2:] and node.indexing.dims == scatter.indexing.dims
    )


def _side_by_side(a: Layout, b: Layout) -> bool:
    """Whether `b` is `a` moved on, such that provably no element is in both."""
    both = Layout((2, *a.sizes), (b.offset - a.offset, *a.strides))
    reach: Size = 0
    for size, stride in sorted(zip(*both[:2], strict=True), key=lambda dim: hint(dim[1])):
        if size != 1 and not provably_le(reach + 1, stride):
            return False
        reach += (size - 1) * stride
    return a[:2] == b[:2]


def _without(point: Point, dims: tuple[int, ...]) -> Point:
    return tuple(ZERO if dim in dims else index for dim, index in enumerate(point))


def _distinct(place: Place) -> int:
    """How many elements of a node are computed at a place."""
    return hint(product(axis.extent for axis in axes_in(place.point)))
