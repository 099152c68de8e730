"""Losses as people write them. Each takes the logits, the labels and the model."""

import ctypes

import torch
from torch.nn import functional as F

from tests.tiles.support import VOCAB, tokens


def noise(like, seed=3):
    return torch.randn(like.shape, dtype=like.dtype, generator=torch.Generator().manual_seed(seed))


def plain(x, y, model=None, **options):
    return F.cross_entropy(x.flatten(0, 1), y.flatten(), **options)


def ignoring(y):
    return y.masked_fill(y % 3 == 0, -100)


def log_probabilities(x, y):
    picked = torch.gather(x, dim=-1, index=y.unsqueeze(-1)).squeeze(-1)
    return picked - torch.stack([torch.logsumexp(row, dim=-1) for row in x])


def entropy(x):
    parts = []
    for chunk in x.reshape(-1, VOCAB).split(8, dim=0):
        logps = F.log_softmax(chunk, dim=-1)
        parts.append(-(torch.exp(logps) * logps).sum(-1))
    return torch.cat(parts).reshape(x.shape[:-1])


def scaled_in_place(x, y, model):
    x /= 0.7
    x.mul_(model.temperature)
    x += model.offset
    return plain(x, y)


def operand_reused(x, y, model):
    shift = noise(x[0, 0])
    x = x + shift
    shift.zero_()
    return plain(x, y, reduction="none").square().mean()


def with_accuracy(x, y, model):
    loss = plain(x, y)
    with torch.no_grad():
        right = (x.argmax(-1) == y).sum() + x.topk(3).indices.sum() + x.softmax(-1).max(-1).values.mean()
    return loss + right


def written_through_a_view(x, y, model):
    doubled = x * 2
    x[:, :4].mul_(3)
    return plain(x, y) + plain(doubled, y)


