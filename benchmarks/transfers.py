"""`offload: cpu` beside `save_on_cpu`, on a 1B Llama at 4,096 tokens in bfloat16."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from benchmarks import measuring, models, recipes
from benchmarks.models import Workload
from benchmarks.recipes import Recipe, policy_on_blocks


@dataclass(frozen=True, kw_only=True)
class Transfer:
    label: str
    step_bytes: int
    extra_time: float  # over the same recomputation with no offload


def llama_1b() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=16,
        hidden_size=2048,
        intermediate_size=8192,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
        max_position_embeddings=4096,
        use_cache=False,
    )
    with torch.device("cuda"):
        model: Any = LlamaForCausalLM(config)
        batch = models.token_batch(size=1, length=4096, vocabulary=config.vocab_size)
    return Workload(model.bfloat16(), batch, models.language_loss, list(model.model.layers))


def _saved_on_cpu(recipe: Recipe) -> Recipe:
    return lambda workload: recipes.hooked(
        recipe(workload), torch.autograd.graph.save_on_cpu(pin_memory=True)
    )


# In each family, the first offloads nothing and is what the others' time is set against.
FAMILIES: list[dict[str, Recipe]] = [
    {
        "full": policy_on_blocks(mode="full"),
        "full, cpu": policy_on_blocks(mode="full", offload="cpu"),
        "every block, save_on_cpu": _saved_on_cpu(recipes.every_block),
    },
    {
        "selective": policy_on_blocks(mode="selective"),
        "selective, cpu": policy_on_blocks(mode="selective", offload="cpu"),
    },
    {
        "plain": recipes.plain,
        "mode: none, cpu": policy_on_blocks(mode="none", offload="cpu"),
        "save_on_cpu": _saved_on_cpu(recipes.plain),
    },
]


def _step_memory(workload: Workload) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    measuring.step(workload)
    return torch.cuda.max_memory_allocated() - before


def _step_seconds(workload: Workload) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    measuring.step(workload)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def transfers(repeats: int) -> list[Transfer]:
    original, results = llama_1b(), []
    for family in FAMILIES:
        workloads = {label: recipe(recipes.twin(original)) for label, recipe in family.items()}
        memory = {}
        for label, workload in workloads.items():
            measuring.warm_up(workload)
            memory[label] = _step_memory(workload)
        timers = {label: partial(_step_seconds, workload) for label, workload in workloads.items()}
        seconds = measuring.best_seconds(timers, max(repeats, 1))
        base = seconds[next(iter(family))]
        results += [
            Transfer(label=label, step_bytes=memory[label], extra_time=seconds[label] / base - 1)
            for label in family
        ]
    return results
