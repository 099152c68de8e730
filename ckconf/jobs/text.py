"""Batches of tokens: random windows of one text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ckconf.jobs.corpus import read_text
from ckconf.jobs.settings import DataSettings, SettingsError

IGNORED_LABEL = -100
_MASKED_SHARE = 0.15

Objective = Callable[[Tensor, torch.Generator], dict[str, Tensor]]


class Vocabulary(Protocol):
    def encode(self, text: str) -> Tensor: ...


@dataclass(frozen=True)
class ByteVocabulary:
    size: int = 256

    def encode(self, text: str) -> Tensor:
        tokens = torch.from_numpy(np.frombuffer(bytearray(text.encode()), dtype=np.uint8))
        return tokens if self.size >= 256 else tokens % self.size


@dataclass(frozen=True, kw_only=True)
class TextData:
    settings: DataSettings
    seed: int
    vocabulary: Vocabulary
    window: int  # the tokens that `objective` turns into one example
    objective: Objective

    @property
    def description(self) -> str:
        source = Path(self.settings.path).name if self.settings.path else "Python's language reference"
        return f"{self.settings.batch_size} x {self.settings.seq_len:,} tokens of {source}"

    def at_length(self, length: int) -> "TextData":
        window = self.window * length // self.settings.seq_len
        return replace(self, settings=replace(self.settings, seq_len=length), window=window)

    def sample(self) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        return self.objective(torch.ones(self.settings.batch_size, self.window, dtype=torch.long), generator)

    def batches(self, rank: int, world_size: int) -> Iterator[dict[str, Tensor]]:
        tokens = self.vocabulary.encode(read_text(self.settings.path, self.settings.field))
        if len(tokens) < self.window:
            raise SettingsError(
                f"data.path: {self.settings.path or 'the built-in text'} has {len(tokens):,} tokens, and one "
                f"example needs {self.window:,}. Give a longer text, or lower data.seq_len."
            )
        return self._draw(tokens.unfold(0, self.window, 1), rank, world_size)

    def _draw(self, windows: Tensor, rank: int, world_size: int) -> Iterator[dict[str, Tensor]]:
        order = torch.Generator().manual_seed(self.seed)
        noise = torch.Generator().manual_seed(self.seed + 1 + rank)
        while True:
            starts = torch.randint(len(windows), (world_size, self.settings.batch_size), generator=order)
            yield self.objective(windows[starts[rank]].long(), noise)


def next_token(windows: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    return {"input_ids": windows[:, :-1].clone(), "labels": windows[:, 1:].clone()}


def next_token_unshifted(windows: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """For models that shift the labels themselves."""
    return {"input_ids": windows, "labels": windows.clone()}


def continuation(windows: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    source, target = windows.chunk(2, dim=1)
    return {"input_ids": source.clone(), "labels": target.clone()}


def masked_tokens(windows: Tensor, generator: torch.Generator, mask_id: int) -> dict[str, Tensor]:
    # The same number in every row, and never none: the loss of no label is not a number.
    count = max(1, round(_MASKED_SHARE * windows.shape[1]))
    places = torch.rand(windows.shape, generator=generator).topk(count).indices
    masked = torch.zeros_like(windows, dtype=torch.bool).scatter_(1, places, True)
    return {
        "input_ids": windows.masked_fill(masked, mask_id),
        "labels": windows.masked_fill(~masked, IGNORED_LABEL),
    }
