"""Ways to spread a small transformer over four ranks, and what each rank does under torchrun."""

import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional

import ckconf
from ckconf.memory.sharding import shard_blocks

RANKS, WIDTH, HEAD, WORDS = 4, 128, 32, 256
MIXED = MixedPrecisionPolicy(torch.bfloat16, torch.float32)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))

    def forward(self, x):
        heads = (each(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in (self.q, self.k, self.v))
        return self.o(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        wide = 4 * WIDTH
        self.mlp = nn.Sequential(nn.Linear(WIDTH, wide), nn.GELU(), nn.Dropout(0.1), nn.Linear(wide, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        logits = self.head(self.blocks(self.embedding(ids)))
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())


def sharded(model, shape=(RANKS,), **options):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, **options)


def split(model, shards=2, sequence=False):
    mesh = init_device_mesh("cpu", (shards, RANKS // shards), mesh_dim_names=("data", "tensor"))
    between = Shard(1) if sequence else Replicate()
    plan = {name: ColwiseParallel() for name in ("attention.q", "attention.k", "attention.v", "mlp.0")}
    plan |= {name: RowwiseParallel(output_layouts=between) for name in ("attention.o", "mlp.3")}
    if sequence:
        whole = PrepareModuleInput(input_layouts=between, desired_input_layouts=Replicate())
        plan |= {"norm1": SequenceParallel(), "norm2": SequenceParallel(), "attention": whole, "mlp": whole}
        ends = {
            "embedding": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
            "head": ColwiseParallel(input_layouts=between, output_layouts=Replicate()),
        }
        parallelize_module(model, mesh["tensor"], ends)
    for block in model.blocks:
        parallelize_module(block, mesh["tensor"], plan)
    for module in (*model.blocks, model) if shards > 1 else ():
        fully_shard(module, mesh=mesh["data"])


MESHES = {
    "mixed": partial(sharded, mp_policy=MIXED),
    "no_resharding": partial(sharded, reshard_after_forward=False),
    "no_sync": partial(sharded, mp_policy=MIXED),
    "hybrid": partial(sharded, shape=(2, 2)),
    "fsdp_tp": split,
    "fsdp_tp_sequence": partial(split, sequence=True),
    "tp": partial(split, shards=1),
}
SPLIT = [name for name in MESHES if "tp" in name]
SIZED = [(name, "full") for name in MESHES if name != "fsdp_tp"] + [("fsdp_tp", "none")]
EXACT = [("tp", "full"), *(("fsdp_tp_sequence", policy) for policy in ("full", "selective", "sqrt", "disk"))]


def job(name, reader=0):
    torch.manual_seed(0)
    model = Transformer()
    torch.manual_seed(1 + reader)
    loop = {"accumulate": 2, "no_sync": True} if name == "no_sync" else {}
    ids = torch.randint(WORDS, (2, 64))
    return model, ckconf.Step(
        ids, lambda model, ids: model(ids), torch.optim.AdamW, max_grad_norm=1.0, **loop
    )


def run(name, policy):
    rank = dist.get_rank()
    model, step = job(name, rank // {"tp": 4}.get(name, 2 if name in SPLIT else 1))
    is_sized, result = (name, policy) in SIZED, {}
    if is_sized and rank == 0:  # alone, so that a collective would hang
        where = {"world_size": RANKS, "parallel": MESHES[name]}
        result["beforehand"] = ckconf.estimate(model, step, policy, **where).peak_bytes
    MESHES[name](model)
    ckconf.apply(model, policy)
    if is_sized and rank == 1:
        result["afterwards"] = ckconf.estimate(model, step).peak_bytes
    if is_sized:
        result["measured"] = ckconf.measure(model, step).peak_bytes
    if name not in dict(EXACT):
        return result
    optimizer = step.optimizer(model.parameters())
    result["losses"] = [ckconf.memory.run_step(model, step, optimizer).item() for _ in range(3)]
    result["weights"] = [getattr(each, "to_local", each.detach)().detach() for each in model.parameters()]
    return result


def scalar_gradient():
    """FSDP2 leaves a scalar to whoever shards the model."""
    model = nn.Linear(4, 1)
    model.scale = nn.Parameter(torch.ones(()))
    shard_blocks(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicas", "shards")))
    for _ in range(2):
        (model(torch.ones(4)).sum() + dist.get_rank() * model.scale).backward()
    return model.scale.grad.item()


def main(directory):
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    results = {"scalar": scalar_gradient()}
    for case in dict.fromkeys([*SIZED, *EXACT, *((name, "none") for name, _ in EXACT)]):
        try:
            results[case] = run(*case)
        except Exception:  # the other ranks may be waiting, so end them all
            sys.exit(f"{case}: {traceback.format_exc()}")
    torch.save(results, Path(directory) / f"rank{dist.get_rank()}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
