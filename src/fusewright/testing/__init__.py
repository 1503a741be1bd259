"""The conformance suite for a device: small programs, compiled for it and compared with eager on the CPU."""

from typing import Any

import torch

from fusewright.counters import stats
from fusewright.devices import device_for, plugin_for
from fusewright.frontend import fx
from fusewright.options import Options
from fusewright.runtime.compiled import Compiled
from fusewright.testing.programs import PROGRAMS, DeviceCheck

__all__ = ["CHECKS", "check_device"]

CHECKS = tuple(PROGRAMS)
# The elements on each side of an input, which show a write beyond it. A multiple of any alignment.
MARGIN = 256
# A second run must give the bits of the first.
RUNS = 2
# Relative and absolute. Functions and sums need not round as eager's do.
_TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def check_device(device: str | torch.device, *checks: str) -> dict[str, tuple[int, int]]:
    """Run the named checks, or all of `CHECKS`. Raises one AssertionError that lists every failure.

    Gives each check's kernel launches and fallback calls. One for a dtype that the device lacks is left out.
    """
    if unknown := [name for name in checks if name not in CHECKS]:
        raise ValueError(f"Unknown check {unknown[0]!r}. The checks are: {', '.join(CHECKS)}.")
    where = torch.empty(0, device=device).device
    counts, failures = {}, list[tuple[str, Exception]]()
    for name in checks or CHECKS:
        if PROGRAMS[name].dtype in plugin_for(where).dtypes:
            try:
                counts[name] = _check(PROGRAMS[name], where)
            except Exception as error:
                failures.append((name, error))
    if failures:
        listed = "".join(f"\n\n{name}: {type(error).__name__}: {error}" for name, error in failures)
        raise AssertionError(f"{where} fails {len(failures)} of its checks.{listed}") from failures[0][1]
    return counts


def _check(program: DeviceCheck, where: torch.device) -> tuple[int, int]:
    before, compiled = stats(), None
    generator = torch.Generator().manual_seed(0)
    for sizes in program.calls:
        inputs = program.inputs(lambda *shape: torch.randn(shape, generator=generator, device="cpu"), *sizes)
        reference, kept = _placed(inputs, torch.device("cpu"), program.shift)
        want = program.function(*reference)
        compiled = compiled or _compile(program, _placed(inputs, where, 0)[0])
        runs = []
        for _ in range(RUNS):
            placed, memories = _placed(inputs, where, program.shift)
            runs.append([x.cpu() for x in (*compiled.run(*placed), *memories)])
        names = [*want, *(f"the memory in and around input {at}" for at in range(len(inputs)))]
        for name, expected, got, again in zip(names, (*want.values(), *kept), *runs, strict=True):
            label = f"{name} at sizes {sizes}" if sizes else name
            _compare(label, got, expected, 0 if program.exact else _TOLERANCES.get(got.dtype, 0))
            _compare(f"{label}, from one run to the next", again, got, 0)
    after = stats()
    launches, calls = after.kernel_launches - before.kernel_launches, after.fallback_calls - before.fallback_calls
    if program.is_basic and device_for(where) and not launches:
        raise AssertionError("no kernel ran: the device leaves even these ops to PyTorch")
    return launches // RUNS, calls // RUNS


def _compile(program: DeviceCheck, inputs: list[torch.Tensor]) -> Compiled:
    """Dynamo is left out, since it would keep a program from before the device's plug-in was chosen."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def flat(*args: Any) -> tuple[torch.Tensor, ...]:
        return tuple(program.function(*args).values())

    module = make_fx(flat, tracing_mode="symbolic" if len(program.calls) > 1 else "fake")(*inputs)
    examples = [*map(fx.example, module.graph.find_nodes(op="placeholder"))]
    return Compiled(fx.record(module, examples, functional=True).trace, Options())


def _placed(inputs: list[torch.Tensor], where: torch.device, shift: int) -> tuple[list[Any], list[torch.Tensor]]:
    """Copies of contiguous inputs, each `shift` elements off alignment within a larger memory; and those memories."""
    placed, memories = [], []
    for x in inputs:
        memory = torch.cat([x.new_ones(MARGIN + shift), x.flatten(), x.new_ones(MARGIN)]).to(where)
        if memory.data_ptr() % (alignment := plugin_for(where).alignment):
            raise AssertionError(f"a new tensor on {where} is not aligned to {alignment} bytes, as its plug-in says")
        placed.append(memory.narrow(0, MARGIN + shift, x.numel()).view(x.shape))
        memories.append(memory)
    return placed, memories


def _compare(label: str, got: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    torch.testing.assert_close(
        got, want, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{label}: {text}"
    )
