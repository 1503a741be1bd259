"""How the templates for large operands compare with the vendor's library on this processor."""

import torch

from fusewright.devices.cpu.toolchain import is_intel, processor_features

# Work is generated from this many multiplications on, where the gain repays compiling it, and only if the threads get
# about equal shares.
MIN_TERMS, TASKS_FOR_A_THREAD = 1 << 24, 4
# Units that the library uses for a dtype, and that multiply several times as fast as the templates' vectors.
_FASTER_UNITS = {torch.bfloat16: {"amx_bf16"}, torch.float16: {"amx_fp16", "avx512_fp16"}}


def beats_the_library(terms: int, tasks: int, dtype: torch.dtype = torch.float32) -> bool:
    """The templates have been measured only with AVX2 and AVX-512."""
    features = processor_features()
    # MKL multiplies float32 with AVX-512 only on Intel's processors, and is then up to a tenth ahead of the templates.
    is_at_home = dtype == torch.float32 and "avx512f" in features and is_intel()
    has_advantage = is_at_home or not features.isdisjoint(_FASTER_UNITS.get(dtype, ()))
    is_large = terms >= MIN_TERMS and tasks >= TASKS_FOR_A_THREAD * torch.get_num_threads()
    return is_large and "avx2" in features and not has_advantage
