"""torch's loss functions on a stand-in."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ckconf.runtime.modes.chunked_loss.expression import Apply, Overwriting
from ckconf.runtime.modes.chunked_loss.logits import Logits
from ckconf.runtime.modes.chunked_loss.use import Use, require
from ckconf.runtime.modes.tiling.gradients import wide


def _by_class(tile: Tensor, target: Tensor, loss: Any, **options: Any) -> Tensor:
    return loss(tile, target[:, 0], reduction="none", **options)


class _CrossEntropy(torch.autograd.Function):
    """Turns the logits into their gradient in place, where torch's makes three more such tensors."""

    @staticmethod
    def forward(ctx: Any, tile: Tensor, target: Tensor, ignore_index: int, overwrite: bool) -> Tensor:
        ctx.is_counted = target != ignore_index
        ctx.target, highest = target * ctx.is_counted, tile.amax(1, keepdim=True)
        shifted = tile.detach().sub_(highest) if overwrite else tile - highest
        picked = shifted.gather(1, ctx.target)
        ctx.exponentials = shifted.exp_()
        ctx.sums = ctx.exponentials.sum(1, keepdim=True)
        return torch.where(ctx.is_counted, ctx.sums.log() - picked, 0)[:, 0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        factors = torch.where(ctx.is_counted, gradient[:, None], 0)
        gradient = vars(ctx).pop("exponentials").mul_(factors / ctx.sums)
        return gradient.scatter_add_(1, ctx.target, -factors), None, None, None


def _cross_entropy(tile: Tensor, target: Tensor, ignore_index: int, *, overwrite: bool = False) -> Tensor:
    if not torch.compiler.is_compiling():
        return _CrossEntropy.apply(tile, target, ignore_index, overwrite)
    # A mask fuses, where the backward of torch's own scatters into one more tile. `gather` checks the range.
    classes, is_counted = torch.arange(tile.shape[1], device=tile.device), target != ignore_index
    is_target = classes == classes.gather(0, (target * is_counted)[:, 0])[:, None]
    return -torch.where(is_target & is_counted, tile.log_softmax(1), 0).sum(1)


def _takes_plain_reduction(options: dict[str, Any]) -> None:
    require(options.pop("size_average", None) is None and options.pop("reduce", None) is None)


def classification(
    use: Use,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: str = "mean",
    **options: Any,
) -> Tensor:
    """`cross_entropy` and `nll_loss`."""
    _takes_plain_reduction(options)
    require(input is use.first and use.source.axis == 1 and reduction in ("none", "sum", "mean"))
    tile, weights = use.node_of(input), use.shared(weight)
    count = torch.full((), len(use.source.rows), dtype=wide(input.dtype), device=input.device)
    if target.is_floating_point():
        require(use.function is F.cross_entropy and target.shape == input.shape)
        node = Apply(F.cross_entropy, tile, use.node_of(target), weight=weights, reduction="none", **options)
    else:
        require(not isinstance(target, Logits) and target.shape == use.source.rows.ids.shape)
        classes = use.node_of(target.unsqueeze(1), columns=1)
        ignored = options.get("ignore_index", -100)
        is_plain = use.function is F.cross_entropy and weight is None and not options.get("label_smoothing")
        # In half precision, each step in place would round.
        if is_plain and input.dtype == count.dtype and target.dtype == torch.int64:
            node = Overwriting(_cross_entropy, tile, classes, ignored)
        else:
            node = Apply(_by_class, tile, classes, use.function, weight=weights, **options)
        counted = target.long() != ignored  # in `uint8`, -100 would be 156
        count = (counted if weight is None else weight[target.long() * counted] * counted).sum(
            dtype=count.dtype
        )
    scale = {"none": None, "sum": torch.ones_like(count), "mean": count.reciprocal()}[reduction]
    return use.reduced(node, scale=scale)[0]


def elementwise(use: Use, input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    """A loss that is the sum or the mean of a term for each element, as `kl_div` and `mse_loss` are."""
    _takes_plain_reduction(options)
    require(input.shape == target.shape and use.function is getattr(F, use.name))  # `torch.kl_div` differs
    if reduction == "none":
        nodes = {name: use.node_of(value) for name, value in options.items()}
        return use.mapped(
            Apply(use.function, use.node_of(input), use.node_of(target), reduction="none", **nodes)
        )
    require(reduction in ("sum", "mean") or (reduction == "batchmean" and use.function is F.kl_div))
    require(use.function is F.binary_cross_entropy_with_logits or options.get("weight") is None)
    terms = use.function(input, target, reduction="none", **options)
    if reduction == "mean":
        return terms.mean()
    return terms.sum() / len(input) if reduction == "batchmean" else terms.sum()
