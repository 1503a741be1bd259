"""Paged attention: a launch that appends to the cache, one that attends for few tokens, and one for many."""

from fusewright.devices.cpu.attention import ELEMENT_COST, FLASH_QUERIES, MAX_QUERIES, flash_floats
from fusewright.devices.cpu.function import ACCESS_COST, padded
from fusewright.devices.cpu.product import row_block
from fusewright.devices.paged import POINTERS, Paged, declarations
from fusewright.fusion.geometry import Tasks
from fusewright.fusion.scheduler import Launch
from fusewright.ir.sizes import Shape, ceil_div


def paged_attention(problem: Paged) -> list[Launch]:
    def launch(kind: str, parameters: str, geometry: Shape) -> Launch:
        source = (
            f'#define FW_WIDEST 4\n#include "paged.h"\n\n{declarations(c)}\n'
            f'extern "C" int fw_paged_{kind}(fw::Task& task) {{\n'
            f"  fw::paged_{kind}<{parameters}>(task);\n  return fw::ok;\n}}\n"
        )
        return Launch("paged", f"fw_paged_{kind}", source, POINTERS, problem.values(), Tasks(*geometry))

    c, keys = problem.constants, problem.max_pages * problem.constants.page_size
    block, rows = row_block(c.group), problem.tokens * c.heads
    workspace = 4 * (block * (padded(c.depth) + padded(c.width) + padded(keys)) + padded(keys))
    work = rows * c.group * keys * (c.depth + c.width) * ELEMENT_COST
    tiles = 4 * (flash_floats(c.depth, c.width) + FLASH_QUERIES * padded(c.width))
    return [
        launch("append", "Args", (problem.tokens, rows * (c.k_width + c.v_width) * ACCESS_COST, 0)),
        launch("attend", f"Args, {block}", (rows * ceil_div(c.group, block), work, workspace)),
        launch("prefill", "Args", (rows * c.group * (problem.tokens > MAX_QUERIES), work // ELEMENT_COST, tiles)),
    ]
