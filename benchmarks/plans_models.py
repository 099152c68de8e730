"""Five more families for `benchmarks.plans`. No constant of the planner's cost model is fitted to them."""

from collections.abc import Callable

import torch

from benchmarks import models
from benchmarks.models import Workload, image_loss, language_loss, token_batch

_VOCABULARY = 1024
_CLASSES = 10


def _images(size: int, side: int) -> models.Batch:
    return {"images": torch.randn(size, 3, side, side), "labels": torch.randint(_CLASSES, (size,))}


def whisper() -> Workload:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    config = WhisperConfig(
        d_model=128,
        encoder_layers=6,
        decoder_layers=6,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=512,
        decoder_ffn_dim=512,
        max_source_positions=300,
        vocab_size=_VOCABULARY,
        pad_token_id=0,
        bos_token_id=0,
        eos_token_id=0,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
        use_cache=False,
    )
    model = WhisperForConditionalGeneration(config)
    batch = {
        "input_features": torch.randn(4, config.num_mel_bins, 600),
        "labels": token_batch(4, 64)["labels"],
    }
    return Workload(model, batch, language_loss, [*model.model.encoder.layers, *model.model.decoder.layers])


def mobilenet_v3() -> Workload:
    from torchvision.models import mobilenetv3

    model = mobilenetv3.mobilenet_v3_large(num_classes=_CLASSES)
    blocks = [module for module in model.features if isinstance(module, mobilenetv3.InvertedResidual)]
    return Workload(model, _images(8, 160), image_loss, list(blocks))


def t5() -> Workload:
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        num_layers=6,
        d_model=128,
        d_ff=512,
        d_kv=32,
        num_heads=4,
        feed_forward_proj="gated-gelu",
        vocab_size=_VOCABULARY,
        decoder_start_token_id=0,
        use_cache=False,
    )
    model = T5ForConditionalGeneration(config)
    batch = {"input_ids": token_batch(4, 192)["input_ids"], "labels": token_batch(4, 96)["labels"]}
    return Workload(model, batch, language_loss, [*model.encoder.block, *model.decoder.block])


def swin() -> Workload:
    from torchvision.models import swin_transformer

    model = swin_transformer.SwinTransformer(
        patch_size=[4, 4],
        embed_dim=48,
        depths=[2, 2, 6, 2],
        num_heads=[2, 4, 8, 16],
        window_size=[7, 7],
        num_classes=_CLASSES,
    )
    blocks = [
        module for module in model.modules() if isinstance(module, swin_transformer.SwinTransformerBlock)
    ]
    return Workload(model, _images(4, 224), image_loss, list(blocks))


def mixtral() -> Workload:
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(
        num_hidden_layers=8,
        hidden_size=128,
        intermediate_size=352,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        vocab_size=_VOCABULARY,
        use_cache=False,
    )
    model = MixtralForCausalLM(config)
    return Workload(model, token_batch(), language_loss, list(model.model.layers))


HELD_OUT: dict[str, Callable[[], Workload]] = {
    "whisper": whisper,
    "mobilenet_v3": mobilenet_v3,
    "t5": t5,
    "swin": swin,
    "mixtral": mixtral,
}


def build(name: str) -> Workload:
    """One of `HELD_OUT` or of the benchmark's six, with the same weights and batch every time."""
    torch.manual_seed(0)
    workload = (models.MODELS | HELD_OUT)[name]()
    workload.model.train()
    return workload
