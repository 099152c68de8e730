"""Keeps ckconf's function modes and stand-ins from changing what torch computes.

torch tests for them in two places that matter. Its attention layers leave their fast path, which gives other
values at padded positions, and `l1_loss` hands its call on without `weight`.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode, handle_torch_function

from ckconf._torch.ops import without_function_modes
from ckconf._torch.settings import function_mode_of, remove_function_modes
from ckconf.runtime.call import Call, Forward
from ckconf.runtime.tensors import tensors_in
from ckconf.runtime.undo import Undo

FAST_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_PACKAGE = "ckconf."


def run_with_fast_paths(run: Callable[[Call], Any], call: Call) -> Any:
    """Carry out a call, with the modes off inside each layer that could take its fast path."""
    with Undo() as undo:
        for layer in call.module.modules():
            if not isinstance(layer, FAST_LAYERS):
                continue
            if layer is call.module:
                call = call._replace(forward=partial(_forward_unwatched, layer, call.forward))
                continue
            own = vars(layer)
            if "forward" in own:
                undo.callback(own.__setitem__, "forward", own["forward"])
            else:
                undo.callback(own.pop, "forward", None)
            own["forward"] = partial(_forward_unwatched, layer, layer.forward)
        return run(call)


def _forward_unwatched(layer: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if layer.training:
        return forward(*args, **kwargs)
    with without_function_modes():
        tensors = (*tensors_in((args, kwargs)), *layer.parameters())
        makes_graph = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    with Undo() as undo:
        if not makes_graph:
            remove_function_modes(_PACKAGE, undo.callback)
        return forward(*args, **kwargs)


@cache
def keep_l1_weight() -> None:
    """From now on, have `l1_loss` give its `weight` to a mode or a tensor of ckconf's."""
    vars(F)["handle_torch_function"] = _handle


def _handle(function: Callable[..., Any], tensors: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    if function is F.l1_loss and tensors[-1] is not None:
        mode = function_mode_of(TorchFunctionMode)
        if any(type(each).__module__.startswith(_PACKAGE) for each in (tensors if mode is None else [mode])):
            kwargs["weight"] = tensors[-1]
    return handle_torch_function(function, tensors, *args, **kwargs)
