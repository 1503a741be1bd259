"""Packs the program of a .fw file into the words that `host/table.h` reads. A tuple is a structure, in its order."""

import json
import struct
import zlib
from collections.abc import Iterator, Sequence
from functools import cache, reduce
from typing import Any

import torch

from fusewright.aot.archive import Archive
from fusewright.aot.decoding import kept_results
from fusewright.aot.native.calls import ABSENT, Calls
from fusewright.aot.native.shims import Shims, device_code, pytorch_code
from fusewright.aot.notation import Json, Saved, dtype_named, range_text
from fusewright.devices import plugin_for
from fusewright.devices.cpu.launcher import WORK_FOR_A_THREAD
from fusewright.errors import Unsupported
from fusewright.fusion.geometry import Grid, Tasks, TensorMap

OPERATIONS = ("symbol", "constant", "add", "mul", "floordiv", "mod", "min", "max", "ceil_log2", "exp2")
DEVICE_KINDS = ("cpu", "cuda", "other")
# DLDataTypeCode, by the start of a dtype's name.
DLPACK_CODES = {"int": 0, "uint": 1, "bfloat": 4, "complex": 5, "bool": 6, "float8_e4m3fnuz": 11, "float8_e4m3fn": 10}
DLPACK_CODES |= {"float8_e5m2fnuz": 13, "float8_e5m2": 12, "float8_e8m0fnu": 14, "float": 2}
_LARGEST = 2**63 - 1
_INTEGER = {"dtype": "int64", "sizes": [], "strides": []}
# In the table a launch has both kinds of geometry. The one that its device does not read is empty.
_NO_GRID, _NO_TASKS = Grid(0, 0)._asdict(), Tasks(0, 0)._asdict()


def _words(item: Any) -> Iterator[bytes]:
    if isinstance(item, int | float):
        yield struct.pack("=d" if isinstance(item, float) else "=q", item)
    elif isinstance(item, str | bytes):
        data = item.encode() if isinstance(item, str) else item
        yield from (*_words(len(data)), data, bytes(-len(data) % 8))
    else:
        yield from _words(len(item)) if isinstance(item, list) else ()
        for field in item:
            yield from _words(field)


@cache
def _dtype(name: str) -> tuple[Any, ...]:
    code = next((code for start, code in DLPACK_CODES.items() if name.startswith(start)), None)
    if code is None:
        raise Unsupported(f"DLPack has no dtype {name}")
    return name, code, dtype_named(name).itemsize, pytorch_code("dtype", name)


def _is_fixed(x: Json) -> bool:
    return "value" in x and not (isinstance(x["value"], dict) and "size" in x["value"])


