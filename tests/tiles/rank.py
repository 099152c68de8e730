"""What each of two processes does: `-m tests.tiles.rank RANK DIRECTORY`."""

import copy
import datetime
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import ckconf
from tests import zoo
from tests.tiles import losses
from tests.tiles.test_models import small_tiles

LAYOUTS = (
    "ddp",
    "ddp, find_unused_parameters",
    "ddp, static_graph",
    "fsdp",
    "fsdp, resharding the root",
    "fsdp, head by itself",
    "fsdp, head with the norm",
    "fsdp, mlps by themselves",
    "fsdp, bf16",
)
LOSSES = ("own", "outside")


def distribute(model, layout):
    kind, _, option = layout.partition(", ")
    if kind == "ddp":
        return DistributedDataParallel(model, **({option: True} if option else {}))
    precision = MixedPrecisionPolicy(torch.bfloat16 if option == "bf16" else None, torch.float32)
    first = {
        "head by itself": [model.lm_head],
        "head with the norm": [[model.model.norm, model.lm_head]],
        "mlps by themselves": [layer.mlp for layer in model.model.layers],
    }
    for unit in (*first.get(option, ()), *model.model.layers):
        fully_shard(unit, mp_policy=precision)
    return fully_shard(model, mp_policy=precision, reshard_after_forward=option == "resharding the root")


def loss_of(model, tokens, kind):
    if kind == "own" and next(model.parameters()).dtype != torch.float64:
        return model(tokens, labels=tokens).loss
    logits = model(tokens).logits[:, :-1]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    extra = 0 if kind == "own" else losses.entropy(logits).mean()
    return extra - losses.log_probabilities(logits, tokens[:, 1:]).mean()


def gradients(model, kind):
    for step in range(2):
        # The ranks have other numbers of tiles, so any collective for a tile would hang.
        seed = torch.Generator().manual_seed(2 * step + dist.get_rank())
        loss_of(
            model, torch.randint(losses.VOCAB, (2, 12 + 9 * dist.get_rank()), generator=seed), kind
        ).backward()
    found = [p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()]
    return torch.cat([each.double().flatten() for each in found])


def run(model, layout, kind, truth):
    plain, tiled = copy.deepcopy(model), copy.deepcopy(model)
    handle = ckconf.apply(tiled, small_tiles())
    errors = [(gradients(distribute(each, layout), kind) - truth).norm().item() for each in (tiled, plain)]
    return {
        "ratio": errors[0] / errors[1],
        "notes": [str(note) for note in handle.notes if "matches no module" not in note],
    }


def main(rank, directory):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{directory}/store", timeout, world_size=2, rank=int(rank))
    model = zoo.build("llama", layers=2, vocab_size=losses.VOCAB).model
    results = {}
    for kind in LOSSES:
        truth = gradients(distribute(copy.deepcopy(model).double(), "ddp"), kind)
        for layout in LAYOUTS:
            try:
                results[layout, kind] = run(model, layout, kind, truth)
            except Exception:  # it fails its own test, and the other cases still run
                results[layout, kind] = {"error": traceback.format_exc()}
    torch.save(results, Path(directory) / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
