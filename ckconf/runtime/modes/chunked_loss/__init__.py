"""`mode: chunked_loss`: a head returns a stand-in for its output, and a loss runs on that tile by tile."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.modes.chunked_loss.expression import OUTPUT, RowIds
from ckconf.runtime.modes.chunked_loss.head import Head, Uses, tile_size
from ckconf.runtime.modes.chunked_loss.history import Origin
from ckconf.runtime.modes.chunked_loss.logits import Logits, Meaning, make_logits
from ckconf.runtime.modes.chunked_loss.ops import by_rows
from ckconf.runtime.modes.chunked_loss.reduction import HeadNode
from ckconf.runtime.modes.tiling.call import ModuleCall, Untileable, inputs_of
from ckconf.runtime.modes.tiling.independence import row_function
from ckconf.runtime.modes.tiling.row_tracker import Product
from ckconf.runtime.modes.tiling.tiler import RowFunction
from ckconf.runtime.region import Region
from ckconf.runtime.tensors import is_strided

Logits.by_rows = staticmethod(by_rows)


class ChunkedLoss(Mode):
    is_bitwise = recomputes_when_compiled = False
    lost_when_compiled = "`chunked_loss`"

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self.findings: dict[Any, Any] = {}
        self.uses: Uses | None = None

    def run(self, call: Call) -> Any:
        return _call_chunked(self, *call[:4])


def _call_chunked(
    mode: ChunkedLoss, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    region = mode.region
    inputs = inputs_of(args, kwargs)
    call = ModuleCall(module, forward, args, kwargs)
    if any(map(nn.parameter.is_lazy, call.weights)) or not all(tensor.numel() for tensor in inputs):
        return forward(*args, **kwargs)
    try:
        call.check_inputs(inputs)
        linear = _linear_function(call, inputs[0])
        function = linear or row_function(
            region, mode.findings, call, inputs, tile_size(region, call, inputs[0])
        )
    except Untileable as error:
        cause = str(error)
    else:
        head = Head(region, call, function, inputs, is_linear=linear is not None)
        head.expected, mode.uses = mode.uses, head.uses
        return _stand_in_for(head)
    region.notify(f"computes its whole output, which saves nothing: {cause}")
    return forward(*args, **kwargs)


def _linear_function(call: ModuleCall, rows: Tensor) -> RowFunction | None:
    """What a plain `nn.Linear` does to a row needs no showing."""
    module, forward = call.module, call.forward
    if getattr(forward, "func", None) is not nn.Linear.forward or list(module.children()):
        return None
    weights = [weight for weight in (module.weight, module.bias) if weight is not None]
    if list(map(id, weights)) != list(map(id, call.weights)) or not all(map(is_strided, call.weights)):
        return None
    with torch.no_grad():
        sample = forward(rows.new_empty(0, rows.shape[-1]))
    op, operand = (torch.ops.aten.mm.default, 0) if len(weights) == 1 else (torch.ops.aten.addmm.default, 1)
    trained = tuple(place for place, weight in enumerate(call.weights) if weight.requires_grad)
    width, dtype = sample.shape[-1], sample.dtype
    return RowFunction(width, dtype, sample.device, trained, unread={0: Product(op, operand, width, dtype)})


def _stand_in_for(head: Head) -> Logits:
    anchor = HeadNode.apply(head, *head.tensors)
    rows = RowIds(np.arange(head.count).reshape(anchor.shape[:-1]))
    meaning = Meaning(
        head, OUTPUT, rows, anchor.ndim - 1, Origin(anchor, head.whole), anchor, frozenset([head])
    )
    with hidden_from_modes():
        like = torch.empty(anchor.shape, dtype=anchor.dtype, device="meta")
    return make_logits(meaning, like, head.device, [anchor])
