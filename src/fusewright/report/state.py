"""Puts a function's arguments and surroundings back as they were, after a report has run it."""

from collections import deque
from contextlib import ExitStack, suppress
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import profiling
from fusewright.frontend.jit.structure import Category, category
from fusewright.frontend.jit.watch import StateWalk


class SavedState(ExitStack):
    """All that can be reached from `roots`, by the walk that `jit` makes: tensors, attributes and containers."""

    def __init__(self, roots: Any) -> None:
        super().__init__()
        walk = StateWalk()
        walk.visit(roots)
        for _, value in walk.extra_roots:
            walk.visit(value)
        items = list({id(item): item for item in walk.items}.values())
        owners = [x for x in items if category(type(x)) in (Category.MODULE, Category.OBJECT, Category.CONTAINER)]
        containers = [*owners, *(vars(owner) for owner in owners if hasattr(owner, "__dict__"))]
        containers += [vars(x).get(name) for x in owners if hasattr(x, "__dict__") for name in compat.MODULE_REGISTRIES]
        self._containers = [(x, _contents(x)) for x in containers if isinstance(x, dict | list | set | deque)]

        tensors = [x for x in items if isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)]
        self.differentiable = [x for x in tensors if x.requires_grad]
        self._gradients = [(x, x.grad) for x in self.differentiable if x.is_leaf]
        tensors += [gradient for _, gradient in self._gradients if gradient is not None]
        plain = [x for tensor in tensors for x in profiling.inner_tensors(tensor) if _has_memory(x)]
        self._tensors = [(x, x.detach(), x.requires_grad) for x in plain]
        memories = {compat.storage_identity(x): _memory(x) for x in plain}
        self._memories = self._changing = list(zip(memories.values(), _copies(list(memories.values())), strict=True))

        generators = [torch.default_generator, *(x for x in items if isinstance(x, torch.Generator))]
        generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        self._generators = [(generator, generator.get_state()) for generator in generators]
        self.enter_context(profiling.versions_preserved(tuple(x for x in plain if not x.is_inference())))
        self.callback(self.restore)

    def restore(self, quickly: bool = False) -> None:
        """`quickly` looks only at the memory that the last thorough restore found changed."""
        changed = [
            (live, saved)
            for live, saved in (self._changing if quickly else self._memories)
            if not torch.equal(live, saved.to(live.device))
        ]
        self._changing = self._changing if quickly else changed
        with torch.inference_mode():
            for live, saved in changed:
                live.copy_(saved)
        for tensor, alias, required_grad in self._tensors:
            if tensor.requires_grad and not required_grad:
                with suppress(RuntimeError):  # a view cannot leave its base's history
                    tensor.detach_()
            if (tensor.data_ptr(), tensor.shape, tensor.stride()) != (alias.data_ptr(), alias.shape, alias.stride()):
                tensor.data = alias
        for tensor, gradient in self._gradients:
            if tensor.grad is not gradient:
                tensor.grad = gradient
        for generator, state in self._generators:
            generator.set_state(state)
        for container, contents in self._containers:
            if [*map(id, _contents(container))] != [*map(id, contents)]:  # a write would make `jit` look again
                _refill(container, contents)


def _contents(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)


def _has_memory(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or compat.is_subclass(x))


def _memory(tensor: torch.Tensor) -> torch.Tensor:
    storage = tensor.untyped_storage()
    dtype = torch.uint8 if storage.nbytes() % 8 or storage.data_ptr() % 8 else torch.int64  # which compares faster
    return torch.empty(0, dtype=dtype, device=tensor.device).set_(storage)


def _copies(memories: list[torch.Tensor]) -> list[torch.Tensor]:
    """They go to the host if they would take more than half of a GPU's free memory."""
    crowded = {
        where
        for where in {x.device for x in memories if x.is_cuda}
        if 2 * sum(x.nbytes for x in memories if x.device == where) > torch.cuda.mem_get_info(where)[0]
    }
    return [x.cpu() if x.device in crowded else x.clone() for x in memories]
