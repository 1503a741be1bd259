"""Runs PyTorch's operator database against eager, and prints the counts: `python -m tests.lower.op_db`."""

import argparse
import gc
import multiprocessing
import re
import sys
import traceback
import warnings
import zlib
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch.utils._pytree import tree_unflatten

import fusewright
from fusewright.errors import FusewrightWarning
from fusewright.frontend.dynamo import backend
from fusewright.ir.interpreter import interpret
from fusewright.ir.verifier import verify
from fusewright.lower.driver import lower
from fusewright.passes.dead_code import drop_dead_code
from tests.fuzz.checking_device import CheckingDevice
from tests.lower.op_samples import (
    DTYPES,
    EXCLUDED,
    SEED,
    cases,
    check,
    gradient_cases,
    op_db,
    operators,
    training_cases,
    with_channels_last,
)
from tests.support import clone_args, lowered, record

# `uncompiled`: a door or a graph break ran it eagerly. `rejected`: eager, or Dynamo by itself, fails on the case.
OUTCOMES = ("generated", "fallback", "uncompiled", "rejected", "wrong")
PARTS = ("interpreter", "gradients", "compiled", "symbolic", "training")


def through_dynamo(_, *args, case, compiler=backend, dynamic=None, **kwargs):
    torch.compiler.reset()
    return torch.compile(lambda: case.function(*args, **kwargs), backend=compiler, dynamic=dynamic)()


def with_symbolic_sizes(function, /, *args, **kwargs):
    """Kernels are evaluated on arrays, which is far quicker than compiling them."""
    with CheckingDevice().installed():
        return through_dynamo(function, *args, dynamic=True, **kwargs)


def through_both_passes(_, *args, case, compiler=backend, dynamic=None, **kwargs):
    """For a case of `training_cases`, whose function takes the way to run the forward pass."""
    torch.compiler.reset()
    with CheckingDevice().installed():
        return case.function(*args, wrap=partial(torch.compile, backend=compiler, dynamic=dynamic), **kwargs)


def through_jit(_, *args, case, **kwargs):
    function = fusewright.jit(lambda args, kwargs: case.function(*args, **kwargs))
    for _ in range(2):  # these are recorded
        function(*clone_args((args, kwargs)))
    torch.manual_seed(SEED)
    return function(args, kwargs)


DOORS = (through_dynamo, through_jit)


def interpreted(case):
    calls = []

    def run(function, /, *args, **kwargs):
        trace, inputs, structure = record(function, *args, **kwargs)
        graph = lower(trace)
        verify(graph)
        calls.extend(node for node in graph.nodes if node.op == "call")
        return tree_unflatten(list(interpret(graph, inputs)), structure)

    return ("fallback" if calls else "generated") if check(run, case) else "rejected"


def compiled(case, door):
    before = fusewright.stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", FusewrightWarning)
        try:
            if not check(partial(door, case=case), case):
                return "rejected"
        except Exception:
            if door is not through_jit and _dynamo_fails(case, door):
                return "rejected"
            raise
    after = fusewright.stats()
    if any(issubclass(warning.category, FusewrightWarning) for warning in caught):
        return "uncompiled"
    if after.fallback_calls > before.fallback_calls:
        return "fallback"
    return "generated" if after.kernel_launches > before.kernel_launches or _needs_no_step(case) else "uncompiled"


def _needs_no_step(case):
    """As a view does. Anything else that launches nothing has run eagerly."""
    graph = lowered(case.function, *case.args, **case.kwargs)
    drop_dead_code(graph)
    return all(node.op in ("input", "constant", "empty") for node in graph.nodes)


def _dynamo_fails(case, door):
    try:
        check(partial(door, case=case, compiler="eager"), case)
    except Exception:
        return True
    return False


def _traced_trials(op, part, dtype, turn):
    """Every other case has its operands in another order in memory."""
    for number, case in enumerate((cases if part == "symbolic" else training_cases)(op, dtype, 2), turn):
        door = with_symbolic_sizes if part == "symbolic" else partial(through_both_passes, dynamic=number % 4 < 2)
        yield part, with_channels_last(case) if number % 2 else case, partial(compiled, door=door)


