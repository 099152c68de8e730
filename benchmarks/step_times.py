"""`Estimate.step_seconds` beside step times that others published. Updates docs/accuracy.md. Needs no GPU.

python -m benchmarks.step_times          # the errors
python -m benchmarks.step_times --fit    # the constants for ckconf/devices/cuda/speed.py, from FITTED alone

The split is by source, and was set before the fit. HELD_OUT has every run on one GPU whose memory
docs/accuracy.md checks and whose source gives a time, and six families of timm's table. Never move a run.
Only the figures and the settings come from the sources. The models are written here to their description.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import ckconf
from benchmarks import published
from benchmarks.publish import ROOT, markdown, rewrite
from benchmarks.published import BF16, CourseBlock, CourseNorm, course_loss, tokens
from benchmarks.published_jobs import qlora_job
from ckconf.cards import CARDS
from ckconf.devices.cuda.queue import duration_of
from ckconf.devices.cuda.speed import Constants, speed_of
from ckconf.memory import estimation


class Run(NamedTuple):
    name: str
    card: str
    seconds: float
    source: str  # a repository on GitHub, and the place in it
    build: Callable[[], Any]  # the model, the step and the policy
    tf32: bool = False  # for matmuls. Convolutions have it by default.


class CourseAdam(torch.optim.Optimizer):
    """The course has its students write AdamW, one weight and one op at a time."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state, gradient = self.state[weight], weight.grad
            mean, square = (state.get(key, torch.zeros_like(gradient)) for key in "mv")
            state["m"], state["v"] = 0.9 * mean + 0.1 * gradient, 0.99 * square + 0.01 * gradient.square()
            weight -= 1e-3 * state["m"] / (state["v"].sqrt() + 1e-8)
            weight -= 1e-5 * weight


COURSE = {"small": (768, 12, 12), "medium": (1024, 24, 16), "large": (1280, 36, 20), "2.7B": (2560, 32, 32)}


def course(size, length, optimizer=CourseAdam, autocast=None):
    width, layers, heads = COURSE[size]
    blocks = nn.Sequential(*(CourseBlock(width, heads) for _ in range(layers)))
    model = nn.Sequential(
        nn.Embedding(10000, width), blocks, CourseNorm(width), nn.Linear(width, 10000, False)
    )
    return model, ckconf.Step(tokens(4, length), lambda m, b: course_loss(m(b), b), optimizer, autocast), None


class MptBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(width),
            nn.Linear(width, 3 * width),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (
            each.unflatten(-1, (-1, 128)).transpose(1, 2) for each in self.qkv(self.norm(x)).chunk(3, -1)
        )
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def mpt(width, layers, shape, policy=None):
    """One micro-batch of one of eight ranks. FSDP computes in bf16, and hides its collectives."""
    blocks = nn.Sequential(*(MptBlock(width) for _ in range(layers)))
    model = nn.Sequential(
        nn.Embedding(50368, width), blocks, nn.LayerNorm(width), nn.Linear(width, 50368, False)
    )
    return model.to(BF16), ckconf.Step(tokens(*shape), lambda m, b: published.float_loss(m(b), b)), policy


def product(dtype):
    model = nn.Linear(8192, 8192, False, dtype=dtype)
    return model, ckconf.Step(torch.empty(8192, 8192, dtype=dtype), lambda m, b: m(b), gradients=False), None


def bert_layer():
    from transformers import BertConfig, BertLayer

    sizes = {"hidden_size": 1024, "num_attention_heads": 16, "intermediate_size": 4096}
    layer = BertLayer(BertConfig(**sizes, attn_implementation="eager")).half()
    return layer, ckconf.Step(torch.empty(128, 128, 1024).half(), lambda m, b: m(b).sum()), None


def opt(attention):
    from transformers import OPTConfig, OPTForCausalLM

    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "ffn_dim": 4096}
    config = OPTConfig(**sizes, word_embed_proj_dim=512, attn_implementation=attention, use_cache=False)
    return OPTForCausalLM(config).half(), ckconf.Step(tokens(1, 128), lambda m, b: m(b).logits.sum()), None


def images(model, size, autocast, layout=torch.contiguous_format):
    batch = torch.empty(size, 3, 224, 224).to(memory_format=layout), tokens(size)
    optimizer = partial(torch.optim.SGD, momentum=0.9)
    step = ckconf.Step(batch, lambda m, b: F.cross_entropy(m(b[0]), b[1]), optimizer, autocast)
    return model.to(memory_format=layout), step, None


def nvidia(name, autocast):
    import torchvision

    layout = torch.channels_last if autocast else torch.contiguous_format
    return images(torchvision.models.get_model(name), 256, autocast, layout)


