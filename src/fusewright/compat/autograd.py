"""The private names of AOTAutograd, which are slow to import."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def pytorch_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(ops))


def comes_from_backward(node: torch.fx.Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def through_aot_autograd(
    module: torch.fx.GraphModule,
    inputs: Sequence[Any],
    decompositions: Mapping[Any, Callable[..., Any]],
    forward: Callable[..., Any],
    backward: Callable[..., Any],
) -> Any:
    """Each compiler takes a graph and examples. What it returns takes the arguments in one list, and may empty it."""
    from functorch.compile import min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config

    def boxed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
            run = compiler(graph, examples)
            run._boxed_call = True
            return run

        return compile_graph

    def compile_backward(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
        inputs, run = graph.graph.find_nodes(op="placeholder"), backward(graph, examples)
        gradients = [at for at, node in enumerate(inputs) if node.name.startswith("tangents")]

        def with_memory(args: list[Any]) -> Any:
            for at in gradients:  # the gradient of `sgn` and the like is a zero tensor, whose address is null
                if isinstance(args[at], torch.Tensor) and args[at]._is_zerotensor():
                    args[at] = torch.zeros(args[at].shape, dtype=args[at].dtype, device=args[at].device)
            return run(args)

        return with_memory

    def partition(*args: Any, **kwargs: Any) -> Any:
        # Otherwise a checkpoint's dropout on CUDA draws from a generator of its own, and not what eager draws.
        with config.patch(graphsafe_rng_functionalization=False):
            return min_cut_rematerialization_partition(*args, **kwargs)

    return aot_autograd(
        fw_compiler=boxed(forward),
        bw_compiler=boxed(compile_backward),
        decompositions=decompositions,
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )(module, inputs)
