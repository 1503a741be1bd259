"""Rewrites the `program.json` of an older format as today's, so that everything else reads only one form."""

import re
from typing import Any

from fusewright.aot.notation import Json

# These are facts about files that already exist, so they must not follow later changes to the compiler.
_MAP_FIELDS = (
    *("pointer", "offset", "width", "height", "batches"),
    *("stride", "batch_stride", "box_width", "box_height", "swizzled"),
)
_PLUGIN_PREFIX = "plugin_"
_STARTS_EARLY = -1
_BRIEF_FUNCTIONS, _BRIEF_CARVE_OUT = re.compile(r"fw_(matvec|attention(?!_tiled)|(row|pointwise)\w*_packed)"), 40


def from_format_1(program: Json) -> None:
    """In format 1 a geometry was a list of sizes, and the host inferred the rest of a CUDA launch."""
    for launch in (launch for kernel in program["kernels"] for variant in kernel for launch in variant["launches"]):
        binary = program["binaries"][launch["binary"]]
        architecture = program["devices"][binary["device"]]["target"].get("architecture", "")
        if binary["function"].startswith(_PLUGIN_PREFIX):
            launch["geometry"] = {"plugin": launch["geometry"]}
        elif architecture.startswith("sm_"):
            launch["geometry"] = {"cuda": _grid(launch, binary["function"], architecture)}
        else:
            tasks, work, workspace_bytes = launch["geometry"]
            launch["geometry"] = {"cpu": {"tasks": tasks, "work": work, "workspace_bytes": workspace_bytes}}


def _grid(launch: Json, function: str, architecture: str) -> dict[str, Any]:
    """This also takes the flag for an early start off the end of the launch's values."""
    blocks, threads, cluster, shared_bytes, *numbers = launch["geometry"]
    if starts_early := launch["values"][-1:] == [_STARTS_EARLY]:
        launch["values"].pop()
    count = len(_MAP_FIELDS)
    return {
        "blocks": blocks,
        "threads": threads,
        "cluster": cluster,
        "shared_bytes": shared_bytes,
        "carve_out": _BRIEF_CARVE_OUT if architecture == "sm_90" and _BRIEF_FUNCTIONS.match(function) else None,
        "starts_early": starts_early,
        "maps": [dict(zip(_MAP_FIELDS, numbers[at : at + count], strict=True)) for at in range(0, len(numbers), count)],
    }
