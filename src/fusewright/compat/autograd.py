"""The private names of AOTAutograd, which are slow to import."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def pytorch_decompositions(ops: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import get_decompositions

    return dict(get_decompositions(ops))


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

    def boxed(compiler: Callable[..., Any]) -> Callable[..., Any]:
        def compile_graph(graph: torch.fx.GraphModule, examples: Sequence[Any]) -> Any:
            run = compiler(graph, examples)
            run._boxed_call = True
            return run

        return compile_graph

    return aot_autograd(
        fw_compiler=boxed(forward),
        bw_compiler=boxed(backward),
        decompositions=decompositions,
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )(module, inputs)
