"""CUDA C++ to a cubin, through NVRTC. This needs neither a card nor a toolkit."""

import functools
import hashlib
import importlib
from pathlib import Path
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import ToolchainError

# Each header lies beside the scheduler that uses it, and is included by its bare name.
HEADERS = sorted(Path(__file__).parent.parent.rglob("*.cuh"))
OLDEST_CAPABILITY = (8, 0)
# Without --fmad=false a product and a sum would be rounded once, where eager rounds twice.
_FLAGS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space", "--no-source-include")


def _cuda_major() -> str:
    return (torch.version.cuda or "13").partition(".")[0]


def bindings(name: str) -> Any:
    """A module of `cuda.bindings`, imported on demand because a user without a GPU may not have it."""
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise ToolchainError(
            f"Fusewright needs cuda-bindings to run on CUDA, and importing it failed ({error}). "
            f"Install it with `pip install 'cuda-bindings=={_cuda_major()}.*'`."
        ) from error


def read_headers() -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in HEADERS}


@functools.cache
def definitions() -> tuple[str, ...]:
    """The macros that the headers expect. PyTorch's versions differ in what an overflow of float8 gives."""
    with compat.without_modes(), compat.without_torch_function():
        overflowed = torch.full((), 1e3, dtype=torch.float32, device="cpu").to(torch.float8_e4m3fn).item()
    return (f"-DFW_E4M3_SATURATES={int(overflowed == 448)}",)


class Compiler:
    """Compiles for one compute capability. NVRTC runs without the GIL, so threads compile side by side."""

    def __init__(self, capability: tuple[int, int]) -> None:
        architecture = capability[0] * 10 + capability[1]
        if capability < OLDEST_CAPABILITY:
            raise ToolchainError(
                f"Fusewright needs a GPU of sm_80 (A100, RTX 30) or later, and this one is sm_{architecture}. "
                "Use a newer GPU, or move the model to the CPU."
            )
        self._api = api = bindings("nvrtc")
        try:
            version = self._check(api.nvrtcVersion())
        except (RuntimeError, OSError) as error:
            package = "nvidia-cuda-nvrtc-cu12" if _cuda_major() == "12" else f"'nvidia-cuda-nvrtc=={_cuda_major()}.*'"
            raise ToolchainError(
                f"Fusewright needs NVRTC to compile for CUDA. Install it with `pip install {package}`. "
                f"Loading it failed: {error}"
            ) from error
        release = f"NVRTC {version[0]}.{version[1]}"
        if architecture not in self._check(api.nvrtcGetSupportedArchs())[0]:
            raise ToolchainError(
                f"{release} cannot compile for sm_{architecture}. Install a PyTorch built for a newer CUDA."
            )
        # Only the "a" target has Hopper's wgmma.
        self.target = f"sm_{architecture}{'a' * (architecture == 90)}"
        flags = [f"--gpu-architecture={self.target}", *_FLAGS, *definitions()]
        if version >= (12, 4):
            flags.append("--minimal")  # compiles sooner, without textures and the device runtime
        self._flags = [flag.encode() for flag in flags]
        self._headers = read_headers()
        digest = hashlib.sha256(repr(self._headers).encode()).hexdigest()
        self.identity = " ".join([release, *flags, digest])

    def compile(self, source: str, name: str) -> bytes:
        api = self._api
        names, texts = [header.encode() for header in self._headers], list(self._headers.values())
        (program,) = self._check(
            api.nvrtcCreateProgram(source.encode(), f"{name}.cu".encode(), len(names), texts, names)
        )
        try:
            (status,) = api.nvrtcCompileProgram(program, len(self._flags), self._flags)
            if status:
                log = self._read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog)
                text = log.rstrip(b"\0").decode(errors="replace")
                raise ToolchainError(f"NVRTC could not compile {name} for {self.target} ({status.name}):\n{text}")
            return self._read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN)
        finally:
            self._check(api.nvrtcDestroyProgram(program))

    def _read(self, program: Any, get_size: Any, get: Any) -> bytes:
        buffer = bytearray(self._check(get_size(program))[0])
        self._check(get(program, buffer))
        return bytes(buffer)

    @staticmethod
    def _check(results: tuple[Any, ...]) -> tuple[Any, ...]:
        if results[0]:
            raise ToolchainError(f"A call of NVRTC failed with {results[0].name}.")
        return results[1:]
