"""Writes trained weights in a form that the plain model loads."""

import os
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from ckconf.jobs.files import drafting
from ckconf.jobs.hf import TransformersWorkload
from ckconf.jobs.job import Job
from ckconf.jobs.quantization import format_of
from ckconf.jobs.settings import SettingsError, first_line, import_extra, require_writable
from ckconf.policy import format_size


def weights_path(job: Job, run_dir: Path) -> Path | None:
    """Where `train.save` points, checked before there is anything to lose."""
    setting = job.settings.train.save
    if not setting:
        return None
    path = run_dir / "weights.pt" if setting is True else Path(setting).expanduser()
    is_folder = path.is_dir() or not path.suffix
    if is_folder and not isinstance(job.workload, TransformersWorkload):
        path, is_folder = path / "weights.pt", False
    if path.suffix == ".safetensors":
        import_extra("safetensors.torch", extra="transformers", needed_by=f"train.save={path}")
    if is_folder and job.settings.model.name == os.path.abspath(path):
        raise SettingsError(
            f"train.save: {path} holds the model that training starts from. Choose another folder."
        )
    require_writable("train.save", path / "config.json" if is_folder else path)
    needed = sum(parameter.nbytes for parameter in job.outline.parameters())
    if job.ranks.is_first and (free := shutil.disk_usage(path if is_folder else path.parent).free) < needed:
        raise SettingsError(
            f"train.save: the weights need {format_size(needed)}, and the disk of {path} has "
            f"{format_size(free)} free."
        )
    return path


def save_weights(job: Job, path: Path, fallback: Path) -> tuple[Path | None, SettingsError | None]:
    """Where the weights went, and what went wrong. If `path` cannot be written, `fallback` is tried.

    Every rank calls this, and the first one writes. LoRA adapters are merged into the weights.
    """
    weights = _whole_weights(job.model, keep=job.ranks.is_first)
    if not job.ranks.is_first:
        return path, None
    plain = None
    has_adapters, is_quantized = job.settings.model.lora.r is not None, format_of(job.model) is not None
    if has_adapters or path.is_dir() or is_quantized:
        # The model in training may be sharded, and merging would use it up.
        rebuilt = job.build(quantized=False)
        if is_quantized:  # those weights are frozen, and the rebuilt model has them unquantized
            frozen = {name for name, each in job.model.named_parameters() if not each.requires_grad}
            weights = {name: weights[name] for name in rebuilt.state_dict().keys() & weights.keys() - frozen}
        rebuilt.load_state_dict(weights, strict=not is_quantized)
        plain = rebuilt.merge_and_unload() if has_adapters else rebuilt  # type: ignore[operator]
        weights = plain.state_dict()

    def failure_to_write(place: Path) -> str | None:
        try:
            with drafting(place) as draft:
                if place.is_dir() and isinstance(job.workload, TransformersWorkload):
                    job.workload.save(plain, draft)
                else:
                    _write(weights, draft)
        except Exception as error:  # torch and safetensors each have their own for a full disk
            cause = error if isinstance(error, OSError) else error.__context__
            return cause.strerror if isinstance(cause, OSError) and cause.strerror else first_line(error)
        return None

    if (cause := failure_to_write(path)) is None:
        return path, None
    is_rescued = fallback != path and failure_to_write(fallback) is None
    rescue = f" The weights are in {fallback}." if is_rescued else ""
    message = f"train.save: cannot write {path}: {cause}. What was there is as it was.{rescue}"
    return fallback if is_rescued else None, SettingsError(message)


def _write(weights: dict[str, Tensor], file: Path) -> None:
    if file.suffix == ".safetensors":
        from safetensors.torch import save_file

        save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, file)
    else:
        with file.open("wb") as stream:  # given a path, torch would not say why a write failed
            torch.save(weights, stream)


def _whole_weights(model: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    weights = model.state_dict()
    for name, value in weights.items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value  # a DTensor, under FSDP
        if keep and isinstance(whole, Tensor):
            weights[name] = whole.cpu()
    return weights
