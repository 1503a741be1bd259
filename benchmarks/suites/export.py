"""Saved programs: their speed beside the JIT's, the time to export beside AOTInductor's, and the time to load."""

import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from benchmarks import accuracy, spec
from benchmarks.architectures import MODEL_MODULES, build_model, random_tokens
from benchmarks.kernel_trial import GraphTrial, KernelTrial, random_floats
from benchmarks.spec import Cell, Metric, Row, Settings, Suite, Workload
from benchmarks.suites.models import CACHE_LENGTH, CACHED_TOKENS
from benchmarks.suites.products import mm_relu
from benchmarks.trial import Trial

ROOT = Path(__file__).parents[2]


class Encoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        result = self.model(x)
        return result.last_hidden_state, result.pooler_output


class DecodeStep(nn.Module):
    """The cache is this module's buffers. The position is an input, so every call does the same work."""

    def __init__(self, model: Any) -> None:
        from transformers import StaticCache

        super().__init__()
        self.model, self.cache = model, StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)
        model(random_tokens(model, 1, CACHED_TOKENS), past_key_values=self.cache, logits_to_keep=1)
        for at, layer in enumerate(self.cache.layers):
            self.register_buffer(f"keys_{at}", layer.keys)
            self.register_buffer(f"values_{at}", layer.values)

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        for at, layer in enumerate(cache.layers):
            layer.keys, layer.values = getattr(self, f"keys_{at}"), getattr(self, f"values_{at}")
            layer.cumulative_length = position.clone()
        return self.model(tokens, past_key_values=cache, use_cache=True).logits


class AheadOfTime(Trial):
    """The peers `export` and `aot-inductor` go from the model to a file, `torch.export` included. Only ours is run."""

    example: Any = None
    dynamic_shapes: Any = None
    has_rival = True

    def __init__(self, peer: str, settings: Settings, *arguments: Any) -> None:
        super().__init__("jit" if peer == "jit" else "eager", settings, *arguments)
        self.peer, self.path = peer, Path(tempfile.mkdtemp(), "model.fw")

    def export(self) -> None:
        import fusewright

        example, mode = self.example or self.inputs, self.settings.mode
        fusewright.export(self.fn, example, self.path, dynamic_shapes=self.dynamic_shapes, mode=mode)

    def first_call(self) -> Cell:
        if self.peer == "jit":
            return super().first_call()
        start = time.perf_counter()
        if self.peer == "export":
            import fusewright

            self.export()
            seconds, self.compiled = time.perf_counter() - start, fusewright.load(self.path)
        elif self.peer == "aot-inductor" and self.has_rival:
            from torch._inductor import aoti_compile_and_package

            program = torch.export.export(
                self.fn, tuple(self.example or self.inputs), dynamic_shapes=self.dynamic_shapes
            )
            aoti_compile_and_package(program, package_path=str(self.path.with_suffix(".pt2")))
            seconds = time.perf_counter() - start
        else:
            return {}
        return {"export_s": seconds}

    def check(self) -> Cell:
        return {} if self.peer == "aot-inductor" else super().check()


class ModelTrial(AheadOfTime):
    def __init__(self, peer: str, settings: Settings, model: nn.Module, inputs: list[Tensor]) -> None:
        self.calls_a_round = 32 if settings.cuda else 4
        super().__init__(peer, settings, model, inputs)

    def observe(self) -> Cell:
        """Loads the file in a new process with no compiler on its path. That process's results are the ones checked."""
        if self.peer != "export":
            return super().observe()
        torch.save(self.inputs, exchange := self.path.with_suffix(".tensors"))
        command = [sys.executable, "-m", "benchmarks.loading", self.path, exchange]
        done = subprocess.run(command, env=os.environ | {"PATH": ""}, cwd=ROOT, stdout=subprocess.PIPE, check=True)
        self.result = partial(torch.load, exchange)
        return json.loads(done.stdout)

    def run_in_float32(self) -> Any:
        for name, buffer in list(self.fn.named_buffers(recurse=False)):
            setattr(self.fn, name, buffer.float())
        return super().run_in_float32()


def example_sizes(settings: Settings) -> tuple[int, int]:
    return 8 if settings.cuda else 2, 128


class Bert(ModelTrial):
    """The example's sizes have a program of their own. A row at any others times the one for the whole range."""

    dynamic_shapes = ({0: Dim("batch", min=1, max=64), 1: Dim("length", min=1, max=512)},)

    def __init__(self, batch: int, length: int, peer: str, settings: Settings) -> None:
        model = build_model("bert-base", settings)
        self.example = [random_tokens(model, *example_sizes(settings))]
        self.has_rival &= (batch, length) == example_sizes(settings)
        tokens = torch.arange(batch * length, device=settings.device).view(batch, length) % 100  # as the C program's
        super().__init__(peer, settings, Encoder(model), [tokens])


