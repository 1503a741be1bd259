"""A report as text, and the wording that the page shares with it."""

import re
from collections.abc import Iterable

from tabulate import tabulate

from fusewright.fusion.notes import RETURNED
from fusewright.report.model import Entry, Findings, KernelEntry

NOTHING_RAN = "No compiled code ran. Either there was no work for it, or a warning has said why it ran eagerly."
OPS_WIDTH = 44
# Where a kernel's ops do not fit, these go first.
_COMMONPLACE = ("_to_copy", "clone", "arange", "neg", "mul", "add", "sub", "div", "pow", "rsqrt")


def amount(value: float, unit: str) -> str:
    """Three digits and a prefix: `1.25 MB`, `840 µs`."""
    prefixes = {15: "P", 12: "T", 9: "G", 6: "M", 3: "k", 0: "", -3: "m", -6: "µ"}
    power = next((power for power in prefixes if value >= 0.9995 * 10.0**power), -6 if value else 0)
    return f"{float(f'{value / 10.0**power:.3g}'):g} {prefixes[power]}{unit}"


def short(text: str) -> str:
    """Each `file:line` without its folders."""
    return re.sub(r"(?<!\S)/(?!/)[^:\n]*/(?=[^/:\n]+:\d)", "", text)


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count} {noun}{plural * (count != 1)}"


def gist(entry: Entry, width: int) -> str:
    """As many of its ops as fit."""
    ops = entry.ops
    for op in (*_COMMONPLACE, *reversed(ops[1:])):
        if len(" ".join(ops)) > width - 2 and op in ops and len(ops) > 1:
            ops.remove(op)
    return " ".join(ops) + " …" * (ops != entry.ops)


def limit_of(entry: Entry) -> str:
    """The limit that it is nearest to."""
    if entry.bandwidth_share is None or entry.flop_share is None or not entry.seconds:
        return ""
    if entry.flop_share > entry.bandwidth_share:
        return f"{entry.flop_share:.0%} of FLOP rate"
    return f"{entry.bandwidth_share:.0%} of bandwidth"


def summary(report: Findings) -> str:
    launches, calls = (sum(entry.launches for entry in part) for part in (report.kernels, report.fallbacks))
    moved = amount(sum(entry.bytes_moved * entry.launches for entry in report.entries), "B")
    kernels = f"{counted(launches, 'launch', 'es')} of {counted(len(report.kernels), 'kernel')}"
    eager = f", and {counted(count, 'eager op')}" if (count := sum(report.eager_ops.values())) else ""
    return f"{kernels}, {counted(calls, 'fallback call')}, {moved} moved{eager}"


def render(report: Findings) -> str:
    parts = [f"{report.name}: {summary(report) if report.timeline else NOTHING_RAN}", report.remark]
    if report.seconds is not None and report.host_seconds is not None:
        busy = amount(sum(entry.total_seconds for entry in report.entries), "s")
        call, host = amount(report.seconds, "s"), amount(report.host_seconds, "s")
        parts.append(f"A call takes {call}. The host needs {host}; kernels and fallbacks, one at a time, {busy}.")
    for (device, dtype), limit in report.limits.items():
        rates = f"{amount(limit.bytes_per_second, 'B/s')}, {amount(limit.flops_per_second, 'FLOP/s')}"
        parts.append(f"Measured on {device}: {rates} in {str(dtype).removeprefix('torch.')}.")
    if report.timeline:
        parts.append("\n" + _table(report))
    cuts = ((kernel, cut) for kernel in report.kernels for cut in kernel.cuts if cut.reason != RETURNED)
    parts += [
        _section("Cuts", ((k.number, f"{cut.op} ({short(cut.line)}): {cut.reason}") for k, cut in cuts)),
        _section("Refused templates", ((k.number, reason) for k in report.kernels for reason in k.refusals)),
        _section("Fallbacks", ((x.number, f"{x.name} ({short(x.line)}): {x.reason}") for x in report.fallbacks)),
        _section("Copies", ((0, f"{x.op} ({short(x.line)}): {short(x.reason)}") for x in report.copies)),
        _section("Graph breaks", ((0, f"{short(x.line)}: {x.cause}") for x in report.graph_breaks)),
        _section("Ran eagerly", ((0, f"{count}× {op}") for op, count in report.eager_ops.items())),
        _section("Recompiles", ((0, f"{x.function} ({short(x.line)}): {x.cause}") for x in report.recompiles)),
    ]
    # A file name is the user's text, and must not steer a terminal.
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", "?", "\n".join(filter(None, parts)))


def _table(report: Findings) -> str:
    busy, rows = sum(entry.total_seconds for entry in report.entries), []
    for entry in report.entries:
        row = {"#": entry.number, "times": f"{entry.launches}×"}
        row["scheduler"] = entry.scheduler if isinstance(entry, KernelEntry) else "(PyTorch)"
        row["ops"] = gist(entry, OPS_WIDTH)
        row["moves"] = amount(entry.bytes_moved, "B")
        if busy:
            row |= {"each": amount(entry.seconds or 0, "s"), "share": f"{entry.total_seconds / busy:.0%}"}
            row["reaches"] = limit_of(entry)
        rows.append(row | {"line": short(entry.line)})
    sides = ["left" if name in ("scheduler", "ops", "line") else "right" for name in rows[0]]
    return tabulate(rows, "keys", colalign=sides, disable_numparse=True)


def _section(title: str, items: Iterable[tuple[int, str]]) -> str:
    """Entries that have the same to say share a line."""
    numbers: dict[str, list[str]] = {}
    for number, text in items:
        numbers.setdefault(text, []).extend([f"#{number} "] * bool(number))
    return "\n  ".join([f"\n{title}", *("".join(tags) + text for text, tags in numbers.items())]) if numbers else ""
