"""Where PyTorch keeps its C++ side. A wheel has it inside the package, and conda-forge's build in the environment."""

from collections.abc import Iterable
from pathlib import Path

from torch.utils import cpp_extension

from fusewright.errors import ToolchainError


def include_flags() -> list[str]:
    return [f"-I{folder}" for folder in cpp_extension.include_paths()]


def header(name: str) -> Path:
    return _find(name, cpp_extension.include_paths())


def library(name: str) -> Path:
    return _find(name, cpp_extension.library_paths())


def _find(name: str, folders: Iterable[str]) -> Path:
    candidates = [Path(folder, name) for folder in folders]
    if found := next(filter(Path.exists, candidates), None):
        return found
    raise ToolchainError(
        f"The native host needs PyTorch's {name}, which is not at {' or '.join(map(str, candidates))}."
    )
