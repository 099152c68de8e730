"""Set the estimate beside peaks that public repositories report from real GPUs, in docs/accuracy.md.

It needs no GPU. Only the figures come from the sources. Each builder follows the code of the run's day.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import peft
import torch
import torchvision
import transformers
from torch import nn
from torch.nn import functional as F

import ckconf
from benchmarks.publish import ROOT, markdown, rewrite

MiB, GiB, BF16 = 2**20, 2**30, torch.bfloat16


class Point(NamedTuple):
    name: str
    allocated: float  # `max_memory_allocated`, or for a snapshot the peak sum of the bytes requested
    source: str
    build: Callable[[], Any]
    reserved: float | None = None
    where: dict[str, Any] | None = None


def tokens(*shape):
    return torch.ones(shape, dtype=torch.long, device="cpu")


class CourseNorm(nn.RMSNorm):
    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * self.weight


class CourseBlock(nn.Module):
    """Stanford CS336's layer, by default "medium". Norm, rotation, softmax and SiLU are spelled out."""

    def __init__(self, width=1024, heads=16):
        super().__init__()
        self.heads = heads
        self.norms = nn.ModuleList(CourseNorm(width) for _ in range(2))
        self.square = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 4 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * width, width, bias=False)

    def attend(self, x):
        q, k, v = (each(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.square[:3])
        turn, place = x.new_ones(x.shape[1], q.shape[-1] // 2), torch.arange(x.shape[1], device=x.device)
        pairs = [(each[..., ::2], each[..., 1::2]) for each in (q, k)]
        q, k = (torch.cat([a * turn - b * turn, a * turn + b * turn], -1) for a, b in pairs)
        scores = torch.where(place[:, None] >= place, q @ k.mT / 8, -torch.inf)
        powers = (scores - scores.max(-1, keepdim=True).values).exp()
        return self.square[3]((powers / powers.sum(-1, keepdim=True) @ v).transpose(1, 2).flatten(2))

    def mix(self, x):
        gate = self.gate(x)
        return self.down(gate * gate.sigmoid() * self.up(x))

    def forward(self, x):
        x = x + self.attend(self.norms[0](x))
        return x + self.mix(self.norms[1](x))


def course_loss(logits, ids):
    shifted = logits - logits.max(-1, keepdim=True).values
    return (shifted.exp().sum(-1, keepdim=True).log() - shifted).gather(-1, ids[..., None]).mean()


def torch_loss(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten())


def float_loss(logits, ids):
    return torch_loss(logits.float(), ids)


def course(shape, autocast, criterion, *, foreach, span=None):
    """24 layers, with `span` of them in each checkpoint. The loop holds the logits until the step ends."""
    size, held = span or 1, []
    spans = nn.Sequential(*(nn.Sequential(*(CourseBlock() for _ in range(size))) for _ in range(24 // size)))
    model = nn.Sequential(nn.Embedding(10000, 1024), spans, CourseNorm(1024), nn.Linear(1024, 10000, False))

    def loss(model, ids):
        held.clear()
        held.append(model(ids))
        return criterion(held[0], ids)

    step = ckconf.Step(tokens(*shape), loss, partial(torch.optim.AdamW, foreach=foreach), autocast)
    return model, step, span and {"rules": {"spans": {"match": {"name": r"1\.\d+"}}}}


def classifier(name):
    batch = torch.empty(32, 3, 224, 224), tokens(32)
    step = ckconf.Step(batch, lambda m, b: F.cross_entropy(m(b[0]), b[1]), torch.optim.Adam)
    return torchvision.models.get_model(name), step, None


def head_and_loss():
    """The script holds a second, idle head, and never clears the gradients."""
    heads = nn.ModuleList(nn.Linear(4096, 128256, bias=False, dtype=BF16) for _ in range(2))
    batch = torch.empty(16384, 4096, dtype=BF16, requires_grad=True), tokens(16384)
    return heads, ckconf.Step(batch, lambda m, b: F.cross_entropy(m[0](b[0]), b[1]), accumulate=2), None


def shifted_loss(model, ids):
    """transformers 4.48, which the run had, copied the fp32 logits to shift them."""
    logits = model(ids).logits
    wide = logits.float()
    return torch_loss(wide[:, :-1].contiguous(), ids[:, 1:])


def mistral(lora):
    """The run had flash-attn 2, for which torch's flash kernel stands in."""
    config = transformers.MistralConfig(sliding_window=None, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    if lora:
        model.enable_input_require_grads()
        adapters = peft.LoraConfig(r=16, lora_dropout=0.1, target_modules=r".*\.[qkvo]_proj")
        model = peft.get_peft_model(model, adapters)
    step = ckconf.Step(tokens(4, 4096), shifted_loss, torch.optim.AdamW)
    return model, step, {"rules": {"blocks": {"match": {"role": "block"}, "mode": "reentrant"}}}


SNAPSHOT = "Wedsonlin/assignment2-systems results/medium_{}_training_memory_snapshot.pickle"
QUEST = "OpenMOSS/SummerQuest-2026 A2-K results/checkpointing.csv, git blob {}"
VISION = "Shanzita/fsdp-benchmark results/{}.json"
LIGER = "linkedin/Liger-Kernel benchmark/data/all_benchmark_data.csv, fused_linear_cross_entropy"
FMS = "foundation-model-stack/fms-acceleration scripts/benchmarks/refs/a100_80gb.csv at 876e2ed"
quest = partial(course, autocast=BF16, criterion=torch_loss, foreach=True)

POINTS = [
    Point("CS336 medium, 4x256, fp32", 9_103_544_320, SNAPSHOT.format(256),
          partial(course, (4, 256), None, course_loss, foreach=False), 9_265_217_536),
    Point("CS336 medium, 4x1024, autocast", 24_207_167_496, SNAPSHOT.format(1024),
          partial(course, (4, 1024), BF16, course_loss, foreach=False), 25_178_406_912),
    Point("CS336 medium, 1x2048, autocast", 19664.39 * MiB, QUEST.format("3497fa1"),
          partial(quest, (1, 2048)), 20240 * MiB),
    Point("CS336 medium, 1x2048, autocast, full", 8136.80 * MiB, QUEST.format("3497fa1"),
          partial(quest, (1, 2048), span=1), 9690 * MiB),
    Point("CS336 medium, 1x1024, autocast, full", 8116.54 * MiB, QUEST.format("3497fa1"),
          partial(quest, (1, 1024), span=1), 8170 * MiB),
    Point("CS336 medium, 1x2048, autocast, full by 8", 11593.65 * MiB, QUEST.format("7654579"),
          partial(quest, (1, 2048), span=8, criterion=float_loss), 11994 * MiB),
    Point("ResNet-50, 32, fp32", 2.919 * GiB, VISION.format("single_gpu_resnet50"),
          partial(classifier, "resnet50")),
    Point("ViT-B/16, 32, fp32", 4.844 * GiB, VISION.format("single_gpu_vit_b_16"),
          partial(classifier, "vit_b_16")),
    Point("ViT-B/16, 32, fp32, DDP on 2", 5.164 * GiB, VISION.format("ddp_vit_b_16_2gpu"),
          partial(classifier, "vit_b_16"), where={"parallel": "ddp", "world_size": 2}),
    Point("Llama-3 head and loss, 16384, bf16", 15302.38 * MiB, LIGER, head_and_loss),
    Point("Mistral-7B, 4x4096, bf16, reentrant", 72_434_837_504, FMS, partial(mistral, lora=False)),
    Point("Mistral-7B LoRA, 4x4096, bf16, reentrant", 26_704_571_904, FMS, partial(mistral, lora=True)),
]  # fmt: skip

# A source that names no card is estimated for any GPU.
CARDS = {
    "OpenMOSS": "rtx4090",
    "Shanzita": "l40s",
    "linkedin": "a100-80gb",
    "foundation-model-stack": "a100-80gb",
}


def row(point: Point) -> list[str]:
    with torch.device("meta"):
        model, step, policy = point.build()
    repository = point.source.split()[0]
    card = CARDS.get(repository.split("/")[0], "cuda")
    estimate = ckconf.estimate(model, step, policy, target=card, **point.where or {})
    cells = [f"[{point.name}](https://github.com/{repository})", card]
    for published, ours in (point.allocated, estimate.peak_bytes), (point.reserved, estimate.reserved_bytes):
        cells += (
            [f"{published / MiB:,.0f}", f"{ours / published - 1:+z.1%}"] if published and ours else ["", ""]
        )
    return cells


def main() -> None:
    table = markdown(["run", "target", "allocated, MiB", "error", "reserved, MiB", "error"], map(row, POINTS))
    print(table)
    rewrite(ROOT / "docs" / "accuracy.md", {"published": table})


if __name__ == "__main__":
    main()
