"""Turns written-out attention that needs gradients into `flex_attention`, before autograd can save its weights.

Without gradients, planning finds such attention in any spelling. This works on Dynamo's graph, so it knows spellings.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fusewright.compat.higher_order import call_flex_attention
from fusewright.frontend.decompositions import first_value
from fusewright.frontend.fx import example, name_of
from fusewright.plan.attention import MAX_HEAD_SIZE

# The gradients compute the scores three more times. With fewer scores for each head, storing them takes less time.
MIN_SCORES = 512 * 512
DEVICES = ("cuda",)  # those that have templates for the gradients
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_ELEMENTWISE = {*_CASTS, "add", "sub", "mul", "div", "truediv", "neg", "tanh", "clamp", "where", "masked_fill"}


def _is_product(node: Any) -> bool:
    if name_of(node) != "matmul" or len(node.args) != 2 or node.kwargs:
        return False
    a, b, result = map(example, (*node.args, node))
    alike = a.ndim == b.ndim == 4 and a.dtype == b.dtype == result.dtype != torch.float64
    return alike and result.is_floating_point() and all(map(operator.eq, *(map(str, x.shape[:2]) for x in (a, b))))


def _argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def _steps_after(first: Node) -> list[Node]:
    """The nodes that each are the only one to read the one before, as far as the next product."""
    steps = [first]
    while len(steps[-1].users) == 1 and not (len(steps) > 1 and name_of(steps[-1]) == "matmul"):
        steps += steps[-1].users
    return steps[1:]


def _keeps_weights(node: Node) -> bool:
    if name_of(node) == "dropout":
        return _argument(node, 1, "p", 0.5) == 0 or _argument(node, 2, "training", True) is False
    return name_of(node) in _CASTS and example(node).is_floating_point()


def rewrite_attention(module: GraphModule) -> None:
    for first in [*filter(_is_product, module.graph.nodes)]:
        if not first.users or not (scores := example(first)).requires_grad or scores.device.type not in DEVICES:
            continue
        steps = _steps_after(first)
        names = [*map(name_of, steps)]
        if "softmax" not in names or not _is_product(second := steps[-1]) or second.args[0] is not steps[-2]:
            continue
        before, (softmax, *after) = steps[: names.index("softmax")], steps[names.index("softmax") : -1]
        extras = [*dict.fromkeys(x for step in before for x in step.all_input_nodes if x not in (first, *before))]
        heads = (example(first.args[0]).shape[3], example(second).shape[3])
        if (
            all(name_of(step) in _ELEMENTWISE and str(example(step).shape) == str(scores.shape) for step in before)
            and all(step.args[0] is earlier for step, earlier in zip(after, (softmax, *after), strict=False))
            and all(map(_keeps_weights, after))
            and _argument(softmax, 1, "dim") in (-1, 3)
            and all(isinstance(example(x), Tensor) and not example(x).requires_grad for x in extras)
            and all(isinstance(size, int) and size <= MAX_HEAD_SIZE for size in heads)
            and first_value(scores.shape[2] * scores.shape[3]) >= MIN_SCORES
            and example(second).dtype == scores.dtype
            and not _writes_between(first, second)
        ):
            with module.graph.inserting_before(second):
                function = _attention(first, before, extras)
                fused = module.graph.call_function(function, (*first.args, second.args[1], *extras))
            fused.meta = second.meta
            second.replace_all_uses_with(fused)
            for node in reversed((first, *steps)):
                module.graph.erase_node(node)
    module.recompile()


def _writes_between(first: Node, second: Node) -> bool:
    """Whether an operand might change before the second product, where all of them are then read."""
    node = first
    while (node := node.next) is not second:
        name = name_of(node)
        is_operator = getattr(node.target, "__module__", None) == operator.add.__module__
        writes = name.endswith("_") or name == "setitem" or (is_operator and name.startswith("i") and name != "invert")
        if not name or writes or "out" in node.kwargs or node.kwargs.get("inplace"):
            return True
    return False


def _hides(step: Node) -> tuple[Node, bool] | None:
    """If a step only sets scores to minus infinity: its mask, and whether that is true for the keys that are seen."""
    if name_of(step) == "masked_fill" and step.args[2:] == (-math.inf,):
        return step.args[1], False  # type: ignore[return-value]
    if step.target is torch.where and step.args[2:] == (-math.inf,):
        return step.args[0], True  # type: ignore[return-value]
    return None


def _attention(first: Node, steps: Sequence[Node], extras: Sequence[Node]) -> Callable[..., Tensor]:
    last = next((step for step in reversed(steps) if name_of(step) != "float"), None)
    hiding = _hides(last) if last else None
    # Erasing a node clears its arguments.
    calls = [(step, step.target, step.args, step.kwargs) for step in steps]
    dtype = example(first).dtype

    def at_point(tensors: Sequence[Tensor], point: Sequence[Tensor]) -> dict[Node, Tensor]:
        def element(x: Tensor) -> Tensor:
            moving = [dim for dim in range(-x.ndim, 0) if str(x.shape[dim]) != "1"]
            return x.squeeze()[tuple(point[dim] for dim in moving)] if moving else x.reshape(())

        return dict(zip(extras, map(element, tensors), strict=True))

    def score_mod(score: Tensor, *rest: Tensor) -> Tensor:
        values = at_point(rest[4:], rest[:4]) | {first: (score := score.to(dtype))}
        for step, target, args, kwargs in calls:
            args, kwargs = map_arg((args, kwargs), values.__getitem__)
            if not (hiding and step is last):
                score = (
                    getattr(args[0], target)(*args[1:], **kwargs)
                    if isinstance(target, str)
                    else target(*args, **kwargs)
                )
            values[step] = score = score.to(example(step).dtype)
        return score

    def mask_mod(*rest: Tensor) -> Tensor:
        if not hiding:
            return rest[0].new_ones((), dtype=torch.bool)
        mask = at_point(rest[4:], rest[:4])[hiding[0]]
        return mask if hiding[1] else ~mask

    def written_out_attention(q: Tensor, transposed_keys: Tensor, v: Tensor, *tensors: Tensor) -> Tensor:
        result, log_total = call_flex_attention(q, transposed_keys.mT, v, score_mod, mask_mod, tensors)
        return result.masked_fill(log_total.detach().unsqueeze(-1) == -math.inf, math.nan).contiguous()

    return written_out_attention
