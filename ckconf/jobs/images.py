"""Batches of labelled images: from a folder, or generated."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ckconf.jobs.settings import Settings, SettingsError, import_extra

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_STRIPE_ANGLES = 10
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}


class ImageData:
    """Square images, with one channel for each entry of `mean`."""

    def __init__(
        self,
        settings: Settings,
        *,
        size: int,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
    ) -> None:
        self.size = settings.data.image_size or size
        self._folder = Path(settings.data.path) if settings.data.path else None
        self._batch_size = settings.data.batch_size
        self._seed = settings.train.seed
        self._mean, self._std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
        self._classes = _find_classes(self._folder) if self._folder else []

    @property
    def classes(self) -> int:
        return len(self._classes) or _STRIPE_ANGLES

    @property
    def description(self) -> str:
        source = f"from {self._folder.name}" if self._folder else "of stripes"
        return f"{self._batch_size} images {source}, {self.size} x {self.size}, in {self.classes} classes"

    def sample(self) -> dict[str, Tensor]:
        pixels = torch.zeros(self._batch_size, len(self._mean), self.size, self.size, device="meta")
        return {"pixel_values": pixels, "labels": torch.zeros(self._batch_size, dtype=torch.long)}

    def batches(self, rank: int, world_size: int) -> Iterator[dict[str, Tensor]]:
        source = self._read(rank, world_size) if self._folder else self._stripes(rank, world_size)
        for pixels, labels in source:
            yield {"pixel_values": (pixels - self._mean) / self._std, "labels": labels}

    def _stripes(self, rank: int, world_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Noisy stripes of any width and colour, whose class is their angle."""
        generator = torch.Generator().manual_seed(self._seed)
        axis = torch.linspace(0, 2 * math.pi, self.size)
        count, channels = world_size * self._batch_size, len(self._mean)
        while True:
            labels = torch.randint(_STRIPE_ANGLES, (count,), generator=generator)
            angle = labels.view(-1, 1, 1, 1) * math.pi / _STRIPE_ANGLES
            frequency, phase = torch.rand(2, count, 1, 1, 1, generator=generator)
            across = axis * angle.cos() + axis.view(-1, 1) * angle.sin()
            waves = torch.sin(across * (3 + 5 * frequency) + 2 * math.pi * phase)
            colour = 0.2 + 0.2 * torch.rand(count, channels, 1, 1, generator=generator)
            noise = 0.1 * torch.randn(count, channels, self.size, self.size, generator=generator)
            yield (
                (0.5 + colour * waves + noise).chunk(world_size)[rank],
                labels.chunk(world_size)[rank].clone(),
            )

    def _read(self, rank: int, world_size: int) -> Iterator[tuple[Tensor, Tensor]]:
        order = _shuffled(len(self._examples), self._seed)
        while True:
            drawn = [next(order) for _ in range(world_size * self._batch_size)]
            mine = [self._examples[index] for index in drawn[rank * self._batch_size :][: self._batch_size]]
            yield (
                torch.stack([self._load(path) for path, _ in mine]),
                torch.tensor([label for _, label in mine]),
            )

    @cached_property
    def _examples(self) -> list[tuple[Path, int]]:
        return [
            (path, label) for label, folder in enumerate(self._classes) for path in sorted(_images(folder))
        ]

    def _load(self, path: Path) -> Tensor:
        pillow = import_extra("PIL.Image", extra="images", needed_by="A folder of images")
        from PIL import ImageOps

        try:
            with pillow.open(path) as file:
                image = ImageOps.exif_transpose(file).convert("L" if len(self._mean) == 1 else "RGB")
        except (OSError, pillow.DecompressionBombError) as error:
            raise SettingsError(f"data.path: {path} cannot be read as an image: {error}") from error
        pixels = np.atleast_3d(np.array(ImageOps.fit(image, (self.size, self.size))))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255


def _shuffled(count: int, seed: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator).tolist()


def _images(folder: Path) -> Iterator[Path]:
    for path in folder.rglob("*"):
        hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _SUFFIXES and not hidden:
            yield path


def _find_classes(folder: Path) -> list[Path]:
    classes = [
        child for child in sorted(folder.glob("[!.]*")) if child.is_dir() and next(_images(child), None)
    ]
    if len(classes) < 2:
        raise SettingsError(
            f"data.path: this model reads a folder with a subfolder of images for each of two or more "
            f"classes (cat/1.jpg, dog/1.jpg), but {folder} has {len(classes)}."
        )
    return classes
