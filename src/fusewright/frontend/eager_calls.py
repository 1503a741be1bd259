"""Makes AOTAutograd trace what eager computes. It does its own tracing, so the corrections are put in its graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from fusewright import compat
from fusewright.compat import dispatch
from fusewright.frontend import fx
from fusewright.frontend.draws import anchor, draws
from fusewright.frontend.eager_ops import EagerOps
from fusewright.frontend.eager_strides import memory_order, with_eager_strides
from fusewright.ir.graph import leaves
from fusewright.lower.registry import aten


def correct_calls(module: GraphModule) -> None:
    """Wrap each call that gives tensors, in the bodies of higher-order ops too."""
    for owner in (inner for inner in module.modules() if isinstance(inner, GraphModule)):
        for node in owner.graph.nodes:
            is_call = node.op in ("call_function", "call_method")
            if is_call and not isinstance(node.target, compat.HigherOrderOperator) and _tensors(fx.example(node)):
                function = partial(_call_method, node.target) if node.op == "call_method" else node.target
                with owner.graph.inserting_before(node):
                    wrapped = owner.graph.call_function(_corrected(function), node.args, node.kwargs)
                wrapped.meta = node.meta
                node.replace_all_uses_with(wrapped)
                owner.graph.erase_node(node)
        owner.recompile()


def _call_method(name: str, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(owner, name)(*args, **kwargs)


def _corrected(function: Callable[..., Any]) -> Callable[..., Any]:
    def as_in_eager(*args: Any, **kwargs: Any) -> Any:
        with EagerOps(), _EagerResults():
            return function(*args, **kwargs)

    return as_in_eager


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in compat.pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class _EagerResults(compat.DispatchMode):
    """It sees each op after autograd does and before functionalisation, so what it adds has no gradient of its own."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(x, torch.Tensor) and dispatch.is_wrapper(x) for x in leaves((args, kwargs))):
            return op(*args, **kwargs)
        if op in (aten.bernoulli_.float, aten.bernoulli_.Tensor):
            result = _bernoulli_in_memory_order(op, *args, **kwargs)
        else:
            result = with_eager_strides(op, args, kwargs, op(*args, **kwargs))
        if draws(op, args, kwargs):
            anchor(_tensors(result)[0])
        return result


def _bernoulli_in_memory_order(op: Any, x: torch.Tensor, p: Any = 0.5, **kwargs: Any) -> torch.Tensor:
    """Eager fills a tensor in the order of its memory. The functional form of the op always fills it row by row."""
    order = memory_order(x)
    op(x.permute(order), p.expand_as(x).permute(order) if isinstance(p, torch.Tensor) else p, **kwargs)
    return x
