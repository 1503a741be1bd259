"""The system's C++ compiler, and loading what it makes."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path

from fusewright.errors import ToolchainError

INCLUDE = Path(__file__).parent / "include"
COMPILERS = ("c++", "g++", "clang++")
INSTALL = "Install one (`apt install g++` or `dnf install gcc-c++`), or name it in the environment variable CXX."

FLAGS = (
    *("-std=c++17", "-O2", "-w", "-Wno-psabi", "-pipe", "-shared", "-fPIC"),
    # Round and wrap as eager does.
    *("-ffp-contract=off", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing"),
    # Kernels are vectorised already and throw nothing, so these would only cost time to compile.
    *("-fno-tree-vectorize", "-fno-exceptions", "-fno-asynchronous-unwind-tables", "-fno-stack-protector"),
)
_NATIVE = "-mcpu=native" if platform.machine() in ("aarch64", "arm64", "ppc64le") else "-march=native"
# Reading the standard libraries would take most of the linker's time. Python has loaded those that kernels call.
LINK_FLAGS = ("-nostdlib", "-lgcc") if sys.platform == "linux" else ()
# The lines of /proc/cpuinfo that decide what `native` means.
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "cpu")
# The x86 instruction sets that a compiler may use, as /proc/cpuinfo names them, with their macros.
_X86_FEATURES = {"pni": "SSE3", "bmi1": "BMI", "abm": "LZCNT", "sse4_1": "SSE4_1", "sse4_2": "SSE4_2"}
_X86_FEATURES |= {name: name.upper() for name in ("amx_tile", "amx_bf16", "amx_int8")} | {
    name: name.upper().replace("_", "")
    for name in (
        *("ssse3", "sse4a", "popcnt", "movbe", "bmi2", "avx", "avx2", "fma", "fma4", "f16c", "xop", "gfni"),
        *("avx_vnni", "avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl", "avx512ifma", "avx512vbmi"),
        *("avx512_vbmi2", "avx512_vnni", "avx512_bitalg", "avx512_vpopcntdq", "avx512_bf16", "avx512_fp16"),
    )
}


class CppToolchain:
    def __init__(self, extra_flags: Sequence[str] = (), march: str | None = None) -> None:
        self._flags = (*FLAGS, f"-march={march}" if march else _NATIVE, *extra_flags)

    @cached_property
    def command(self) -> list[str]:
        named = shlex.split(os.environ.get("CXX", ""))
        for program in named[:1] or COMPILERS:
            if path := shutil.which(program):
                return [path, *named[1:]]
        missing = f"CXX names {named[0]!r}, which was not found" if named else "none was found on PATH"
        raise ToolchainError(f"CPU kernels need a C++ compiler (g++ or clang++), but {missing}. {INSTALL}")

    @cached_property
    def identity(self) -> str:
        compiler = os.stat(self.command[0])
        headers = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(INCLUDE.glob("*.h")))).hexdigest()
        return repr((self.command, compiler.st_mtime_ns, compiler.st_size, self._flags, headers, _processor()))

    @cached_property
    def features(self) -> set[str]:
        """The instruction sets that its binaries may use. On processors other than x86, all that this one has."""
        if platform.machine() != "x86_64":
            return processor_features()
        command = [*self.command, *self._flags, "-dM", "-E", "-xc++", os.devnull]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
        if done.returncode:
            raise ToolchainError(f"The C++ compiler {command[0]} does not know the target.\n{done.stderr[:4000]}")
        macros = set(done.stdout.split())
        return {name for name, macro in _X86_FEATURES.items() if f"__{macro}__" in macros}

    def compile(self, source: str, name: str) -> bytes:
        with tempfile.TemporaryDirectory(prefix="fusewright-") as folder:
            library = Path(folder, "kernel.so")
            command = [*self.command, *self._flags, f"-I{INCLUDE}", "-xc++", "-", "-o", str(library), *LINK_FLAGS]
            try:
                done = subprocess.run(command, input=source, capture_output=True, encoding="utf-8", errors="replace")
            except OSError as error:
                raise ToolchainError(f"The C++ compiler {command[0]} could not be run: {error}. {INSTALL}") from error
            if done.returncode or not library.exists():
                raise ToolchainError(
                    f"The C++ compiler {command[0]} failed on {name} (status {done.returncode}). It must be g++ or"
                    f" clang++ with C++17; the environment variable CXX chooses another.\n{done.stderr[:4000]}"
                )
            return library.read_bytes()

    def load(self, binary: bytes, name: str) -> int:
        """The function's address. Its library stays loaded."""
        # The loader knows a library by its path, so a path must never stand for two different ones.
        digest = int.from_bytes(hashlib.sha256(binary).digest()[:12])
        try:
            if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):  # conda's Python lacks the first
                # Memory works where the temporary folder is full or forbids execution. Descriptors are reused, so
                # the hash is spelled into the path, in steps that lead nowhere.
                detour = "".join("./" if bit == "1" else ".//" for bit in f"{digest:b}")
                with open(os.memfd_create(name), "wb") as memory:
                    memory.write(binary)
                    memory.flush()
                    library = ctypes.CDLL(f"/proc/self/fd/{detour}{memory.fileno()}")
            else:
                with tempfile.NamedTemporaryFile(prefix=f"fusewright-{digest:x}-", suffix=".so") as file:
                    file.write(binary)
                    file.flush()
                    library = ctypes.CDLL(file.name)
            return ctypes.cast(library[name], ctypes.c_void_p).value or 0
        except (OSError, AttributeError) as error:
            raise ToolchainError(f"The compiled kernel {name} could not be loaded: {error}") from error


@cache
def processor_features() -> set[str]:
    fields = (line.partition(":") for line in _processor())
    return {name for field, _, names in fields if field.strip() in ("flags", "Features") for name in names.split()}


@cache
def is_intel() -> bool:
    return any("GenuineIntel" in line for line in _processor())


def _processor() -> list[str]:
    try:
        with open("/proc/cpuinfo") as file:
            first = list(iter(lambda: file.readline().strip(), ""))
    except OSError:
        return [platform.machine(), platform.node()]
    return [platform.machine(), *(line for line in first if line.partition(":")[0].strip() in _PROCESSOR_FIELDS)]
