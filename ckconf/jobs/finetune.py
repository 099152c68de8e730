"""What makes a fine-tune of a model: LoRA adapters and frozen parameters."""

import warnings

import regex
from torch import nn

from ckconf.jobs.settings import LoraSettings, SettingsError, did_you_mean, import_extra
from ckconf.policy import fullmatch


def add_lora(model: nn.Module, lora: LoraSettings) -> nn.Module:
    peft = import_extra("peft", extra="peft", needed_by="model.lora")
    assert lora.r is not None
    targets = lora.targets or "all-linear"
    # To peft a string is a regex for the whole path, which a bare name would never match.
    if isinstance(targets, str) and regex.fullmatch(r"[\w.,]+", targets):
        targets = targets.split(",")
    if isinstance(targets, list):
        targets = [str(target) for target in targets]
        _require_modules(model, targets)
    config = peft.LoraConfig(r=lora.r, lora_alpha=lora.alpha or 2 * lora.r, target_modules=targets)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
            return peft.get_peft_model(model, config, low_cpu_mem_usage=next(model.parameters()).is_meta)
    except (ValueError, TypeError) as error:
        raise SettingsError(f"model.lora.targets: {error}") from error


def freeze(model: nn.Module, pattern: str) -> None:
    """Stop training each parameter whose whole name matches, and each one inside a module whose name does."""
    try:
        regex.compile(pattern)
    except regex.error as error:
        raise SettingsError(f"model.freeze: '{pattern}' is not a regex: {error}.") from error

    root = model.get_base_model() if hasattr(model, "peft_config") else model  # type: ignore[operator]
    parameters = dict(root.named_parameters(remove_duplicate=False))
    modules = dict(root.named_modules(remove_duplicate=False))
    frozen = [parameter for name, parameter in parameters.items() if fullmatch(pattern, name)]
    frozen += [p for name, module in modules.items() if fullmatch(pattern, name) for p in module.parameters()]
    if not frozen:
        raise SettingsError(
            f"model.freeze: '{pattern}' matches the whole name of no parameter, and of no module that holds "
            f"one.{did_you_mean(pattern, modules) or f' The first parameter is {next(iter(parameters))}.'}"
        )
    for parameter in frozen:
        parameter.requires_grad_(False)


def _require_modules(model: nn.Module, targets: list[str]) -> None:
    """peft is content if any one target is found."""
    paths = [f".{name}" for name, _ in model.named_modules()]
    for target in targets:
        if not any(path.endswith(f".{target}") for path in paths):
            leaves = {
                name.split(".")[-2] for name, p in model.named_parameters() if p.ndim > 1 and "." in name
            }
            raise SettingsError(
                f"model.lora.targets: no module's name ends in '{target}'. "
                f"Those with a weight matrix end in {', '.join(sorted(leaves))}."
            )
