"""The commands `export` and `inspect`."""

import argparse
import importlib
import math
import sys
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusewright.aot import archive
from fusewright.aot.notation import dtype_named, range_text, size_text
from fusewright.errors import FusewrightError
from fusewright.options import MODES, Options, op_name


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("export", help="compile a .pt2 file of torch.export into a .fw file")
    add = parser.add_argument
    add("model", type=Path, help="a file from torch.export.save, which must be trusted")
    add("-o", "--output", type=Path, help="the file to write (default: the model's, ending in .fw)")
    add("--mode", choices=MODES, type=lambda text: text.lower().replace("_", "-"))
    add("--march", help="the oldest CPU that must run it, such as x86-64-v3 (default: this one)")
    add("--import", dest="modules", action="append", default=[], metavar="MODULE", help="defines custom ops or classes")
    add("--library", dest="libraries", action="append", default=[], type=Path, help="a shared library of custom ops")
    add("--native", action="store_true", help="also write a shared library and a C header, which need no Python")
    add("--shim", dest="shims", action="append", default=[], type=_shim, metavar="OP=FUNCTION", help="with --native")
    parser.set_defaults(run=_export)

    parser = subparsers.add_parser("inspect", help="check a .fw file and say what it holds, without running any of it")
    parser.add_argument("file", type=Path)
    parser.set_defaults(run=_inspect)


def _shim(text: str) -> tuple[str, str]:
    op, _, function = text.partition("=")
    if not function:
        raise argparse.ArgumentTypeError("write it like mylib::pack=mylib_pack")
    return op_name(op.strip()), function.strip()


def _export(arguments: argparse.Namespace) -> None:
    from fusewright.aot import native, saving

    if arguments.shims and not arguments.native:
        raise FusewrightError("--shim needs --native.")
    model = arguments.model.expanduser()
    output = (arguments.output or model.with_suffix(".fw")).expanduser()
    if output.exists() and output.samefile(model):
        raise FusewrightError(f"{output} is the model itself. Name another file with -o.")
    with model.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise FusewrightError(f"{model} is truncated, or is not a file from torch.export.save.")
    for library in arguments.libraries:
        torch.ops.load_library(str(library))
    sys.path.append("")  # the current folder, as under `python -m`
    try:
        for module in arguments.modules:
            importlib.import_module(module)
        with model.open("rb") as file:
            program = torch.export.load(file)
    except Exception as error:
        advice = "If it has custom ops or classes, name their module with --import."
        raise FusewrightError(f"{model} could not be read: {error}\n{advice}") from error
    routes = Counter[tuple[str, str]]()

    def host(file: Path) -> None:
        routes.update(native.build(file, dict(arguments.shims), arguments.libraries))

    saving.save(program, output, Options.parse(arguments.mode), arguments.march, host if arguments.native else None)
    with archive.opened(output) as opened:
        print(*_summary(opened), sep="\n")
    if arguments.native:
        name = native.name_for(output)
        print(f"native host: lib{name}.so, {name}.h and dlpack.h, which {'need' if routes else 'do not need'} libtorch")
        for (op, way), count in routes.items():
            print(f"  {count} x {op}: through {way}")


def _inspect(arguments: argparse.Namespace) -> None:
    with archive.opened(arguments.file) as opened:
        for name in opened.digests:
            opened.read(name)
        print(*_summary(opened), sep="\n")


def _summary(opened: archive.Archive) -> Iterator[str]:
    return ("".join(c if c.isprintable() else repr(c)[1:-1] for c in line) for line in _lines(opened))


def _lines(opened: archive.Archive) -> Iterator[str]:
    file = opened.program
    devices = [x["type"] + ("" if x["index"] is None else f":{x['index']}") for x in file["devices"]]

    def tensor(x: dict[str, Any]) -> str:
        sizes = ", ".join(size_text(size, file["sizes"]) for size in x["sizes"])
        return f"{x['dtype']}[{sizes}] on {devices[x['device']]}" + ", written" * x["written"]

    def value(saved: Any) -> str:
        if isinstance(saved, dict) and "size" in saved:
            return f"the int {size_text(saved['size'], file['sizes'])}"
        return f"fixed at {next(iter(saved.values())) if isinstance(saved, dict) else repr(saved)}"

    yield f"{opened.path}: format {archive.FORMAT}, {opened.path.stat().st_size / 1e6:.1f} MB, by {file['producer']}"
    for name, target in zip(devices, (x["target"] for x in file["devices"]), strict=True):
        needs = [target.get("plugin"), target.get("architecture"), *target.get("features", ())]
        yield f"device {name}: {' '.join(filter(None, needs)) or 'any'}"
    for x in file["inputs"]:
        yield f"input {x['name']}: {value(x['value']) if 'value' in x else tensor(x)}"
    for name, source in file["symbols"].items():
        yield f"size {name}: {range_text(source | {'scale': 1, 'shift': 0})}"
    nbytes = sum(math.prod(x["sizes"]) * dtype_named(x["dtype"]).itemsize for x in file["state"])
    yield f"weights and buffers: {len(file['state'])}, {nbytes / 1e6:.1f} MB"
    for x in file["state"]:
        if x["written"]:
            yield f"  {x['names'][0]}: {tensor(x)}"
    launches = [launch for kernel in file["kernels"] for variant in kernel for launch in variant["launches"]]
    kinds = Counter({launch["binary"]: launch["scheduler"] for launch in launches}.values())
    yield f"binaries: {', '.join(f'{count} {kind}' for kind, count in kinds.most_common()) or 'none'}"
    for number, program in enumerate(file["programs"], 1):
        steps = [step for stage in program["stages"] for step in stage["steps"]]
        calls = Counter((step["op"], step["reason"]) for step in steps if "op" in step)
        yield f"program {number}: {len(steps) - calls.total()} kernel steps, {calls.total()} fallbacks"
        for (op, reason), count in calls.items():
            yield f"  {count} x {op}: {reason}"
