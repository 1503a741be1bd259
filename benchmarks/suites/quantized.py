"""Products with quantized weights that are unpacked in plain PyTorch, named by their scheme and their rows."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernel_trial import kernel_suite, kernel_workload, shrink_factor
from benchmarks.spec import Settings, Suite

COLUMNS, DEPTH, GROUP = 14336, 4096, 128


def int4(x: Tensor, words: Tensor, scales: Tensor) -> Tensor:
    """With the packing of compressed-tensors."""
    codes = (words[:, :, None] >> torch.arange(0, 32, 4, device=x.device)) & 15
    groups = (codes - 8).view(*scales.shape, -1).to(x.dtype)
    return F.linear(x, (groups * scales[:, :, None]).flatten(1))


def int8(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes.to(x.dtype) * scales)


def block_fp8(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    blocks = codes.float().view(len(scales), GROUP, -1, GROUP)
    return F.linear(x, (blocks * scales[:, None, :, None]).view(codes.shape).to(x.dtype))


def awq(x: Tensor, words: Tensor, zeros: Tensor, scales: Tensor) -> Tensor:
    """Its codes lie along the columns, so no template unpacks them in registers."""
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32, device=x.device)
    codes, zeros = (((own[:, :, None] >> shifts) & 15).view(len(scales), -1, scales.shape[1]) for own in (words, zeros))
    return x @ ((codes - zeros).to(x.dtype) * scales[:, None]).flatten(0, 1)


def inputs(scheme: str, rows: int, settings: Settings) -> list[Tensor]:
    n, k = COLUMNS // shrink_factor(settings), DEPTH
    floats = partial(torch.randn, device=settings.device, dtype=settings.dtype)
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, device=settings.device)
    weights = {
        "int4": lambda: [words((n, k // 8)), floats(n, k // GROUP) / 256],
        "int8": lambda: [words((n, k // 4)).view(torch.int8), floats(n, 1) / 4096],
        "block_fp8": lambda: [floats(n, k).to(torch.float8_e4m3fn), floats(n // GROUP, k // GROUP).float() / 64],
        "awq": lambda: [words((k, n // 8)), words((k // GROUP, n // 8)), floats(k // GROUP, n) / 256],
        "linear": lambda: [floats(n, k) / 64],
    }
    return [floats(rows, k), *weights[scheme]()]


def suite(settings: Settings) -> Suite:
    cases = {int4: (1, 16, 512), int8: (1, 16), block_fp8: (1, 16), awq: (8,), F.linear: (1, 16, 512)}
    workloads = [
        kernel_workload(f"{fn.__name__}-{rows}", fn, make=partial(inputs, fn.__name__, rows))
        for fn, counts in cases.items()
        for rows in counts
    ]
    return kernel_suite(settings, workloads, cuda_peers=("eager", "jit"))
