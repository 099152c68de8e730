"""What `parallel="fsdp"` does to a model, in an estimate and in training alike."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from ckconf.transform import find_blocks


class Objective(nn.Module):
    """A model and its loss as one call: DDP and FSDP act on the root's, and a loss may call any method."""

    def __init__(self, model: nn.Module, loss: Callable[[nn.Module, Any], Any]) -> None:
        super().__init__()
        self.model = model
        self._loss = loss

    def forward(self, next_batch: Callable[[], Any]) -> Any:
        # Inside a function, a batch is safe from the wrappers, which would rebuild its containers.
        return self._loss(self.model, next_batch())


def through_objective(loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    return model(lambda: batch) if isinstance(model, Objective) else loss(model, batch)


def shard_blocks(root: nn.Module, mesh: Any, *, reshard: bool = True, **options: Any) -> None:
    """`fully_shard` on each block and then on the root, which also takes the blocks that share a weight."""
    from torch.distributed.fsdp import fully_shard

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    scalars = {weight for weight in everywhere if not weight.dim()}  # which FSDP cannot split
    blocks = find_blocks(root.model if isinstance(root, Objective) else root).values()
    holders = Counter(module for _, module in root.named_modules(remove_duplicate=False))
    for block in reversed(blocks):
        if all(count * holders[block] == everywhere[weight] for weight, count in uses(block).items()):
            fully_shard(block, mesh=mesh, reshard_after_forward=reshard, ignored_params=scalars, **options)
    fully_shard(root, mesh=mesh, ignored_params=scalars, **options)