class Table:
    def __init__(self, archive: Archive, shims: Shims) -> None:
        self._archive, self._file = archive, archive.program
        file = self._file
        self._operations: list[tuple[int, int, int]] = []
        self._sizes: dict[Saved, int] = {}
        # Ints are tensors on the CPU, which a file need not otherwise use.
        listed: list[Json] = [*file["devices"], {"type": "cpu", "index": None, "target": {}, "support": []}]
        self._cpu = len(listed) - 1
        self.places = [torch.device(entry["type"], entry["index"]) for entry in listed]
        devices = list(map(self._device, listed, self.places))
        self.needs_pytorch = any(DEVICE_KINDS[device[0]] == "other" for device in devices)
        self.has_gpu = any(where.type == "cuda" for where in self.places)
        if sum(where.type == "cuda" for where in self.places) > 1:
            raise Unsupported("a native host runs on one GPU, and the model uses several")
        self.calls = Calls(self, shims)
        self._given = [at for at, x in enumerate(file["inputs"]) if not _is_fixed(x)]
        binaries = [
            (x["device"], x["function"], bytes.fromhex(archive.digests[x["member"]])[:12], archive.read(x["member"]))
            for x in file["binaries"]
        ]
        fields = (
            devices,
            binaries,
            [list(map(self._variant, kernel)) for kernel in file["kernels"]],
            [self._input(file["inputs"][at]) for at in self._given],
            [self._symbol(name, symbol) for name, symbol in file["symbols"].items()],
            self.sizes(file["conditions"]),
            list(self._state()),
            list(map(self._program, file["programs"])),
            self.calls.packed,
            self._operations,
        )
        self.packed = b"".join(_words(fields))

    def _operation(self, kind: str, a: int, b: int) -> int:
        self._operations.append((OPERATIONS.index(kind), a, b))
        return len(self._operations) - 1

    def size(self, saved: Saved) -> int:
        if saved not in self._sizes:
            if not isinstance(saved, str):
                self._sizes[saved] = self._operation("constant", saved, 0)
            elif saved not in self._file["sizes"]:
                self._sizes[saved] = self._operation("symbol", len(self._operations), 0)
            else:
                kind, *operands = self._file["sizes"][saved]
                first, *rest = self.sizes(operands)
                self._sizes[saved] = reduce(lambda a, b: self._operation(kind, a, b), rest or [first], first)
        return self._sizes[saved]

    def sizes(self, saved: list[Saved]) -> list[int]:
        return list(map(self.size, saved))

    def _shape(self, x: Json, device: int) -> tuple[Any, ...]:
        return _dtype(x["dtype"]), device, self.sizes(x["sizes"]), self.sizes(x["strides"])

    def view(self, x: Json, memories: list[Json]) -> tuple[Any, ...]:
        shape = self._shape(x, memories[x["memory"]]["device"])
        return shape, x["memory"], x.get("conj", False), x.get("neg", False), self.size(x["offset"])

    def _device(self, entry: Json, where: torch.device) -> tuple[Any, ...]:
        target = entry["target"]
        if "plugin" in target:
            raise Unsupported(f"a native host cannot launch the kernels of the plug-in {target['plugin']}")
        # PyTorch allocates on a device for which Fusewright has no generator.
        kind = DEVICE_KINDS.index(where.type if plugin_for(where).borrows == where.type else "other")
        dlpack = int(torch.empty(0, device=where).__dlpack_device__()[0])
        index, runner = ABSENT if where.index is None else where.index, next(iter(entry["support"]), ABSENT)
        needs = target.get("architecture", ""), target.get("features", [])
        return kind, dlpack, device_code(where), index, *needs, runner, WORK_FOR_A_THREAD

    def _variant(self, variant: Json) -> tuple[Any, ...]:
        return self.sizes(variant["conditions"]), list(map(self._launch, variant["launches"]))

    def _launch(self, x: Json) -> tuple[Any, ...]:
        pointers = [ABSENT if at is None else at for at in x["pointers"]]
        grid, tasks = x["geometry"].get("cuda", _NO_GRID), x["geometry"].get("cpu", _NO_TASKS)
        geometries = self._grid(grid), self._record(tasks, Tasks._fields)
        return x["binary"], pointers, self.sizes(x["values"]), *geometries, self.size(x["scratch"])

    def _grid(self, x: Json) -> tuple[Any, ...]:
        maps = [(spec["pointer"], *self._record(spec, TensorMap._fields[1:])) for spec in x["maps"]]
        shape = self.size(x["blocks"]), x["threads"], x["cluster"], self.size(x["shared_bytes"])
        return *shape, ABSENT if x["carve_out"] is None else x["carve_out"], x["starts_early"], maps

    def _record(self, x: Json, fields: Sequence[str]) -> tuple[int, ...]:
        return tuple(self.size(x[field]) for field in fields)

    def _input(self, x: Json) -> tuple[Any, ...]:
        if "value" in x:
            return x["name"], self._shape(_INTEGER, self._cpu), False, self.size(x["value"]["size"])
        return x["name"], self._shape(x, x["device"]), x["written"], ABSENT

    def _symbol(self, name: str, x: Json) -> tuple[Any, ...]:
        source = self._given.index(x["input"]), ABSENT if x["dim"] is None else x["dim"], x["scale"], x["shift"]
        return self.size(name), *source, x["min"], _LARGEST if x["max"] is None else x["max"], range_text(x)

    def _state(self) -> Iterator[tuple[Any, ...]]:
        """Members are stored as they are, so the host reads each tensor straight from its place in the file."""
        with self._archive.path.open("rb") as file:

            @cache
            def contents(member: str) -> tuple[Json, int]:
                file.seek(self._archive.file.getinfo(member).header_offset + 26)  # the lengths of its name and extras
                file.seek(sum(struct.unpack("<2H", file.read(4))), 1)
                return json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.tell()

            for x in self._file["state"]:
                header, start = contents(x["member"])
                begin, end = header[x["names"][0]]["data_offsets"]
                place = file.seek(start + begin), end - begin, zlib.crc32(file.read(end - begin))
                yield x["names"], self._shape(x, x["device"]), x["written"], *place

    def _program(self, program: Json) -> tuple[Any, ...]:
        memories, inputs = program["memories"], [program["inputs"][at] for at in self._given]
        outputs = [output for x in program["outputs"] if (output := self._output(x, memories))]
        return (
            self.sizes(program["conditions"]),
            [self._shape(x, x["device"]) for x in memories],
            [ABSENT if memory is None else memory for memory in inputs],
            list(map(tuple, program["state"])),
            self._stages(program["stages"], memories, {output[1] for output in outputs}),
            outputs,
        )

    def _output(self, saved: Any, memories: list[Json]) -> tuple[Any, ...] | None:
        match saved:
            case {"tensor": view} | {"item": view}:
                if view.get("conj") or view.get("neg"):
                    raise Unsupported("it returns a lazily conjugated or negated view, which DLPack cannot describe")
                return self.view(view, memories)
            case {"size": size} | {"truth": size} | int(size):
                return self._shape(_INTEGER, self._cpu), ABSENT, False, False, self.size(size)
        return None

    def _stages(self, stages: list[Json], memories: list[Json], returned: set[int]) -> list[tuple[Any, ...]]:
        packed, last_lists = [], dict[int, list[int]]()  # for each memory, the dead of the last step that has it
        for stage in stages:
            steps = []
            for step in stage["steps"]:
                call, needs = self.calls.add(step, memories) if "op" in step else (ABSENT, step["memories"])
                steps.append((step["device"], step.get("kernel", ABSENT), call, needs, dead := list[int]()))
                last_lists |= dict.fromkeys([*needs, *(x["memory"] for x in kept_results(step).values())], dead)
            placed = ([(key, self.size(size)) for key, size in stage[part]] for part in ("arenas", "offsets"))
            packed.append((*placed, steps))
        for memory in sorted(last_lists.keys() - returned):
            last_lists[memory].append(memory)
        return packed
