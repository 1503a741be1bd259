"""Long runs of random programs: `python -m tests.fuzz interpreter 20000`. A program's number is its seed."""

import argparse
import gc
import sys
import traceback
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import cache

import torch

import fusewright
from fusewright import devices
from fusewright.devices.cuda.device import CudaDevice
from tests.emulation import EmulatedCard
from tests.fuzz import stateful
from tests.fuzz.checking_device import CheckingDevice
from tests.fuzz.compare import compare, interpreted, recorded, shrink, through_dynamo
from tests.fuzz.generator import generate

WAYS = ("interpreter", "checking", "cpu", "emulated", "cuda", "jit", "jit-cpu")
# Of the compiled programs, one in this many goes through Dynamo with symbolic sizes, and is called twice.
SYMBOLIC_EVERY = 16
# Schedulers choose otherwise for a card that small programs fill, and for one that they do not.
MULTIPROCESSORS = (4, 132)
REPORT_EVERY = 25


@cache
def emulated(multiprocessors):
    return CudaDevice(EmulatedCard(multiprocessors=multiprocessors))


def checker(way, number):
    """A function that checks a program, and gives the number of calls that it compared."""
    device = "cuda" if way == "cuda" else "cpu"
    if way == "interpreter":
        return lambda program: compare(program, interpreted)
    if way == "jit-cpu":
        return stateful.compare_through_jit
    if way in ("checking", "jit"):

        def check(program):
            with CheckingDevice(packs=number % 2, parts=1 + number % 3, prologues=number % 5).installed() as checking:
                if way == "jit":
                    return stateful.compare_through_jit(program, checking)
                return compare(program, recorded, checker=checking)

        return check

    def check_compiled(program):
        card = emulated(MULTIPROCESSORS[number // SYMBOLIC_EVERY % 2]) if way == "emulated" else None
        with devices.override(torch.device("cpu"), card) if card else nullcontext():
            if number % SYMBOLIC_EVERY == SYMBOLIC_EVERY - 1:
                return compare(program, through_dynamo, device)
            return compare(program._replace(calls=1), recorded, device)

    return check_compiled


def run(way, first, count):
    tally, number = Counter(same=0, different=0), first
    while tally.total() < count:
        write = stateful.generate_stateful if way.startswith("jit") else generate
        program, check = write(f"{way}{number}"), checker(way, number)
        try:
            if not check(program):  # eager defines no result
                number += 1
                continue
            tally["same"] += 1
        except Exception as error:
            tally["different"] += 1
            if "CUDA error" in str(error):
                sys.exit(f"After {tally['same']} programs, number {number} ends the use of CUDA:{program}\n{error}")
            smallest, cause = shrink(program, check, error)
            print(
                f"Program {number} differs from eager:{smallest}",
                *traceback.format_exception(cause, limit=-4),
                sep="\n",
            )
        number += 1
        if tally.total() % REPORT_EVERY == 0 or tally.total() == count:
            launches = fusewright.stats().kernel_launches
            print(f"{way}: {tally['same']} same, {tally['different']} different, {launches} launches, next {number}")
            if calls := stateful.tally["calls"]:
                print(f"Of {calls} calls, {stateful.tally['general']} ran a program for many sizes.")
    return tally["different"]


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("way", choices=WAYS, type=str.lower)
    parser.add_argument("count", type=int, help="how many programs to compare")
    parser.add_argument("--first", type=int, default=0, help="the number of the first program")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    warnings.filterwarnings("ignore", ".*degrees of freedom")
    gc.freeze()  # or every collection would walk PyTorch's modules
    return min(run(args.way, args.first, args.count), 1)


if __name__ == "__main__":
    sys.exit(main())
