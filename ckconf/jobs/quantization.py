"""Puts quantized layers into a model: for `model.quantize`, or for a config's `quantization_config`."""

from collections import Counter
from typing import Any

import torch
from torch import nn

from ckconf.jobs.settings import Settings, SettingsError, import_extra
from ckconf.memory.tracing.quantized import method_of
from ckconf.runtime.residency.offloaded import kind_of
from ckconf.transform.roles import modules_of_heads

KNOWN_METHODS = ("bitsandbytes", "torchao")


def config_for(settings: Settings) -> Any:
    """transformers' settings for `model.quantize`. `nf4` is QLoRA's: the scales are quantized too."""
    for module in ("bitsandbytes", "transformers"):
        library = import_extra(module, extra="bitsandbytes,peft", needed_by="model.quantize")
    if settings.model.quantize == "int8":
        return library.BitsAndBytesConfig(load_in_8bit=True)
    precision = settings.train.precision
    dtype = (settings.model.dtype or precision) if precision == "float32" else precision
    return library.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def quantize(model: Any, config: Any) -> None:
    """Swaps in the quantized layers, with the same weights, which may be on the meta device.

    bitsandbytes quantizes each when the model is moved to its device.
    """
    import_extra(method_of(config), extra=method_of(config), needed_by="the model's quantization_config")
    from transformers import PreTrainedModel
    from transformers.quantizers import AutoHfQuantizer

    before = dict(model.named_modules())
    quantizer = AutoHfQuantizer.from_config(config, pre_quantized=False)
    if isinstance(model, PreTrainedModel):
        quantizer.preprocess_model(model, device_map=None)
        quantizer.postprocess_model(model)
    else:
        _swap_layers(model, quantizer.quantization_config)
    if method_of(config) == "torchao":
        _quantize_with_torchao(model, quantizer)
        return
    swapped = [(before[name], new) for name, new in model.named_modules() if before[name] is not new]
    if not swapped:
        raise SettingsError("model.quantize: the model has no nn.Linear to quantize, other than its head.")
    for old, new in swapped:
        weight = old.weight.detach() if isinstance(old, nn.Linear) else old.weight.detach().T  # a Conv1D
        new.weight = type(new.weight)(weight, requires_grad=False, **vars(new.weight))
        if old.bias is not None:
            new.bias = old.bias.requires_grad_(False)


def _swap_layers(model: Any, config: Any) -> None:
    """As transformers does for its own models, this leaves the head alone, and tied weights."""
    from transformers.integrations import replace_with_bnb_linear

    heads = modules_of_heads(model)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    tied = {weight for weight, count in uses.items() if count > 1}
    kept = {
        name: module
        for name, module in model.named_modules()
        if module in heads or tied.intersection(module.parameters(recurse=False))
    }
    replace_with_bnb_linear(model, quantization_config=config)
    for name, module in kept.items():
        model.set_submodule(name, module)
    setattr(model, f"is_loaded_in_{8 if config.load_in_8bit else 4}bit", True)  # where peft looks


def _quantize_with_torchao(model: nn.Module, quantizer: Any) -> None:
    from torchao.quantization import FqnToConfig, quantize_

    def is_chosen(module: nn.Module, name: str) -> bool:
        has_weight = isinstance(getattr(module, "weight", None), torch.Tensor)
        return has_weight and quantizer.param_needs_quantization(model, f"{name}.weight")

    scheme = quantizer.quantization_config.get_apply_tensor_subclass()
    quantize_(model, scheme, filter_fn=None if isinstance(scheme, FqnToConfig) else is_chosen)


def format_of(model: nn.Module) -> str | None:
    """The name of the format that the model's quantized weights are in, if it has any."""
    for weight in model.parameters():
        kind = kind_of(weight)
        if kind.__module__.startswith(KNOWN_METHODS):
            return getattr(weight, "quant_type", "int8" if kind.__name__ == "Int8Params" else kind.__name__)
    return None
