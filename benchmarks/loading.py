"""`python -m benchmarks.loading FILE TENSORS` times loading a .fw file, and replaces the inputs with its results."""

import json
import sys
import time
from typing import Any

import torch

import fusewright


def main(path: str, exchange: str) -> None:
    inputs, spent = torch.load(exchange), {}  # this also starts CUDA
    start = time.perf_counter()
    from fusewright.aot import weights

    def timed(*arguments: Any, read: Any = weights.read) -> Any:
        began = time.perf_counter()
        tensors = read(*arguments)
        spent["weights_s"] = time.perf_counter() - began
        return tensors

    weights.read = timed
    loaded = fusewright.load(path)
    spent["load_s"] = time.perf_counter() - start - spent["weights_s"]
    torch.backends.cudnn.allow_tf32 = False
    for _ in range(5):  # a later call is replayed
        results = loaded(*inputs)
    assert fusewright.stats().kernel_launches and not fusewright.stats().kernels_compiled
    torch.save(results, exchange)
    print(json.dumps(spent))


if __name__ == "__main__":
    main(*sys.argv[1:])
