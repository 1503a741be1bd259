"""All that knows `transformers`. Users reach generation through `fusewright.jit`, and quantization through `__all__`.

What the user holds        `door` recognises a model that can generate, and `methods` gives it its new methods
The two loops              `generate` for a padded batch, and `batching` for `generate_batch`
Choosing and stopping      `sampling` on the device, `stepwise` with a user's processors, and `transcript`
One model's programs       `engine`, which takes a `view` of the model and makes a `survey` of it; `programs`, `routine`
One call's memory          `workspace` holds the pages, and `schedule` says how large steps and caches are
One step                   `step` calls the model's `forward`, `attention` answers from inside it, `slots` keeps states
Quantized models           `quantized/`

`widening` runs a model in float32. Only it and `door` may be imported without `transformers`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusewright.llm.quantized.loading import from_pretrained
    from fusewright.llm.quantized.rounding import quantize

__all__ = ["from_pretrained", "quantize"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'fusewright.llm' has no attribute {name!r}")
    return getattr(import_module(f"fusewright.llm.quantized.{'rounding' if name == 'quantize' else 'loading'}"), name)
