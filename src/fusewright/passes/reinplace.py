"""Write in place where a functional graph writes to a copy.

`x.index_put(...)`, and a mutating op after functionalisation, are a copy of `x` and then writes to the copy. The copy
goes if nothing reads `x` once the writes begin, and either `x` is a temporary or the result is written back to it.
"""

from typing import NamedTuple

from fusewright.ir.graph import Graph, Node, View
from fusewright.ir.layout import Layout
from fusewright.ir.primitives import Indexing
from fusewright.ir.sizes import Size
from fusewright.passes.dead_code import drop_dead_code


class KeptCopy(NamedTuple):
    source: str  # the line that writes
    reason: str
    made_at: str  # the line that copies


def reinplace(graph: Graph) -> list[KeptCopy]:
    """Returns the copies that have to stay."""
    copies = [node.base for node in graph.nodes if node.base and _copies_a_stretch(node.base)]
    if not copies:
        return []
    rewrite = _Rewrite(graph)
    # From the last, so that a chain of copies becomes one buffer before the first is judged.
    verdicts = [rewrite.remove(copy) for copy in sorted(copies, key=rewrite.positions.__getitem__, reverse=True)]
    graph.nodes = [node for node in graph.nodes if node not in rewrite.removed]
    drop_dead_code(graph)
    return [kept for kept in reversed(verdicts) if kept]


def is_owned(memory: Node) -> bool:
    """Whether nobody else can hold this buffer. A custom op might return a tensor that it keeps."""
    if memory.op == "result":
        return bool(memory.args[0].node.fallback.op.namespace == "aten")
    return memory.op not in ("input", "constant")


def _copies_a_stretch(node: Node) -> bool:
    """Whether the node's buffer is, byte for byte, some part of its operand's."""
    if node.op != "cast" or not node.dtype == node.args[0].dtype == node.args[0].node.dtype:
        return False
    return node.layout.same_elements(node.args[0].layout._replace(offset=0))


def _shifted(layout: Layout, shift: Size) -> Layout:
    return layout._replace(offset=layout.offset + shift)


class _Rewrite:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.readers, self.memories = graph, graph.readers(), graph.memories()
        self.positions = {node: position for position, node in enumerate(graph.nodes)}
        self.successors = {node.base: node for node in graph.nodes if node.base}
        self.removed: set[Node] = set()

    def remove(self, copy: Node) -> KeptCopy | None:
        old, shift = copy.args[0].node, copy.args[0].layout.offset
        versions = [copy]
        while versions[-1] in self.successors:
            versions.append(self.successors[versions[-1]])
        returned = {view.node for view in self.graph.returned}
        back = self.successors.get(old)
        comes_back = back is not None and versions[-1] not in returned and self.writes_back(back, versions, shift)
        writer, copier = versions[1].source or "", copy.source or ""
        if reader := self.late_reader(old, versions[1], back if comes_back else None):
            return KeptCopy(writer, f"{reader.source} reads the old value", copier)
        if old in returned:
            return KeptCopy(writer, "the old value is returned", copier)
        if not comes_back and (back or copy.nbytes != old.nbytes or shift != 0 or not is_owned(self.memories[old])):
            return KeptCopy(writer, "the old value must stay as it is", copier)

        for version in versions:
            self.redirect(version, old if version is copy else version, shift)
            version.layout = old.layout
        self.successors[old] = versions[1]
        if back and comes_back:
            self.redirect(back, versions[-1], 0)
            if back in self.successors:
                self.successors[versions[-1]] = self.successors[back]
        return None

    def late_reader(self, version: Node, write: Node, excused: Node | None) -> Node | None:
        """A node that would read `version` after `write` has begun to overwrite it."""
        start = self.positions[write.args[1].node if write.op == "written" else write]
        readers = (node for node in self.readers[version] if node not in self.removed and node is not excused)
        return next((node for node in readers if self.positions[node] >= start), None)

    def writes_back(self, back: Node, versions: list[Node], shift: Size) -> bool:
        """Whether `back` puts all that the `versions` changed where it was copied from, and does nothing else."""
        if back.op != "scatter" or back.indexing != Indexing():
            return False
        (target, source), last = back.args, versions[-1]
        if source.node.op == "cast" and source == source.node.whole and source.dtype == last.dtype:
            source = source.node.args[0]
        if source.node is not last or not target.layout.same_elements(_shifted(source.layout, shift)):
            return False
        if back in self.successors and self.late_reader(last, self.successors[back], None):
            return False
        if not source.layout.lies_within(last.layout.span) or not versions[0].layout.is_dense:
            return False
        views = [
            arg for version in versions for node in self.readers[version] for arg in node.args if arg.node is version
        ]
        if any(view.dtype != last.dtype for view in (target, *views)):  # the shift counts in one dtype
            return False
        whole = source.layout.is_dense and source.layout.numel == last.layout.span
        return whole or all(self.writes_only(version, source.layout) for version in versions[1:])

    def writes_only(self, version: Node, layout: Layout) -> bool:
        if version.op == "scatter":
            return not version.indexing.dims and version.args[0].layout.same_elements(layout)
        operands = version.args[1].node.args
        return all(arg.layout.same_elements(layout) for arg in operands if arg.node is version.base)

    def redirect(self, node: Node, new: Node, shift: Size) -> None:
        """What viewed `node` now views `new`, this much further on."""

        def moved(view: View) -> View:
            return View(new, _shifted(view.layout, shift), view.dtype) if view.node is node else view

        for reader in self.readers[node]:
            reader.args = tuple(map(moved, reader.args))
        self.graph.returned = list(map(moved, self.graph.returned))
        if new is not node:
            self.readers[new] = list(dict.fromkeys(self.readers[new] + self.readers[node]))
            self.removed.add(node)
