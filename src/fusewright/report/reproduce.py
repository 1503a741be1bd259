"""What the script of a failed check calls."""

from pathlib import Path

import torch

from fusewright.devices import device_for
from fusewright.options import Options
from fusewright.runtime.inspect.tap import StepRunner


def reproduce(case: Path) -> None:
    """Generate the saved step's kernels again, and check them on the saved data. A case is a pickle, so it is code."""
    program, sizes, memories = torch.load(case, weights_only=False)
    (stage,) = program.stages
    where = stage.steps[0].device
    runner = StepRunner(program, stage, {where: device_for(where)}, Options(check=True), saves_failures=False)
    run, _ = runner.bind([sizes[symbol] for symbol in stage.symbols])
    run(*(memory.copy(where).tensor() for memory in memories))
    print("The kernel agrees with the interpreter.")