def trials(op, part, device):
    """The row of the table, a case, and how to run it."""
    dtypes = [dtype for dtype in DTYPES if op.supports_dtype(dtype, device)]
    turn = zlib.crc32(op.full_name.encode())
    if part in ("symbolic", "training"):
        yield from _traced_trials(op, part, dtypes[0], turn)
        return
    if part != "compiled":
        found = (
            ()
            if DTYPES[0] not in dtypes
            else (cases if part == "interpreter" else gradient_cases)(op, DTYPES[0], device=device)
        )
        yield from ((f"{part}, float32", case, interpreted) for case in found)
        return
    for dtype in dtypes if device == "cpu" else dtypes[:2][turn // 2 % len(dtypes[:2]) :][:1]:
        row = f"compiled, {str(dtype).removeprefix('torch.')}" if device == "cpu" else f"compiled, {device}"
        for number, case in enumerate(cases(op, dtype, 2 if device == "cpu" else 1, device), turn):
            yield row, case, partial(compiled, door=DOORS[number % 2])


def run_operator(name, parts, device):
    """For each row, how many cases had each outcome."""
    warnings.simplefilter("ignore")  # eager warns about many samples
    gc.freeze()  # the database is large, and every collection would walk it
    (op,) = (op for op in op_db if op.full_name == name)
    rows = defaultdict(Counter)
    for part in parts:
        for row, case, run in trials(op, part, device):
            try:
                outcome = run(case)
            except Exception:
                outcome = "wrong"
                if not rows[row][outcome]:
                    print(f"WRONG: {name} ({row}; {case.label}; {run})\n{traceback.format_exc(-3)}", flush=True)
            rows[row][outcome] += 1
    return rows


def report(results, excluded):
    totals, verdicts = defaultdict(Counter), Counter()
    for rows in results:
        for row, counts in rows.items():
            totals[row] += counts
        seen = sum((counts for row, counts in rows.items() if not row.startswith(("gradients", "training"))), Counter())
        left = seen["fallback"] + seen["uncompiled"]
        verdicts[
            "partly generated" if left and seen["generated"] else "generated" if seen["generated"] else "fallback"
        ] += 1
    print(f"| Cases | {' | '.join(OUTCOMES)} |\n|{'---|' * (len(OUTCOMES) + 1)}")
    for row, counts in sorted(totals.items()):
        print(f"| {row} | {' | '.join(f'{counts[outcome]:,}' for outcome in OUTCOMES)} |")
    print(
        f"Operators: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items())}, {len(excluded)} excluded"
    )
    for name, reason in excluded.items():
        print(f"  {name}: {reason}")
    return sum(counts["wrong"] for counts in totals.values())


def main():
    parser = argparse.ArgumentParser("python -m tests.lower.op_db", description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], type=str.lower, default="cpu")
    parser.add_argument("--parts", choices=PARTS, type=str.lower, nargs="+", help="by default all, or on CUDA compiled")
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for the operators' names")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    args = parser.parse_args()
    names = [op.full_name for op in operators(args.device) if args.only.search(op.full_name)]
    if not names:
        parser.error(f"no operator's name matches {args.only.pattern!r}")
    excluded = {
        op.full_name: EXCLUDED.get(op.name, "it takes none of these dtypes on this device")
        for op in op_db
        if args.only.search(op.full_name) and op.full_name not in names
    }
    run = partial(
        run_operator, parts=args.parts or (PARTS if args.device == "cpu" else ["compiled"]), device=args.device
    )
    pool = ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) if args.jobs > 1 else None
    results = []
    try:
        for result in (pool.map if pool else map)(run, names):
            results.append(result)
    finally:
        wrong = report(results, excluded)
        if len(results) < len(names):
            print(f"Stopped at {names[len(results)]}, after {len(results)} of {len(names)} operators.", flush=True)
    return min(wrong, 1)


if __name__ == "__main__":
    sys.exit(main())
