"""The registries inside a `torch.nn.Module`."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusewright.compat import GLOBAL_FORWARD_HOOKS


def with_children(module: torch.nn.Module, replace: Callable[[torch.nn.Module], torch.nn.Module]) -> Any:
    """A copy with the same tensors, in which each child is replaced. Setting its attributes leaves `module` alone."""
    copy = object.__new__(type(module))
    children = {name: child if child is None else replace(child) for name, child in module._modules.items()}
    vars(copy).update(vars(module), _modules=children, _buffers=dict(module._buffers))
    vars(copy).pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original
    return copy


def add_own_hook(copy: torch.nn.Module, hook: Callable[..., Any]) -> None:
    """A forward hook that the original of this copy does not get. Its key is fixed, so that such copies are equal."""
    copy._forward_hooks = OrderedDict([*copy._forward_hooks.items(), (-1, hook)])


def add_own_pre_hook(copy: torch.nn.Module, hook: Callable[..., Any]) -> None:
    copy._forward_pre_hooks = OrderedDict([*copy._forward_pre_hooks.items(), (-1, hook)])


def forward_hooks(model: torch.nn.Module) -> Iterator[Callable[..., Any]]:
    """Every hook that a call of the model may run, before or after a `forward`."""
    for hooks in GLOBAL_FORWARD_HOOKS:
        yield from list(hooks.values())
    for module in model.modules():
        yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
