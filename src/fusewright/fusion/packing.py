"""Puts independent kernels into one step, which a device may run as one launch."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator

import torch

from fusewright.fusion.emit import Fused, emit
from fusewright.fusion.scheduler import Limits
from fusewright.fusion.segment import Segment
from fusewright.ir.graph import Graph, Node
from fusewright.ir.sizes import hint, product, provably_le
from fusewright.passes.collectives import is_barrier
from fusewright.passes.reinplace import is_owned
from fusewright.plan.planner import Choices

# A kernel's result lives longer the further the kernel is moved up. Small results may move any distance.
SMALL_RESULT_BYTES = 1 << 16
NEAR_STEPS = 4
# The counters of all layers, such as the lengths of their caches, are advanced by one launch.
MAX_COUNTER_BYTES = 256
# A kernel this small, such as the one that weighs a token's experts, joins the next product if that does not need it.
MAX_TINY_POINTS = 32
# Kernel arguments are limited to 4 KB, and each kernel of a step adds its own.
MAX_STEP_BUFFERS = 256
# A small kernel whose results only the caller reads waits for others, until together they touch this much memory.
MAX_WAITING_BYTES = 32 << 20


def pack(
    graph: Graph, segments: list[Segment], limits: Callable[[torch.device], Limits], choices: Choices
) -> list[list[Fused] | Node]:
    """The steps of a program: lists of independent kernels, and calls."""
    memories, overwritten = graph.memories(), {node.base for node in graph.nodes}
    by_call: defaultdict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if node.op in ("result", "written"):
            by_call[node.args[-1].node].append(memories[node])

    steps: list[list[Fused] | Node] = []
    last_write: dict[Node, int] = {}
    last_use: dict[Node, int] = {}
    packs: defaultdict[tuple[torch.device, str], list[int]] = defaultdict(list)
    lasting = {memories[view.node] for view in graph.returned} | {node for node in graph.nodes if node.op == "input"}
    barrier, readers = -1, graph.readers()
    for root, fused in _gathered(segments, overwritten, choices):
        at = len(steps)
        if fused is None:
            touched, written = [memories[arg.node] for arg in root.args], by_call[root]
            steps.append(root)
            barrier = at if is_barrier(root) else barrier
        else:
            touched = [memories[node] for node in fused.nodes]
            written = [memory for memory, buffer in zip(touched, fused.kernel.buffers, strict=True) if buffer.written]
            if (family := limits(root.device).pack(fused.kernel)) is not None:
                after = max(barrier, *(last_write.get(m, -1) for m in touched), *(last_use.get(m, -1) for m in written))
                new_bytes = sum(hint(memory.nbytes) for memory in written if memory not in lasting)
                # Moving up the states that a step writes back at its end would put each on the way of a layer.
                is_state = root.op == "scatter" and not readers[root] and hint(root.nbytes) > MAX_COUNTER_BYTES
                if new_bytes > SMALL_RESULT_BYTES or is_state:
                    after = max(after, at - NEAR_STEPS - 1)
                known = packs[root.device, family]
                candidates = known[bisect_left(known, after + 1) :][:NEAR_STEPS]
                at = next((step for step in candidates if _buffers(steps[step]) + len(touched) <= MAX_STEP_BUFFERS), at)
                is_new = at == len(steps)
                if is_new and after < at - 1 and _may_join(fused, steps[-1]):
                    at -= 1
                if is_new:
                    known[:] = [*(step for step in known if step not in candidates), at]
            if at == len(steps):
                steps.append([])
            steps[at].append(fused)  # type: ignore[union-attr]
        last_write.update(dict.fromkeys(written, at))
        last_use.update({memory: max(at, last_use.get(memory, at)) for memory in touched + written})
    return steps


def _gathered(
    segments: list[Segment], overwritten: Container[Node | None], choices: Choices
) -> Iterator[tuple[Node, Fused | None]]:
    """Each call, and each kernel with its root. Small kernels that no other waits for are put off and come together."""
    emitted = [
        (found.root, None if found.root.op == "call" else emit(found, overwritten, choices)) for found in segments
    ]
    readers = Counter(node for root, fused in emitted for node in _read(root, fused))
    waiting, held = list[tuple[Node, Fused]](), 0
    for root, fused in emitted:
        if fused is None or not _can_wait(fused, readers, overwritten):
            yield root, fused
            continue
        waiting.append((root, fused))
        held += sum(hint(node.nbytes) for node in fused.nodes)
        if held > MAX_WAITING_BYTES:
            yield from waiting
            waiting, held = [], 0
    yield from waiting


def _read(root: Node, fused: Fused | None) -> set[Node]:
    if fused is None:
        return {arg.node for arg in root.args}
    return {node for node, buffer in zip(fused.nodes, fused.kernel.buffers, strict=True) if not buffer.written}


def _can_wait(fused: Fused, readers: Counter[Node], overwritten: Container[Node | None]) -> bool:
    """The second fold of a gradient's reduction can: no later step touches what it reads or writes."""
    pairs = zip(fused.nodes, fused.kernel.buffers, strict=True)
    is_alone = all(readers[node] == (0 if buffer.written else 1) for node, buffer in pairs)
    is_small = sum(hint(node.nbytes) for node in fused.nodes) <= MAX_WAITING_BYTES // 4
    is_private = all(is_owned(node) and not node.base and node not in overwritten for node in fused.nodes)
    return is_alone and is_small and is_private


def _may_join(fused: Fused, step: list[Fused] | Node) -> bool:
    """Whatever its family, a product joins tiny kernels, and a loop joins the same work at another size."""
    if not isinstance(step, list) or any(other.nodes[0].device != fused.nodes[0].device for other in step):
        return False
    if fused.kernel.find("matmul"):
        return all(provably_le(product(other.kernel.extents), MAX_TINY_POINTS) for other in step)
    return len(step) == 1 and [op.kind for op in step[0].kernel.ops] == [op.kind for op in fused.kernel.ops]


def _buffers(step: list[Fused] | Node) -> int:
    return sum(len(fused.nodes) for fused in step) if isinstance(step, list) else 0
