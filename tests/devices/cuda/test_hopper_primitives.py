"""tma.cuh and wgmma.cuh one primitive at a time: on a Hopper card, or else their twins."""

import pytest
import torch

from fusewright.devices import device_for
from fusewright.devices.bound import BoundLaunch
from fusewright.fusion.geometry import Grid, TensorMap
from tests.emulation.handwritten import load

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"
)

SOURCE = """#include "tma.cuh"
#include "wgmma.cuh"
using namespace fw;
struct Args { void* p[3]; TensorMap maps[3]; };
extern "C" __global__ void __launch_bounds__(128) test(const __grid_constant__ Args args) {
  const int t = threadIdx.x;
  const TensorMap* maps = args.maps;
  u8* memory = dynamic_shared() + (0 - shared_address(dynamic_shared())) % 1024;
  u16 *tile = (u16*)memory, *other = tile + 64 * 64;
  Barrier* barrier = (Barrier*)(memory + 3 * 8192);
  if (t == 0) barrier_init(barrier, 1), barrier_init(barrier + 1, 128), fence_barrier_init();
  cluster_sync();
  BODY
  cluster_sync();
}
"""


def run(body, *tensors, blocks=1, swizzled=False):
    """The three tensors have maps with boxes of 64 x 64, if they are matrices of 16-bit elements."""
    card = device_for(tensors[0].device).card
    mapped = [at if x.dtype.itemsize == 2 else 0 for at, x in enumerate(tensors)]
    shapes = [(at, *tensors[at].shape) for at in mapped]
    maps = [TensorMap(at, 0, width, height, 1, width, width, 64, 64, swizzled) for at, height, width in shapes]
    geometry = Grid(blocks, 128, blocks, 26 * 1024, maps=tuple(maps))
    launch = BoundLaunch(load(card, SOURCE.replace("BODY", body)), ((0, 0), (1, 0), (2, 0)), (), geometry, True)
    card.launcher([launch])(*(x.data_ptr() for x in tensors))


def numbers(device, *sizes):
    return torch.randint(1, 30000, sizes, dtype=torch.int16, device=device)


def test_a_barrier_orders_several_phases(gpu):
    body = """for (int phase = 0; phase < 4; ++phase) {
      tile[128 * phase + t] = 128 * phase + t;
      barrier_arrive(barrier + 1);
      barrier_wait(barrier + 1, phase % 2);
      ((u16*)args.p[1])[128 * phase + t] = tile[128 * phase + 127 - t];
      __syncthreads();
    }"""
    out = numbers(gpu, 4, 128)
    run(body, out, out, out)
    assert torch.equal(out, torch.arange(512, device=gpu).view(4, 128).flip(1).short())


def test_a_barrier_in_another_block(gpu):
    body = """barrier_arrive_at(barrier + 1, cluster_rank() ^ 1);
    barrier_wait(barrier + 1, 0);
    ((u16*)args.p[1])[128 * blockIdx.x + t] = t;"""
    out = numbers(gpu, 2, 128)
    run(body, out, out, out, blocks=2)
    assert torch.equal(out, torch.arange(128, device=gpu).short().expand(2, -1))


@pytest.mark.parametrize("words", [1, 2, 4])
def test_a_mailbox_takes_what_all_blocks_send(gpu, words):
    body = f"""using Letter = Pack<u32, {words}>;
    Mailbox& mailbox = *(Mailbox*)(barrier + 2);
    Letter* inbox = (Letter*)tile;
    if (t == 0) mailbox.open();
    cluster_sync();
    mailbox.send(inbox + 32 * cluster_rank() + t % 32, t / 32, ((Letter*)args.p[0])[128 * blockIdx.x + t]);
    mailbox.receive(128 * sizeof(Letter));
    ((Letter*)args.p[1])[128 * blockIdx.x + t] = inbox[t];"""
    x, out = (numbers(gpu, 16, 64 * words) for _ in range(2))
    run(body, x, out, out, blocks=4)
    assert torch.equal(out.view(4, 4, -1), x.view(4, 4, -1).transpose(0, 1))


@pytest.mark.parametrize(("eviction", "blocks"), [("normal", 1), ("first", 1), ("last", 1), ("normal", 2)])
def test_a_loaded_tile_has_zeros_beyond_the_ends(gpu, eviction, blocks):
    body = f"""if (t == 0) barrier_arrive_expecting(barrier, 8192);
    if (blockIdx.x == 0 && t < 32 && elect_one()) {{
      prefetch_map(maps);
      load_tile<Eviction::{eviction}, {blocks}>(tile, maps, 8, 3, 0, barrier);
    }}
    barrier_wait(barrier, 0);
    for (int i = t; i < 4096; i += 128) ((u16*)args.p[1])[4096 * blockIdx.x + i] = tile[i];"""
    x, out = numbers(gpu, 50, 56), numbers(gpu, 64 * blocks, 64)
    run(body, x, out, out, blocks=blocks)
    assert torch.equal(out, torch.nn.functional.pad(x[3:, 8:], (0, 16, 0, 17)).repeat(blocks, 1))


@pytest.mark.parametrize(("dtype", "across"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)])
def test_wgmma(gpu, dtype, across):
    kind, step = "bf16" if dtype == torch.bfloat16 else "f16", 128 if across else 2
    body = f"""if (t == 0) {{
      barrier_arrive_expecting(barrier, 2 * 8192);
      load_tile<Eviction::normal>(tile, maps, 0, 0, 0, barrier);
      load_tile<Eviction::normal>(other, maps + 1, 0, 0, 0, barrier);
    }}
    barrier_wait(barrier, 0);
    __syncwarp();
    float c[32];
    wgmma_fence();
    #pragma unroll
    for (int k = 0; k < 4; ++k) {{
      wgmma<{kind}, {int(across)}, {int(across)}>(c, describe(tile) + k * {step}, describe(other) + k * {step}, k);
    }}
    wgmma_commit(), wgmma_wait<0>(), wgmma_settle(c);
    #pragma unroll
    for (int i = 0; i < 32; ++i) {{
      ((float*)args.p[2])[(t / 32 * 16 + t % 32 / 4 + i / 2 % 2 * 8) * 64 + i / 4 * 8 + t % 4 * 2 + i % 2] = c[i];
    }}"""
    a, b = (torch.randint(-8, 8, (64, 64), device=gpu).to(dtype) for _ in range(2))
    out = torch.empty(64, 64, device=gpu)
    run(body, a, b, out, swizzled=True)
    assert torch.equal(out.double(), a.double().T @ b.double() if across else a.double() @ b.double().T)