def of_timm(name, size):
    """timm had no fused attention when its table was made."""
    import timm

    model = timm.create_model(name)
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = False
    return images(model, size, torch.float16)


def head_and_loss():
    """One forward and backward. The script never clears the gradients, which this leaves out."""
    heads, step, _ = published.head_and_loss()
    return heads, ckconf.Step(step.batch, step.loss), None


YIN = "yyin-dev/cs336-a2 data/e2e_benchmark, and writeup.md for the H100"
LUKE = "luke396/assignment2-systems docs/sections/benchmarking.md"
FOUNDRY = "mosaicml/llm-foundry scripts/train/benchmarking/README.md at 061f2c7, tokens a second for each GPU"
MLI = "mli/transformers-benchmarks README.md, TFLOP/s"
OPT = "huggingface/transformers pull 33298"
NVIDIA = "NVIDIA/DeepLearningExamples PyTorch/Classification/ConvNets, images a second"
TIMM = "huggingface/pytorch-image-models results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv"
_PRODUCT, _BERT = 2 * 8192**3 / 1e12, 3 * 128 * 128 * 1024 * (24 * 1024 + 4 * 128) / 1e12  # TFLOP
_HALF, _A100 = torch.float16, "a100-80gb"

FITTED = [
    *(Run(f"CS336 {size}, 4x{length}, fp32, no update", "a100-40gb", seconds, YIN,
          partial(course, size, length, None))
      for size, length, seconds in (("medium", 128, 0.1563), ("medium", 512, 0.4051), ("2.7B", 256, 1.3035))),
    *(Run(f"CS336 {size}, 4x{length}, autocast", "a100-40gb", seconds, YIN,
          partial(course, size, length, autocast=BF16))
      for size, length, seconds in (("medium", 256, 0.1604), ("large", 512, 0.3579))),
    *(Run(f"CS336 {size}, 4x{length}, fp32", card, seconds, source, partial(course, size, length))
      for size, length, card, seconds, source in (
          ("large", 256, "a100-40gb", 0.5361, YIN), ("medium", 128, "h100", 0.1453, YIN),
          ("large", 512, "h100", 0.4438, YIN), ("2.7B", 128, "h100", 0.4713, YIN),
          ("small", 1024, "rtx5090", 0.1583, LUKE), ("medium", 512, "rtx5090", 0.1781, LUKE),
          ("large", 256, "rtx5090", 0.2076, LUKE))),
    *(Run(name, card, shape[0] * shape[1] / rate, FOUNDRY, partial(mpt, width, layers, shape, policy))
      for name, width, layers, shape, policy, rates in (
          ("MPT-1B, 14x2048", 2048, 24, (14, 2048), None, (20513, 45455)),
          ("MPT-1B, 1x32768", 2048, 24, (1, 32768), None, (6275, 12025)),
          ("MPT-7B, 16x4096, full", 4096, 32, (16, 4096), "full", (3684, 8611)))
      for card, rate in zip((_A100, "h100"), rates, strict=True)),
    *(Run(name, card, work / rate, MLI, build, tf32=True)
      for name, work, build, rates in (
          ("A matmul of 8192, fp16", _PRODUCT, partial(product, _HALF), (230, 172)),
          ("A matmul of 8192, TF32", _PRODUCT, partial(product, torch.float32), (116, 86)),
          ("A layer of BERT-large, 128x128, fp16", _BERT, bert_layer, (136, 109)))
      for card, rate in zip((_A100, "rtx4090"), rates, strict=True)),
    Run("OPT-350M, 1x128, eager attention", "l40s", 0.047, OPT, partial(opt, "eager")),
    Run("OPT-350M, 1x128, SDPA", "l40s", 0.037, OPT, partial(opt, "sdpa")),
    *(Run(f"{name}, 256, {'autocast' if dtype else 'TF32'}", _A100, 256 / rate, NVIDIA,
          partial(nvidia, name, dtype))
      for name, dtype, rate in (("resnet50", None, 938), ("resnet50", _HALF, 2470),
                                ("efficientnet_b0", None, 1082), ("efficientnet_b0", _HALF, 2364))),
]  # fmt: skip

