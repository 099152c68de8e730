"""Starts real processes on this machine's loopback."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import torch

_LOOPBACK = [name for _, name in socket.if_nameindex() if name.startswith("lo")]
ON_LOOPBACK = {f"{library}_SOCKET_IFNAME": name for library in ("GLOO", "NCCL") for name in _LOOPBACK[:1]}


def on_ranks(count, module, directory, *arguments):
    """Runs `-m module ARGUMENTS directory` under torchrun, and loads the rankN.pt that each leaves there."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    rendezvous = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run(
        [*torchrun, *rendezvous, "-m", module, *arguments, directory],
        cwd=Path(__file__).parents[2],
        env=os.environ | ON_LOOPBACK,
        check=True,
        timeout=900,
    )
    return [torch.load(directory / f"rank{rank}.pt") for rank in range(count)]
