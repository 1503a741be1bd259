"""Keeps a training graph's random numbers the ones that eager draws.

PyTorch's partitioner treats a random op much like any other. It drops one whose result is not used, merges two that
have the same arguments, moves one to the pass that uses it, and under a memory budget draws again in the backward pass.
Each of these changes a result, or every number that is drawn later.

So while the graph is traced, each draw is followed by an anchor: an assertion about its result that checks nothing.
PyTorch never drops an assertion, and can be told to keep one in its pass.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fusewright.compat import autograd as private
from fusewright.lower import schema
from fusewright.lower.registry import aten

_ANCHOR = aten._assert_tensor_metadata.default


def draws(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the call takes numbers from a generator. Attention is tagged as random even without dropout."""
    is_tagged = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
    return is_tagged and schema.argument(op, args, kwargs, "dropout_p") != 0


def anchor(result: torch.Tensor) -> None:
    _ANCHOR(result)


def drop_anchors(module: GraphModule) -> None:
    for node in _anchors(module):
        module.graph.erase_node(node)
    module.recompile()


def partition_keeping_draws(
    joint: GraphModule, partition: Callable[[GraphModule], tuple[GraphModule, GraphModule]]
) -> tuple[GraphModule, GraphModule]:
    """Cut the graph in two, such that each pass draws what it draws in eager, in the same order."""
    for node in (*_draws(joint), *_anchors(joint)):
        private.claim_for_backward_if_untagged(node)
    private.merge_equal_nodes(joint, exempt=_draws(joint))
    forward_draws = {node.name: node for node in _draws(joint) if not private.comes_from_backward(node)}
    _pin_backward_draws(joint)
    for node in _anchors(joint):
        private.pin_to_its_pass(node)
        node.meta.update(val=())  # PyTorch 2.11 asks for its size under a memory budget
    while True:
        forward, backward = partition(joint)
        repeated = [forward_draws.pop(node.name) for node in _draws(backward) if node.name in forward_draws]
        if not repeated:
            return forward, backward
        for node in repeated:
            private.mark_for_recomputation(node)  # the next partition saves the generator's state for it


def _pin_backward_draws(joint: GraphModule) -> None:
    """The partitioner keeps the order of the backward pass only from the first use of a gradient on."""
    late = [node for node in _draws(joint) if private.comes_from_backward(node)]
    gradients = [node for node in private.gradient_inputs(joint) if isinstance(node.meta.get("val"), torch.Tensor)]
    if late and gradients:
        with joint.graph.inserting_before(late[0]):
            start = joint.graph.call_function(_ANCHOR, (gradients[0],))
        start.meta = {**late[0].meta, "val": None}
        for node in late:
            private.pin_to_its_pass(node)


def _draws(module: GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if draws(node.target, node.args, node.kwargs)]


def _anchors(module: GraphModule) -> list[Node]:
    found = module.graph.find_nodes(op="call_function", target=_ANCHOR)
    return [node for node in found if len(node.args) == 1 and not node.kwargs]
