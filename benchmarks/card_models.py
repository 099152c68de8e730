"""Architectures at their published sizes, with batches that people train them on.

The rules in ckconf/devices/cuda were written against `FITTED`. `HELD_OUT` only ever measured them.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

import ckconf

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
FUSED = partial(torch.optim.AdamW, fused=True)
MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.9)

Built = tuple[nn.Module, ckconf.Step]


def _own_loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    return model(**batch).loss


def _pretrained_shape(task: str, model_type: str, dtype: torch.dtype, **sizes: Any) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config, dtype=dtype)


def _decoder(width: int, inner: int, layers: int, heads: int, shared: int, words: int) -> dict[str, int]:
    names = (
        "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
    )
    return dict(zip(names.split(), (width, inner, layers, heads, shared, words), strict=True))


def text(
    task: str,
    model_type: str,
    shape: tuple[int, int],
    dtype: torch.dtype = FP32,
    autocast: torch.dtype | None = None,
    optimizer: Any = torch.optim.AdamW,
    lora: bool = False,
    accumulate: int = 1,
    **sizes: Any,
) -> Built:
    model = _pretrained_shape(task, model_type, dtype, **sizes)
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = torch.full(shape, 5)
    return model, ckconf.Step({"input_ids": ids, "labels": ids}, _own_loss, optimizer, autocast, accumulate)


def images(
    name: str,
    count: int,
    autocast: torch.dtype | None = BF16,
    optimizer: Any = torch.optim.AdamW,
    layout: torch.memory_format = torch.contiguous_format,
) -> Built:
    import timm

    model = timm.create_model(name).to(memory_format=layout)
    batch = torch.empty(count, 3, 224, 224, memory_format=layout), torch.full((count,), 5)
    return model, ckconf.Step(
        batch, lambda m, b: functional.cross_entropy(m(b[0]), b[1]), optimizer, autocast
    )


def whisper_small() -> Built:
    stack = {"layers": 12, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()}
    model = _pretrained_shape("SpeechSeq2Seq", "whisper", FP32, d_model=768, **sizes)
    batch = {"input_features": torch.empty(8, 80, 3000), "labels": torch.full((8, 128), 5)}
    return model, ckconf.Step(batch, _own_loss, torch.optim.AdamW, FP16)


def unet() -> Built:
    """The shape of DDPM's model for 256-pixel images."""
    from diffusers import UNet2DModel

    down = ["DownBlock2D"] * 4 + ["AttnDownBlock2D", "DownBlock2D"]
    up = [name.replace("Down", "Up") for name in reversed(down)]
    model = UNet2DModel(
        block_out_channels=(128, 128, 256, 256, 512, 512), down_block_types=down, up_block_types=up
    )
    batch = torch.empty(4, 3, 256, 256), torch.full((4,), 5)
    return model, ckconf.Step(batch, lambda m, b: functional.mse_loss(m(*b).sample, b[0]), FUSED, BF16)


causal, masked = partial(text, "CausalLM"), partial(text, "MaskedLM")
tied = {"tie_word_embeddings": True}

FITTED: dict[str, Callable[[], Built]] = {
    "Llama-3.2-1B": partial(
        causal, "llama", (2, 4096), BF16, **_decoder(2048, 8192, 16, 32, 8, 128256), **tied
    ),
    "Qwen2.5-1.5B, LoRA": partial(
        causal, "qwen2", (1, 4096), BF16, BF16, FUSED, True, **_decoder(1536, 8960, 28, 12, 2, 151936), **tied
    ),
    "GPT-2": partial(causal, "gpt2", (8, 1024), FP32, BF16),
    "BERT-base": partial(masked, "bert", (32, 512), FP32, FP16, FUSED),
    "T5-small": partial(text, "Seq2SeqLM", "t5", (16, 512), decoder_start_token_id=0),
    "ResNet-50": partial(images, "resnet50", 128, BF16, MOMENTUM, torch.channels_last),
    "ViT-B/16": partial(images, "vit_base_patch16_224", 32),
    "Swin-T": partial(images, "swin_tiny_patch4_window7_224", 64),
}
HELD_OUT: dict[str, Callable[[], Built]] = {
    "Gemma-2-2B": partial(causal, "gemma2", (1, 8192), BF16, None, FUSED),
    "Phi-3-mini, LoRA": partial(causal, "phi3", (2, 2048), BF16, BF16, FUSED, True),
    "Pythia-410M": partial(
        causal, "gpt_neox", (4, 2048), FP32, FP16, accumulate=2, **_decoder(1024, 4096, 24, 16, 16, 50304)
    ),
    "ModernBERT-base": partial(masked, "modernbert", (8, 2048), FP32, BF16),
    "Whisper-small": whisper_small,
    "ConvNeXt-T": partial(images, "convnext_tiny", 64),
    "EfficientNet-B0": partial(images, "efficientnet_b0", 128, None, MOMENTUM),
    "DDPM U-Net": unet,
}
MODELS = FITTED | HELD_OUT


def build(name: str, device: str) -> Built:
    """On a GPU, memory is taken as by `model.to(device)`, though the weights never exist in the host's."""
    with torch.device("meta"):
        model, step = MODELS[name]()
    if device != "meta":
        moved = cache(partial(_zeros_like, device=device))  # a tied weight stays one
        for module in _children_first(model):
            for key, tensor in [
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ]:
                setattr(module, key, moved(tensor))
        step = replace(step, batch=tree_map_only(Tensor, moved, step.batch))
    return model.train(), step


def _zeros_like(tensor: Tensor, device: str) -> Tensor:
    zeros = torch.zeros_like(tensor, device=device)
    return nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module
