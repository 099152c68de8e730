"""ckconf beside its peers, on one model."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import measuring, models, recipes
from benchmarks.recipes import NotApplicable, Recipe, policy_on_blocks
from benchmarks.turns import seconds_in_turns


@dataclass(frozen=True)
class Candidate:
    label: str
    recipe: Recipe
    default_on: tuple[str, ...] = tuple(models.MODELS)  # elsewhere it runs only when asked for
    eager: bool = True  # whether its ops can be counted


_CONVOLUTIONAL = ("resnet50", "densenet121")

PEERS = {
    "first_quarter": Candidate("first quarter of the blocks", recipes.first_share(0.25)),
    "first_half": Candidate("first half", recipes.first_share(0.5)),
    "first_three_quarters": Candidate("first three quarters", recipes.first_share(0.75)),
    "every_block": Candidate("every block", recipes.every_block),
    "keep_matmuls": Candidate("torch selective", recipes.keep_matmuls),
    "per_op": Candidate("torchtitan per-op", recipes.per_op),
    "fairscale": Candidate("fairscale", recipes.fairscale),
    "sequential": Candidate("checkpoint_sequential", recipes.sequential, ("resnet50", "vit")),
    "compile": Candidate("torch.compile, budget 0.5", recipes.compiled(0.5), (), eager=False),
    "synchronous_disk": Candidate("synchronous write and read", recipes.synchronous_disk, ("llama",)),
}
POLICIES = {
    "selective": Candidate("selective", recipes.policy("selective")),
    "drop_output": Candidate(
        "selective, drop_output", policy_on_blocks(mode="selective", drop_output=True), _CONVOLUTIONAL
    ),
    "one_region": Candidate(
        "selective, whole model",
        recipes.policy({"rules": {"model": {"match": {"name": ""}, "mode": "selective"}}}),
        ("resnet50",),
    ),
    "selective_disk": Candidate(
        "selective, disk", policy_on_blocks(mode="selective", offload="disk"), ("resnet50",)
    ),
    "full": Candidate("full", recipes.policy("full")),
    "sqrt": Candidate("sqrt", recipes.policy("sqrt")),
    "disk_only": Candidate("mode: none, disk", policy_on_blocks(mode="none", offload="disk"), ("llama",)),
    "full_disk": Candidate("full, disk", policy_on_blocks(offload="disk"), ("llama",)),
}
CANDIDATES = {"plain": Candidate("plain", recipes.plain), **PEERS, **POLICIES}

# Timed by whole steps: a disk thread would work through the others' turns, and a graph has no turns.
_TIMED_WHOLE = ("compile", "synchronous_disk", "selective_disk", "disk_only", "full_disk")


@dataclass(frozen=True, kw_only=True)
class Row:
    """One candidate's figures. Each share is of the plain step in the same run."""

    step_bytes: int
    memory: float
    recomputed_flops: float | None
    recomputed_convolutions: int | None
    seconds: float | None
    extra_time: float | None
    floor: float | None


def compare(model: str, names: Sequence[str] | None, repeats: int) -> dict[str, Row]:
    """Measure the named candidates, or the model's default ones. With no repeats, nothing is timed."""
    if names is None:
        names = [name for name, candidate in CANDIDATES.items() if model in candidate.default_on]
    original = models.build(model)
    workloads, memory, work = {}, {}, {}
    for name in dict.fromkeys(["plain", *names]):
        try:
            workloads[name] = workload = CANDIDATES[name].recipe(recipes.twin(original))
        except NotApplicable as reason:
            print(f"{model}: no {name}, as {reason}")
            continue
        # One sample serves to count work, whose shares are the same for any number.
        sample = replace(workload, batch={key: tensor[:1] for key, tensor in workload.batch.items()})
        if name in POLICIES or not CANDIDATES[name].eager:
            measuring.warm_up(sample if CANDIDATES[name].eager else workload)
        if CANDIDATES[name].eager:
            work[name] = measuring.step_work(sample)
        memory[name] = measuring.step_memory(workload)

    seconds = _seconds(workloads, repeats) if repeats else {}
    floor = statistics.median(measuring.floor_share(original) for _ in range(repeats)) if repeats else None

    plain = work["plain"]
    return {
        name: Row(
            step_bytes=memory[name],
            memory=memory[name] / memory["plain"],
            recomputed_flops=work[name].flops / plain.flops - 1 if name in work else None,
            recomputed_convolutions=work[name].convolutions - plain.convolutions if name in work else None,
            seconds=seconds.get(name),
            extra_time=seconds[name] / seconds["plain"] - 1 if seconds else None,
            floor=floor,
        )
        for name in workloads
    }


def _seconds(workloads: dict[str, models.Workload], repeats: int) -> dict[str, float]:
    seconds = seconds_in_turns(
        {name: w for name, w in workloads.items() if name not in _TIMED_WHOLE}, repeats
    )
    if whole := [name for name in workloads if name in _TIMED_WHOLE]:
        timers = {name: partial(measuring.step_seconds, workloads[name]) for name in ("plain", *whole)}
        best = measuring.best_seconds(timers, repeats)
        seconds |= {name: best[name] / best["plain"] * seconds["plain"] for name in whole}
    return seconds
