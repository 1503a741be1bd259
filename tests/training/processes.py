"""What each of two gloo processes runs. It prints the name of every case that passes."""

import copy
import sys
import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fusewright
from examples.distributed import WIDTH, Block

collectives = torch.ops._c10d_functional


def compiled(function, **settings):
    return torch.compile(function, backend="fusewright", **settings)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_matches_one_process(parallelize, splits_batch, compiles_step=False, blocks=2):
    torch.manual_seed(0)
    single = nn.Sequential(*(Block() for _ in range(blocks))).double()
    model = copy.deepcopy(single)
    forward = parallelize(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, momentum=0.9, foreach=False) for each in (single, model)]
    steps = optimizers[0].step, compiled(optimizers[1].step) if compiles_step else optimizers[1].step
    for _ in range(3):
        x = torch.randn(4, WIDTH).double()
        single(x).square().mean().backward()
        launches = [fusewright.stats().kernel_launches]
        loss = forward(x.chunk(2)[dist.get_rank()] if splits_batch else x).square().mean()
        launches.append(fusewright.stats().kernel_launches)
        loss.backward()
        assert launches[0] < launches[1] < fusewright.stats().kernel_launches
        for optimizer, step in zip(optimizers, steps, strict=True):
            step()
            optimizer.zero_grad()
    torch.testing.assert_close([*map(whole, model.parameters())], [*single.parameters()], rtol=1e-9, atol=1e-12)


def ddp():
    # The weights fill two buckets, and Dynamo cuts the graph between them.
    wrap = nn.parallel.DistributedDataParallel
    assert_matches_one_process(lambda model: compiled(wrap(model, bucket_cap_mb=1)), splits_batch=True, blocks=6)


def fsdp():
    def shard(model):
        for block in model:
            block.compile(backend="fusewright")
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    assert_matches_one_process(shard, splits_batch=True, compiles_step=True)


def tensor_parallel():
    def split(model):
        for block in model:
            parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return compiled(model, fullgraph=True)

    assert_matches_one_process(split, splits_batch=False)


def assert_like_eager(function):
    """The second process is late, so that the first one's collectives are still pending while its kernels run."""
    x = torch.arange(64.0) + 100 * dist.get_rank()
    want, program = function(x), compiled(function, fullgraph=True)
    for _ in range(2):
        time.sleep(0.1 * dist.get_rank())
        torch.testing.assert_close(program(x), want)
        dist.barrier()


def collectives_keep_their_order():
    def reduce_twice(x):
        a, b = x * 2, x + 1
        dist.all_reduce(a.clone())  # no result depends on it, but the other process waits for it
        dist.all_reduce(a)
        dist.all_reduce(b, dist.ReduceOp.MAX)
        return b - a

    assert_like_eager(reduce_twice)


def operands_last_until_the_wait():
    def overlapped(x):
        sent = x * 2
        first = collectives.all_reduce(x, "sum", group)
        pending = collectives.all_to_all_single(sent, [32, 32], [32, 32], group)
        meanwhile = (sent + 1).logcumsumexp(-1).sin().logcumsumexp(-1)
        return collectives.wait_tensor(pending) + collectives.wait_tensor(first), meanwhile

    assert_like_eager(overlapped)


def a_wait_returns_its_operand():
    def in_place(x):
        total = collectives.wait_tensor(collectives.all_reduce_(x * 2, "sum", group))
        return (x + 1).logcumsumexp(-1).sin().logcumsumexp(-1) + total

    assert_like_eager(in_place)


CASES = [
    ddp,
    fsdp,
    tensor_parallel,
    collectives_keep_their_order,
    operands_last_until_the_wait,
    a_wait_returns_its_operand,
]

if __name__ == "__main__":
    warnings.simplefilter("error", fusewright.FusewrightWarning)
    dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    mesh, group = init_device_mesh("cpu", (2,)), dist.group.WORLD.group_name
    for case in CASES:
        case()
        print(case.__name__, flush=True)
        torch._dynamo.reset()
    dist.destroy_process_group()
