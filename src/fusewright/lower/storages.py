"""Turns writes in place into versions: which node holds each storage's values at this point of the trace."""

from dataclasses import dataclass

from fusewright.ir.build import Value, scatter
from fusewright.ir.graph import Node
from fusewright.lower.trace import TensorRef


@dataclass
class _Storage:
    memory: Node  # the latest version in the storage's own memory
    is_input: bool
    # After an input is overwritten whole: a node with the same values, which unlike the write can be fused onward.
    forwarded: Node | None = None
    memory_read: bool = False


class Storages:
    def __init__(self) -> None:
        self._storages: dict[int, _Storage] = {}
        self.superseded: set[Node] = set()  # writes that a later one made needless

    def __contains__(self, ref: TensorRef) -> bool:
        return ref.storage in self._storages

    def define(self, ref: TensorRef, node: Node) -> None:
        self._storages[ref.storage] = _Storage(node, node.op == "input")

    def is_input(self, ref: TensorRef) -> bool:
        return self._storages[ref.storage].is_input

    def read(self, ref: TensorRef) -> Value:
        forwarded = self._storages[ref.storage].forwarded
        if forwarded and ref.dtype == forwarded.dtype and ref.layout.lies_within(forwarded.layout.span):
            return Value(forwarded, ref.layout, ref.dtype)
        return self.in_memory(ref)

    def in_memory(self, ref: TensorRef) -> Value:
        storage = self._storages[ref.storage]
        storage.memory_read = True
        return Value(storage.memory, ref.layout, ref.dtype)

    def advance(self, ref: TensorRef, version: Node) -> None:
        storage = self._storages[ref.storage]
        storage.memory, storage.forwarded = version, None

    def assign(self, ref: TensorRef, x: Value) -> Node:
        """`ref.copy_(x)`. Returns the new version."""
        storage = self._storages[ref.storage]
        old = storage.memory
        covers = ref.layout.offset == 0 and ref.layout.is_dense and ref.layout.numel == old.layout.span
        if not (covers and ref.dtype == old.dtype):
            self.advance(ref, scatter(self.in_memory(ref), x))
        elif not storage.is_input:
            storage.memory = x.copy(ref.layout, ref.dtype).node
        else:
            if storage.forwarded and not storage.memory_read:
                self.superseded.add(old)
                old = old.args[0].node
            values = x.copy(ref.layout, ref.dtype)
            storage.memory = scatter(Value(old, ref.layout, ref.dtype), values)
            storage.forwarded, storage.memory_read = values.node, False
        return storage.memory
