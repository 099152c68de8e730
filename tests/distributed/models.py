"""Small models whose activations outweigh their weights. Each returns its loss from `loss(model, batch)`."""

import threading
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn

WIDTH = 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x, context=None):
        query = self.norm(x)
        context = query if context is None else context
        x = x + self.attention(query, context, context, need_weights=False)[0]
        return x + self.mlp(x)


class Stack(nn.Module):
    def __init__(self, block=Block, depth=4):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x).square().mean()


@dataclass
class Latents:
    state: torch.Tensor
    extras: dict
    attention: torch.Tensor | None = None


class LatentBlock(Block):
    def forward(self, latents, *, context=None):
        state = super().forward(latents.state, context)
        return Latents(state, {"depth": latents.extras["depth"] + 1, "energy": state.square().mean()})


class Perceiver(nn.Module):
    """Latents attend to the input three times, through the same blocks."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.latents = nn.Parameter(torch.randn(32, WIDTH))
        self.blocks = nn.ModuleList(LatentBlock() for _ in range(3))

    def forward(self, x):
        context, loss = self.embed(x), 0
        latents = Latents(self.latents.repeat(len(x), 1, 1), {"depth": 0})
        for _ in range(3):
            for index, block in enumerate(self.blocks):
                latents = block(latents, context=None if index else context)
                loss = loss + latents.extras["energy"] / latents.extras["depth"]
        return loss


class RoutedBlock(Block):
    """Each rank leaves another layer unused, and no rank uses the last."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.experts[dist.get_rank()](super().forward(x))


class _SumOverRanks(torch.autograd.Function):
    """Its backward is local, so that any collective during backward is a repeated one."""

    @staticmethod
    def forward(ctx, x, reduce):
        return reduce(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _reduce_in_place(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def _reduce_functionally(x):
    return functional.wait_tensor(functional.all_reduce(x, "sum", dist.group.WORLD)).clone()


def _gather(x):
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous(), async_op=True).wait()
    return sum(parts)


COLLECTIVES = {"all_reduce": _reduce_in_place, "functional": _reduce_functionally, "all_gather": _gather}


class SharedStatisticsBlock(Block):
    """Like SyncBatchNorm, which runs on GPUs only: a collective in forward, and a running mean."""

    def __init__(self, collective):
        super().__init__()
        self.collective = collective
        self.register_buffer("running_mean", torch.zeros(WIDTH))

    def forward(self, x):
        mean = _SumOverRanks.apply(x.mean((0, 1)), COLLECTIVES[self.collective]) / dist.get_world_size()
        self.running_mean.lerp_(mean.detach(), 0.1)
        return super().forward(x - mean)


class _SavesUnwrittenMemory(torch.autograd.Function):
    """As flash-attn saves a random state that it has not filled. Only rank 0's is the same in each run."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, torch.full((2,), time.perf_counter_ns() * dist.get_rank()))
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


class UnwrittenBlock(Block):
    """It ends in a collective, as under tensor parallelism."""

    def forward(self, x):
        return _SumOverRanks.apply(super().forward(_SavesUnwrittenMemory.apply(x)), _reduce_in_place)


class KeptStack(Stack):
    """Rank 0 alone keeps the blocks' outputs and has another thread, as for a logger."""

    def forward(self, x):
        if dist.get_rank() == 0:
            threading.Timer(1, list).start()
        self.kept, x = [], self.embed(x)
        for block in self.blocks:
            x = block(x)
            self.kept += [x.detach()] * (dist.get_rank() == 0)
        return self.head(x).square().mean()


class PostNormBlock(Block):
    """A selective region needs a weight to make its output again."""

    def forward(self, x):
        return self.norm(super().forward(x))


class BatchNormBlock(Block):
    def __init__(self):
        super().__init__()
        self.batch_norm = nn.SyncBatchNorm(WIDTH)

    def forward(self, x):
        return super().forward(self.batch_norm(x.mT).mT)


class Frozen(Stack):
    """Each rank has frozen matrices of its own, until DDP sends it rank 0's."""

    def __init__(self):
        super().__init__()
        self.mixer = nn.Parameter(torch.randn(WIDTH, WIDTH, dtype=torch.float64))  # alone in its bucket
        for matrix in (each for each in self.parameters() if each.ndim > 1):
            matrix.requires_grad_(False).add_(dist.get_rank())

    def forward(self, x):
        return super().forward(x @ self.mixer.float())


MODELS = {
    "frozen": Frozen,
    "stack": Stack,
    "perceiver": Perceiver,
    "routed": lambda: Stack(RoutedBlock),
    "unwritten": lambda: Stack(UnwrittenBlock),
    "kept": KeptStack,
    "post_norm": lambda: Stack(PostNormBlock),
    "sync_batch_norm": lambda: Stack(BatchNormBlock),
    **{name: lambda name=name: Stack(lambda: SharedStatisticsBlock(name)) for name in COLLECTIVES},
}
