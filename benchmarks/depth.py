"""How activation memory grows with depth, under `full` and under `sqrt`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from benchmarks import measuring, models, recipes
from benchmarks.models import Workload

DEPTHS = (16, 64, 256)
POLICIES = ("full", "sqrt")


def _chain(depth: int) -> Workload:
    blocks = [
        nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)) for _ in range(depth)
    ]
    batch = {"x": torch.randn(1024, 64)}
    return Workload(nn.Sequential(*blocks), batch, lambda model, batch: model(batch["x"]).sum(), list(blocks))


def _llama(depth: int) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=depth,
        hidden_size=64,
        intermediate_size=176,
        num_attention_heads=2,
        vocab_size=64,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    batch = models.token_batch(size=4, length=64, vocabulary=64)
    return Workload(model, batch, models.language_loss, list(model.model.layers))


STACKS: dict[str, Callable[[int], Workload]] = {"chain": _chain, "llama": _llama}


@dataclass(frozen=True, kw_only=True)
class Point:
    stack: str
    policy: str
    depth: int
    peak_bytes: int  # of a step, gradients aside
    most_runs: int  # of any one block in a step


def scaling() -> list[Point]:
    return [point(stack, policy, depth) for stack in STACKS for policy in POLICIES for depth in DEPTHS]


def point(stack: str, policy: str, depth: int) -> Point:
    torch.manual_seed(0)
    workload = recipes.policy(policy)(STACKS[stack](depth))
    runs: Counter[nn.Module] = Counter()
    for block in workload.blocks:
        # A block's own hooks stay outside its region, while those of its layers run with each recomputation.
        first = next(layer for layer in block.modules() if isinstance(layer, nn.Linear))
        first.register_forward_pre_hook(lambda layer, _: runs.update([layer]))

    def accumulate() -> None:
        runs.clear()
        workload.loss(workload.model, workload.batch).backward()

    accumulate()  # from here on the gradients exist, and are no part of the peak
    accumulate()
    peak = measuring.peak_bytes(accumulate)
    return Point(stack=stack, policy=policy, depth=depth, peak_bytes=peak, most_runs=max(runs.values()))
