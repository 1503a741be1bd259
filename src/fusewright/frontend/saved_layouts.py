"""Keeps the images that a forward pass saves in channels-last, in which both passes convolve.

The forward graph ends in a copy to that layout, and the backward graph begins with a copy back. Planning removes both.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusewright.frontend.fx import example
from fusewright.lower.registry import aten

DEVICES = ("cuda",)  # those that prefer channels-last for every convolution
# Besides pointwise ops, these give their results the layout that planning has chosen for their operands.
_FOLLOWING = {operator.getitem} | {
    getattr(aten, name).default
    for name in ("alias", "_to_copy", "cat", "constant_pad_nd", "avg_pool2d", "max_pool2d_with_indices")
}


def save_channels_last(forward: GraphModule, backward: GraphModule) -> None:
    output = forward.graph.output_node()
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    results: Any = output.args[0]
    for node in _around_convolutions(forward):
        # One that is listed twice is a result of the user's too.
        if node.op == "placeholder" or node.name not in taken or results.count(node) != 1 or not _is_contiguous(node):
            continue
        given, value = taken[node.name], torch.empty_like(example(node), memory_format=torch.channels_last)
        with forward.graph.inserting_after(node):
            saved = forward.graph.call_function(aten.clone.default, (node,), {"memory_format": torch.channels_last})
        with backward.graph.inserting_before(min(given.users)):
            restored = backward.graph.call_function(aten.clone.default, (), {"memory_format": torch.contiguous_format})
        output.replace_input_with(node, saved)
        given.replace_all_uses_with(restored)
        restored.args, restored.meta["val"] = (given,), example(given)
        saved.meta["val"] = given.meta["val"] = value
    forward.recompile()
    backward.recompile()


def _around_convolutions(module: GraphModule) -> list[Node]:
    found: dict[Node, None] = {}
    for node in module.graph.nodes:
        follows = node.target in _FOLLOWING or torch.Tag.pointwise in getattr(node.target, "tags", ())
        if follows and any(operand in found for operand in node.all_input_nodes):
            found[node] = None
        elif node.target is aten.convolution.default:
            y = example(node)
            if y.ndim == 4 and y.device.type in DEVICES and y.dtype != torch.float64:
                found |= dict.fromkeys((*node.all_input_nodes[:2], node))
    return list(found)


def _is_contiguous(node: Node) -> bool:
    """Whether it is a batch of images with the usual strides. Asking the tensor would add guards."""
    x = example(node)
    return isinstance(x, torch.Tensor) and x.ndim == 4 and str(x.stride()) == str(x.new_empty(x.shape).stride())