class BertFromC(Bert):
    """The peer `export` is examples/encode.c, linked to the native host."""

    has_rival = False

    def export(self) -> None:
        from fusewright.aot import native, saving
        from fusewright.options import Options

        program = saving.exported(self.fn, self.example, None, self.dynamic_shapes)
        saving.save(program, self.path, Options.parse(self.settings.mode), host=native.build)
        folder = self.path.parent
        linking = [f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}"]
        subprocess.run(["cc", "-O2", ROOT / "examples/encode.c", "-o", folder / "encode", *linking], check=True)
        libraries = subprocess.check_output(["ldd", folder / "encode"], text=True)
        assert "libtorch" not in libraries and "libpython" not in libraries, libraries

    def run_program(self, calls: int) -> float:
        arguments = [self.path, *self.inputs[0].shape, calls, self.path.with_suffix(".raw")]
        threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        printed = subprocess.check_output(
            [self.path.with_name("encode"), *map(str, arguments)], env=os.environ | threads
        )
        return float(printed.split(b" ms")[0].split()[-1])

    def sample(self, round_index: int) -> float | None:
        return self.run_program(self.calls_a_round) if self.peer == "export" else super().sample(round_index)

    def observe(self) -> Cell:
        return {} if self.peer == "export" else super().observe()

    def result(self) -> Any:
        if self.peer != "export":
            return super().result()
        self.run_program(1)
        flat = torch.frombuffer(bytearray(self.path.with_suffix(".raw").read_bytes()), dtype=self.settings.dtype)
        eager = accuracy.tensors(self.run_eagerly())
        return [
            got.view_as(x).to(x.device) for got, x in zip(flat.split([x.numel() for x in eager]), eager, strict=True)
        ]


def resnet(batch: int, peer: str, settings: Settings) -> Trial:
    images = torch.randn(batch, 3, 224, 224, device=settings.device, dtype=settings.dtype)
    return ModelTrial(peer, settings, Encoder(build_model("resnet-50", settings)), [images])


def decode(peer: str, settings: Settings) -> ModelTrial:
    model = build_model("smollm2-135m", settings)
    inputs = [random_tokens(model, 1, 1), torch.tensor(CACHED_TOKENS, device=settings.device)]
    return ModelTrial(peer, settings, DecodeStep(model), inputs)


def decode_after_prompt(peer: str, settings: Settings) -> Trial:
    """The file's example is a prompt, and it takes any number of tokens up to that."""
    trial = decode(peer, settings)
    trial.example = [random_tokens(trial.fn.model, 1, CACHED_TOKENS // 2), trial.inputs[1]]
    trial.dynamic_shapes, trial.has_rival = ({1: Dim("tokens", min=1, max=CACHED_TOKENS // 2)}, None), False
    return trial


def split_k(peer: str, settings: Settings) -> Trial:
    class Product(AheadOfTime, GraphTrial if settings.cuda else KernelTrial):
        has_rival, units_a_second = False, 1e3

    return Product(peer, settings, mm_relu, random_floats((32, 32768), (32768, 32)))


def derive(rows: dict[str, Row]) -> None:
    ratios = [("over_jit", "time", "jit", "time"), ("over_rival", "export_s", "aot-inductor", "export_s")]
    for row in rows.values():
        for key, ours, peer, theirs in *ratios, ("over_compile", "load_s", "jit", "first_call_s"):
            if ours in row.get("export", {}) and theirs in row.get(peer, {}):
                row["export"][key] = row["export"][ours] / row[peer][theirs]


def suite(settings: Settings) -> Suite:
    batch, images = example_sizes(settings)[0], 32 if settings.cuda else 2
    workloads = [
        Workload(f"bert-base-{batch}x128", partial(Bert, batch, 128)),
        Workload(f"resnet-50-{images}", partial(resnet, images)),
        Workload("smollm2-135m-decode", decode),
        Workload("smollm2-135m-decode-from-a-prompt", decode_after_prompt),
        Workload("mm-relu-32x32x32768", split_k),
        Workload(f"bert-from-c-{batch}x128", partial(BertFromC, batch, 128)),
        Workload("bert-base-1x128", partial(Bert, 1, 128)),
        Workload("bert-base-32x384", partial(Bert, 32, 384), default=False),
        Workload("bert-from-c-1x128", partial(BertFromC, 1, 128), default=False),
    ]
    metrics = [
        Metric("time", "ms a call"),
        Metric("over_jit", "time a call, over the JIT's"),
        Metric("export_s", "export, s"),
        Metric("over_rival", "time to export, over AOTInductor's"),
        Metric("first_call_s", "cold compile, s"),
        Metric("load_s", "load in a new process, apart from reading weights, s"),
        Metric("over_compile", "time to load, over a cold compile"),
        Metric("weights_s", "reading weights, s"),
        spec.ERROR_RATIO,
    ]
    peers, enough = ("aot-inductor", "jit", "export"), 2.0 if settings.cuda else 8.0
    return Suite(
        workloads,
        peers,
        metrics,
        rounds=9,
        enough_seconds=enough,
        untimed=peers[:1],
        preload=MODEL_MODULES,
        derive=derive,
    )
