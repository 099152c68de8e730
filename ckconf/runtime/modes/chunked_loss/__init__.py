"""`mode: chunked_loss`: a head returns a stand-in for its output, and a loss runs on that tile by tile.

The stand-in (`Logits`) carries two accounts of what has been done to it. Its expression computes any tile of
rows, and serves every use that goes by rows. Its history is the user's own calls, and computes the whole
tensor for any other use. A reduction over the columns ends an expression, and gives a real tensor.

The head's forward runs only when rows are wanted, in the snapshot of its call. So all that it reads, and
every tensor in an expression, is copied or watched, and a change to one is refused.
"""

import weakref
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from ckconf._torch.ops import function_modes_may_change_ops
from ckconf._torch.settings import remove_function_modes
from ckconf._torch.tensors import hidden_from_modes
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.gradient_order import GradientOrder
from ckconf.runtime.modes.chunked_loss import trl
from ckconf.runtime.modes.chunked_loss.expression import OUTPUT, RowIds
from ckconf.runtime.modes.chunked_loss.head import Head, Uses, live_heads
from ckconf.runtime.modes.chunked_loss.history import Origin
from ckconf.runtime.modes.chunked_loss.logits import Logits, Meaning, make_logits
from ckconf.runtime.modes.chunked_loss.ops import by_rows
from ckconf.runtime.modes.chunked_loss.reduction import HeadNode
from ckconf.runtime.modes.chunked_loss.use import values_of
from ckconf.runtime.modes.tiling.call import RowCall, Untileable, width_and_rows
from ckconf.runtime.modes.tiling.gradients import needs_loss_scale
from ckconf.runtime.modes.tiling.independence import Study
from ckconf.runtime.modes.tiling.row_tracker import RowMatmul
from ckconf.runtime.modes.tiling.sizes import head_tile_rows
from ckconf.runtime.modes.tiling.trace import RowFunction
from ckconf.runtime.region import Region
from ckconf.runtime.replay.walk import LazyParameters
from ckconf.runtime.residency import held_for_tiles
from ckconf.runtime.residency.zero3 import restore_linear
from ckconf.runtime.tensors import is_offloaded, is_strided
from ckconf.runtime.undo import Undo

Logits.by_rows, Logits.values_of = staticmethod(by_rows), staticmethod(values_of)


class ChunkedLoss(Mode):
    rounds = "values"
    repeats_forward = True
    recomputes_when_compiled = False
    acts_without_gradients = True
    makes_tiles = True
    lost_when_compiled = "`chunked_loss`"

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        live_heads()  # now, as the first call may come inside an optimizer's step
        self._study = Study({})
        self._evaluated: object = None  # the latest copies of its weights, for the next call to share
        self._uses: dict[bool, Uses] = {}  # of the latest call, with gradients on and with them off

    def run(self, call: Call) -> Any:
        (width, rows), has_graph = width_and_rows(call) or (0, 0), torch.is_grad_enabled()
        size = self.region.spec.rows or head_tile_rows(width, list(call.module.parameters()))
        order = GradientOrder(call)
        if not rows or (rows <= size and not has_graph):
            return order.impose(call.run())
        for earlier in list(live_heads()):
            if earlier.region is self.region and earlier.stand_ins:
                earlier.settle()
        with held_for_tiles(call.module):
            logits = self._stand_in(call, rows, size, order)
        return order.impose(call.run()) if logits is None else logits

    def _stand_in(self, call: Call, rows: int, size: int, order: GradientOrder) -> Logits | None:
        """None if the call has yet to run."""
        has_graph = torch.is_grad_enabled()
        try:
            row_call = RowCall(self.region, call)
            linear = _linear_function(row_call)
            function = linear or self._study.row_function(row_call, min(size, rows))
            if function.strides is not None:
                raise Untileable("its result is transposed")
            if function.has_users_backward:  # it would be given the gradient in parts, and only of some rows
                raise Untileable("it has a backward of its own, which need not be linear in the gradient")
        except LazyParameters:
            pass
        except Untileable as error:
            self.region.notify(f"computes its whole output, which saves nothing: {error}")
        else:
            order.follow(row_call.tensors(function.arrivals))
            head = Head(row_call, function, size, is_linear=linear is not None)
            head.expected, self._uses[has_graph] = self._uses.get(has_graph), head.uses
            self._evaluated = None if has_graph or head.device.type == "cpu" else head.weights
            trl.adapt()
            return _stand_in_for(head, order)
        finally:
            self.region.forget_call()
        return None


def _is_torchs_linear(forward: Any) -> bool:
    """False if the program has patched what `nn.Linear` computes, or has a function mode on that might."""
    if forward is not nn.Linear.forward or forward.__globals__ is not vars(nn.modules.linear):
        return False
    with Undo() as undo:
        restore_linear(undo)
        remove_function_modes("ckconf.", undo.callback)
        return isinstance(nn.functional.linear, BuiltinFunctionType) and not function_modes_may_change_ops()


def _linear_function(call: RowCall) -> RowFunction | None:
    """What a plain `nn.Linear` does to a row needs no showing."""
    module, rows, found = call.module, call.snapshot.input_tensors[0], call.snapshot.state_tensors
    if not _is_torchs_linear(getattr(call.forward, "func", None)) or list(module.children()):
        return None
    weights = [weight for weight in (module.weight, module.bias) if weight is not None]
    if list(map(id, weights)) != list(map(id, found)) or not all(
        is_strided(t) or is_offloaded(t) for t in found
    ):
        return None
    with torch.no_grad():
        sample = call.forward(rows.new_empty(0, rows.shape[-1]))
    op, operand = (torch.ops.aten.mm.default, 0) if len(weights) == 1 else (torch.ops.aten.addmm.default, 1)
    trained = tuple(at for at, each in enumerate((rows, *found)) if each.requires_grad and call.has_graph)
    width, dtype, read = sample.shape[-1], sample.dtype, frozenset(range(len(found)))
    return RowFunction(
        width,
        dtype,
        sample.device,
        trained,
        read,
        arrivals=trained[::-1],  # the bias comes first
        saves_input=1 in trained and dtype == rows.dtype,
        needs_loss_scale=any(needs_loss_scale(each.dtype) for each in (rows, *found, sample)),
        unread={0: RowMatmul(op, operand, width, dtype)},
    )


def _stand_in_for(head: Head, order: GradientOrder) -> Logits:
    anchor, inlet = HeadNode.apply(head, *head.trained.values())
    anchor, head.inlet = order.impose(anchor), weakref.ref(inlet)
    rows = RowIds(np.arange(head.count).reshape(anchor.shape[:-1]))
    origin = Origin(anchor, head.whole, inlet)
    meaning = Meaning(
        head, OUTPUT, rows, anchor.ndim - 1, origin, anchor, frozenset([head]), head.function.needs_loss_scale
    )
    with hidden_from_modes():
        like = torch.empty(anchor.shape, dtype=anchor.dtype, device="meta")
    return make_logits(meaning, like, head.device, [anchor])
