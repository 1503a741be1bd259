"""Takes the mask out of a `scaled_dot_product_attention` that needs gradients, if it hides nothing or just the future.

Model code often builds such a mask only while it is being traced, and repeats its key heads to go with it. PyTorch then
picks a slower kernel than in eager. Without gradients, lowering removes both. With them, that must happen before
autograd records the call, so the mask alone is lowered here.
"""

from collections.abc import Container, Iterator, Mapping
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.frontend.fx import example, higher_order_name, name_of, record
from fusewright.ir.build import Value
from fusewright.lower.driver import lower
from fusewright.lower.masks import mask_kind
from fusewright.lower.rules.attention import MAX_FLASH_HEAD_SIZE

_POSITIONAL = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def drop_known_masks(module: GraphModule) -> None:
    calls = [*_masked_calls(module, {})]
    written = _written(module) if calls else ()
    kind_of = cache(partial(_kind, written=written))
    for call, given, mask in calls:
        kind, lengths = kind_of(mask), [example(given[name]).shape[-2] for name in ("query", "key")]
        if kind == "full" or (kind == "causal" and str([*example(mask).shape[-2:]]) == str(lengths)):
            given |= {"attn_mask": None, "is_causal": kind == "causal" or given.get("is_causal", False)}
            call.args, call.kwargs = (), given | _without_repeats(call, given["key"], given["value"], written)
    for owner in {call.graph.owning_module for call, *_ in calls}:
        owner.recompile()  # type: ignore[union-attr]


def _masked_calls(module: GraphModule, outer: Mapping[Node, Any]) -> Iterator[tuple[Node, dict[str, Any], Node]]:
    """Each with its arguments by name, and the node that makes its mask. Checkpoints are looked into."""
    for node in module.graph.nodes:
        if node.target is F.scaled_dot_product_attention:
            given = dict(zip(_POSITIONAL, node.args, strict=False)) | node.kwargs
            if (mask := given.get("attn_mask")) is not None:
                yield node, given, outer.get(mask, mask)
        elif higher_order_name(node.target) == "tag_activation_checkpoint":
            body, operands = attrgetter(node.args[0].target)(module), [outer.get(x, x) for x in node.args[1:]]
            yield from _masked_calls(body, dict(zip(body.graph.find_nodes(op="placeholder"), operands, strict=True)))


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and compat.is_ordinary_fake(x)


def _written(module: GraphModule) -> set[int]:
    """The storages that some op writes to. Such a write is no ancestor of the nodes that read its result."""
    owners = (owner for owner in module.modules() if isinstance(owner, GraphModule))
    tensors = filter(_is_plain, (example(node) for owner in owners for node in owner.graph.nodes))
    return {compat.storage_identity(x) for x in tensors if compat.may_have_been_written(x)}


def _is_settled(node: Node, written: Container[int]) -> bool:
    return _is_plain(x := example(node)) and compat.storage_identity(x) not in written


def _kind(mask: Node, written: Container[int]) -> str | None:
    if not _is_settled(mask, written):
        return None
    graph, examples = Graph(), list[Any]()

    @cache
    def copied(node: Node) -> Node:
        """Activations, and whatever else a proof cannot use, become inputs."""
        x, operands = example(node), map(example, node.all_input_nodes)
        if (
            node.op in ("call_function", "call_method")
            and _is_settled(node, written)
            and (node is mask or not (x.is_floating_point() and x.ndim))
            and not (x.requires_grad or node.meta.get("unbacked_bindings"))
            and all(_is_plain(operand) or isinstance(operand, torch.SymInt) for operand in operands)
        ):
            return graph.node_copy(node, copied)
        examples.append(x)
        return graph.placeholder(node.name)

    graph.output([copied(mask)])
    try:
        (lowered,) = lower(record(GraphModule({}, graph), examples, False).trace).returned
    except Unsupported:
        return None
    return mask_kind(Value(*lowered)) if len(lowered.sizes) > 1 else None


def _without_repeats(call: Node, key: Node, value: Node, written: Container[int]) -> dict[str, Any]:
    """The arguments that name each key head once, if a fused kernel takes them so."""
    sources, result = [_unrepeated(x, written) for x in (key, value)], example(call)
    if sources[0] is None or sources[1] is None or str(example(sources[0]).shape) != str(example(sources[1]).shape):
        return {}
    head, is_fused = result.shape[-1], result.itemsize == 2 or result.is_cpu
    if not (is_fused and isinstance(head, int) and head % 8 == 0 and head <= MAX_FLASH_HEAD_SIZE):
        return {}
    if str(result.shape[:-2]) != str(example(key).shape[:-2]):
        return {}
    with call.graph.inserting_before(call):
        key, value = (call.graph.call_method("squeeze", (x, 2)) for x in sources)
    return {"key": key, "value": value, "enable_gqa": True}


def _unrepeated(x: Any, written: Container[int]) -> Node | None:
    """The [B, heads, 1, length, size] that was expanded and reshaped to give `x`."""
    if name_of(x) != "reshape" or not x.args or name_of(expanded := x.args[0]) != "expand":
        return None
    if not (_is_settled(x, written) and _is_settled(source := expanded.args[0], written) and example(source).ndim == 5):
        return None
    batch, heads, repeats, *rest = example(expanded).shape
    wanted = [(batch, heads, 1, *rest), (batch, heads * repeats, *rest)]
    return source if str([(*example(node).shape,) for node in (source, x)]) == str(wanted) else None
