"""The private names of AOTAutograd, which are slow to import."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

# A keyword that no op has. It makes nodes unequal for a moment.
_DISTINCT = "fusewright_distinct"


def pytorch_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(ops))


def comes_from_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def claim_for_backward_if_untagged(node: torch.fx.Node) -> None:
    """In a joint graph, only the nodes of a custom function's `backward` are not tagged with their pass."""
    if not node.meta.get("partitioner_tag"):
        node.meta["partitioner_tag"] = "is_backward"


def gradient_inputs(module: torch.fx.GraphModule) -> list[torch.fx.Node]:
    return [node for node in module.graph.find_nodes(op="placeholder") if node.name.startswith("tangents")]


def pin_to_its_pass(node: torch.fx.Node) -> None:
    """The partitioner will neither move the node to the other pass nor repeat it there."""
    node.meta["partitioner_tag"] = "must_be_in_backward" if comes_from_backward(node) else "must_be_in_forward"
    node.meta.pop("recompute", None)


def mark_for_recomputation(node: torch.fx.Node) -> None:
    """As `torch.utils.checkpoint` marks the nodes inside it."""
    from torch.utils.checkpoint import CheckpointPolicy

    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE


def merge_equal_nodes(module: torch.fx.GraphModule, exempt: Sequence[torch.fx.Node]) -> None:
    """The partitioner's first step, which `through_aot_autograd` leaves to its caller."""
    from torch._functorch import compile_utils, config

    if config.cse:
        module.graph.eliminate_dead_code()
        for number, node in enumerate(exempt):
            node.update_kwarg(_DISTINCT, number)
        module.graph = compile_utils.fx_graph_cse(module.graph)
        for node in module.graph.nodes:
            if _DISTINCT in node.kwargs:
                node.kwargs = {name: value for name, value in node.kwargs.items() if name != _DISTINCT}


def through_aot_autograd(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    partitioner: Callable[..., Any],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
) -> Any:
    """`partitioner` takes the joint graph, and a function that cuts such a graph in two.

    Each compiler takes a graph and examples. What it returns takes the arguments in one list, and may empty it.
    """
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    def boxed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
            run = compiler(graph, examples)
            run._boxed_call = True
            return run

        return compile_graph

    def compile_forward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        # AOTAutograd offers saved tensors for the backward pass to overwrite, and then forbids `retain_graph=True`.
        context = torch._guards.TracingContext.try_get()
        if context and context.fw_metadata and context.fw_metadata.bw_donated_idxs:
            context.fw_metadata.bw_donated_idxs.clear()
        return forward(graph, examples)

    def compile_backward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        inputs, run = graph.graph.find_nodes(op="placeholder"), backward(graph, examples)
        gradients = [*map(inputs.index, gradient_inputs(graph))]

        def with_memory(args: list[Any]) -> Any:
            for at in gradients:  # the gradient of `sgn` and the like is a zero tensor, whose address is null
                if isinstance(args[at], torch.Tensor) and args[at]._is_zerotensor():
                    args[at] = torch.zeros(args[at].shape, dtype=args[at].dtype, device=args[at].device)
            return run(args)

        return with_memory

    def partition(joint: torch.fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        def cut(graph: torch.fx.GraphModule) -> Any:
            # With graph-safe generators a checkpoint's dropout on CUDA would not draw what eager draws.
            with config.patch(graphsafe_rng_functionalization=False, cse=False):
                return min_cut_rematerialization_partition(graph, *args, **kwargs)

        return partitioner(joint, cut)

    compile_both = aot_autograd(
        fw_compiler=boxed(compile_forward),
        bw_compiler=boxed(compile_backward),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # PyTorch's default assumes that `backward` will be called under the forward pass's autocast, which its own manual
    # advises against. It would then lower the precision of products that the model keeps in float32.
    autocast = config.backward_pass_autocast
    with config.patch(backward_pass_autocast="off" if autocast == "same_as_forward" else autocast):
        return compile_both(module, inputs)
