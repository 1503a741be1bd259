"""One launch from one or more parts: independent kernels that each take a range of its blocks."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

from fusewright.devices.cuda.driver.card import Card
from fusewright.devices.cuda.driver.tensor_maps import MAP_BYTES
from fusewright.devices.cuda.writing.body import Body
from fusewright.devices.render import Writer, banner, kernel_name
from fusewright.fusion.geometry import Grid, TensorMap
from fusewright.fusion.kernel import Kernel
from fusewright.fusion.scheduler import SCRATCH, Launch
from fusewright.ir.sizes import Shape, Size
from fusewright.plan.assumptions import Assumptions

# Kernel arguments are limited to 4 KB.
MAX_ARGUMENTS = 500
# All `__shared__` variables of a kernel must fit in this, unless it is compiled for sm_90a. More has to be dynamic.
MAX_STATIC_BYTES = 48 * 1024
DYNAMIC_ALIGNMENT = 128  # which may leave a gap after the static variables
# Kernels overlap on a multiprocessor only if they divide its memory alike between L1 and shared memory. So the brief
# kernels of a decode step all ask for the same percentage, on the cards where it was measured. Long reductions do not,
# because they would miss the L1.
BRIEF_CARVE_OUTS = {(9, 0): 40}
_REPORTED = ("blocks", "threads", "cluster", "shared_bytes")


class Part(NamedTuple):
    scheduler: str
    header: str
    template: str  # called as `template(body, block)`; it waits for the previous kernel itself
    members: str  # of the functor
    values: Shape
    blocks: Size
    threads: int
    cluster: int = 1
    shared_bytes: Size = 0  # dynamic; the parts of a launch use the same bytes, since a block runs only one of them
    static_bytes: int = 0  # at least what the template's `__shared__` variables take; those of a launch's parts add up
    brief: bool = False  # it runs for microseconds among others like it, and asks for their carve-out
    brief_if_packed: bool = False  # it is brief whenever it shares a launch
    blocks_per_multiprocessor: int = 1  # that registers must leave room for
    scratch: Size = 0  # bytes; a part that has some gets it as the pointer after its buffers, and a launch to itself
    maps: tuple[TensorMap, ...] = ()  # of its buffers; the functor's third member points to them
    prefetches: bool = False  # the template is told when it must wait before all else, and fills L2 meanwhile
    refusals: tuple[str, ...] = ()  # why better schedulers did not take the kernel, for reports
    then: "Part | None" = None  # a further launch, which reads the scratch, and may have one after it too


def part(scheduler: str, template: str, body: Body, blocks: Size, threads: int, **rest: Any) -> Part:
    values = tuple(body.arguments.values)
    return Part(scheduler, f"{scheduler}.cuh", template, str(body.out), values, blocks, threads, **rest)


def launches(kernels: Sequence[Kernel], parts: Sequence[Part], sizes: Assumptions, card: Card) -> list[Launch]:
    """As few launches as the parts' block shapes and the card's limits allow."""
    groups: list[list[int]] = []
    for which in range(len(parts)):
        for group in groups:
            if _can_share(kernels, parts, [*group, which], sizes, card):
                group.append(which)
                break
        else:
            groups.append([which])
    made = []
    for group in groups:
        made.append(_launch(kernels, parts, group, card))
        then = parts[group[0]].then
        while then:
            made.append(_launch(kernels, [then] * len(parts), group, card))
            then = then.then
    return made


def _is_a_rider(own: Part) -> bool:
    """One block that takes whatever a launch gives its others."""
    return own.blocks == 1 and own.shared_bytes == 0


def _main(parts: Sequence[Part], group: list[int]) -> Part:
    return next((parts[k] for k in group if not _is_a_rider(parts[k])), parts[group[0]])


def _can_share(
    kernels: Sequence[Kernel], parts: Sequence[Part], group: list[int], sizes: Assumptions, card: Card
) -> bool:
    """Whether the last part of the group may join the launch of the others."""
    main = _main(parts, group)
    for own in (parts[k] for k in group):
        same_memory = own.shared_bytes == main.shared_bytes or _is_a_rider(own)
        if (own.threads, own.cluster) != (main.threads, main.cluster) or not same_memory or own.scratch != 0:
            return False
    words = sum(len(kernels[k].buffers) + len(parts[k].values) + 1 + len(parts[k].maps) * MAP_BYTES // 8 for k in group)
    # Parts with the same code share its variables.
    static = sum({(parts[k].template, parts[k].members): parts[k].static_bytes for k in group}.values())
    if words > MAX_ARGUMENTS or static > MAX_STATIC_BYTES:
        return False
    return not static or sizes.at_most(static + DYNAMIC_ALIGNMENT + main.shared_bytes, card.shared_memory)


def _launch(kernels: Sequence[Kernel], parts: Sequence[Part], group: list[int], card: Card) -> Launch:
    def code(which: int) -> tuple[str, str]:
        return parts[which].template, parts[which].members

    group = sorted(group, key=code)
    first = _main(parts, group)
    pointers: list[tuple[int, int]] = []
    values: list[Size] = []
    maps: list[TensorMap] = []
    if len(group) > 1:  # the arguments begin with the number of blocks in each part
        values += [parts[which].blocks for which in group]
    structs, entry = Writer(), Writer(depth=1)
    entry.line("fw::u32 block = blockIdx.x;")
    done = 0
    for number, ((template, members), same) in enumerate(groupby(group, code)):
        twins = list(same)
        buffers, integers = len(kernels[twins[0]].buffers), len(parts[twins[0]].values)
        structs.line(f"struct Body{number} {{\n{members}}};\n")
        mapped = len(parts[twins[0]].maps)
        rest = "block" + ", held_back" * parts[twins[0]].prefetches
        if len(group) == 1:
            entry.line(f"{template}(Body0{{a.p, a.n{', a.maps' * bool(mapped)}}}, {rest});")
        else:
            with entry.block(f"if (const int k = fw::find_part<{len(twins)}>(block, a.n + {done}); k < {len(twins)})"):
                fields = f"a.p + {len(pointers)} + k * {buffers}, a.n + {len(values)} + k * {integers}"
                fields += f", a.maps + {len(maps)} + k * {mapped}" * bool(mapped)
                entry.line(f"return {template}(Body{number}{{{fields}}}, {rest});")
        done += len(twins)
        for k, which in enumerate(twins):
            maps += [own._replace(pointer=own.pointer + len(pointers) + k * buffers) for own in parts[which].maps]
        pointers += [(which, buffer) for which in twins for buffer in range(buffers)]
        values += [value for which in twins for value in parts[which].values]
    pointers += [SCRATCH] * (first.scratch != 0)
    opening = f"  const bool held_back = !a.n[{len(values)}];\n"
    opening += "  if (held_back) fw::wait_for_previous_kernel();\n" * any(not parts[k].prefetches for k in group)

    fused = [kernels[which] for which in group]
    name = kernel_name(first.scheduler, fused) + "_packed" * (len(group) > 1)
    resident = (parts[k].blocks_per_multiprocessor for k in group if not _is_a_rider(parts[k]))
    bounds = f"{first.threads}, {min(resident, default=1)}"
    source = (
        banner(fused)
        + "".join(f'#include "{header}"\n' for header in dict.fromkeys(parts[which].header for which in group))
        + f"\n{structs}struct Args {{\n  void* p[{len(pointers)}];\n  fw::i64 n[{len(values) + 1}];\n"
        + f"  fw::TensorMap maps[{len(maps)}];\n" * bool(maps)
        + "};\n\n"
        + f'extern "C" __global__ void __launch_bounds__({bounds}) {name}(const __grid_constant__ Args a) '
        + f"{{\n{opening}{entry}}}\n"
    )
    scheduler = "+".join(dict.fromkeys(parts[which].scheduler for which in group))
    is_brief = first.brief or (first.brief_if_packed and len(group) > 1)
    grid = Grid(
        sum(parts[which].blocks for which in group),
        first.threads,
        first.cluster,
        first.shared_bytes,
        carve_out=BRIEF_CARVE_OUTS.get(card.capability) if is_brief else None,
        starts_early=True,
        maps=tuple(maps),
    )
    templates = " ".join(dict.fromkeys(parts[which].template for which in group))
    named = (("template", templates), *((field, getattr(grid, field)) for field in _REPORTED))
    refusals = tuple(dict.fromkeys(reason for which in group for reason in parts[which].refusals))
    return Launch(scheduler, name, source, tuple(pointers), tuple(values), grid, first.scratch, named, refusals)
