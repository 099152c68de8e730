"""Wrote each of `FILES`, with its commit first on the path. Later code must not write them again."""

import sys
from pathlib import Path

import torch
from torch import nn

import ckconf

RULES = {
    "full": {"match": {"name": "0"}},
    "selective": {"match": {"name": "1"}, "mode": "selective", "keep": [{"ops": ["matmul"], "in": "1"}]},
    "group": {"match": {"name": "[234]"}, "group": 3},
    "drop": {"match": {"name": r"5\.2"}, "drop_output": True},
    "disk": {"match": {"name": "6"}, "offload": "disk"},
    "cpu": {"match": {"name": "7"}, "mode": "none", "offload": "cpu"},
    "reentrant": {"match": {"name": "8"}, "mode": "reentrant"},
}
TILES = {
    "tiled": {"match": {"name": r"5\.1"}, "mode": "tiled", "rows": 64, "optional": True},
    "head": {"match": {"name": r"5\.3"}, "mode": "chunked_loss", "rows": 64},
}
FILES = {
    "d6ecb25": (Path(__file__).with_name("model.pt"), RULES),
    "1473936": (Path(__file__).with_name("model-2.pt"), RULES | TILES),
}


def plain_model():
    def block():
        return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(9)))


if __name__ == "__main__":
    path, rules = FILES[sys.argv[1]]
    torch.manual_seed(0)
    model = plain_model()
    ckconf.apply(model, {"rules": rules})
    model(torch.randn(64, 8)).sum().backward()
    model.zero_grad()
    torch.save(model, path)
