"""Time Fusewright beside eager PyTorch and Inductor, and check every result against eager.

The exit status is 1 if any cell failed or is wrong.
"""

import argparse
import json
import os
import signal
import sys

import torch

from benchmarks.runner import Runner
from benchmarks.spec import PEERS, Settings

SUITES = (
    "fusions",
    "products",
    "quantized",
    "models",
    "sweep",
    "overhead",
    "shapes",
    "scaling",
    "generate",
    "serving",
    "attention",
    "training",
    "export",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    # A flag that is not given keeps the default of its field in `Settings`.
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("suite", choices=SUITES)
    add = parser.add_argument_group("what to run").add_argument
    add("--device", choices=("cpu", "cuda"), help="cuda, in bf16, if there is a GPU; otherwise cpu, in fp32")
    add("--peers", nargs="+", choices=PEERS, help="'fusewright' is the torch.compile door; 'dynamo' has no back end")
    add("--only", nargs="+", metavar="NAME", help="workloads, by a name or a part of one; 'all' adds the optional ones")
    add("--list", action="store_true", help="print the suite's workloads and default peers")
    add("--mode", help="mode= for our peers")
    add("--options", type=json.loads, metavar="JSON", help="options= for our peers")
    add("--quantize", choices=("int8", "fp8", "int4"), help="generate: quantize the model, and on the CPU its head too")
    add("--threads", type=positive, help="PyTorch's CPU threads")

    add = parser.add_argument_group("what to report").add_argument
    add("--json", metavar="FILE", help="also write the results here, again after each row")
    add("--warm", action="store_true", help="also time the first call in a new process with a warm disk cache")
    add("--profile", action="store_true", help="print the time of each kernel for our peers")

    add = parser.add_argument_group("workers").add_argument
    add("--jobs", type=positive, help="how many compile at once; fewer give cleaner first-call times and autotuning")
    add("--timeout", type=float, metavar="S", help=f"seconds that one worker may work (default {Settings.timeout})")
    add("--isolate", action="store_true", help="a process for each small workload too, so that a crash costs one cell")
    add("--inductor-threads", type=positive, help="Inductor's compile threads in each worker (default: up to 8)")
    add("--cache-dir", metavar="DIR", help="keep the caches here between runs; first calls are then not cold")

    add = parser.add_argument_group("sizes").add_argument
    add(
        "--shrink",
        type=positive,
        help="kernel suites and sweep: divide the sizes by this (default 1 on CUDA, 8 on CPU)",
    )
    add("--layers", type=positive, help="models, shapes, generate: cut the transformers to this many layers")
    add("--pairs", type=positive, help=f"shapes: different shapes, each called three times (default {Settings.pairs})")
    add("--random-pairs", type=positive, help=f"shapes: random shapes, called once (default {Settings.random_pairs})")
    add("--ops", type=positive, help=f"scaling: ops in the small graph, a tenth of the large (default {Settings.ops})")
    add("--new-tokens", type=positive, help=f"generate: timed tokens of a call (default {Settings.new_tokens})")
    return parser


def main() -> int:
    parser = make_parser()
    given = vars(parser.parse_args())
    only_list = given.pop("list", False)
    device = given.setdefault("device", "cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not only_list and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU here; pass --device cpu")
    if "threads" in given:
        torch.set_num_threads(given["threads"])
    cores = len(os.sched_getaffinity(0))
    # On CPU a first call runs the workload too, on the cores that another worker's compiler would take.
    given.setdefault("jobs", cores if device == "cuda" else 1)
    given.setdefault("inductor_threads", min(8, cores))
    settings = Settings(module=f"benchmarks.suites.{given.pop('suite')}", **given)

    if only_list:
        suite = settings.load_suite()
        for workload in suite.workloads:
            print(workload.name, "" if workload.default else "(optional)")
        print("peers:", *suite.peers)
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # the workers are ended, and what there is gets printed
    runner = Runner(settings)
    try:
        report = runner.run()
    except KeyboardInterrupt:
        runner.report.interrupted = True
        report = runner.report
        report.progress("interrupted")  # saves the samples so far
    print(f"\n{report}")
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
