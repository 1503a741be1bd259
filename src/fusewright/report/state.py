"""Puts a function's arguments and surroundings back as they were, after a report has run it."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch

from fusewright import compat
from fusewright.compat import profiling
from fusewright.frontend.jit.state_walk import StateWalk
from fusewright.frontend.jit.structure import Category, category


class SavedState(ExitStack):
    """All that can be reached from `roots`, by the walk that `jit` makes: tensors, attributes and containers."""

    def __init__(self, roots: Any) -> None:
        super().__init__()
        walk = StateWalk()
        walk.visit_root(roots)
        items = list({id(item): item for item in walk.items}.values())
        owners = [x for x in items if category(type(x)) in (Category.MODULE, Category.OBJECT, Category.CONTAINER)]
        attributes = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        containers = [*owners, *attributes, *(x.get(name) for x in attributes for name in compat.MODULE_REGISTRIES)]

        tensors = [x for x in items if isinstance(x, torch.Tensor) and not torch.nn.parameter.is_lazy(x)]
        self.differentiable = [x for x in tensors if x.requires_grad]
        leaves = [x for x in self.differentiable if x.is_leaf]
        tensors += [x.grad for x in leaves if x.grad is not None]
        plain = [x for tensor in tensors for x in profiling.inner_tensors(tensor) if _has_memory(x)]
        memories = list({compat.storage_identity(x): _memory(x) for x in plain}.values())

        generators = [torch.default_generator, *(x for x in items if isinstance(x, torch.Generator))]
        generators += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
        # Each puts one thing back, and says whether it had changed.
        self._restorers: list[Callable[[], bool]] = [
            *(partial(_restore_memory, *pair) for pair in zip(memories, _copies(memories), strict=True)),
            *(partial(_restore_tensor, x, x.detach(), x.requires_grad) for x in plain),
            *(partial(_restore_gradient, x, x.grad) for x in leaves),
            *(partial(_restore_generator, x, x.get_state()) for x in generators),
            *(partial(_refill, x, _contents(x)) for x in containers if isinstance(x, dict | list | set | deque)),
        ]
        self._needed: list[Callable[[], bool]] = []
        self.enter_context(profiling.versions_preserved(tuple(x for x in plain if not x.is_inference())))
        self.callback(self.restore)

    def restore(self) -> None:
        self._needed = [restorer for restorer in self._restorers if restorer()]

    def restore_again(self) -> None:
        """Only what the last `restore` found changed, which spares the caches between timed calls."""
        for restorer in self._needed:
            restorer()


def _restore_memory(live: torch.Tensor, saved: torch.Tensor) -> bool:
    if changed := not torch.equal(live, saved.to(live.device)):  # memory that has not changed may be read-only
        live.copy_(saved)
    return changed


def _restore_tensor(tensor: torch.Tensor, alias: torch.Tensor, required_grad: bool) -> bool:
    if tracked := tensor.requires_grad and not required_grad:
        with suppress(RuntimeError):  # a view cannot leave its base's history
            tensor.detach_()
    if moved := (tensor.data_ptr(), tensor.shape, tensor.stride()) != (alias.data_ptr(), alias.shape, alias.stride()):
        tensor.data = alias
    return tracked or moved


def _restore_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> bool:
    if changed := tensor.grad is not gradient:
        tensor.grad = gradient
    return changed


def _restore_generator(generator: torch.Generator, state: torch.Tensor) -> bool:
    changed = not torch.equal(generator.get_state(), state)
    generator.set_state(state)
    return changed


def _contents(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> bool:
    if [*map(id, _contents(container))] == [*map(id, contents)]:  # any write would make `jit` look again
        return False
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents[::2], contents[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(contents)
    return True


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
