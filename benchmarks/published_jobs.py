"""Quantized and sharded jobs whose memory on real GPUs was published, beside the estimate. Needs no GPU.

python -m benchmarks.published_jobs [PART_OF_A_NAME]

Only the figures and the settings come from the sources. The models are written here to their description.
"""

import itertools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ckconf
from ckconf.jobs.quantization import quantize

GIB, BF16 = 2**30, torch.bfloat16
WIDTH, INNER, HEAD, SHARED_HEADS, LAYERS, WORDS, TOKENS = 4096, 14336, 128, 8, 32, 128256, 8192
MIXED = MixedPrecisionPolicy(BF16, torch.float32)
MATMUL = torch.ops.aten.mm.default
KEPT = ("scaled_dot_product", "reduce_scatter")


def per_op() -> Any:
    """torchtitan's recipe, on torch's own checkpoint: attention, reduce-scatters and each second matmul."""
    matmuls = {False: itertools.count(), True: itertools.count()}

    def keeps(context: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
        if op is MATMUL:
            return next(matmuls[context.is_recompute]) % 2 == 0
        return any(part in op.name() for part in KEPT)

    return create_selective_checkpoint_contexts(keeps)


class WidenedNorm(nn.RMSNorm):
    """Before torch had a fused kernel, the norm was separate ops in float32."""

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).to(x.dtype) * self.weight


class Attention(nn.Module):
    """Rotates in float32, and repeats the shared heads before the kernel."""

    def __init__(self) -> None:
        super().__init__()
        widths = (WIDTH, SHARED_HEADS * HEAD, SHARED_HEADS * HEAD, WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, width, bias=False) for width in widths)

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (each(x).unflatten(-1, (-1, HEAD)) for each in (self.q, self.k, self.v))
        pairs = (torch.view_as_complex(each.float().unflatten(-1, (-1, 2))) for each in (q, k))
        q, k = (torch.view_as_real(each * turns).flatten(-2).to(x.dtype) for each in pairs)
        k, v = (each.repeat_interleave(WIDTH // HEAD // SHARED_HEADS, 2) for each in (k, v))
        mixed = functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), is_causal=True
        )
        return self.o(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(WIDTH, INNER, bias=False) for _ in range(2))
        self.down = nn.Linear(INNER, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, norm: type[nn.RMSNorm]) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = norm(WIDTH), Attention(), norm(WIDTH), Mlp()

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        return checkpoint(self._both_halves, x, turns, use_reentrant=False, context_fn=per_op)

    def _both_halves(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), turns)
        return x + self.mlp(self.norm2(x))


