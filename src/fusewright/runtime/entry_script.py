"""Writes the script that a door calls: it reads sizes off the inputs, runs the stages and makes the outputs."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusewright import compat
from fusewright.errors import Unsupported
from fusewright.ir.graph import Operand
from fusewright.ir.sizes import Expr, Size, symbols_of
from fusewright.lower.trace import TensorRef
from fusewright.program.program import Memory, Program, Window
from fusewright.runtime.fallbacks import restrided
from fusewright.runtime.script import Script, is_plain, listed
from fusewright.runtime.stage_script import Bound


def symbol_sources(inputs: Sequence[Window | TensorRef | Size | None], spelling: str = "i{}") -> dict[Expr, str]:
    """Where each symbol's value is found among the inputs."""
    found: dict[Expr, str] = {}
    wanted: set[Expr] = set()
    for position, item in sorted(enumerate(inputs), key=lambda pair: isinstance(pair[1], tuple)):
        places = [(item, name := spelling.format(position))]
        if isinstance(item, tuple):
            places = [(size, f"{name}.size({dim})") for dim, size in enumerate(item.layout.sizes)]
            places += [(stride, f"{name}.stride({dim})") for dim, stride in enumerate(item.layout.strides)]
        wanted |= symbols_of(size for size, _ in places)
        for size, text in places:
            if isinstance(size, Expr) and size.kind == "symbol":
                found.setdefault(size, text)
    if missing := wanted - found.keys():
        raise Unsupported(f"no input gives the value of {', '.join(map(str, missing))}")
    return {symbol: found[symbol] for symbol in sorted(found, key=str)}


def write_dispatch(
    inputs: Sequence[TensorRef | Size | None], find: Callable[..., Any], latest: list[Any]
) -> tuple[Callable[..., tuple[Any, ...]], Callable[..., tuple[int, ...]]]:
    """A function that runs the case which `find` gives for the symbols' values, and one that gives those values."""
    script, values = Script(find=find, latest=latest), listed(symbol_sources(inputs, "inputs[{}]").values())
    script.lines = ["def run(*inputs):", f"  latest[0] = case = find({values})", "  return case.run(*inputs)"]
    script.lines += ["def symbols(*inputs):", f"  return ({values})"]
    return script.function("run"), script.names.pop("symbols")


def write_entry(
    program: Program,
    binders: Sequence[Callable[..., Bound]],
    restrides: bool,
    first_lines: Callable[[Script, str], list[str]] = lambda script, parameters: [],
    last_lines: Callable[[Script], list[str]] = lambda script: [],
) -> tuple[Callable[..., tuple[Any, ...]], Callable[..., tuple[int, ...]]]:
    """The function that runs the program, and one that gives the values of its first symbols."""
    script = Script(increment_versions=compat.increment_versions)
    names = {at.memory: f"i{position}" for position, at in enumerate(program.inputs) if isinstance(at, Window)}
    inputs = set(names)
    names |= {memory: script.constant(tensor) for memory, tensor in program.constants.items()}
    symbols = symbol_sources(program.inputs)
    lines = [f"{symbol} = {text}" for symbol, text in symbols.items()]
    for position, window in enumerate(program.inputs):
        if restrides and isinstance(window, Window) and position not in program.written:
            name, strides = f"i{position}", window.layout.strides
            lines.append(f"if {name}.stride() != {strides}: {name} = {script.constant(restrided)}({name}, {strides})")
    if program.written:
        lines.append(f"increment_versions(({listed(f'i{position}' for position in program.written)}))")
    needed = {window.memory for window in program.returned}
    last_stage = {memory: stage for stage in program.stages for memory in stage.takes}
    for stage, bind in zip(program.stages, binders, strict=True):
        names |= {memory: f"t{memory}" for memory in stage.gives}
        targets = listed([*(names[memory] for memory in stage.gives), *stage.binds])
        call = f"{script.constant(bind)}({listed(stage.symbols)})({listed(names[memory] for memory in stage.takes)})"
        lines.append(f"{targets} = {call}" if targets else call)
        done = [m for m in stage.takes if last_stage[m] is stage and m not in needed and names[m] == f"t{m}"]
        lines += [f"del t{memory}" for memory in done]
        lines += [f"{names[m]}.set_()" for m in stage.takes if last_stage[m] is stage and m in program.released]
    for memory in sorted(needed - names.keys()):  # returned without ever being written
        (sizes, strides, _), dtype, device = program.memories[memory]
        names[memory], keywords = f"t{memory}", f"dtype={script.constant(dtype)}, device={script.constant(device)}"
        lines.append(f"t{memory} = {script.constant(torch.empty_strided)}({sizes}, {strides}, {keywords})")

    sharing = Counter([*(window.memory for window in program.returned), *inputs])
    for operand in dict.fromkeys(leaf for leaf in program.outputs if type(leaf) is Operand):
        window = program.returned[operand.position]
        made = _output(
            script, names[window.memory], program.memories[window.memory], window, operand, sharing[window.memory] > 1
        )
        lines.append(f"r{operand.position} = {made}")
    lines += last_lines(script)
    lines.append(f"return {script.argument(program.outputs, lambda operand: f'r{operand.position}', str)}")

    parameters = listed(f"i{position}" for position in range(len(program.inputs)))
    script.lines = [f"def run({parameters}):", *("  " + line for line in first_lines(script, parameters) + lines)]
    script.lines += [f"def symbols({parameters}):", f"  return ({listed(symbols.values())})"]
    return script.function("run"), script.names.pop("symbols")


def _output(script: Script, name: str, memory: Memory, window: Window, operand: Operand, shared: bool) -> str:
    sizes, strides, offset = window.layout
    whole = (window.layout, window.dtype) == (memory.layout, memory.dtype)
    if not is_plain(memory, window, operand):
        bits = f"{operand.conj}, {operand.neg}"
        made = f"retyped({name}, {sizes}, {strides}, {offset}, {script.constant(window.dtype)}, {bits})"
        return f"{name} if ({name}.is_conj(), {name}.is_neg()) == ({bits}) else {made}" if whole else made
    if whole:
        return name
    if shared:  # a real view shares the version counter
        return f"{name}.detach().as_strided({sizes}, {strides}, {name}.storage_offset() + {offset})"
    return f"reinterpret({name}, {sizes}, {strides}, {offset})"
