"""One call of a wrapped module, outside torch.compile."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from ckconf._torch.autograd import in_torchs_selective_checkpoint, inside_function_transform
from ckconf._torch.compiler import never_compiled
from ckconf._torch.optimizers import is_held_by_autograd
from ckconf._torch.settings import function_mode_of
from ckconf.runtime.call import Call, Forward, Mode
from ckconf.runtime.compiling.call import run_compiled
from ckconf.runtime.function_modes import FAST_LAYERS, keep_l1_weight, run_with_fast_paths
from ckconf.runtime.modes.chunked_loss.logits import whole_arguments
from ckconf.runtime.modes.tiling.call import TileTranscript
from ckconf.runtime.ranks import watch_for_refusals
from ckconf.runtime.region import Region
from ckconf.runtime.replay.sample_check import settle_samples
from ckconf.runtime.replay.schedule import is_checked_step
from ckconf.runtime.replay.scope import forget_classes
from ckconf.runtime.replay.transcript import Transcript
from ckconf.runtime.replay.walk import CallWalk, LazyParameters
from ckconf.runtime.residency import residency_of
from ckconf.runtime.residency.offloaded import (
    Host,
    Pager,
    hostable,
    note_block,
    refuse_other_optimizers,
    refuse_other_owners,
    require_room_for_backward,
    take_late_weights,
    watch,
)
from ckconf.runtime.saved.holding import Keeper, needs_drop_hooks
from ckconf.runtime.saved.pinning import DataWatcher
from ckconf.runtime.undo import interruptible

# Code that has one of these may end by undoing what no snapshot would.
_CLEANING_UP = (
    *("wait_stream", "wait_event", "synchronize", "setstate", "set_state", "__exit__", "data"),
    *("use_deterministic_algorithms", "set_deterministic_debug_mode", "set_float32_matmul_precision"),
    *("set_num_threads", "set_flush_denormal", "backends", "cudnn", "allow_tf32"),
    *("register_module_forward_hook", "register_module_forward_pre_hook"),
)


@never_compiled
@interruptible
def call_region(mode: Mode, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    region = mode.region
    if inside_function_transform() or torch.jit.is_tracing():
        region.notify("runs without its policy under torch.func, forward-mode AD and torch.jit.trace")
        return forward(*args, **kwargs)
    if in_torchs_selective_checkpoint():
        region.calls += 1
        region.notify("runs without its policy inside torch's selective checkpoint. Take that away to use it")
        return forward(*args, **kwargs)
    transcript = function_mode_of(Transcript)
    # A tile is small already. And `reentrant` runs with gradients off only for now.
    if isinstance(transcript, TileTranscript) or (transcript is not None and not torch.is_grad_enabled()):
        region.calls += 1
        return forward(*args, **kwargs)
    if transcript is not None:
        transcript.is_whole = False
    keeper = Keeper(region)
    if not keeper.in_replay:
        region.calls += 1
        region.habits.will_adapt = False
        settle_samples()
        if is_checked_step(region.calls):
            _read_code(region, module)
            keep_l1_weight()
            watch_for_refusals()  # the group may have been formed since `apply`
            if region.host is not None and module is region.module:
                _prepare_gradients(region, region.host)
    try:
        if not mode.takes_logits:
            args, kwargs = whole_arguments(args, kwargs, region.spec.rule)
        call = Call(module, forward, args, kwargs, keeper, residency_of(module))
        is_watched = region.habits.takes_data and function_mode_of(DataWatcher) is None
        is_compiled = region.spec.compile and not mode.makes_tiles
        run_call = mode.run
        if region.habits.has_fast_paths and (mode.follows_functions or is_watched):
            run_call = partial(run_with_fast_paths, run_call)
        run = partial(run_compiled, mode, call, run_call) if is_compiled else partial(run_call, call)
        run = partial(_run_watched, run) if is_watched else run
        residency = call.residency if mode.repeats_forward else None
        output = run() if residency is None else residency.run_whole(module, [*args, *kwargs.values()], run)
    except RuntimeError as error:
        if type(error) is RuntimeError and "support saved tensor hooks" in str(error):
            raise region.refusal("its forward uses torch.func, which allows no saved-tensor hooks") from error
        if "Creating a new Tensor subclass" in str(error) and not mode.repeats_forward:
            cause = (
                "its forward constructs a subclass of `Tensor`, which torch cannot do while ops are recorded"
            )
            raise region.refusal(cause, "Construct it outside the module, use `mode: full`") from error
        if "COW.cpp" in str(error):
            cause = (
                "its forward resizes a buffer or an input in place, which torch cannot do to a watched tensor"
            )
            raise region.refusal(cause, "Assign a new tensor instead, use `mode: selective`") from error
        raise
    finally:
        keeper.close()
    group = region.spec.group
    if (
        group is not None
        and group.position > 0
        and torch.is_grad_enabled()
        and not (keeper.dropped_any or keeper.in_replay)
    ):
        region.notify(
            "its `group` saved nothing here: no input of this module is an unchanged, "
            "recomputable output of an earlier one in the group"
        )
    return output


def prepare_weights(region: Region, module: nn.Module, pager: Pager) -> None:
    """Before the first call, and after a parameter was replaced. A trainer changes much after `apply`."""
    if module is not region.module:  # a replica has copies
        return
    if region.host is not None:
        refuse_other_optimizers(module, region.label)
    refuse_other_owners(module, region.label)
    # A region around this one has taken note of the tensors as they are.
    if needs_drop_hooks() and function_mode_of(Transcript) is None:
        take_late_weights((each for each in module.parameters() if not each.requires_grad), pager)
        if region.trained_pager is not None:  # one that a graph has already would be in it twice
            trained = (each for each in hostable(module) if each.requires_grad)
            take_late_weights(
                (each for each in trained if not is_held_by_autograd(each)), region.trained_pager
            )
    for each in region.pagers:
        note_block(module, each)
    if not any(each.nbytes for each in region.pagers):
        region.notify(
            "`offload_weights` moves nothing, since no parameter is frozen but small vectors. "
            "With `offload_optimizer`, it moves the trained ones too"
        )


def _prepare_gradients(region: Region, host: Host) -> None:
    """Parameters may have been made, thawed, moved or sharded since `apply`."""
    refuse_other_optimizers(region.module, region.label)
    watch(region.module.parameters(), host)
    if region.calls == 1 and torch.is_grad_enabled():
        require_room_for_backward(region.module, host)


def _read_code(region: Region, module: nn.Module) -> None:
    forget_classes()
    walk = CallWalk(in_bulk=False)
    with suppress(LazyParameters):
        walk.add([("", module)])
    region.habits.takes_data, region.habits.calls_cached = walk.takes_data, bool(walk.caches)
    region.habits.cleans_up = not walk.named.isdisjoint(_CLEANING_UP) or any(
        isinstance(value, torch.Stream) for each in module.modules() for value in vars(each).values()
    )
    region.habits.seeds = not walk.named.isdisjoint(
        ("seed", "manual_seed", "setstate", "set_state", "set_rng_state")
    )
    region.habits.takes_gradients = walk.names_any("grad", "zero_grad")
    region.habits.has_fast_paths = any(isinstance(each, FAST_LAYERS) for each in module.modules())


def _run_watched(run: Callable[[], Any]) -> Any:
    watcher = DataWatcher()
    try:
        with watcher:
            return run()
    finally:
        watcher.finish()


@never_compiled
@interruptible
def call_dropping(forward: Forward, args: Any, kwargs: Any) -> Any:
    """Call an ancestor of a `drop_output` region, so that its own ops drop that output too."""
    if not needs_drop_hooks() or inside_function_transform() or in_torchs_selective_checkpoint():
        return forward(*args, **kwargs)
    with Keeper().hooks():
        return forward(*args, **kwargs)
