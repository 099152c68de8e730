"""How well copies of activations hide behind kernels, on the stub's virtual clock. Updates docs/offload.md.

STUB_SM=89 STUB_GIB=200 STUB_PINNED_MIB=1 tests/cuda_stub/run python -m benchmarks.hiding

The job is Llama-3.1-8B in bf16 with LoRA on 8,192 tokens, forward and backward. The clock is no GPU's timing.
"""

import argparse
import gc
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

import ckconf
from benchmarks.long_context import qlora, step_of
from benchmarks.publish import ROOT, markdown, rewrite
from ckconf.memory import run_step

CARDS = ("rtx4090", "h100")
ROOM = 1.05  # the plan's budget, over `full`'s peak
# Layers and words. With few words the peak is in the blocks, and no head hides the last block's copies.
SIZES = ((4, 128256), (8, 128256), (32, 128256), (8, 8000))


class Clocked(NamedTuple):
    seconds: float
    kernel_seconds: float
    peak_bytes: int


def job(layers: int, words: int, tokens: int = 8192) -> tuple[nn.Module, ckconf.Step]:
    model = qlora("cuda", layers, rank=16, in_nf4=False, vocab_size=words)
    return model, replace(step_of(tokens, "cuda"), optimizer=None)


def clocked(model: nn.Module, step: ckconf.Step, policy: Any, card: str) -> Clocked:
    """The third step, since the first two are checked in full."""
    from tests.cuda_stub.timeline import Timeline

    handle = ckconf.apply(model, policy)
    for _ in range(2):
        run_step(model, step)
    model.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with Timeline(card) as timeline:
        run_step(model, step)
    handle.remove()
    assert not timeline.races, timeline.races
    return Clocked(timeline.seconds, timeline.kernel_seconds, torch.cuda.max_memory_allocated())


def compared(model: nn.Module, step: ckconf.Step, card: str) -> dict[str, Clocked]:
    policies = {"none": "none", "full": "full", "both": {"defaults": ["selective", "offload"]}}
    found = {name: clocked(model, step, policy, card) for name, policy in policies.items()}
    budget = int(ROOM * ckconf.estimate(model, step, "full", target=card).peak_bytes)
    plan = ckconf.plan(model, step, budget, target=card, capacity=2**40, offload="cpu", tiling=False)
    return found | {"plan": clocked(model, step, {"rules": plan.to_dict()["rules"]}, card)}


def row(found: dict[str, Clocked]) -> list[str]:
    plain, full, both, plan = found.values()
    extra, planned = (each.seconds / plain.seconds - 1 for each in (full, plan))
    return [
        f"{both.seconds / both.kernel_seconds:.3f}",
        f"{extra:+.1%}",
        f"{planned:+.1%}",
        f"{planned / extra:.2f}",
        f"{plan.peak_bytes / full.peak_bytes:.3f}",
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for layers, words in SIZES:
        model, step = job(layers, words)
        for card in CARDS:
            rows.append([f"{layers} layers, {words:,} words", card, *row(compared(model, step, card))])
            print(*rows[-1], flush=True)
        del model, step
    header = ["model", "as", "`[selective, offload]`", "`full`", "the plan", "its extra time", "its peak"]
    rewrite(ROOT / "docs" / "offload.md", {"hiding": markdown(header, rows)})


if __name__ == "__main__":
    main()
