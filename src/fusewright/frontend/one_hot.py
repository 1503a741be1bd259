"""On fake tensors `one_hot` is a comparison, so a class out of range would give a row of zeros where eager raises."""

import torch
from torch.nn.functional import one_hot

from fusewright import compat
from fusewright.frontend.fx import example


def checked_one_hot(input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    if (isinstance(num_classes, int) and num_classes < 1) or input.dtype != torch.int64:
        return one_hot(input, num_classes)
    classes = torch.arange(num_classes, device=input.device)
    return (classes.gather(0, input.reshape(-1)).view(*input.shape, 1) == classes).long()


def check_classes(module: torch.fx.GraphModule) -> None:
    nodes = module.graph.find_nodes(op="call_function", target=one_hot)
    # A subclass, such as a distributed tensor, may not mix with the plain `classes`.
    if nodes := [node for node in nodes if not compat.is_subclass(example(node))]:
        for node in nodes:
            with module.graph.inserting_before(node):
                checked = module.graph.call_function(checked_one_hot, node.args, node.kwargs)
            checked.meta = node.meta
            node.replace_all_uses_with(checked)
            module.graph.erase_node(node)
        module.recompile()
