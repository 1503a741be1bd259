"""Random programs give eager's results. `compare.py` says how to run more of them."""

import pytest

from tests.fuzz import stateful
from tests.fuzz.checking_device import CheckingDevice
from tests.fuzz.compare import compare, compare_gradients, fuzz, interpreted, recorded, through_dynamo

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")

LIMITS = {
    "plain": {"packs": False},
    "packing": {},
    "splitting": {"parts": 3, "prologues": False},
    "library": {"packs": False, "parts": 2, "products": False},
}


def test_on_the_interpreter():
    fuzz(lambda program: compare(program, interpreted), 100)


@pytest.mark.parametrize("limits", LIMITS)
def test_on_the_checking_device(limits):
    with CheckingDevice(**LIMITS[limits]).installed() as device:
        fuzz(lambda program: compare(program, recorded, checker=device), 60, salt=limits)


def test_compiled(target):
    fuzz(lambda program: compare(program._replace(calls=1), recorded, target), 5, salt=target)


def test_with_symbolic_sizes():
    with CheckingDevice(parts=2).installed() as device:
        fuzz(lambda program: compare(program, through_dynamo, checker=device), 8, statements=8)


def test_gradients():
    with CheckingDevice().installed():
        fuzz(compare_gradients, 4, statements=8)


def test_compiled_with_symbolic_sizes(target):
    fuzz(lambda program: compare(program, through_dynamo, target), 2, statements=8, salt=target)


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 46), marks=pytest.mark.slow)])
def test_through_jit_with_branches_and_state(seeds):
    before = stateful.tally["general"]
    with CheckingDevice().installed() as device:
        for seed in seeds:
            stateful.compare_through_jit(stateful.generate_stateful(f"test{seed}"), device)
    assert stateful.tally["general"] > before
