"""The public `jit`: the front end's, and for a model that can generate, also a faster `generate`."""

import functools
import sys
from typing import Any

import torch
from torch.torch_version import TorchVersion

from fusewright.frontend import jit as frontend
from fusewright.runtime.inspect.logbook import logger

OLDEST_TRANSFORMERS = "5.17"


@functools.wraps(frontend.jit, assigned=("__doc__", "__annotations__"))
def jit(fn_or_module: Any = None, **settings: Any) -> Any:
    jitted = frontend.jit(fn_or_module, **settings)
    if fn_or_module is None:
        return functools.partial(jit, **settings)
    if isinstance(fn_or_module, torch.nn.Module) and _can_generate(fn_or_module):
        from fusewright.llm.methods import add_generation

        add_generation(jitted, functools.partial(jit, **settings), settings)
    return jitted


def _can_generate(model: Any) -> bool:
    """A library that has not been imported cannot have made the model, so neither is imported here."""
    peft, generation = sys.modules.get("peft"), sys.modules.get("transformers.generation.utils")
    if peft is not None and isinstance(model, peft.PeftModel):
        model = model.get_base_model()
    if generation is None or not isinstance(model, generation.GenerationMixin):
        return False
    if is_old := TorchVersion(sys.modules["transformers"].__version__) < OLDEST_TRANSFORMERS:
        logger.info("generate keeps its own loop, because the engine needs transformers %s.", OLDEST_TRANSFORMERS)
    return not is_old