def with_banned_words(x, y, model):
    x[..., :3] = -20.0
    return plain(x, y)


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Kernel(torch.autograd.Function):
    """Reads its input's memory by address, as Triton does."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        copy = torch.empty(x.shape, dtype=x.dtype)
        ctypes.memmove(copy.data_ptr(), x.data_ptr(), copy.nbytes)
        return copy.logsumexp(-1)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.saved_tensors[0].softmax(-1) * gradient[..., None]


def hooked(x, y, model):
    x.register_hook(lambda gradient: gradient * 2)
    return plain(x, y)


def hooked_afterwards(x, y, model):
    x = x / model.temperature
    loss = plain(x * 2, y)
    x.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return loss


def with_gradient_penalty(x, y, model):
    loss = plain(x.tanh(), y)
    (gradient,) = torch.autograd.grad(loss, model.embed.weight, create_graph=True)
    return loss + 100 * gradient.square().sum()


BY_ROWS = {
    "cross-entropy": plain,
    "summed": lambda x, y, m: plain(x, ignoring(y), reduction="sum") / 7,
    "for each token": lambda x, y, m: (plain(x, ignoring(y), reduction="none") * y.flatten()).mean(),
    "weighted and smoothed": lambda x, y, m: plain(
        x, ignoring(y), weight=noise(x[0, 0]).abs(), label_smoothing=0.1
    ),
    "soft targets": lambda x, y, m: F.cross_entropy(x.flatten(0, 1), noise(x).softmax(-1).flatten(0, 1)),
    "classes second": lambda x, y, m: F.cross_entropy(x.transpose(1, 2), ignoring(y)),
    "classes second, unreduced": lambda x, y, m: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none")[
        1
    ].sum(),
    "shifted": lambda x, y, m: F.cross_entropy(
        x[..., :-1, :].contiguous().view(-1, VOCAB), y[:, 1:].flatten()
    ),
    "time first": lambda x, y, m: F.cross_entropy(x.transpose(0, 1).reshape(-1, VOCAB), y.t().flatten()),
    "a module": lambda x, y, m: torch.nn.CrossEntropyLoss(ignore_index=5)(x.view(-1, VOCAB), y.view(-1)),
    "nll": lambda x, y, m: F.nll_loss(F.log_softmax(x, dim=-1).view(-1, VOCAB), y.view(-1)),
    "masked rows": lambda x, y, m: F.cross_entropy(x[y > 40], y[y > 40]),
    "no rows": lambda x, y, m: F.cross_entropy(x[y < 0], y[y < 0], reduction="sum") + plain(x, y),
    "padded vocabulary": lambda x, y, m: plain(x[..., :90], y % 90),
    "some words": lambda x, y, m: plain(x[:, 2:, [5, 7, 9]], y[:, 2:] % 3),
    "twice": lambda x, y, m: plain(x, y, reduction="none").square().mean() + plain(x, ignoring(y.flip(0))),
    "soft cap": lambda x, y, m: plain(torch.tanh(x / 3.0) * 3.0, y),
    "learnt scale and bias": lambda x, y, m: plain(x / m.temperature + m.offset, y),
    "learnt scale, by token": lambda x, y, m: log_probabilities(x * m.temperature, y).exp().sum(),
    "in place": scaled_in_place,
    "operand changed later": operand_reused,
    "z-loss": lambda x, y, m: plain(x, y) + 0.1 * x.logsumexp(-1).square().mean(),
    "preference": lambda x, y, m: -F.logsigmoid(log_probabilities(x, y).sum(1).diff()).mean(),
    "entropy bonus": lambda x, y, m: (log_probabilities(x[:, :-1], y[:, 1:]) + entropy(x[:, :-1])).mean(),
    "indexed": lambda x, y, m: x.view(-1, VOCAB).log_softmax(1)[torch.arange(y.numel()), y.view(-1)].mean(),
    "by hand": lambda x, y, m: (x - x.logsumexp(-1, keepdim=True)).take_along_dim(y[..., None], -1).mean(),
    "less its maximum": lambda x, y, m: (x - x.max(-1, keepdim=True).values).exp().sum(-1).log().mean(),
    "distillation": lambda x, y, m: F.kl_div(
        F.log_softmax(x / 2, -1), F.softmax(noise(x) / 2, -1), reduction="batchmean"
    ),
    "reverse distillation": lambda x, y, m: (
        x[:, 1:].softmax(-1) * (x[:, 1:].log_softmax(-1) - noise(x).log_softmax(-1)[:, :-1])
    ).sum(),
    "two forwards": lambda x, y, m: F.kl_div(
        x.log_softmax(-1), m(tokens(seed=5)).log_softmax(-1), log_target=True, reduction="sum"
    ),
    "neighbours": lambda x, y, m: F.mse_loss(x[:, 1:], x[:, :-1].detach()) + (x[0] * x[1]).mean(),
    "top words": lambda x, y, m: x.topk(4, dim=-1).values.logsumexp(-1).mean() + x.std(-1).mean(),
    "multi-label": lambda x, y, m: F.binary_cross_entropy_with_logits(x, F.one_hot(y, VOCAB).to(x.dtype)),
    "focal": lambda x, y, m: ((1 - x.softmax(-1)) ** 2 * x.log_softmax(-1)).gather(2, y[..., None]).mean(),
    "in pieces": lambda x, y, m: sum(plain(a, b) for a, b in zip(x.chunk(3, 1), y.chunk(3, 1), strict=True)),
    "joined again": lambda x, y, m: plain(torch.cat([x[2:], x[:2]]), y),
    "with accuracy": with_accuracy,
    "categorical": lambda x, y, m: torch.distributions.Categorical(logits=x).entropy().mean(),
    "summed over two axes": lambda x, y, m: x.sigmoid().mean((1, 2)).square().sum(),
}

WHOLE = {
    "mean": lambda x, y, m: F.cross_entropy(x.mean(1), y[:, 0]),
    "matmul": lambda x, y, m: (x @ m.offset).square().mean() + plain(x, y),
    "tensor_split": lambda x, y, m: x.tensor_split([3, 1, 4], 1)[2].square().mean(),
    "mul_": written_through_a_view,
    "__setitem__": with_banned_words,
    "__getitem__": lambda x, y, m: plain(x[[0, 0, 1]], y),
    "flatten": lambda x, y, m: plain(Negated.apply(x), y),
    "data_ptr": lambda x, y, m: Kernel.apply(x / m.temperature).mean() + plain(x, y),
    "register_hook": hooked,
    "a hook": hooked_afterwards,
    "create_graph": with_gradient_penalty,
}
