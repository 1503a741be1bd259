import warnings

import pytest

from fusewright.errors import FusewrightWarning
from fusewright.frontend import dynamo
from fusewright.program.program import CallStep, KernelStep
from fusewright.runtime.compiled import Compiled
from tests.fuzz.checking_device import CheckingDevice


class Programs(list):
    def steps(self, kind):
        return [step for program in self for stage in program.stages for step in stage.steps if isinstance(step, kind)]

    def calls(self):
        return {step.fallback.op.overloadpacket.__name__ for step in self.steps(CallStep)}

    def kernels(self):
        return [kernel for step in self.steps(KernelStep) for kernel in step.kernels]


@pytest.fixture(autouse=True)
def programs(fresh_dynamo, monkeypatch):
    """All that the door compiles, in order. No graph may run uncompiled."""
    found = Programs()

    def compiled(*args):
        made = Compiled(*args)
        found.append(made.program)
        return made

    monkeypatch.setattr(dynamo, "Compiled", compiled)
    with warnings.catch_warnings():
        warnings.simplefilter("error", FusewrightWarning)
        yield found


@pytest.fixture
def checked():
    """Kernels are evaluated with no compiler, which is quicker for many small ones."""
    with CheckingDevice(products=False).installed():
        yield
