"""FSDP1, which flattens the weights of each `FullyShardedDataParallel` module (a unit) into one parameter."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from ckconf._torch.missing import SHARDING, explained


def _unit_class() -> Any:
    return sys.modules["torch.distributed.fsdp"].FullyShardedDataParallel


def _runtime() -> Any:
    return sys.modules["torch.distributed.fsdp._runtime_utils"]


def running_units() -> list[Any]:
    """Those whose forward this thread is in. Nothing leads from a module to the unit around it."""
    code, units = _unit_class().forward.__code__, []
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code is code:
            units.append(frame.f_locals["self"])
        frame = frame.f_back
    return units


def units_in(module: nn.Module) -> list[Any]:
    kind = _unit_class()
    return [each for each in module.modules() if isinstance(each, kind)]


@explained(SHARDING)
def begin_forward(unit: Any, inputs: tuple[Any, ...]) -> None:
    """What a unit that is not the root does before its module runs."""
    runtime = _runtime()
    runtime._pre_forward(unit, unit._handle, runtime._pre_forward_unshard, unit.module, inputs, {})


@explained(SHARDING)
def end_forward(unit: Any, outputs: list[Any]) -> None:
    """What it does after: it frees its weights, and gathers them again when backward reaches `outputs`."""
    runtime = _runtime()
    runtime._post_forward(unit, unit._handle, runtime._post_forward_reshard, unit, None, outputs)


@explained(SHARDING)
def begin_backward(unit: Any) -> None:
    """What the first gradient of one of those `outputs` does. It does nothing twice in a backward."""
    if (handle := unit._handle) and not handle._ran_pre_backward_hook:
        handle._needs_pre_backward_unshard = True  # though no output may need a gradient
        _runtime()._pre_backward_hook(unit, unit, handle, None)


@explained(SHARDING)
def bare_forward(unit: Any) -> Callable[..., Any]:
    """The unit's forward between those two."""
    casts = (
        unit._handle and not unit._handle._force_full_precision and unit.mixed_precision.cast_forward_inputs
    )
    return partial(_call_cast, unit.module, unit.mixed_precision.param_dtype if casts else None)


def _call_cast(module: nn.Module, dtype: Any, /, *args: Any, **kwargs: Any) -> Any:
    if dtype is not None:
        args, kwargs = _runtime()._cast_forward_inputs(dtype, *args, **kwargs)
    return module(*args, **kwargs)


@explained(SHARDING)
def gather_out_of_turn(unit: Any, later: Callable[[Callable[[], None]], None]) -> None:
    """Have the unit's weights there before its own backward. `later` gets the call that frees them."""
    runtime, handle = _runtime(), unit._handle
    in_backward = runtime.HandleTrainingState.BACKWARD_PRE
    if not handle or handle._training_state is in_backward:
        return
    if handle.uses_sharded_strategy:
        is_freed = handle.needs_unshard()
    else:  # it has all its weights, and may have freed their cast
        is_freed = (
            handle._uses_param_mixed_precision and not handle.flat_param._mp_shard.untyped_storage().size()
        )
    if is_freed:
        later(partial(runtime._reshard, unit, handle, handle.uses_sharded_strategy))
        state, handle._training_state = handle._training_state, in_backward  # as its own prefetching does
        try:
            runtime._unshard(unit, handle, unit._unshard_stream, unit._pre_unshard_stream)
        finally:
            handle._training_state = state
    if is_freed or handle._prefetched:  # a prefetch has the memory, but another stream is filling it
        unit._device_handle.current_stream().wait_stream(unit._unshard_stream)
