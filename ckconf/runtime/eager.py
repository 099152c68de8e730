"""One call of a wrapped module, outside torch.compile."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import inside_function_transform
from ckconf._torch.compiler import never_compiled
from ckconf.runtime.modes.chunked_loss import call_chunked
from ckconf.runtime.modes.chunked_loss.logits import whole_arguments
from ckconf.runtime.modes.full import Forward, Frame
from ckconf.runtime.modes.reentrant import call_reentrant
from ckconf.runtime.modes.selective.call import call_selective
from ckconf.runtime.modes.tiled import call_tiled
from ckconf.runtime.region import Region
from ckconf.runtime.replay.snapshot import Snapshot
from ckconf.runtime.replay.walk import LazyParameters
from ckconf.runtime.saved.holding import Keeper, needs_drop_hooks
from ckconf.runtime.tensors import is_strided
from ckconf.runtime.undo import interruptible


@never_compiled
@interruptible
def call_region(region: Region, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    if inside_function_transform() or torch.jit.is_tracing():
        region.notify("runs without its policy under torch.func, forward-mode AD and torch.jit.trace")
        return forward(*args, **kwargs)
    keeper = Keeper(region)
    if not keeper.in_replay:
        region.calls += 1
        region.will_adapt = False
    try:
        output = _call_in_mode(region, module, forward, keeper, args, kwargs)
    except RuntimeError as error:
        if type(error) is RuntimeError and "support saved tensor hooks" in str(error):
            raise region.refusal("its forward uses torch.func, which allows no saved-tensor hooks") from error
        if "COW.cpp" in str(error):
            cause = (
                "its forward resizes a buffer or an input in place, which torch cannot do to a watched tensor"
            )
            raise region.refusal(cause, "Assign a new tensor instead, use `mode: selective`") from error
        raise
    finally:
        keeper.close()
    group = region.spec.group
    if group is not None and group.position > 0 and not (keeper.dropped_any or keeper.in_replay):
        region.notify(
            "its `group` saved nothing here: no input of this module is an unchanged, "
            "recomputable output of an earlier one in the group"
        )
    return output


def _call_in_mode(
    region: Region, module: nn.Module, forward: Forward, keeper: Keeper, args: Any, kwargs: Any
) -> Any:
    mode = region.spec.mode
    if mode in ("none", "selective") and region.offloader is not None:
        state = [*module.parameters(), *module.buffers()]
        keeper.stay = {t.untyped_storage() for t in state if is_strided(t)}
    if mode == "none":
        with keeper.hooks():
            return forward(*args, **kwargs)
    args, kwargs = whole_arguments(args, kwargs, region.spec.rule)
    if mode == "selective":
        return call_selective(region, module, forward, keeper, args, kwargs)
    if mode == "tiled":
        return call_tiled(region, module, forward, keeper, args, kwargs)
    if mode == "chunked_loss":
        return call_chunked(region, module, forward, args, kwargs)
    # An outer replay may run on the device's thread while this region's own forward waits for it.
    with nullcontext() if keeper.in_replay else region.lock_for(module):
        try:
            frame = Frame(region, forward, Snapshot(region, module, args, kwargs, keeper))
        except LazyParameters:
            frame = None
        if frame is None:  # initialisation happens once, and cannot be replayed
            return forward(*args, **kwargs)
        if mode == "reentrant":
            return call_reentrant(frame, module, keeper, args, kwargs)
        return frame.first_run(keeper, args, kwargs)


@never_compiled
@interruptible
def call_dropping(forward: Forward, args: Any, kwargs: Any) -> Any:
    """Call an ancestor of a `drop_output` region, so that its own ops drop that output too."""
    if not needs_drop_hooks() or inside_function_transform():
        return forward(*args, **kwargs)
    with Keeper().hooks():
        return forward(*args, **kwargs)
