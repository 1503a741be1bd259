"""Trains one small model in several processes, with DDP, FSDP2 or tensor parallelism.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py --parallel fsdp

Each process takes a GPU if there are enough. Otherwise all run on the CPU, over gloo.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusewright

WIDTH, BATCH, LAYERS = 64, 32, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def parallelized(model: nn.Sequential, parallel: str, device: str) -> nn.Module:
    if parallel == "ddp":
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="fusewright")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for block in model:
        if parallel == "tensor":
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        block.compile(backend="fusewright")  # equal blocks share one compilation
        if parallel == "fsdp":
            fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh) if parallel == "fsdp" else model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parallel", type=str.lower, choices=("ddp", "fsdp", "tensor"), default="ddp")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")

    device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    torch.manual_seed(0)
    model = parallelized(nn.Sequential(*(Block() for _ in range(LAYERS))).to(device), arguments.parallel, device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)

    # With tensor parallelism all processes work on the same batch.
    torch.manual_seed(1 + (0 if arguments.parallel == "tensor" else dist.get_rank()))
    for step in range(1, arguments.steps + 1):
        x = torch.randn(BATCH, WIDTH, device=device)
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.4f}")
    if dist.get_rank() == 0:
        print(fusewright.stats())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
