"""Runs a module on tensors that have a shape and a device but no data. It can change no real tensor."""

import weakref
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckconf._torch.compiler import never_traced
from ckconf._torch.estimating import (
    forbid_data_access,
    make_wrapper_subclass,
    no_torch_function,
    share_storage,
)
from ckconf._torch.ops import LeanDispatchMode, OpOverload, schema_of, without_function_modes
from ckconf._torch.tensors import is_fake
from ckconf.devices.triton import Launch
from ckconf.errors import RecomputeError
from ckconf.graph.ops import facts_of, flat_results, written_tensors
from ckconf.runtime.modes.tiling.call import MixesRows, Untileable
from ckconf.runtime.modes.tiling.row_tracker import is_opaque, row_axes, step_of
from ckconf.runtime.tensors import is_offloaded, memory_of, tensors_in

# What does not come from the rows is computed, so that forward may read it or leave it in a cache. These
# limits are for a tensor of the module's own, and for one made from nothing.
_MOST_READ, _MOST_MADE = 1 << 16, 1 << 24


class Blank(Tensor):
    __slots__ = ("has_rows",)
    has_rows: bool  # whether it follows from the input, and not from weights or sizes alone
    is_shape_tensor = True
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if not all(kind is Tensor or is_fake(kind) for kind in types):
            return NotImplemented  # a quantized weight hands its ops back to `OnBlanks`
        raise RecomputeError(
            "A tiled module was traced on tensors without data, and unreachable state has kept one. "
            "Give that module `mode: full` or `mode: none`."
        )


