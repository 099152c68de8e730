"""A refusal on one of two ranks, which no launcher looks after."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckconf
from ckconf._torch.sharding import fake_world
from ckconf.runtime import ranks
from tests.distributed.launching import ON_LOOPBACK

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu(devices=2))])
def test_it_ends_the_other_rank_with_its_message_unless_it_is_caught(tmp_path, backend):
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, backend, str(rank), tmp_path / "store"],
            cwd=Path(__file__).parents[2],
            env=os.environ | ON_LOOPBACK,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        other, refusing = (process.communicate(timeout=120)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert all(process.returncode for process in processes)
    assert "went on" in other and "went on" in refusing
    message = "RecomputeError: 1 (rule 'layers') cannot be recomputed exactly"
    assert message in refusing
    assert f"ckconf, on rank 0: rank 1 has stopped the job. {message}" in other


class Drifting(nn.Linear):
    """Its scale comes from a clock, which no replay can wind back."""

    def forward(self, x):
        return (super().forward(x) * (1 + time.perf_counter() * 1e3 % 1)).sin()


def train(backend, rank, store):
    rank, ranks._POLL_SECONDS, ranks._GRACE_SECONDS = int(rank), 0.2, 0.5
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    dist.init_process_group(backend, store=dist.FileStore(store, 2), rank=rank, world_size=2)
    layers = nn.ModuleList(Drifting(8, 8, device=device) for _ in range(2))
    ckconf.apply(layers, {"rules": {"layers": {"match": {"type": "Drifting"}}}})
    with fake_world(4, device):  # as in an estimate
        time.sleep(3 * ranks._POLL_SECONDS)
    x = torch.ones(4, 8, device=device)
    if rank == 1:
        with pytest.raises(ckconf.RecomputeError):
            layers[0](x).sum().backward()
        time.sleep(1)
    dist.all_reduce(x)
    print("went on", x.sum().item(), flush=True)
    if rank == 1:
        layers[1](x).sum().backward()
    if backend == "nccl":
        dist.all_reduce(x)
        x.sum().item()
    time.sleep(600)  # gloo's own collective would fail once the other rank has gone


if __name__ == "__main__":
    train(*sys.argv[1:])
