"""Tensors that share a storage but no memory, such as two rows of one pool, become separate inputs.

Otherwise the distance between them would be part of the recording, and each pair of rows would need its own.
"""

from itertools import pairwise
from typing import Any

from fusewright.frontend.jit.observer import Observer
from fusewright.ir.graph import map_leaves
from fusewright.lower.trace import Call, TensorRef, tensor_refs


def extent(ref: TensorRef) -> tuple[int, int]:
    """The first byte of a tensor and the one after its last, from the address of its storage's first tensor."""
    layout: Any = ref.layout  # all of it ints
    sizes, strides, offset = layout
    length = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return offset * ref.dtype.itemsize, (offset + length) * ref.dtype.itemsize


def separate_inputs(observer: Observer) -> None:
    groups: dict[int, list[TensorRef]] = {}
    for source in observer.sources.values():
        groups.setdefault(source.ref.storage, []).append(source.ref)
    shared = {storage: refs for storage, refs in groups.items() if len(refs) > 1 and storage not in observer.absolute}
    if not shared:
        return
    trace = observer.trace
    calls = [*trace.calls, *(read.call for read in observer.reads)]
    used: dict[int, set[TensorRef]] = {}
    for ref in tensor_refs([*(call[1:4] for call in calls), trace.outputs, list(groups.values())]):
        used.setdefault(ref.storage, set()).add(ref)
    moves: dict[TensorRef, TensorRef] = {}
    for storage, members in shared.items():
        if found := _moves(members, used[storage], observer.storage_count + len(moves)):
            moves |= found
            trace.inputs += [found[member] for member in members[1:]]
            if storage in observer.written:
                observer.written |= {found[member].storage for member in members}

    def move(leaf: Any) -> Any:
        return moves.get(leaf, leaf) if type(leaf) is TensorRef else leaf

    def moved(call: Call) -> Call:
        args, kwargs, results = map_leaves(move, call[1:4])
        return Call(call.op, args, kwargs, results, call.source)

    trace.calls, trace.outputs = list(map(moved, trace.calls)), list(map(move, trace.outputs))
    observer.reads = [read._replace(call=moved(read.call)) for read in observer.reads]
    observer.sources = {key: source._replace(ref=move(source.ref)) for key, source in observer.sources.items()}


def _moves(members: list[TensorRef], refs: set[TensorRef], free_number: int) -> dict[TensorRef, TensorRef] | None:
    """Each use as a view of the one member that holds it, or None if that is ambiguous."""
    extents = list(map(extent, members))
    if any(a[1] > b[0] for a, b in pairwise(sorted(extents))):
        return None
    moves = {}
    for ref in refs:
        (start, end), width = extent(ref), ref.dtype.itemsize
        index = next((i for i, (low, high) in enumerate(extents) if low <= start < end <= high), None)
        if index is None or extents[index][0] % width:
            return None
        layout = ref.layout._replace(offset=(start - extents[index][0]) // width)
        moves[ref] = ref._replace(storage=free_number + index if index else ref.storage, layout=layout)
    return moves
