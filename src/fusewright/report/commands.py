"""`fusewright doctor`, `cache` and `run`."""

import argparse
import os
import platform
import runpy
import shlex
import sys
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fusewright.counters import stats
from fusewright.devices import device_for
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.errors import FusewrightError
from fusewright.frontend.jit import jit
from fusewright.report.text import amount, counted
from fusewright.runtime.caches import disk_cache


def add_commands(subparsers: Any) -> None:
    subparsers.add_parser("doctor", help="check the toolchains, devices and cache").set_defaults(run=_doctor)

    cache = subparsers.add_parser("cache", help="show or empty the cache folder")
    cache.add_argument("action", type=str.lower, choices=("info", "clear"))
    cache.set_defaults(run=_cache)

    run = subparsers.add_parser("run", help="run a script with Fusewright as the default back end of torch.compile")
    # One list, so that argparse leaves every argument of the script alone.
    run.add_argument("command", nargs=argparse.PARSER, metavar="script.py")
    run.set_defaults(run=_run)


def _doctor(_: argparse.Namespace) -> int:
    devices = [torch.device("cpu"), *(torch.device("cuda", index) for index in range(torch.cuda.device_count()))]
    print(f"Python {platform.python_version()}, PyTorch {torch.__version__}, {platform.platform()}")
    checks = [("cache", _try_cache), ("back end", _try_backend)]
    checks += [(str(device), partial(_try_device, device)) for device in devices]
    failures = 0
    for name, check in checks:
        try:
            verdict = f"ok      {check()}"
        except (RuntimeError, OSError) as error:
            verdict, failures = f"FAILED  {error}", failures + 1
        print(f"{name:10}{verdict}", flush=True)
    if len(devices) == 1:
        cause = "PyTorch sees no GPU" if torch.version.cuda else "this PyTorch was built without CUDA"
        print(f"{'cuda':10}absent  {cause}")
    return int(failures > 0)


def _try_cache() -> str:
    disk_cache.require_writable()
    return _cache_summary()


def _try_backend() -> str:
    if "fusewright" not in torch.compiler.list_backends():
        raise FusewrightError('torch.compile does not know backend="fusewright". Install the package with pip.')
    return 'torch.compile knows backend="fusewright"'


def _try_device(where: torch.device) -> str:
    device = device_for(where)
    if device is None:
        raise FusewrightError("No code is generated for this kind of device.")
    # A number of its own makes a kernel that no cache has, so the compiler has to work.
    offset = int.from_bytes(os.urandom(3)) / 2**24

    def trial(x: torch.Tensor) -> torch.Tensor:
        return (x + offset).softmax(-1)

    compiled, x, before = jit(trial, strict=True), torch.randn(8, 100, device=where), stats()
    results = [compiled(x) for _ in range(3)]
    if stats().kernel_launches == before.kernel_launches or not torch.allclose(results[-1], trial(x), atol=1e-6):
        raise FusewrightError("A trial kernel did not give eager's result.")
    if where.type == "cuda":
        hardware, compiler = torch.cuda.get_device_name(where), " ".join(device.toolchain.identity.split()[:3])
    else:
        hardware, compiler = counted(torch.get_num_threads(), "thread"), shlex.join(CppToolchain().command)
    return f"{hardware}, {compiler}: a trial kernel compiled and gave eager's result"


def _cache(arguments: argparse.Namespace) -> None:
    if arguments.action == "clear":
        files = disk_cache.files()
        for _, path in files:
            path.unlink(missing_ok=True)
        print(f"Removed {counted(len(files), 'file')} from {disk_cache.folder()}")
    else:
        print(_cache_summary())


def _cache_summary() -> str:
    sizes = [status.st_size for status, _ in disk_cache.files()]
    used = f"{amount(sum(sizes), 'B')} of {amount(disk_cache.MAX_BYTES, 'B')}"
    return f"{disk_cache.folder()}: {counted(len(sizes), 'file')}, {used}"


def _run(arguments: argparse.Namespace) -> int:
    sys.argv = arguments.command
    script = Path(sys.argv[0])
    if not script.is_file():
        raise FusewrightError(f"There is no script {sys.argv[0]!r}.")
    sys.path.insert(0, str(script.resolve().parent))
    if hasattr(torch.compiler, "set_default_backend"):
        torch.compiler.set_default_backend("fusewright")
    else:  # an older PyTorch can only be told to replace every back end
        torch.compiler.set_stance(force_backend="fusewright")
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except Exception:  # the script's own, which `main` must not shorten to a line
        traceback.print_exc()
        return 1
    return 0
