"""`mode: tiled`: run a module on a few rows at a time, hold only its input, and recompute tile by tile."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.compiler import never_compiled
from ckconf._torch.tensors import version_of
from ckconf.errors import RecomputeError
from ckconf.runtime.call import Call, Mode
from ckconf.runtime.modes.tiling.call import ModuleCall, Untileable, inputs_of, stand_in
from ckconf.runtime.modes.tiling.dropout import OtherDraws, draw_masks
from ckconf.runtime.modes.tiling.gradients import Fill, GradientSums, placeholder
from ckconf.runtime.modes.tiling.independence import row_function
from ckconf.runtime.modes.tiling.rows import row_count
from ckconf.runtime.modes.tiling.sizes import module_tile_rows
from ckconf.runtime.modes.tiling.tiler import RowFunction, Tiler
from ckconf.runtime.region import Region
from ckconf.runtime.replay.randomness import torch_streams
from ckconf.runtime.saved.holding import Keeper
from ckconf.runtime.tensors import is_strided, was_freed


class Tiled(Mode):
    is_bitwise = False
    lost_when_compiled = "`tiled` (it runs as `full`)"

    def __init__(self, region: Region) -> None:
        super().__init__(region)
        self._findings: dict[Any, Any] = {}

    def run(self, call: Call) -> Any:
        return _call_tiled(self.region, self._findings, *call)


def _call_tiled(
    region: Region,
    findings: Any,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: Any,
    keeper: Keeper,
) -> Any:
    inputs = inputs_of(args, kwargs)
    call = ModuleCall(module, forward, args, kwargs)
    if any(map(nn.parameter.is_lazy, call.weights)) or not all(tensor.numel() for tensor in inputs):
        return forward(*args, **kwargs)
    width, count = (inputs[0].shape[-1], row_count(inputs[0])) if inputs and inputs[0].ndim else (0, 0)
    size = region.spec.rows or module_tile_rows(width, count)
    try:
        function = row_function(region, findings, call, inputs, size)
    except Untileable as error:
        if not (region.spec.optional or isinstance(error, OtherDraws)):
            raise RecomputeError(
                f"{region.label} cannot be tiled: {error}. Use `mode: full` for it, or `optional: true` to "
                "tile only the rule's modules that can be."
            ) from error.__cause__
        cause = str(error)
    else:
        return _TiledCall(region, call, function, size).run(keeper, inputs)
    region.notify(f"runs untiled: {cause}")
    return forward(*args, **kwargs)


class _TiledCall:
    """All that backward needs of one call, but for its inputs."""

    def __init__(self, region: Region, call: ModuleCall, function: RowFunction, size: int) -> None:
        self._region, self._call, self._function, self._size = region, call, function, size
        self.trained = [call.weights[place] for place in function.trained]
        self._versions = list(map(version_of, call.weights))
        self._draws: list[tuple[Any, Any]] = []

    def run(self, keeper: Keeper, inputs: list[Tensor]) -> Tensor:
        first, function = inputs[0], self._function
        keeper.stay = {weight.untyped_storage() for weight in self._call.weights if is_strided(weight)}
        # The inputs are saved before any tile runs, so a replay of the block around it can stop there.
        with keeper.hooks():
            shape = (*first.shape[:-1], function.width)
            place = _Recompute.apply(self, (shape, function.dtype, function.device), *inputs, *self.trained)
        if function.dropouts:
            streams = torch_streams([first.device] if self._call.has_values else [])
            self._draws = [(stream, stream.get()) for stream in streams]
        return Fill.apply(place, lambda: self._tiler(inputs).forward())

    def gradients(self, inputs: Sequence[Tensor], cotangent: Tensor, needed: Any) -> list[Tensor | None]:
        for weight, version in zip(self._call.weights, self._versions, strict=True):
            if version_of(weight) != version or was_freed(weight):
                raise self._region.refusal("one of its weights was changed in place or freed before backward")
        with ExitStack() as undo:
            for stream, state in self._draws:
                undo.callback(stream.set, stream.get())
                stream.set(state)
            tiler = self._tiler(inputs)
        if torch.is_grad_enabled():
            return tiler.differentiable_gradients([*inputs, *self.trained], cotangent)
        sums = GradientSums()
        tiler.backward(cotangent, needed, sums)
        return sums.hand_over([*inputs, *self.trained])

    def _tiler(self, inputs: Sequence[Tensor]) -> Tiler:
        call, function = self._call, self._function
        weights = {place: stand_in(call.weights[place]) for place in function.trained}
        masks = draw_masks(function.dropouts, inputs[0])
        return Tiler(self._region, call, function, self._size, inputs, masks, weights)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiled: _TiledCall, layout: Any, *tensors: Tensor) -> Tensor:
        ctx.tiled = tiled
        ctx.save_for_backward(*tensors[: len(tensors) - len(tiled.trained)])
        ctx.set_materialize_grads(False)
        return placeholder(*layout)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        return None, None, *ctx.tiled.gradients(ctx.saved_tensors, cotangent, ctx.needs_input_grad[2:])
