import copy

import pytest
import torch

import fusewright
from tests.support import assert_same, clone_args


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def saved(tmp_path):
    """Exports and loads. Gives the loaded function, and one that holds a call of it to a copy of the model."""

    def round_trip(model, *args, **options):
        path, twin = tmp_path / "a model.fw", copy.deepcopy(model)
        fusewright.export(model, args, path, **options)
        loaded = fusewright.load(path)
        eager = twin.module() if isinstance(twin, torch.export.ExportedProgram) else twin

        def check(*args, launches=True, **tolerance):
            theirs, before = clone_args(args), fusewright.stats()
            got = loaded(*args)
            after = fusewright.stats()
            assert_same((got, args), (eager(*theirs), theirs), **tolerance)
            assert (after.kernels_compiled, after.disk_hits) == (before.kernels_compiled, before.disk_hits)
            assert (after.kernel_launches > before.kernel_launches) == launches

        return loaded, check

    return round_trip
