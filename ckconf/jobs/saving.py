"""Writes trained weights in a form that the plain model loads."""

import os
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from ckconf.jobs.hf import TransformersWorkload
from ckconf.jobs.job import Job
from ckconf.jobs.quantization import format_of
from ckconf.jobs.settings import SettingsError, import_extra, require_writable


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
    return path


def save_weights(job: Job, model: nn.Module, path: Path) -> None:
    """Every rank calls this, and the first one writes. LoRA adapters are merged into the weights."""
    weights = _whole_weights(model, keep=job.ranks.is_first)
    if not job.ranks.is_first:
        return
    has_adapters, is_quantized = job.settings.model.lora.r is not None, format_of(model) is not None
    if has_adapters or path.is_dir() or is_quantized:
        # The model in training may be sharded, and merging would use it up.
        twin = job.build(quantized=False)
        if is_quantized:  # those weights are frozen, and the twin has them unquantized
            frozen = {name for name, each in model.named_parameters() if not each.requires_grad}
            weights = {name: weights[name] for name in twin.state_dict().keys() & weights.keys() - frozen}
        twin.load_state_dict(weights, strict=not is_quantized)
        plain = twin.merge_and_unload() if has_adapters else twin  # type: ignore[operator]
        if isinstance(job.workload, TransformersWorkload) and path.is_dir():
            job.workload.save(plain, path)
            return
        weights = plain.state_dict()

    # An earlier file at this path is replaced only by a complete one.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if path.suffix == ".safetensors":
            from safetensors.torch import save_file

            save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, draft)
        else:
            torch.save(weights, draft)
        draft.replace(path)


def _whole_weights(model: nn.Module, *, keep: bool) -> dict[str, Tensor]:
    weights = model.state_dict()
    for name, value in weights.items():
        whole = value.full_tensor() if hasattr(value, "full_tensor") else value  # a DTensor, under FSDP
        if keep and isinstance(whole, Tensor):
            weights[name] = whole.cpu()
    return weights