class Llama(nn.Module):
    def __init__(self, norm: type[nn.RMSNorm]) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(norm) for _ in range(LAYERS))
        self.norm, self.head = norm(WIDTH), nn.Linear(WIDTH, WORDS, bias=False)
        self.register_buffer("turns", torch.empty(TOKENS, 1, HEAD // 2, dtype=torch.complex64))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


def sharded(model: Llama, reshard: bool = True) -> None:
    mesh = init_device_mesh("cuda", (8,))
    for index, unit in enumerate([*model.blocks, model], start=1):
        fully_shard(unit, mesh=mesh, mp_policy=MIXED, reshard_after_forward=reshard and index < LAYERS)


@contextmanager
def sharded_and_split(model: Llama) -> Iterator[None]:
    """With the sequence split between layers, and the vocabulary in the loss."""
    mesh, by_token = init_device_mesh("cuda", (4, 2), mesh_dim_names=("data", "tensor")), Shard(1)
    plan: dict[str, Any] = {
        "embedding": parallel.RowwiseParallel(input_layouts=Replicate(), output_layouts=by_token),
        "head": parallel.ColwiseParallel(input_layouts=by_token, use_local_output=False),
        **dict.fromkeys(("norm", "blocks.*.norm?"), parallel.SequenceParallel()),
        **dict.fromkeys(("blocks.*.attention.[qkv]", "blocks.*.mlp.[gu]*"), parallel.ColwiseParallel()),
        **dict.fromkeys(
            ("blocks.*.attention.o", "blocks.*.mlp.down"), parallel.RowwiseParallel(output_layouts=by_token)
        ),
    }
    for name, others in (("attention", (None,)), ("mlp", ())):
        plan[f"blocks.*.{name}"] = parallel.PrepareModuleInput(
            input_layouts=(by_token, *others), desired_input_layouts=(Replicate(), *others)
        )
    parallel.parallelize_module(model, mesh["tensor"], plan)
    shard = partial(fully_shard, mesh=mesh["data"], mp_policy=MIXED)
    for unit in (model.embedding, *model.blocks):
        shard(unit, reshard_after_forward=True)
    shard([model.norm, model.head], reshard_after_forward=False)
    shard(model)
    with parallel.loss_parallel():
        yield


def titan(spread: Callable[..., Any], rows: int = 1, is_recent: bool = False) -> int:
    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        logits = model(ids)
        return functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten())

    with torch.device("meta"):
        model = Llama(nn.RMSNorm if is_recent else WidenedNorm)
    optimizer = partial(torch.optim.AdamW, fused=is_recent or None)
    step = ckconf.Step(torch.ones(rows, TOKENS, dtype=torch.long), loss, optimizer, max_grad_norm=1.0)
    where = {"target": "h100", "allocator": "expandable_segments:True", "world_size": 8, "parallel": spread}
    reserved = ckconf.estimate(model, step, **where).reserved_bytes
    assert reserved is not None
    return reserved


def qlora_job() -> tuple[nn.Module, ckconf.Step, Any]:
    """As trl 0.13 prepared it, with float32 norms, and with the loss of transformers 4.48."""
    import peft
    import transformers

    def loss(model: nn.Module, ids: Tensor) -> Tensor:
        logits = model(ids).logits
        wide = logits.float()
        return functional.cross_entropy(wide[:, :-1].contiguous().flatten(0, 1), ids[:, 1:].flatten())

    with torch.device("meta"):
        config = transformers.MistralConfig(sliding_window=None, use_cache=False)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    settings = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": BF16}
    settings = {f"bnb_4bit_{key}": value for key, value in settings.items()}
    quantize(model, transformers.BitsAndBytesConfig(load_in_4bit=True, **settings))
    for name, module in model.named_modules():
        if "norm" in name:
            module.float()
    model.enable_input_require_grads()
    adapters = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=r".*\.[qkvo]_proj")
    model = peft.get_peft_model(model, adapters, low_cpu_mem_usage=True)
    step = ckconf.Step(torch.ones(4, 4096, dtype=torch.long), loss, torch.optim.AdamW, BF16)
    policy = {"rules": {"blocks": {"match": {"role": "block"}, "mode": "reentrant"}}}
    return model, step, policy


def qlora() -> int:
    return ckconf.estimate(*qlora_job(), target="a100-80gb").peak_bytes


class Job(NamedTuple):
    published_bytes: float
    source: str
    estimate: Callable[[], int]


JOBS = {
    "Mistral-7B QLoRA, 4 x 4,096 tokens, allocated": Job(
        20_669_338_112, "fms-acceleration, scripts/benchmarks/refs/a100_80gb.csv at 876e2ed", qlora
    ),
    "Llama-3-8B, FSDP2 on 8, reserved": Job(49.59 * GIB, "torchtitan, pull 822", partial(titan, sharded)),
    "the same, no resharding": Job(
        62.18 * GIB, "torchtitan, pull 822", partial(titan, partial(sharded, reshard=False))
    ),
    "the same, batch of 2": Job(
        82.4 * GIB, "torchtitan, benchmarks/llama3_h100_202412_torchtitan.md", partial(titan, sharded, rows=2)
    ),
    "the same, FSDP2 on 4 x tensor parallel on 2": Job(
        35.33 * GIB, "torchtitan, pull 1881", partial(titan, sharded_and_split, is_recent=True)
    ),
}


def main(part: str = "") -> None:
    print("| job | published, GiB | estimated | error | source |\n| --- | ---: | ---: | ---: | --- |")
    for name, (published, source, estimate) in JOBS.items():
        if part in name:
            found = estimate()
            figures = f"{published / GIB:.2f} | {found / GIB:.2f} | {found / published - 1:+.1%}"
            print(f"| {name} | {figures} | {source} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