_POINTS = {point.name: point for point in published.POINTS}
HELD_OUT = [
    *(Run(name, card, seconds, _POINTS[name].source, _POINTS[name].build) for name, card, seconds in (
        ("CS336 medium, 1x2048, autocast", "rtx4090", 0.3856),
        ("CS336 medium, 1x2048, autocast, full", "rtx4090", 0.4922),
        ("CS336 medium, 1x1024, autocast, full", "rtx4090", 0.2165),
        ("CS336 medium, 1x2048, autocast, full by 8", "rtx4090", 0.5413),
        ("ResNet-50, 32, fp32", "l40s", 0.04358),
        ("ViT-B/16, 32, fp32", "l40s", 0.13986),
        ("Mistral-7B, 4x4096, bf16, reentrant", _A100, 5.350),
        ("Mistral-7B LoRA, 4x4096, bf16, reentrant", _A100, 4.929))),
    Run("Mistral-7B QLoRA, 4x4096, reentrant", _A100, 5.642, published.FMS, qlora_job),
    Run("Llama-3 head and loss, 16384, bf16", _A100, 0.2208, published.LIGER, head_and_loss),
    *(Run(f"{name}, {size}, autocast", "rtx3090", ms / 1e3, TIMM, partial(of_timm, name, size))
      for name, size, ms in (
          ("resnet50", 512, 618.983), ("densenet121", 256, 348.758), ("efficientnet_b0", 384, 262.1),
          ("convnext_tiny", 256, 313.859), ("vit_small_patch16_224", 384, 363.872),
          ("swin_tiny_patch4_window7_224", 256, 394.841))),
]  # fmt: skip


# Each constant's first guess, and the most that it can be. A GeForce runs above its published clock.
_GUESSES = {
    "tensor_a100": (0.75, 1), "tensor_geforce": (0.9, 1.15), "tensor_other": (0.65, 1),
    "float_a100": (0.9, 1), "float_h100": (0.75, 1), "float_other": (0.6, 1),
    "conv": (0.7, 1), "attention": (0.5, 1), "cached": (0.4, 0.8),
    "streaming": (0.85, 0.95), "scattered": (0.6, 0.95), "reducing": (0.6, 0.95), "grouped": (0.4, 0.95),
    "kernel_seconds": (3e-6, 10e-6), "launch_seconds": (12e-6, 50e-6),
}  # fmt: skip


@contextmanager
def _precision_of(run: Run) -> Iterator[None]:
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32" if run.tf32 else before
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def predicted(run: Run) -> float:
    with torch.device("meta" if run.build is not qlora_job else "cpu"):
        model, step, policy = run.build()
    with _precision_of(run):
        seconds = ckconf.estimate(model, step, policy, target=run.card).step_seconds
    assert seconds is not None
    return seconds


def fit(rounds: int = 8, pull: float = 0.07) -> Constants:
    """Least squares on the logarithms of the times. `pull` holds a constant near its guess where the runs say
    little of it. MPT's attention kernel is obsolete, so its rate is fitted and then dropped."""
    with mock.patch.object(estimation, "duration_of", wraps=duration_of) as timed:
        for run in FITTED:
            predicted(run)
    steps = [call.args[0] for call in timed.call_args_list]
    first, most = np.array([_GUESSES[name] for name in Constants._fields]).T
    guess = np.log(first / (most - first))

    def constants(odds: np.ndarray) -> list[float]:
        return (most / (1 + np.exp(-odds))).tolist()

    def residuals(odds: np.ndarray) -> np.ndarray:
        errors = []
        for run, tasks in zip(FITTED, steps, strict=True):
            with _precision_of(run):
                speed = speed_of(CARDS[run.card], Constants(*constants(odds)))
            errors.append(np.log(duration_of(tasks, speed).seconds / run.seconds))
        return np.concatenate([errors, pull * (odds - guess)])

    odds = guess
    for _ in range(rounds):
        now = residuals(odds)
        slopes = np.array([(residuals(odds + 0.01 * unit) - now) / 0.01 for unit in np.eye(len(odds))])
        odds = odds - 0.7 * np.linalg.lstsq(slopes.T, now, rcond=None)[0]
    found = Constants(*(float(f"{each:.3g}") for each in constants(odds)))
    return found._replace(attention=Constants().attention)


def _rows(runs: list[Run]) -> tuple[list[list[str]], str]:
    errors = [predicted(run) / run.seconds - 1 for run in runs]
    rows = [
        [
            f"[{run.name}](https://github.com/{run.source.split()[0]})",
            run.card,
            f"{run.seconds * 1e3:,.0f}",
            f"{error:+z.0%}",
        ]
        for run, error in zip(runs, errors, strict=True)
    ]
    return (
        rows,
        f"{statistics.median(map(abs, errors)):.1%} at the median, and {max(errors, key=abs):+.0%} at worst",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        print(fit())
        return
    header = ["run", "card", "published, ms", "error"]
    (fitted_rows, fitted), (rows, held_out) = _rows(FITTED), _rows(HELD_OUT)
    text = f"On the {len(FITTED)} figures of the fit, the error is {fitted}. "
    text += f"On {len(HELD_OUT)} runs from other sources, it is **{held_out}**:\n\n{markdown(header, rows)}"
    print(markdown(header, fitted_rows), text, sep="\n\n")
    rewrite(ROOT / "docs" / "accuracy.md", {"step times": text})


if __name__ == "__main__":
    main()
