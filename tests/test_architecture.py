"""The rules of docs/architecture.md that can be read off the source."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fusewright

ROOT = Path(fusewright.__file__).parent
FOLDERS = "ir lower passes plan fusion devices program runtime frontend ops aot testing llm report".split()  # noqa: SIM905
FILES = sorted(path for path in ROOT.rglob("*.py") if path != ROOT / "__init__.py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def rank(part):
    return FOLDERS.index(part) if part in FOLDERS else -1


def test_a_folder_imports_only_earlier_folders():
    for path in FILES:
        own = path.relative_to(ROOT).parts[0]
        for name in imports(path):
            if name.startswith("fusewright."):
                assert rank(name.split(".")[1]) <= rank(own), (path, name)
                assert own not in ("program", "runtime") or not re.match(r"fusewright\.devices\.(cpu|cuda)", name), (
                    path,
                    name,
                )


@pytest.mark.parametrize("package", [ROOT, Path(__file__).parents[1] / "benchmarks"], ids=lambda path: path.name)
def test_imports_form_no_circle(package):
    """Those inside functions and those for type checkers count too."""
    files = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    modules = {name.removesuffix(".__init__"): path for name, path in files.items()}
    needs = {
        module: {name if name in modules else name.rpartition(".")[0] for name in imports(path)} & modules.keys()
        for module, path in modules.items()
    }
    assert any(needs.values())
    graphlib.TopologicalSorter(needs).prepare()


def test_private_pytorch_names_stay_in_compat():
    for path in FILES:
        assert not re.search(r"_inductor|import triton", path.read_text()), path
        private = re.search(r"\btorch\.(\w+\.)*(?<!aten\.)_[a-zA-Z]", path.read_text())
        assert path.parent.name == "compat" or not private, path


def test_importing_starts_nothing_and_leaves_slow_modules_alone():
    code = """if True:
        import sys, threading, torch
        before = set(sys.modules)
        import fusewright
        slow = {"torch._dynamo", "sympy", "cuda.bindings", "jinja2", "fusewright.lower.rules"}
        assert not slow & (sys.modules.keys() - before)
        assert threading.active_count() == 1 and not torch.cuda.is_initialized()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
