"""Graphs that need gradients or have tensor subclasses: AOTAutograd makes a forward and a backward graph of each."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from fusewright import compat
from fusewright.compat.autograd import comes_from_backward, through_aot_autograd
from fusewright.frontend import fx
from fusewright.frontend.decompositions import decompositions, first_value
from fusewright.frontend.draws import drop_anchors, partition_keeping_draws
from fusewright.frontend.eager_calls import correct_calls
from fusewright.frontend.known_masks import drop_known_masks
from fusewright.frontend.saved_layouts import save_channels_last
from fusewright.frontend.written_out import rewrite_attention
from fusewright.ir.graph import leaves
from fusewright.lower import schema
from fusewright.lower.registry import aten

# A smaller saved tensor is not worth the host time that freeing it early takes.
MIN_RELEASED_BYTES = 1 << 18
# One that has this share of all saved bytes, as logits do, may also be overwritten by its gradient.
MIN_DONATED_SHARE = 1 / 16


class PassCompiler(Protocol):
    def __call__(
        self, module: GraphModule, examples: Sequence[Any], *, released: Sequence[int], donated: Sequence[int]
    ) -> Callable[..., Any]:
        """The program may empty the arguments at the `released` positions, and overwrite the `donated` ones."""


def needs_autograd(module: GraphModule) -> bool:
    """Whether gradients flow, or there are tensor subclasses, which AOTAutograd takes apart."""
    returned = set(module.graph.output_node().all_input_nodes)
    for node in module.graph.nodes:
        for value in leaves(fx.example(node)):
            if isinstance(value, torch.Tensor):
                tracked = value.requires_grad and node.op != "placeholder" and (node in returned or value.grad_fn)
                if tracked or compat.is_subclass(value):
                    return True
    return False


def compile_both_passes(compiler: PassCompiler, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    private: set[str] = set()
    forward, backward = (partial(_compile_pass, compiler, private, is_backward) for is_backward in (False, True))
    drop_known_masks(module)
    rewrite_attention(module)
    correct_calls(module)
    return through_aot_autograd(module, inputs, decompositions(), _partition, forward, backward)


def _partition(
    joint: GraphModule, cut: Callable[..., tuple[GraphModule, GraphModule]]
) -> tuple[GraphModule, GraphModule]:
    forward, backward = partition_keeping_draws(joint, cut)
    save_channels_last(forward, backward)
    return forward, backward


def _compile_pass(
    compiler: PassCompiler, private: set[str], is_backward: bool, module: GraphModule, examples: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    """AOTAutograd passes a list. Once that is empty, nothing else holds the saved tensors unless the graph is kept.

    The forward pass adds to `private` the names of its results that share their memory with nothing else.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    # The forward pass's own arguments belong to its caller, and only they are ever written to.
    saved = [at for at, node in enumerate(placeholders) if is_backward and not node.name.startswith("primals")]
    released = [at for at in saved if _nbytes(examples[at]) >= MIN_RELEASED_BYTES]
    large = MIN_DONATED_SHARE * sum(_nbytes(examples[at]) for at in released)
    donated = [at for at in released if placeholders[at].name in private and _nbytes(examples[at]) >= large]
    drop_anchors(module)
    if is_backward:
        _drop_unused_seeds(module)
    else:
        _prepare_saved_early(module)
        private.update(_private_results(module))
    module, handed_on = _without_objects(module, examples)
    with compat.without_autocast():  # the graph has its casts already, and `backward` may be called under autocast
        program = compiler(module, examples, released=released, donated=donated)

    def run(given: list[Any]) -> Any:
        args = given.copy()
        given.clear()
        for at in released:
            args[at] = args[at].data  # another object on the same memory
        for at in donated:
            if not compat.owns_memory_alone(x := args[at]):  # the graph is kept, or a hook holds the tensor
                x.set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
        outputs = program(*args)
        return [args[handed_on[at]] if at in handed_on else x for at, x in enumerate(outputs)] if handed_on else outputs

    return run


def _nbytes(example: Any) -> int:
    if not isinstance(example, torch.Tensor) or example.layout != torch.strided:
        return 0
    return first_value(example.numel()) * example.itemsize


def _private_results(module: GraphModule) -> list[str]:
    results = [x for x in leaves(module.graph.output_node().args) if isinstance(x, torch.fx.Node)]
    nodes = [x for x in (*module.graph.find_nodes(op="placeholder"), *results) if _nbytes(fx.example(x))]
    storages = [compat.storage_identity(fx.example(x)) for x in nodes]
    counts = Counter(storages)
    return [node.name for node, storage in zip(nodes, storages, strict=True) if counts[storage] == 1]


def _prepare_saved_early(module: GraphModule) -> None:
    """The partitioner may move work that shrinks a saved value into the forward pass, but leaves it at the end."""
    for node in list(module.graph.nodes):
        latest = max(node.all_input_nodes, default=None)  # nodes compare by their order
        if latest and latest.op != "placeholder" and comes_from_backward(node) and not node.is_impure():
            latest.append(node)


def _drop_unused_seeds(module: GraphModule) -> None:
    """This op's seeds are on the host, where their fakes are on the GPU. A replayed graph could not copy them in."""
    op = aten._scaled_dot_product_efficient_attention_backward.default
    for node in module.graph.find_nodes(op="call_function", target=op):
        if schema.argument(op, node.args, node.kwargs, "dropout_p") == 0:
            with module.graph.inserting_before(node):
                unread = module.graph.call_function(aten.new_empty.default, (node.args[0], []), {"dtype": torch.int64})
            for name in ("philox_seed", "philox_offset"):
                node.replace_input_with(schema.argument(op, node.args, node.kwargs, name), unread)


def _without_objects(module: GraphModule, examples: Sequence[Any]) -> tuple[GraphModule, dict[int, int]]:
    """A DTensor's mesh only passes through. Gives a graph that returns None instead, and each one's argument."""
    arguments = enumerate(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True))
    objects = {node: at for at, (node, x) in arguments if not isinstance(x, torch.Tensor | torch.SymInt | int)}
    outputs = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
    if not (found := {at: objects[x] for at, x in enumerate(outputs) if isinstance(x, torch.fx.Node) and x in objects}):
        return module, found
    graph = copy.deepcopy(module.graph)
    output = graph.output_node()
    output.args = ([None if at in found else x for at, x in enumerate(output.args[0])],)  # type: ignore[arg-type]
    return GraphModule(module, graph), found
