"""Makes a higher-order op one step of a program. Control flow runs in Python, over bodies that are compiled apart."""

import pickle
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from fusewright import compat
from fusewright.compat import higher_order
from fusewright.errors import FusewrightWarning, Unsupported

# Compiles a body for example operands. Gives the function, and the positions of the operands that it writes to.
BodyCompiler = Callable[[torch.fx.GraphModule, Sequence[Any]], tuple[Callable[..., Any], Sequence[int]]]

# These only mark a region, and give its graph and its operands.
REGIONS: dict[str, Callable[..., tuple[Any, Sequence[Any]]]] = {
    "invoke_subgraph": lambda graph, name, *operands: (graph, operands),
    "tag_activation_checkpoint": lambda graph, *operands, **settings: (graph, operands),
    "wrap": lambda graph, *operands: (graph, operands),
    "hints_wrapper": lambda graph, operands, keywords, hints: (graph, operands),
}
# Functionalisation puts these around an op. Each is defined by copies and a call.
WRAPPERS = ("auto_functionalized", "auto_functionalized_v2", "triton_kernel_wrapper_functional", "with_effects")
TRITON = "triton_kernel_wrapper_mutation"
# PyTorch runs these whole. None writes to an operand.
_UNFUSED = ("associative_scan",)
_OPAQUE = (*_UNFUSED, "out_dtype", "run_and_save_rng_state", "run_with_rng_state")


def _slices(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.new_empty(x.shape[1:]) for x in tensors]


def _loop_operands(test: Any, body: Any, carried: Sequence[Any], rest: Sequence[Any]) -> list[Any]:
    # A number that is carried may take any value, as the body's own placeholder does.
    metas = [node.meta for node in body.graph.find_nodes(op="placeholder")]
    examples = [meta.get("example_value", meta.get("val")) for meta in metas]
    pairs = zip(carried, examples, strict=False)
    return [*(x if isinstance(x, torch.Tensor) else number for x, number in pairs), *rest]


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x if all(str(stride) != "0" for stride in x.stride()) else x.new_empty(x.shape)


# From a call's arguments, examples of what its bodies get.
_CONTROL_FLOW: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": lambda predicate, if_true, if_false, operands: operands,
    "while_loop": _loop_operands,
    "while_loop_stack_output": _loop_operands,
    "map_impl": lambda body, xs, rest: [*_slices(xs), *rest],
    "scan": lambda body, first, xs, rest: [*map(_dense, first), *_slices(xs), *rest],
}


class Step(NamedTuple):
    """The arguments of a `StepOp`."""

    function: Callable[..., list[Any]]
    written: list[torch.Tensor]
    operands: list[Any]


def step_for(op: Any, args: Any, kwargs: Any, compile_body: BodyCompiler | None, source: str) -> Step:
    name, written = op.name(), []
    if compile_body is None or name not in (TRITON, *_OPAQUE, *_CONTROL_FLOW):
        raise Unsupported(f"it uses {name}")
    if name == TRITON:
        written = [kwargs["kwargs"][parameter] for parameter in higher_order.written_by_triton(kwargs)]
    elif name in _CONTROL_FLOW:
        examples, args = _CONTROL_FLOW[name](*args), list(args)
        operands = [x for group in args if isinstance(group, list | tuple) for x in group]
        for position, body in enumerate(args):
            if isinstance(body, torch.fx.GraphModule):
                args[position], writes = compile_body(body, examples)
                written += [operands[at] for at in writes]
            elif callable(body):
                raise Unsupported(f"it gives {name} a function that is not a graph")
    elif name in _UNFUSED:
        message = f"{name} runs unfused, as PyTorch defines it ({source}). The rest of its graph is compiled."
        warnings.warn(message, FusewrightWarning, stacklevel=1)
    leaves, structure = compat.pytree.tree_flatten((args, kwargs))
    varying = (torch.Tensor, torch.SymInt, torch.SymBool, torch.SymFloat)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, varying)]
    fixed = [None if isinstance(leaf, varying) else leaf for leaf in leaves]
    devices = {leaf.device.type for leaf in leaves if isinstance(leaf, torch.Tensor)}
    function = _Function(higher_order.definition(op), fixed, structure, places, devices)
    return Step(function, [x for x in written if isinstance(x, torch.Tensor)], [leaves[at] for at in places])


def fake_results(op: Any, args: Any, kwargs: Any) -> Any:
    """As the step gives them: each on memory of its own, with no element repeated."""

    def fresh(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, _dense(x).stride(), dtype=x.dtype, device=x.device)

    return compat.pytree.tree_map_only(torch.Tensor, fresh, op(*args, **kwargs))


class _Function:
    """Calls an op's definition with the operands put back among its other arguments."""

    def __init__(self, run: Any, fixed: list[Any], structure: Any, places: list[int], devices: set[str]) -> None:
        self._run, self._fixed, self._structure, self._places = run, fixed, structure, places
        # A program runs its calls without autocast, but a body that PyTorch runs has not been cast yet.
        casting = [
            kind for kind in devices if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        ]
        self._autocasts = [(kind, torch.get_autocast_dtype(kind)) for kind in casting]

    def __call__(self, *operands: Any) -> list[Any]:
        leaves = self._fixed.copy()
        for place, operand in zip(self._places, operands, strict=True):
            leaves[place] = operand
        args, kwargs = self._structure.unflatten(leaves)
        with ExitStack() as stack:
            for kind, dtype in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
            results = compat.pytree.tree_leaves(self._run(*args, **kwargs))
        # A body may return an operand, whose memory the program goes on to reuse, or one tensor twice.
        taken = {compat.storage_identity(x) for x in operands if isinstance(x, torch.Tensor)}
        for position, result in enumerate(results):
            if isinstance(result, torch.Tensor):
                if (identity := compat.storage_identity(result)) in taken:
                    results[position] = result.clone()
                taken.add(identity)
        return results

    def __reduce__(self) -> Any:
        raise pickle.PicklingError("a higher-order op's functions live in one process")
