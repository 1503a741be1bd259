"""What is kept about a kernel for reports and checks: the ops in it, and why it stores what it stores."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from fusewright.fusion.emit import Fused, working_members
from fusewright.fusion.segment import Segment, Use
from fusewright.ir.graph import Node

RETURNED = "it is returned, or saved for the backward pass"


class Origin(str):
    """A source line that also knows which op was called there. Whatever passes the line on passes both."""

    op: str


@lru_cache(maxsize=4096)
def origin(line: str, op: Any) -> Origin:
    made = Origin(line or "PyTorch's own code")
    name = str(getattr(op, "overloadpacket", op)).removeprefix("aten.")
    # By the time it is recorded, attention is one back end's private op.
    made.op = re.sub(r"^_scaled_dot_product_.*?(_backward)?$", r"scaled_dot_product_attention\1", name)
    return made


class Cut(NamedTuple):
    """A value that goes through memory."""

    op: str
    line: str
    reason: str
    is_copy: bool = False  # the kernel only moves it


class Definition(NamedTuple):
    """The part of the graph that a kernel computes. It refers to no other node."""

    nodes: list[Node]
    buffers: dict[Node, int]  # for the inputs and the stored nodes, the kernel's buffer


class Note(NamedTuple):
    ops: tuple[tuple[str, str], ...]  # (op, source line), in order
    cuts: tuple[Cut, ...]
    definition: Definition | None


def why_loaded(use: Use) -> str:
    root = use.segment.root
    if use.point is not None:
        return "it is read through a view that no kernel can follow back"
    if root.op == "call":
        return f"{_op(root)} reads it from memory"
    if use.segment.attention_dims is not None:
        return "attention reads it from memory"
    return "it is indexed, or partly overwritten"


class Annotator:
    def __init__(self, segments: Sequence[Segment], reasons: Mapping[Node, str], with_definitions: bool) -> None:
        self.reasons, self.with_definitions = reasons, with_definitions
        self.homes = {member.node: home for home in segments for member in home.members if member.stored}
        self.homes |= {home.root: home for home in segments}

    def __call__(self, fused: Fused) -> Note:
        stored = [node for node, buffer in zip(fused.nodes, fused.kernel.buffers, strict=True) if buffer.written]
        home = self.homes[stored[0]]
        members = dict.fromkeys(member.node for member in reversed(home.members)) or {home.root: None}
        working = [member.node for member in working_members(home)] or stored
        ops = dict.fromkeys((_op(node), str(node.source)) for node in working)
        cuts = tuple(Cut(_op(node), str(node.source), self.reason(node), _only_moves(node, members)) for node in stored)
        return Note(tuple(ops), cuts, _definition(members, fused) if self.with_definitions else None)

    def reason(self, node: Node) -> str:
        return self.reasons.get(node) or ("it is written in place" if node.base else f"{node.op} takes no epilogue")


def _op(node: Node) -> str:
    return getattr(node.source, "op", node.op)


def _only_moves(node: Node, members: Mapping[Node, None]) -> bool:
    copies = node.op == "concat" or (node.op == "cast" and node.dtype == node.args[0].dtype)
    return copies and all(arg.node not in members or _only_moves(arg.node, members) for arg in node.args)


def _definition(members: Mapping[Node, None], fused: Fused) -> Definition:
    copies: dict[Node, Node] = {}
    for node in members:
        for arg in node.args:
            if arg.node not in copies:
                copies[arg.node] = replace(arg.node, op="input", args=(), attr=None, isolated=False)
        copies[node] = replace(node, args=tuple(arg._replace(node=copies[arg.node]) for arg in node.args))
    buffers = {copies[node]: at for at, node in enumerate(fused.nodes) if node.base in copies and node in members}
    buffers |= {node.base: at for node, at in buffers.items() if node.base and node.base.op == "input"}
    buffers |= {copies[node]: at for at, node in enumerate(fused.nodes)}
    return Definition(list(copies.values()), buffers)
