"""The built-in language model: a small pre-norm GPT on bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ckconf.jobs.settings import Settings, SettingsError, read_args
from ckconf.jobs.text import ByteVocabulary, TextData, next_token
from ckconf.jobs.workload import Batch, Workload, require_buildable


@dataclass(kw_only=True)
class GPTShape:
    layers: int
    width: int
    heads: int
    dropout: float

    def __post_init__(self) -> None:
        if min(self.layers, self.width, self.heads) < 1 or self.width % self.heads:
            raise SettingsError(
                "model.args: layers, width and heads must be above 0, and heads divide width."
            )
        require_buildable("model.args.layers", self.layers)
        if not 0 <= self.dropout < 1:
            raise SettingsError(f"model.args.dropout: {self.dropout} must be at least 0 and below 1.")


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.activation = nn.GELU()
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    def __init__(self, shape: GPTShape) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(shape.width)
        self.attention = Attention(shape.width, shape.heads)
        self.mlp_norm = nn.LayerNorm(shape.width)
        self.mlp = MLP(shape.width)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, shape: GPTShape, *, vocabulary: int, positions: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, shape.width)
        self.positions = nn.Embedding(positions, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)
        self.head = nn.Linear(shape.width, vocabulary, bias=False)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.tokens(input_ids) + self.positions(torch.arange(input_ids.shape[1], device=input_ids.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


class GPTWorkload(Workload):
    name = "gpt"
    uses_every_parameter = True

    def __init__(self, settings: Settings) -> None:
        self._shape = read_args(GPTShape, settings.model.args)
        self._vocabulary = ByteVocabulary()
        self._positions = settings.data.seq_len
        self.data = TextData(
            settings=settings.data,
            seed=settings.train.seed,
            vocabulary=self._vocabulary,
            window=settings.data.seq_len + 1,
            objective=next_token,
        )

    def build(self, dtype: torch.dtype) -> nn.Module:
        return GPT(self._shape, vocabulary=self._vocabulary.size, positions=self._positions).to(dtype)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return F.cross_entropy(model(batch["input_ids"]).flatten(0, 1).float(), batch["labels"].flatten())
