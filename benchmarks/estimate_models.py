"""The models on which the estimate is judged: the six of the benchmark, and more architectures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import MODELS, Batch, Workload, image_loss, language_loss, token_batch

_VOCABULARY = 512
_SHAPE = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}


def _text(length: int = 128) -> Batch:
    return token_batch(4, length, _VOCABULARY)


def _classifying(model: nn.Module, side: int) -> Workload:
    batch = {"images": torch.randn(4, 3, side, side), "labels": torch.randint(10, (4,))}
    return Workload(model, batch, image_loss, [])


def t5() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    shape = {"num_layers": 3, "d_model": 96, "d_kv": 24, "d_ff": 256, "num_heads": 4}
    config = T5Config(**shape, vocab_size=_VOCABULARY, decoder_start_token_id=0, use_cache=False)
    return Workload(T5ForConditionalGeneration(config), _text(), language_loss, [])


def mixtral() -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    experts = {"num_local_experts": 4, "output_router_logits": True}
    config = MixtralConfig(
        **_SHAPE, **experts, num_key_value_heads=2, vocab_size=_VOCABULARY, use_cache=False
    )
    return Workload(MixtralForCausalLM(config), _text(), language_loss, [])


def whisper() -> Workload:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    stack = {"layers": 3, "attention_heads": 4, "ffn_dim": 256}
    config = WhisperConfig(
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()},
        **{f"{token}_token_id": 0 for token in ("pad", "bos", "eos", "decoder_start")},
        d_model=96,
        max_source_positions=150,
        max_target_positions=64,
        vocab_size=_VOCABULARY,
        begin_suppress_tokens=None,
        use_cache=False,
    )
    batch = {"input_features": torch.randn(4, 80, 300), "labels": _text(64)["labels"]}
    return Workload(WhisperForConditionalGeneration(config), batch, language_loss, [])


def wav2vec2() -> Workload:
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    config = Wav2Vec2Config(**_SHAPE, conv_dim=(32,) * 7, num_conv_pos_embeddings=32, layerdrop=0.0)
    batch = {"input_values": torch.randn(4, 32_000), "labels": torch.randint(1, 32, (4, 20))}
    return Workload(Wav2Vec2ForCTC(config), batch, language_loss, [])


def swin() -> Workload:
    from torchvision.models import SwinTransformer

    return _classifying(SwinTransformer([4, 4], 32, [2, 2, 2], [2, 4, 8], [7, 7], num_classes=10), 112)


def convnext() -> Workload:
    import timm

    return _classifying(timm.create_model("convnext_atto", num_classes=10), 96)


def efficientnet() -> Workload:
    from torchvision.models import efficientnet_b0

    return _classifying(efficientnet_b0(num_classes=10), 96)


def _denoising_loss(model: Any, batch: Batch) -> Tensor:
    return nn.functional.mse_loss(model(batch["noisy"], batch["times"]).sample, batch["noise"])


def unet() -> Workload:
    from diffusers import UNet2DModel

    model = UNet2DModel(
        block_out_channels=(16, 32, 64),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        norm_num_groups=8,
    )
    batch = {name: torch.randn(4, 3, 32, 32) for name in ("noisy", "noise")}
    return Workload(model, batch | {"times": torch.randint(1000, (4,))}, _denoising_loss, [])


ARCHITECTURES: dict[str, Callable[[], Workload]] = MODELS | {
    builder.__name__: builder
    for builder in (t5, mixtral, whisper, wav2vec2, swin, convnext, efficientnet, unet)
}
CONVOLUTIONAL = ("resnet50", "densenet121", "convnext", "efficientnet", "unet")


def build(name: str) -> Workload:
    """Build one of `ARCHITECTURES` in train mode, with the same weights and batch every time."""
    torch.manual_seed(0)
    workload = ARCHITECTURES[name]()
    return Workload(workload.model.train(), workload.batch, workload.loss, [])
