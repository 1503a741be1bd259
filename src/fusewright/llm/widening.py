"""Runs a 16-bit model in float32."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fusewright.ir.graph import map_leaves


class InFloat32(TorchFunctionMode):
    """Widens each 16-bit operand as it is used, so the model is neither changed nor copied as a whole.

    A write in place would go to the widened copy, so state such as a KV cache must be in float32 already.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_leaves(_widened, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widened(x: Any) -> Any:
    return x.float() if isinstance(x, torch.Tensor) and x.dtype in (torch.bfloat16, torch.float16) else x
