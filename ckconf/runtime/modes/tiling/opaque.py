"""Shows that a kernel which ckconf cannot see into, a custom op or Triton's, treats each row by itself.

A call is traced on many rows and then on a few. Wherever those traces meet such a kernel, it is run, on
random operands of its own. The few rows are picked from the many, out of order, and must come out as they did
among them. So a kernel is caught if it reads another row, a row's position, or the number of rows.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckconf._torch.ops import without_function_modes
from ckconf._torch.tiling import without_dispatch_modes
from ckconf.devices import backend_of
from ckconf.graph.ops import flat_results
from ckconf.runtime.modes.tiling.call import MixesRows, Untileable
from ckconf.runtime.replay.fingerprint import differing, fingerprint
from ckconf.runtime.replay.noise import between_kernels

_MOST_REMEMBERED = 256
_OTHER_ROWS_SCALE = 3  # so that a maximum over the rows differs too
_OUTLIER = 1e4  # in one of those rows, to pass any threshold, as a model's massive activations do


class Operand(NamedTuple):
    tensor: Tensor
    row_axes: int  # how many leading axes count the rows; 0 for a weight or the like
    is_blank: bool
    is_protected: bool  # no tile may write to it


class OpaqueCall(NamedTuple):
    name: str
    kernel: object
    run: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    operands: list[Operand]
    rows: int

    @property
    def key(self) -> Hashable:
        values = flat_results([self.args, list(self.kwargs.values())])
        layouts = [(t.shape, t.stride(), t.dtype, t.device.type, *rest) for t, *rest in self.operands]
        return id(self.kernel), *layouts, *(repr(each) for each in values if not isinstance(each, Tensor))

    @property
    def shared_layouts(self) -> list[Any]:
        return [(t.shape[axes:], t.dtype, bool(axes)) for t, axes, *_ in self.operands]


@dataclass
class _Among:
    """One kernel among many rows: the picked rows of its tensors, before and after it ran."""

    layouts: list[Any]
    key: Hashable
    before: list[Tensor | None] | None = None
    after: list[Tensor] | None = None


# By a call's key: its kernel, which is so kept alive, and why it cannot be tiled.
_verdicts: dict[Hashable, tuple[object, tuple[type, str] | None]] = {}


class KernelTrial:
    """Is shown the opaque calls of the trace on many rows, and then those of the trace on `few`.

    Without values it checks only their operands' layouts, and takes the kernels to pass.
    """

    def __init__(self, few: int, *, has_values: bool) -> None:
        self._few, self._has_values = few, has_values
        self._among: dict[int, _Among] = {}

    def see(self, place: int, call: OpaqueCall) -> None:
        if any(each.is_blank and not _is_drawn(each.tensor.dtype) for each in call.operands):
            raise Untileable(f"{call.name} takes integers that follow from the input, so it cannot be tried")
        if call.rows > self._few:
            self._among[place] = _Among(call.shared_layouts, call.key)
        if (among := self._among.get(place)) is None or among.layouts != call.shared_layouts:
            raise Untileable(f"the operands of {call.name} depend on the number of tokens")
        if among.key in _verdicts:
            if fault := _verdicts[among.key][1]:
                raise fault[0](fault[1])
        elif self._has_values:
            with _remembering_faults(among.key, call), without_dispatch_modes(), without_function_modes():
                (self._run_many if call.rows > self._few else self._run_few)(call, among)

    def _run_many(self, call: OpaqueCall, among: _Among) -> None:
        # The last row first, and the others spread over all.
        picked = [(call.rows - 1 - place * (call.rows // self._few)) for place in range(self._few)]
        picked = picked[::2] + picked[1::2]
        tensors = [_random_like(each, seed) for seed, each in enumerate(call.operands)]
        among.before = []
        for tensor, operand in zip(tensors, call.operands, strict=True):
            rows = _picked(tensor, picked, call.rows) if operand.row_axes else None
            among.before.append(rows)
            if rows is not None:
                places = torch.unravel_index(torch.tensor(picked), tensor.shape[: operand.row_axes])
                scaled = tensor.to(_workable(tensor.dtype)).mul_(_OTHER_ROWS_SCALE)
                if _is_drawn(tensor.dtype):
                    scaled[(0,) * operand.row_axes].sign_().mul_(min(_OUTLIER, torch.finfo(tensor.dtype).max))
                scaled[places] = rows.to(scaled.dtype)
                tensor.copy_(scaled)
        among.after = [_picked(each, picked, call.rows) for each in _run(call, tensors)]

    def _run_few(self, call: OpaqueCall, among: _Among) -> None:
        if among.before is None or among.after is None:  # another thread has emptied the verdicts
            raise Untileable(f"{call.name} could not be tried")
        tensors = [_random_like(each, seed) for seed, each in enumerate(call.operands)]
        for tensor, rows in zip(tensors, among.before, strict=True):
            if rows is not None:
                tensor.copy_(rows.view(tensor.shape))
        for found, expected in zip(_run(call, tensors), among.after, strict=True):
            if not expected.to(_workable(expected.dtype)).isfinite().all():
                raise Untileable(f"{call.name} gives no finite result on random rows, so it cannot be tried")
            if not _is_close(found.reshape(expected.shape), expected):
                raise MixesRows(f"{call.name} gives a token another result among other tokens")
        _remember(among.key, call, None)


def _remember(key: Hashable, call: OpaqueCall, fault: tuple[type, str] | None) -> None:
    if len(_verdicts) >= _MOST_REMEMBERED:
        _verdicts.clear()
    _verdicts[key] = call.kernel, fault


@contextmanager
def _remembering_faults(key: Hashable, call: OpaqueCall) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Untileable as error:
        _remember(key, call, (type(error), str(error)))
        raise


def _random_like(operand: Operand, seed: int) -> Tensor:
    """With the operand's strides. A weight, or one number for each row, is positive: it may be a variance."""
    like = operand.tensor
    if not _is_drawn(like.dtype):
        return like.clone()
    # A view's kernel may reach the rest of its storage, and a blank does not know where in that it lies.
    size, extent = like.element_size(), like.untyped_storage().nbytes()
    count = extent // size * (1 if like.numel() * size == extent else 2)
    generator = torch.Generator(like.device).manual_seed(seed)
    values = torch.empty(count, dtype=_workable(like.dtype), device=like.device)
    if 0 < operand.row_axes < like.ndim:
        values.normal_(generator=generator)
    else:
        values.uniform_(0.5, 1.5, generator=generator)
    return values.to(like.dtype).as_strided(like.shape, like.stride())


