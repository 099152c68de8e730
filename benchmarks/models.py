"""The six benchmark models: random weights, fp32, train mode, each with its batch, loss and blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]

_VOCABULARY = 1024
_CLASSES = 10


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    batch: Batch
    loss: Callable[[Any, Batch], Tensor]
    blocks: list[nn.Module]  # the repeated units, in the order that they run


def build(name: str) -> Workload:
    """Build one of `MODELS`, with the same weights and batch every time."""
    torch.manual_seed(0)
    workload = MODELS[name]()
    workload.model.train()
    return workload


def language_loss(model: Any, batch: Batch) -> Tensor:
    return model(**batch).loss


def image_loss(model: Any, batch: Batch) -> Tensor:
    return nn.functional.cross_entropy(model(batch["images"]), batch["labels"])


def token_batch(size: int = 4, length: int = 256, vocabulary: int = _VOCABULARY) -> Batch:
    tokens = torch.randint(vocabulary, (size, length))
    return {"input_ids": tokens, "labels": tokens}


def _image_batch(size: int, side: int) -> Batch:
    return {"images": torch.randn(size, 3, side, side), "labels": torch.randint(_CLASSES, (size,))}


def llama(layers: int = 12) -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=256,
        intermediate_size=704,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=_VOCABULARY,
        use_cache=False,
    )
    model = LlamaForCausalLM(config)
    return Workload(model, token_batch(), language_loss, list(model.model.layers))


def gpt2() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_layer=12,
        n_embd=256,
        n_inner=1024,
        n_head=4,
        vocab_size=_VOCABULARY,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # its default, which it otherwise takes with a warning
    return Workload(model, token_batch(), language_loss, list(model.transformer.h))


def bert() -> Workload:
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        num_hidden_layers=12,
        hidden_size=256,
        intermediate_size=1024,
        num_attention_heads=4,
        vocab_size=_VOCABULARY,
        use_cache=False,
    )
    model = BertForMaskedLM(config)
    return Workload(model, token_batch(), language_loss, list(model.bert.encoder.layer))


def resnet50() -> Workload:
    from torchvision.models import resnet

    model = resnet.resnet50(num_classes=_CLASSES)
    blocks = [module for module in model.modules() if isinstance(module, resnet.Bottleneck)]
    return Workload(model, _image_batch(8, 128), image_loss, list(blocks))


def densenet121() -> Workload:
    from torchvision.models import densenet

    model = densenet.densenet121(num_classes=_CLASSES)
    blocks = [module for name, module in model.named_modules() if "denselayer" in name.rpartition(".")[2]]
    return Workload(model, _image_batch(4, 128), image_loss, blocks)


def vit() -> Workload:
    import timm

    model: Any = timm.create_model("vit_tiny_patch16_224", drop_path_rate=0.1)
    return Workload(model, _image_batch(4, 224), image_loss, list(model.blocks))


MODELS: dict[str, Callable[[], Workload]] = {
    "llama": llama,
    "gpt2": gpt2,
    "bert": bert,
    "resnet50": resnet50,
    "densenet121": densenet121,
    "vit": vit,
}
