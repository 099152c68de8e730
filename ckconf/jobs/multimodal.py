"""Blank images in a vision-language model's batch, so that an estimate counts its vision tower."""

from typing import Any

import torch
from torch import Tensor

from ckconf.jobs.settings import DataSettings, SettingsError
from ckconf.jobs.text import IGNORED_LABEL, next_token_unshifted

_USUAL_SIZE = 448  # pixels, for a tower that takes any


def with_images(
    config: Any, data: DataSettings, windows: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """Each example begins with its images' tokens. Every tensor has a row for each example."""
    vision, token = getattr(config, "vision_config", None), getattr(config, "image_token_id", None)
    count = getattr(config, "mm_tokens_per_image", None) or getattr(config, "image_seq_length", None)
    merge = getattr(vision, "spatial_merge_size", None)
    if vision is None or token is None or not (count or merge):
        raise SettingsError(
            f"data.images: the config of a '{config.model_type}' model does not say how it takes images. "
            "Give its batches in a factory, and use model=custom."
        )
    assert data.images
    batch, each = next_token_unshifted(windows.clone(), generator), (len(windows), data.images)
    if merge:  # it takes a row of patches, of which each square becomes a token
        side = max((data.image_size or _USUAL_SIZE) // (vision.patch_size * merge), 1)
        count, values = side**2, 3 * vision.temporal_patch_size * vision.patch_size**2
        batch["pixel_values"] = torch.zeros(len(windows), data.images * count * merge**2, values)
        batch["image_grid_thw"] = torch.tensor([1, side * merge, side * merge]).repeat(*each, 1)
    else:
        batch["pixel_values"] = torch.zeros(*each, 3, vision.image_size, vision.image_size)
    assert count
    places = torch.arange(windows.shape[1])
    if len(places) <= data.images * (count + 1):
        raise SettingsError(f"data.seq_len: the images alone take {data.images * (count + 1):,} tokens.")
    is_image = ((places < data.images * (count + 1)) & (places % (count + 1) > 0)).expand_as(windows)
    batch["input_ids"][is_image], batch["labels"][is_image] = token, IGNORED_LABEL
    return batch | dict.fromkeys(("token_type_ids", "mm_token_type_ids"), is_image.long())


def as_model_takes(batch: dict[str, Tensor], parameters: frozenset[str]) -> dict[str, Tensor]:
    """All examples' images in one list, and only what the model's `forward` names."""
    listed = {key: batch[key].flatten(0, 1) for key in ("pixel_values", "image_grid_thw") if key in batch}
    return {key: value for key, value in (batch | listed).items() if key in parameters}
