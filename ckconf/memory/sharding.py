"""What `parallel="fsdp"` does to a model, in an estimate and in training alike."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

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
    """`fully_shard` on each block and then on the root, which also takes the blocks that share a weight.

    FSDP2 refuses a weight that is not contiguous, a scalar, and a call whose trained weights differ in dtype.
    So the first is made contiguous, the second stays whole, and a layer of a rarer dtype gets its own call.
    """
    from torch.distributed.fsdp import fully_shard

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(weight for _, weight in module.named_parameters(remove_duplicate=False))

    everywhere = uses(root)
    scalars = {weight for weight in everywhere if not weight.dim()}
    for weight in everywhere:
        if not weight.is_contiguous():
            weight.data = weight.data.contiguous()
        if weight in scalars:
            weight.data = weight.data.to(mesh.device_type)
        if weight in scalars and weight.requires_grad:
            weight.register_post_accumulate_grad_hook(partial(_average_gradient, mesh))
    blocks = find_blocks(root.model if isinstance(root, Objective) else root).values()
    calls = Counter(module for _, module in root.named_modules(remove_duplicate=False))
    units = [
        unit
        for unit in dict.fromkeys([*_layers_of_rarer_dtypes(root), *reversed(blocks)])
        if all(count * calls[unit] == everywhere[weight] for weight, count in uses(unit).items())
    ]
    for unit in units:
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard, ignored_params=scalars, **options)
    fully_shard(root, mesh=mesh, ignored_params=scalars, **options)


def _layers_of_rarer_dtypes(root: nn.Module) -> list[nn.Module]:
    trained = [weight for weight in root.parameters() if weight.requires_grad]
    usual = max(trained, key=Tensor.numel).dtype if trained else None
    return [
        layer
        for layer in root.modules()
        if not list(layer.children())
        and any(p.requires_grad and p.dtype != usual for p in layer.parameters())
    ]


def _average_gradient(mesh: Any, weight: Tensor) -> None:
    assert weight.grad is not None
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(weight.grad.div_(group.size()), group=group)
