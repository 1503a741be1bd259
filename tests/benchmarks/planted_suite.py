"""A suite with a right workload, one that is wrong when compiled, one that raises and one that ends its process."""

import os

import torch

from benchmarks.spec import RIVALS, Metric, Suite, Workload
from benchmarks.trial import Trial


def right(x):
    return x.sin()


def wrong(x):
    return x.sin() + (0.01 if torch.compiler.is_compiling() else 0)


def raises(x):
    raise ValueError("planted")


class DiesInCheck(Trial):
    def check(self):
        os._exit(3)


def suite(settings):
    def workload(name, fn, trial=Trial):
        return Workload(name, lambda peer, settings: trial(peer, settings, fn, [torch.randn(16)]))

    workloads = [workload(fn.__name__, fn) for fn in (right, wrong, raises)] + [workload("dies", right, DiesInCheck)]
    return Suite(workloads, ("eager", "dynamo"), [Metric("time", "ms", RIVALS)], rounds=3, share_workers=True)