def _is_drawn(dtype: torch.dtype) -> bool:
    """Nothing converts to a pair of 4-bit floats, so those are taken as integers are."""
    return dtype.is_floating_point and dtype is not torch.float4_e2m1fn_x2


def _workable(dtype: torch.dtype) -> torch.dtype:
    """torch has no draws and no arithmetic in float8."""
    return torch.bfloat16 if _is_drawn(dtype) and dtype.itemsize == 1 else dtype


def _run(call: OpaqueCall, tensors: list[Tensor]) -> list[Tensor]:
    """Runs the kernel on `tensors` for its operands. Returns those that have rows, and its results."""
    given = {id(operand.tensor): tensor for operand, tensor in zip(call.operands, tensors, strict=True)}
    prints = [
        (t, fingerprint(t)) for t, each in zip(tensors, call.operands, strict=True) if each.is_protected
    ]
    stream = backend_of(tensors[0].device).random_state()
    state = stream.get()
    result = call.run(
        *_replaced(call.args, given), **{key: _replaced(value, given) for key, value in call.kwargs.items()}
    )
    moved, _ = stream.get(), stream.set(state)
    if not torch.equal(*(each if isinstance(each, Tensor) else each.get_state() for each in (state, moved))):
        raise Untileable(f"{call.name} would draw other random numbers for tiles")
    if differing([(before, fingerprint(tensor)) for tensor, before in prints]):
        raise Untileable(f"{call.name} writes to the module's input, or to a tensor that is not rows")
    results = [each for each in flat_results(result) if isinstance(each, Tensor) and each.numel()]
    return [*(t for t, each in zip(tensors, call.operands, strict=True) if each.row_axes), *results]


def _replaced(value: Any, given: dict[int, Tensor]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_replaced(each, given) for each in value)
    return given.get(id(value), value)


def _picked(tensor: Tensor, picked: list[int], count: int) -> Tensor:
    axes = next(axes for axes in range(1, tensor.ndim + 1) if tensor.shape[:axes].numel() == count)
    return tensor.flatten(0, axes - 1)[picked]


def _is_close(found: Tensor, expected: Tensor) -> bool:
    """Within rounding, since a kernel may split its sums by the number of rows."""
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    rounding = torch.finfo(expected.dtype).eps
    tolerance = 2 * rounding if expected.element_size() < 4 else between_kernels(rounding)
    sizes = expected.double().abs()
    return bool(((found.double() - expected.double()).abs() <= tolerance * (sizes + sizes.mean())).all())
