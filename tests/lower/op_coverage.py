"""Which entries of the operator database are generated. `python -m tests.lower.op_coverage` writes the list again."""

import gc
import warnings
from pathlib import Path

import torch

from tests.lower.op_samples import DTYPES, cases, operators
from tests.support import lowered

LIST = Path(__file__).with_name("op_coverage.txt")
# The samples change between releases.
RELEASE = "PyTorch " + ".".join(torch.__version__.split(".")[:2])


def generated_cases(op, dtype):
    """How many of a seeded choice of cases lower to no fallback."""
    count = 0
    for case in cases(op, dtype, 4 if dtype == torch.float32 else 1):
        try:
            graph = lowered(case.function, *case.args, **case.kwargs)
        except (RuntimeError, TypeError, ValueError):  # eager rejects the case
            continue
        count += all(node.op != "call" for node in graph.nodes)
    return count


def read():
    """The release that the list is for, and each entry's count for each dtype."""
    release, *lines = LIST.read_text().splitlines()
    return release.split(":")[0], {name: [*map(int, counts)] for name, *counts in map(str.split, lines)}


def main():
    warnings.simplefilter("ignore")
    gc.freeze()
    lines = [f"{RELEASE}: generated cases in {', '.join(map(str, DTYPES))}"]
    for op in sorted(operators(), key=lambda op: op.full_name):
        counts = [op.supports_dtype(dtype, "cpu") and generated_cases(op, dtype) for dtype in DTYPES]
        if any(counts):
            lines.append(" ".join([op.full_name, *(str(int(count)) for count in counts)]))
    LIST.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
