"""Two gloo processes on loopback."""

import copy
import datetime
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import tracer

RANKS = 2
STEPS = 6


def join_and_run(rank, store, scenario, args):
    torch.set_num_threads(1)
    # A lost or extra collective shows as a timeout.
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS, timeout=timeout)
    scenario(rank, *args)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # Gloo's threads sometimes abort a process while Python shuts down.


@pytest.fixture
def on_each_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(scenario, *args):
        torch.multiprocessing.spawn(join_and_run, (tmp_path / "store", scenario, args), RANKS)

    return run


def assert_trains_alike(actual, expected, seed):
    """A few steps of both models on the same batches give the same outputs and gradients."""
    source = torch.Generator().manual_seed(seed)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (actual, expected)]

    def step(one, optimizer, x):
        optimizer.zero_grad()
        out = one(x)
        out.square().mean().backward()
        optimizer.step()
        grads = [weight.grad for weight in one.parameters()]
        return out + 0, [grad.full_tensor() if isinstance(grad, DTensor) else grad for grad in grads]

    for _ in range(STEPS):
        x = torch.randn(3, 4, generator=source)
        assert_close(step(actual, optimizers[0], x), step(expected, optimizers[1], x))


def data_parallel(rank, model):
    fast = tracer.jit(copy.deepcopy(model))
    assert_trains_alike(DistributedDataParallel(fast), DistributedDataParallel(copy.deepcopy(model)), rank)
    assert tracer.stats(fast).hits >= STEPS - 2
    outside = tracer.jit(DistributedDataParallel(copy.deepcopy(model)))
    assert_trains_alike(outside, DistributedDataParallel(copy.deepcopy(model)), rank)


def test_ddp_replays_and_gradients_match(on_each_rank, model):
    on_each_rank(data_parallel, model)


def exchange(x, gate):
    total = x * 2
    dist.all_reduce(total)
    # A check that fails here comes after a collective, which must not run again.
    total = total + 1 if gate.sum() + total.sum() * 0 > 0 else total - 1
    dist.broadcast(total, src=1)
    parts = [torch.empty_like(x) for _ in range(RANKS)]
    dist.all_gather(parts, total * x, async_op=True).wait()
    dist.barrier()
    return parts


def collectives(rank):
    fast = tracer.jit(exchange)
    for step in range(4 * STEPS):
        if rank == 1 and step == STEPS:
            tracer.reset(fast)
        flipped = step >= 2 * STEPS and (step + rank) % 3 == 0
        x, gate = torch.full((3,), float(step + rank)), torch.tensor([-1.0 if flipped else 1.0])
        assert_close(fast(x, gate), exchange(x, gate))


def test_collectives_run_once_and_in_order_when_one_rank_misses(on_each_rank):
    on_each_rank(collectives)


def sharded(rank, model):
    mesh = init_device_mesh("cpu", (RANKS,))

    def fsdp(one):
        fully_shard(one[0], mesh=mesh)
        return fully_shard(one, mesh=mesh)

    def tensor_parallel(one):
        return parallelize_module(one, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})

    for shard, seed in ((fsdp, rank), (tensor_parallel, 0)):
        assert_trains_alike(tracer.jit(shard(copy.deepcopy(model))), shard(copy.deepcopy(model)), seed)
    inner = copy.deepcopy(model)
    inner[2] = tracer.jit(inner[2])
    assert_trains_alike(fsdp(inner), fsdp(copy.deepcopy(model)), rank)


def test_fsdp2_and_tensor_parallelism_are_right(on_each_rank, model):
    on_each_rank(sharded, model)
