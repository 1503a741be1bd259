"""Builds CUDA source into libraries for the emulator, with g++."""

import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from fusewright.devices.cuda.driver import nvrtc
from fusewright.errors import ToolchainError

HERE = Path(__file__).parent
# Whether this process runs under AddressSanitizer. Kernels are then built with it too.
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
# One for each way in which the headers and the schedulers differ.
ALL_TARGETS = ((8, 0), (9, 0), (10, 0))

_INCLUDES = sorted({f"-I{header.parent}" for header in nvrtc.HEADERS})
_COMMON_FLAGS = ("-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-exceptions", "-fno-rtti")
_KERNEL_FLAGS = (
    *("-Og", "-w", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    # These leave `__shared__` variables as the only zero-initialised statics.
    *("-nostdlib", "-nostdinc", "-fwhole-program", "-fno-threadsafe-statics"),
    "-fsanitize=alignment,integer-divide-by-zero",
    # The sanitizer does not know the fibres' stacks.
    *(("-fsanitize=address", "--param=asan-stack=0", "-g1") if SANITIZED else ()),
)
# Outside an unnamed namespace, the `__shared__` variables of templates would get no red zones.
_WRAPPER = """#include "builtins.h"
namespace {{
#include "twins.h"
#line 1 "{name}.cu"
{source}
}}
EMULATED_KERNEL({name})
"""


def _gxx(*arguments: str | Path, source: str = "") -> str:
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["g++", *arguments], input=source, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ToolchainError(f"g++ could not build for the emulator:\n{done.stderr}")
    return done.stdout.strip()


@functools.cache
def _emulator_digest() -> str:
    texts = [path.read_bytes() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cpp")]
    return hashlib.sha256(repr((texts, _COMMON_FLAGS, _gxx("--version"))).encode()).hexdigest()[:24]


@functools.cache
def machine() -> ctypes.CDLL:
    """machine.cpp, loaded where kernels find it. It takes seconds to build, so test processes share one copy."""
    folder = Path("~/.cache/fusewright-tests").expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"machine-{_emulator_digest()}.so"
    if not path.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _gxx(*_COMMON_FLAGS, "-O2", HERE / "machine.cpp", "-o", Path(scratch, path.name))
            Path(scratch, path.name).replace(path)
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.launch.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_uint] * 4 + [ctypes.c_bool, ctypes.c_uint64]
    library.launch.restype = ctypes.c_char_p
    return library


class Entry(ctypes.Structure):
    """`emulation::Kernel`."""

    _fields_ = [(field, ctypes.c_size_t) for field in ("run", "argument_bytes", "shared_begin", "shared_end")]


class Function(NamedTuple):
    name: str
    entry: Entry


class EmulatedToolchain:
    def __init__(self, capability: tuple[int, int], also_nvrtc: tuple[tuple[int, int], ...]) -> None:
        machine()
        self._compilers = [nvrtc.Compiler(target) for target in also_nvrtc]
        architecture = f"-D__CUDA_ARCH__={capability[0]}{capability[1]}0"
        self._flags = (*_COMMON_FLAGS, *_KERNEL_FLAGS, architecture, *nvrtc.definitions())
        others = [compiler.identity for compiler in self._compilers]
        parts = (_emulator_digest(), self._flags, nvrtc.read_headers(), others)
        self.identity = f"emulator {hashlib.sha256(repr(parts).encode()).hexdigest()}"

    def compile(self, source: str, name: str) -> bytes:
        for compiler in self._compilers:
            compiler.compile(source, name)
        text = _WRAPPER.format(name=name, source=source)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.so")
            _gxx(*self._flags, "-I", HERE, *_INCLUDES, "-xc++", "-", "-o", path, "-lm", source=text)
            return path.read_bytes()

    def load(self, binary: bytes, name: str) -> Function:
        # The loader knows a library by its path, so equal paths must mean equal contents.
        with tempfile.NamedTemporaryFile(suffix=f"{hashlib.sha256(binary).hexdigest()[:16]}.so") as file:
            file.write(binary)
            file.flush()
            return Function(name, Entry.in_dll(ctypes.CDLL(file.name), "emulated"))


def run_sanitized(*arguments: str, timeout: float = 600) -> subprocess.CompletedProcess[str]:
    """Run Python with these arguments under AddressSanitizer, where every tensor has red zones around it.

    An overrun ends the process with a report on its stderr. Give pytest `--capture=sys`, or it swallows the report.
    """
    # The sanitizer looks for the C++ library's exception functions as it starts, before PyTorch would load them.
    libraries = [_gxx(f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    options = "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:malloc_context_size=0:redzone=64"
    environment = {**os.environ, "LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, env=environment, cwd=HERE.parents[1], capture_output=True, text=True, timeout=timeout
    )
