"""What tiles cost in memory, time and accuracy, on a small Llama. Updates docs/long-context.md."""

import argparse
import copy
import statistics
import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import ckconf
from benchmarks.isolation import in_own_process
from benchmarks.measuring import step, step_memory, step_work, warm_up
from benchmarks.models import Batch, Workload, llama, token_batch
from benchmarks.publish import ROOT, markdown, rewrite

_WORDS, _TOKENS = 32_000, 2048
_HEAD_ALONE = {"defaults": ["chunked_loss"], "rules": {"blocks": None}}
_TILED_MLPS = {"defaults": ["long_context"], "rules": {"adapters": None, "norms": None}}


def _workload(layers: int = 4, words: int = _WORDS, tokens: int = _TOKENS, seed: int = 0) -> Workload:
    torch.manual_seed(seed)
    workload = llama(layers)
    workload.model.resize_token_embeddings(words, mean_resizing=False)
    return replace(workload, batch=token_batch(1, tokens, words))


def _with(workload: Workload, policy: Any) -> Workload:
    workload = copy.deepcopy(workload)
    ckconf.apply(workload.model, policy)
    return workload


def _by_hand(model: Any, batch: Batch, **options: Any) -> Tensor:
    hidden = model.model(batch["input_ids"]).last_hidden_state[0]
    labels = F.pad(batch["labels"][0, 1:], (0, 1), value=-100)
    chosen = nn.LinearCrossEntropyOptions(**options)
    return F.linear_cross_entropy(hidden, model.lm_head.weight, labels, options=chosen)


def _seconds(workload: Workload) -> float:
    start = time.process_time()
    step(workload)
    return time.process_time() - start


def _compared(candidates: dict[str, Workload], repeats: int) -> list[list[str]]:
    """Memory, and time against the first candidate, as a median of pairs."""
    names, orders = list(candidates), np.random.default_rng(0)
    for workload in candidates.values():
        warm_up(workload)
    rounds = [{str(n): _seconds(candidates[n]) for n in orders.permutation(names)} for _ in range(repeats)]
    return [
        [
            name,
            f"{step_memory(workload) / 2**20:.1f} MiB",
            f"{statistics.median(each[name] / each[names[0]] for each in rounds) - 1:+.1%}",
        ]
        for name, workload in candidates.items()
    ]


def peer(repeats: int) -> str:
    plain = _workload()
    same_rows = partial(_by_hand, batch_chunk_size=128, chunking_method=None)
    candidates = {
        "`F.linear_cross_entropy`, 128 rows at a time": replace(plain, loss=same_rows),
        "`F.linear_cross_entropy`, its default rows": replace(plain, loss=_by_hand),
        "`mode: chunked_loss`, its default of 128": _with(plain, _HEAD_ALONE),
        "the model as it is": plain,
    }
    return markdown(["loss", "step memory", "time"], _compared(candidates, repeats))


def policies(repeats: int) -> str:
    plain = _workload()
    named = {"`full`": "full", "`chunked_loss`": "chunked_loss", "and tiled MLPs": _TILED_MLPS}
    candidates = {name: _with(plain, policy) for name, policy in named.items()}
    rows = _compared(candidates, repeats)
    flops = [step_work(workload).flops for workload in candidates.values()]
    rows = [[*row, f"{each / flops[0] - 1:+.1%}"] for row, each in zip(rows, flops, strict=True)]
    return markdown(["policy", "step memory", "time", "FLOPs"], rows)


def _gradients(workload: Workload, autocast: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
    model, labels = workload.model, workload.batch["labels"]
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        logits = model(labels).logits[0, :-1]  # transformers' own loss would be in single precision
        loss = F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels[0, 1:])
    found = torch.autograd.grad(loss * scale, list(model.parameters()))
    return torch.cat([each.double().flatten() for each in found]) / scale


def errors(repeats: int) -> str:
    """The norm of the error in all gradients, as a share of theirs, with 32 tiles in each module."""
    rules = {name: {"rows": 8} for name in ("norms", "mlp", "head")}
    precisions = {
        "fp32": (torch.float32, None, 1),
        "bf16": (torch.bfloat16, None, 1),
        "bf16 autocast": (torch.float32, torch.bfloat16, 1),
        "fp16 autocast, loss scaled": (torch.float32, torch.float16, 2**14),
    }
    rows = []
    for name, (dtype, *step_options) in precisions.items():
        pairs = []
        for seed in range(min(repeats, 3)):
            plain = _workload(2, 2000, 256, seed)
            plain.model.to(dtype)
            truth = _gradients(replace(plain, model=copy.deepcopy(plain.model).double()))
            tiled = _with(plain, {"defaults": ["long_context"], "rules": rules})
            pairs.append(
                [(_gradients(w, *step_options) - truth).norm() / truth.norm() for w in (plain, tiled)]
            )
        without, with_tiles = max(pairs, key=lambda pair: pair[1] / pair[0])
        rows.append([name, f"{without:.2e}", f"{with_tiles:.2e}", f"{with_tiles / without:.2f}"])
    return markdown(["precision", "plain", "`long_context`", "ratio"], rows)


def main() -> None:
    tables = {table.__name__: table for table in (peer, policies, errors)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiles", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--repeats", type=int, default=9, help="timed steps for each")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    for name in arguments.tables:
        table = in_own_process(8, tables[name], arguments.repeats)
        print(table, flush=True)
        rewrite(ROOT / "docs" / "long-context.md", {name: table})


if __name__ == "__main__":
    main()
