"""Two real processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.tiles.rank import LAYOUTS, LOSSES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tiles on two ranks")]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("transformers")
    directory = tmp_path_factory.mktemp("ranks")
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"GLOO_SOCKET_IFNAME": loopback}}
    processes = [
        subprocess.Popen([sys.executable, "-m", "tests.tiles.rank", rank, directory], **options)
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(directory / f"rank{rank}.pt") for rank in "01"]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_logits_stay_chunked_and_the_error_against_float64_is_about_the_plain_models(ranks, layout, loss):
    for result in (rank[layout, loss] for rank in ranks):
        assert "error" not in result, result["error"]
        assert result["ratio"] <= 1.25
        assert not result["notes"]
