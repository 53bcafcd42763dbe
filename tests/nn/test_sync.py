"""Two gloo processes under DistributedDataParallel against one process on the joined batch."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from renorm_onnx.nn import BatchRenorm1d, Schedule, SyncBatchRenorm, recalibrate
from tests.nn.paper import TIGHT, Paper, assert_exact, random_layer

# The first process gets this many of 8 examples, and the second gets the rest.
CASES = {
    "even": 4,
    "uneven": 1,
    "empty": 0,
    "masked": 3,
    "checkpointed": 5,
    "double backward": 3,
    "called twice": 6,
    "overflow": 2,
    "compiled": 3,
}


class Network(nn.Module):
    def __init__(self, case, joined):
        super().__init__()
        torch.manual_seed(0)
        self.case = case
        self.conv = nn.Conv1d(3, 4, 1, dtype=torch.float64)
        self.norm = random_layer(limits=TIGHT, kind=SyncBatchRenorm)
        if joined:
            self.norm = Paper(self.norm)

    def forward(self, x, mask):
        x = self.conv(x)
        if self.case == "checkpointed" and isinstance(self.norm, SyncBatchRenorm):
            return checkpoint(self.norm, x, use_reentrant=False)
        return self.norm(x, mask if self.case == "masked" else None)


def data(step):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(8, 3, 5, generator=generator).double() + torch.arange(8).view(8, 1, 1)
    return x, torch.rand(8, 5, generator=generator) < 0.7


def train(case, model, rows, loss_scale):
    for step in range(3):
        x, mask = data(step)
        if case == "overflow" and step == 0:
            if loss_scale > 1:
                x[0] = float("inf")
                with torch.no_grad():
                    model(x[rows], mask[rows])
            continue
        x = x[rows].requires_grad_()
        y = model(x, mask[rows])
        if case == "called twice":
            y = y * model(x.sin(), mask[rows])
        loss = y.sin().sum()
        if case == "double backward":
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        model.zero_grad()
        (loss * loss_scale).backward()  # DistributedDataParallel averages, where we want the sum.
    gradients = [parameter.grad for parameter in model.parameters()]
    return y.detach(), x.grad / loss_scale, gradients, list(model.buffers())


def averaged_by_timm(rank):
    from timm.utils import distribute_bn

    layer = BatchRenorm1d(1)
    layer.running_var.fill_(2 + 4 * rank)
    distribute_bn(layer, 2, reduce=True)
    return layer.running_var.item()


def sharded_in_bfloat16():
    """The running mean after 20 steps that would each round to nothing in bfloat16."""
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    layer, half = BatchRenorm1d(1, schedule=Schedule()), torch.bfloat16
    layer.running_mean.fill_(1)
    precision = MixedPrecision(param_dtype=half, buffer_dtype=half)
    model = FullyShardedDataParallel(
        layer, mixed_precision=precision, device_id=torch.device("cpu")
    )
    for _ in range(20):
        model(torch.tensor([[1.0], [1.25]])).sum().backward()
    return layer.running_mean.item()


def work(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=2)
    )
    results = {}
    for case, split in CASES.items():
        model = nn.parallel.DistributedDataParallel(Network(case, joined=False))
        if case == "compiled":
            model.module.compile(backend="aot_eager", fullgraph=True)
        results[case] = train(case, model, slice(split, None) if rank else slice(split), 2)

    layer, x = SyncBatchRenorm(3).double(), data(0)[0][rank::2].requires_grad_()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as collective:
        y = layer(x)
        results["collectives"] = [collective.call_count]
        y.sum().backward()
        layer.eval()(x)
        results["collectives"].append(collective.call_count)
    results["recalibrated"] = recalibrate(layer, [x]).running_mean
    results["averaged"] = averaged_by_timm(rank)
    results["sharded"] = sharded_in_bfloat16()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sync")
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.nn.test_sync", str(rank), str(folder)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes_train_as_one(ranks, case):
    y, grad, gradients, buffers = train(case, Network(case, joined=True), slice(None), 1)
    first, second = (rank[case] for rank in ranks)
    assert_exact(torch.cat((first[0], second[0])), y)
    assert_exact(torch.cat((first[1], second[1])), grad)
    assert_exact((first[2:], second[2:]), ((gradients, buffers),) * 2)


def test_one_collective_each_way(ranks):
    assert [rank["collectives"] for rank in ranks] == [[1, 2], [1, 2]]


def test_recalibration_joins_the_processes(ranks):
    for rank in ranks:
        assert_exact(rank["recalibrated"], data(0)[0].mean((0, 2)))


def test_timms_distribute_bn(ranks):
    assert [rank["averaged"] for rank in ranks] == [4, 4]


def test_fsdps_mixed_precision(ranks):
    assert ranks[0]["sharded"] == pytest.approx(1.125 - 0.125 * 0.99**20)


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
