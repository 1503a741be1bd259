"""Puts independent kernels into one step, which a device may run as one launch."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

import torch

from fusewright.fusion.emit import Fused, emit
from fusewright.fusion.scheduler import Limits
from fusewright.fusion.segment import Segment
from fusewright.ir.graph import Graph, Node
from fusewright.ir.sizes import hint

# A kernel's result lives longer the further the kernel is moved up. Small results may move any distance.
SMALL_RESULT_BYTES = 1 << 16
NEAR_STEPS = 4
# Kernel arguments are limited to 4 KB, and each kernel of a step adds its own.
MAX_STEP_BUFFERS = 96


def pack(graph: Graph, segments: list[Segment], limits: Callable[[torch.device], Limits]) -> list[list[Fused] | Node]:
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
    barrier = -1  # an effect may be a check that later kernels rely on
    for segment in segments:
        root, at = segment.root, len(steps)
        if root.op == "call":
            touched, written = [memories[arg.node] for arg in root.args], by_call[root]
            steps.append(root)
            barrier = at if root.attr.effectful else barrier
        else:
            fused = emit(segment, overwritten)
            touched = [memories[node] for node in fused.nodes]
            written = [memory for memory, buffer in zip(touched, fused.kernel.buffers, strict=True) if buffer.written]
            if (family := limits(root.device).pack(fused.kernel)) is not None:
                after = max(barrier, *(last_write.get(m, -1) for m in touched), *(last_use.get(m, -1) for m in written))
                if sum(hint(memory.nbytes) for memory in written if memory.op != "input") > SMALL_RESULT_BYTES:
                    after = max(after, at - NEAR_STEPS - 1)
                known = packs[root.device, family]
                candidates = known[bisect_left(known, after + 1) :][:NEAR_STEPS]
                at = next((step for step in candidates if _buffers(steps[step]) + len(touched) <= MAX_STEP_BUFFERS), at)
                if at == len(steps):
                    known.append(at)
            if at == len(steps):
                steps.append([])
            steps[at].append(fused)  # type: ignore[union-attr]
        last_write.update(dict.fromkeys(written, at))
        last_use.update({memory: max(at, last_use.get(memory, at)) for memory in touched + written})
    return steps


def _buffers(step: list[Fused] | Node) -> int:
    return sum(len(fused.nodes) for fused in step) if isinstance(step, list) else 0
