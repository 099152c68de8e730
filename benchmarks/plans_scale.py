"""The time and memory that planning itself takes, for `benchmarks.plans`."""

import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ckconf
from benchmarks import models
from benchmarks.estimate_scale import LLAMA_70B, model_and_step

_LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


class Case(NamedTuple):
    label: str
    build: Callable[[], tuple[nn.Module, ckconf.Step]]
    options: dict[str, Any]


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x: Tensor) -> Tensor:
        return x + 0.01 * self.down(nn.functional.gelu(self.up(self.norm(x))))


def _deep() -> tuple[nn.Module, ckconf.Step]:
    step = ckconf.Step(torch.randn(64, 16), lambda model, x: model(x).square().mean())
    return nn.Sequential(*(_Block() for _ in range(3000))), step


def _llama() -> tuple[nn.Module, ckconf.Step]:
    workload = models.build("llama")
    return workload.model, ckconf.Step(workload.batch, workload.loss)


def _llama_8b() -> tuple[nn.Module, ckconf.Step]:
    from transformers import LlamaConfig, LlamaForCausalLM

    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**LLAMA_70B | _LLAMA_8B, use_cache=False))
    step = ckconf.Step(models.token_batch(4, 8192), models.language_loss, torch.optim.AdamW)
    return model.to(torch.bfloat16), step


_SHARDED = {"target": "cuda", "parallel": "fsdp", "reserve": "4GiB"}

CASES = {
    "example": Case("The benchmark's Llama, in 160 MiB", _llama, {"budget": "160MiB"}),
    "8b": Case(
        "An 8B Llama, 4 x 8,192 tokens on each of 8 H100s, `offload=cpu`",
        _llama_8b,
        _SHARDED | {"budget": "h100", "world_size": 8, "offload": "cpu"},
    ),
    "70b": Case(
        "A 70B Llama, 8,192 tokens on each of 64 GPUs of 80 GB",
        model_and_step,
        _SHARDED | {"budget": "80GB", "world_size": 64},
    ),
    "deep": Case("3,000 small blocks, in 60%", _deep, {"budget": "60%"}),
}


def run(name: str) -> dict[str, Any]:
    """Call in a new process, whose peak resident set is reported."""
    case = CASES[name]
    model, step = case.build()
    start = time.process_time()
    policy = ckconf.plan(model, step, **case.options)
    seconds = time.process_time() - start
    # `ru_maxrss` would start from the parent's peak.
    (kib,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return {"planning_seconds": seconds, "resident_bytes": int(kib) * 1024, "policy": policy.to_yaml()}
