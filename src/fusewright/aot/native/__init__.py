"""The native host: a shared library and a C header that run a .fw file with no Python.

The C++ in `host/` is the same for every model, and is compiled once. A model adds a table and the calls of its shims.
"""

import hashlib
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fusewright.aot import archive
from fusewright.aot.native import installation
from fusewright.aot.native.shims import Shims
from fusewright.aot.native.table import Table
from fusewright.devices.cpu.toolchain import CppToolchain
from fusewright.errors import ToolchainError
from fusewright.runtime.caches import disk_cache

HOST = Path(__file__).parent / "host"
DLPACK = installation.header("ATen/dlpack.h")
FLAGS = ("-O2", "-w", "-fPIC", "-fwrapv", "-fvisibility=hidden", f"-I{HOST}", "-I.")
# PyTorch's C++ headers need a later standard than the host does.
SOURCES = {"host.cpp": ("-std=c++17",), "dispatcher.cpp": ("-std=c++20", "-O1", *installation.include_flags())}


def name_for(path: Path) -> str:
    """The name of the header and the library, and the prefix of its functions."""
    name = re.sub(r"\W", "_", path.stem, flags=re.ASCII)
    return name if name[0].isalpha() and name != DLPACK.stem else f"model_{name}"


def build(
    path: Path, shims: Mapping[Any, str] | None = None, libraries: Sequence[Path] = ()
) -> Counter[tuple[str, str]]:
    """Writes the host beside the file, and counts the fallbacks by op and way. `shims` names C functions for ops."""
    name, used = name_for(path), Shims(shims or {})
    with archive.opened(path) as opened:
        table = Table(opened, used)
    sources = [*SOURCES] if table.calls.dispatches else ["host.cpp"]
    linked = [library.resolve() for library in libraries]
    if table.calls.routes or table.needs_pytorch:
        names = ("libtorch_cpu.so", "libc10.so", *["libtorch_cuda.so"] * table.has_gpu)
        linked += map(installation.library, names)
    search = [word for folder in dict.fromkeys(x.parent for x in linked) for word in ("-Xlinker", f"-rpath={folder}")]

    with tempfile.TemporaryDirectory(prefix="fusewright-") as scratch:
        folder = Path(scratch)
        shutil.copyfile(DLPACK, folder / DLPACK.name)
        (folder / "table.bin").write_bytes(table.packed)
        (folder / "shims.inc").write_text(used.source())
        (folder / "exports.cpp").write_text((HOST / "exports.cpp").read_text().replace("model_", f"{name}_"))
        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(lambda source: _object(source, folder), sources))
        library = ("-shared", "-o", str(path.resolve().with_name(f"lib{name}.so")), f"-Wl,-soname,lib{name}.so")
        # Libraries of custom ops are needed for their registrations, although no symbol of theirs may be used.
        needed = ("-Wl,--no-undefined,--no-as-needed", *map(str, linked), *search, "-lgomp", "-ldl")
        _compile(folder, "-std=c++17", "exports.cpp", *objects, *library, *needed)
    path.with_name(f"{name}.h").write_text((HOST / "model.h").read_text().replace("model_", f"{name}_"))
    shutil.copyfile(DLPACK, path.with_name(DLPACK.name))
    return table.calls.routes


def _object(source: str, folder: Path) -> str:
    text = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(HOST.iterdir()))).hexdigest()
    key = disk_cache.key(CppToolchain().identity, torch.__version__, repr((FLAGS, source, SOURCES[source])), text)
    made = folder / f"{source}.o"
    if (saved := disk_cache.read(key)) is None:
        _compile(folder, *SOURCES[source], "-c", str(HOST / source), "-o", made.name)
        disk_cache.write({key: made.read_bytes()})
    else:
        made.write_bytes(saved)
    return made.name


def _compile(folder: Path, *arguments: str) -> None:
    command = [*CppToolchain().command, *FLAGS, *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        advice = "Name the library that defines a shim with --library.\n" * ("undefined reference" in done.stderr)
        raise ToolchainError(f"The C++ compiler could not build the native host.\n{advice}{done.stderr[:4000]}")
