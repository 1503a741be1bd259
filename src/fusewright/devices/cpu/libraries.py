"""How the templates for large operands compare with the vendor's library on this processor."""

import torch

# Work is generated from this many multiplications on, where the gain repays compiling it, and only if the threads get
# about equal shares.
MIN_TERMS, TASKS_FOR_A_THREAD = 1 << 24, 4


def beats_the_library(terms: int, tasks: int) -> bool:
    """With more than AVX2 the library may have units that the templates do not use."""
    is_large = terms >= MIN_TERMS and tasks >= TASKS_FOR_A_THREAD * torch.get_num_threads()
    return is_large and torch.backends.cpu.get_cpu_capability() == "AVX2"
