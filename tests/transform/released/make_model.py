"""Wrote `model.pt`, with commit d6ecb25 first on the path. Later code must not write it again."""

from pathlib import Path

import torch
from torch import nn

import ckconf

PATH = Path(__file__).with_name("model.pt")
RULES = {
    "full": {"match": {"name": "0"}},
    "selective": {"match": {"name": "1"}, "mode": "selective", "keep": [{"ops": ["matmul"], "in": "1"}]},
    "group": {"match": {"name": "[234]"}, "group": 3},
    "drop": {"match": {"name": r"5\.2"}, "drop_output": True},
    "disk": {"match": {"name": "6"}, "offload": "disk"},
    "cpu": {"match": {"name": "7"}, "mode": "none", "offload": "cpu"},
    "reentrant": {"match": {"name": "8"}, "mode": "reentrant"},
}


def plain_model():
    def block():
        return nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Dropout(0.1))

    return nn.Sequential(*(block() for _ in range(9)))


if __name__ == "__main__":
    torch.manual_seed(0)
    model = plain_model()
    ckconf.apply(model, {"rules": RULES})
    model(torch.randn(64, 8)).sum().backward()
    model.zero_grad()
    torch.save(model, PATH)
