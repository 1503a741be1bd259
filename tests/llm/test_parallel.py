"""A model under `tp_plan`, in two gloo processes on loopback. Each of them runs this file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import fusewright
from tests.llm.models import assert_generates_alike, prompts, tiny


@pytest.mark.slow
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_processes(tmp_path):
    tiny().save_pretrained(tmp_path)
    command = [sys.executable, "-m", "tests.llm.test_parallel", str(tmp_path)]
    shared = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [{"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    pair = [subprocess.Popen(command, cwd=Path(__file__).parents[2], env=shared | rank) for rank in ranks]
    try:
        assert [process.wait(timeout=300) for process in pair] == [0, 0]
    finally:
        for process in pair:
            process.kill()


def generate_in_parallel(folder):
    store = (folder / "store").as_uri()
    torch.distributed.init_process_group("gloo", init_method=store, rank=int(os.environ["RANK"]), world_size=2)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    sharded = transformers.AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    assert isinstance(sharded.model.layers[0].mlp.up_proj.weight, torch.distributed.tensor.DTensor)
    jitted = fusewright.jit(sharded, strict=True)
    assert_generates_alike(whole, jitted, **prompts(30), max_new_tokens=12)
    assert_generates_alike(sharded, jitted, **prompts(20), max_new_tokens=12, do_sample=True)
    assert len(fusewright.last_run(jitted.generate).kernels) > 10  # the steps, and not only the sampler
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    generate_in_parallel(Path(sys.argv[1]))
