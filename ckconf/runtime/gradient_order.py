"""Has a call's weights get their gradients in one order, whichever way a rank runs that call.

DeepSpeed reduces gradients as its hooks see them arrive, so ranks with different orders add up different
weights' gradients. And one rank may tile a call that another runs whole.
On one rank the order is that without tiles, on which a hook that draws random numbers depends.

Autograd delivers a weight's gradient once all that lead to it are done, and takes the latest node first. So
each weight gets one more node, made before the call's own, through which nothing flows.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.autograd import gradient_hooks_of, hooks_of_node, next_node_number, node_number
from ckconf.runtime.call import Call
from ckconf.runtime.ranks import has_other_ranks
from ckconf.runtime.replay.scope import is_harmless_hook
from ckconf.runtime.tensors import is_offloaded, is_strided, tensors_in


def order_matters(weight: Tensor) -> bool:
    """Whether a hook might reduce the weight's gradient as it arrives. DDP and FSDP have fixed orders."""
    if not (weight.requires_grad and weight.is_leaf and is_strided(weight) and has_other_ranks()):
        return False
    node = torch.autograd.graph.get_gradient_edge(weight).node
    return bool(gradient_hooks_of(weight) or hooks_of_node(node))


def _has_users_hook(tensor: Tensor) -> bool:
    hooks = (hook for table in gradient_hooks_of(tensor) for hook in table.values())
    return (
        tensor.is_leaf
        and (is_strided(tensor) or is_offloaded(tensor))
        and not all(map(is_harmless_hook, hooks))
    )


class GradientOrder:
    """Make it before the call runs, and pass the call's result through `impose`."""

    def __init__(self, call: Call) -> None:
        self._places: list[Tensor] = []
        if torch.is_grad_enabled() and has_other_ranks():
            weights = (*call.module.parameters(), *tensors_in((call.args, call.kwargs)))
            self._places = [
                each.view_as(each)
                for each in weights
                if not nn.parameter.is_lazy(each) and order_matters(each)
            ]
        self._first_node = next_node_number()

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Call before tiles make their node, with what they train in the order of its gradients untiled."""
        if not self._places and len(hooked := list(filter(_has_users_hook, tensors))) > 1:
            self._places = [each.view_as(each) for each in reversed(hooked)]

    def impose(self, output: Any) -> Any:
        """No rank tiles a call whose result is anything but a plain tensor, so that is left as it is."""
        if not (self._places and isinstance(output, Tensor) and is_strided(output)):
            return output
        # The hooks of a weight that the call did not use must not fire.
        used = self._nodes_behind(output)
        places = [each for each in self._places if each.grad_fn and each.grad_fn.next_functions[0][0] in used]
        if not places:
            return output
        ordered = _After.apply(output, *places)
        vars(ordered).update(vars(output))
        return ordered

    def _nodes_behind(self, output: Tensor) -> set[Any]:
        found, pending = {None}, [output.grad_fn]
        while pending:
            if (node := pending.pop()) is not None and node not in found:
                found.add(node)  # type: ignore[arg-type]
                if node_number(node) >= self._first_node:
                    pending += [parent for parent, _ in node.next_functions]
        return found


class _After(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *places: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