class _Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _Meta(value.shape, value.stride(), value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return torch.device("meta") if isinstance(value, torch.device) else value


def _made(value: Any) -> Any:
    if isinstance(value, _Meta):
        return torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
    return tuple(map(_made, value)) if isinstance(value, tuple) else value


@lru_cache(maxsize=1024)  # meta kernels are slow, and a model's layers are alike
def _result_of(op: Any, args: Any, kwargs: Any, kinds: Hashable) -> Any:
    """`kinds` tells 1 from 1.0, and one default dtype from another."""
    args, kwargs = _made(args), dict(_made(kwargs))
    if is_opaque(op):
        if not schema_of(op).returns:  # such an op often has no meta kernel
            return None
        for value in flat_results([args, list(kwargs.values())]):
            if isinstance(value, Tensor):
                forbid_data_access(value)  # its one kernel may serve every device, and take the address
    return _described(op(*args, **kwargs))


class OnBlanks(LeanDispatchMode):
    """`ops` says all that was run, and on what. `steps` leaves out what follows from the number of rows."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.rows = -1  # of the input
        self.kernels: list[tuple[int, ...]] = []  # the integers that each opaque kernel was given
        self.ops: list[Hashable] = []
        self.steps: list[Hashable] = []
        self.read: set[object] = set()  # the memory of the tensors that were there before
        self._blanks: list[weakref.ref[torch.UntypedStorage]] = []
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # real ones
        self._numbers: dict[int, Hashable] = {}  # by a storage's id: where it came from

    def has_live_blanks(self) -> bool:
        return any(reference() is not None for reference in self._blanks)

    def blank(self, shape: Sequence[int], strides: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        tensor: Any = make_wrapper_subclass(Blank, shape, strides, dtype=dtype, device=device)
        tensor.has_rows = True
        forbid_data_access(tensor)  # a Triton kernel would be launched on a null pointer
        self._blanks.append(weakref.ref(storage := tensor.untyped_storage()))
        self._numbers[id(storage)] = len(self._blanks)
        return tensor

    def take(self, launch: Launch) -> bool:
        """Note a Triton kernel that is given a blank, in place of running it."""
        tensors, values = launch.tensors, flat_results([launch.args, list(launch.kwargs.values())])
        if not (blanks := [each for each in tensors if isinstance(each, Blank)]):
            return False
        if len(tensors) != sum(isinstance(each, Tensor) for each in values):
            raise Untileable(f"{launch.name} takes a tensor descriptor, so it cannot be tried")
        self.read.update(memory_of(each) for each in tensors if not isinstance(each, Blank))
        sources = [self._numbers.get(id(each.untyped_storage())) for each in tensors]
        layouts = [_described(each) if isinstance(each, Tensor) else repr(each) for each in values]
        self.ops.append((id(launch.kernel), *layouts, *sources))
        self._note_kernel(launch.kernel, values)
        has_rows = any(each.has_rows for each in blanks)
        for each in blanks:
            each.has_rows |= has_rows and bool(row_axes(each.shape, self.rows))
        return True

    def _note_kernel(self, kernel: object, values: list[Any]) -> None:
        """Its integers may count the rows."""
        self.kernels.append(tuple(each for each in values if type(each) is int))
        others = (each for each in values if type(each) is not int and not isinstance(each, Tensor))
        self.steps.append((id(kernel), *map(repr, others)))

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Blank and kind is not Tensor and not is_fake(kind) for kind in types):
            self.read.update(memory_of(each) for each in tensors_in((args, kwargs)) if is_offloaded(each))
            return NotImplemented  # a quantized weight comes back with its plain ops
        if not isinstance(op, OpOverload) or facts_of(op).family == "collective":
            raise MixesRows(f"it runs {op}, which cannot be repeated for each tile")
        with without_function_modes():
            return self._run(op, args, kwargs or {})

    def _run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        facts = facts_of(op)
        values = flat_results([args, list(kwargs.values())])
        operands = [each for each in values if isinstance(each, Tensor)]
        if torch.Tag.nondeterministic_seeded in op.tags and facts.family != "attention":
            raise Untileable(f"{facts.name} would draw other random numbers for tiles")
        real = [tensor for tensor in operands if type(tensor) is not Blank]
        found = [tensor for tensor in real if tensor.untyped_storage() not in self._made]
        is_real = len(real) == len(operands)
        for tensor in written_tensors(facts, args, kwargs) if facts.writes else ():
            if any(tensor is each for each in found):
                raise Untileable(f"{facts.name} writes to its state")
            if not (is_real or isinstance(tensor, Blank)):
                raise Untileable(f"{facts.name} writes rows into a tensor that did not come from them")
        if facts.reshapes and found:
            raise Untileable(f"{facts.name} writes to its state")
        if not is_real and (facts.reshapes or torch.Tag.data_dependent_output in op.tags):
            raise MixesRows(f"{facts.name} is not known to treat each token by itself")
        self.read.update(tensor.untyped_storage() for tensor in found)
        described, kinds = (_described(args), _described(tuple(kwargs.items()))), tuple(map(type, values))
        sources = [
            self._numbers.setdefault(id(t.untyped_storage()), (len(self.ops), at))
            for at, t in enumerate(operands)
        ]
        self.ops.append((id(op), described, *sources))
        has_rows = "::new_" not in facts.name and any(getattr(t, "has_rows", False) for t in operands)
        if has_rows and is_opaque(op):
            self._note_kernel(op, values)
        elif not (has_rows or facts.ignorable or facts.is_factory or facts.name == "aten::_to_copy"):
            self.steps.append((facts.name, described))  # none of it may follow from the number of rows
        elif step := step_of(op, args, kwargs) or (has_rows and kwargs.get("dtype")):
            self.steps.append(step)
        if is_real and (facts.ignorable or facts.writes):
            return op(*args, **kwargs)
        if not (is_real and operands and all(tensor.numel() <= _MOST_READ for tensor in found)):
            layouts = _result_of(op, *described, (kinds, torch.get_default_dtype()))
            # Memory for a kernel to fill with rows.
            has_rows = has_rows or (facts.uninitialised and row_axes(layouts.shape, self.rows) > 0)
            if (
                operands
                or has_rows
                or any(torch.Size(each.shape).numel() > _MOST_MADE for each in _layouts_in(layouts))
            ):
                result = self._result(facts, args, kwargs, operands, layouts)
                for each in flat_results(result):
                    if isinstance(each, Blank):
                        each.has_rows = has_rows
                return result
        result = op(*args, **kwargs)
        for storage in (each.untyped_storage() for each in flat_results(result) if isinstance(each, Tensor)):
            self._made.add(storage)
            self._numbers[id(storage)] = len(self.ops), -1
        return result

    def _result(self, facts: Any, args: Any, kwargs: Any, operands: list[Tensor], layouts: Any) -> Any:
        if facts.writes and not facts.allocates:
            return layouts and next(written_tensors(facts, args, kwargs))
        devices = [kwargs.get("device"), *(tensor.device for tensor in operands if tensor.ndim)]
        device = next(filter(None, devices), operands[0].device if operands else torch.device("cpu"))
        return self._tensors(layouts, device, operands[0] if facts.ignorable else None)

    def _tensors(self, layout: Any, device: torch.device, base: Tensor | None) -> Any:
        if not isinstance(layout, _Meta):
            return tuple(self._tensors(e, device, base) for e in layout) if type(layout) is tuple else layout
        tensor = self.blank(*layout, device)
        if base is not None:
            share_storage(tensor, base)
        return tensor


def _layouts_in(layouts: Any) -> list[_Meta]:
    return [layouts] if isinstance(layouts, _Meta) else [e for e in layouts or () if isinstance(e, _Meta)]
