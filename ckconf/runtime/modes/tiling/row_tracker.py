"""Follows the rows of a module's input through its ops, and raises at the first op that could mix them.

A tensor made from the input must keep the rows in order on its leading axes. Each op on such a tensor must be
one that is known to work within a row, or an opaque kernel that passes its trial.
"""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import LeanDispatchMode, OpOverload, schema_of, tree_leaves
from ckconf.devices.triton import Launch
from ckconf.graph.ops import facts_of
from ckconf.runtime.modes.tiling.call import MixesRows, Untileable
from ckconf.runtime.modes.tiling.opaque import KernelTrial, OpaqueCall, Operand
from ckconf.runtime.tensors import is_shape_only, is_wrapper


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Elementwise, though not every version of torch tags them so.
_ELEMENTWISE = names("""
    _to_copy clone copy fill zero empty_like zeros_like ones_like full_like add sub mul div masked_fill gelu
    silu mish elu celu relu leaky_relu hardtanh hardswish hardsigmoid softplus softshrink hardshrink threshold
    log_sigmoid_forward _prelu_kernel
""")
_CONSTANT = names("zeros ones full new_zeros new_ones new_full")
_ALONG_DIM = names("""
    sum mean var std var_mean std_mean amax amin max min argmax argmin logsumexp linalg_vector_norm prod
    _softmax _log_softmax _safe_softmax cumsum cumprod glu cat stack gather topk sort flip roll slice select
    split split_with_sizes unsafe_split unbind
""")
_REARRANGING = names(
    "view _unsafe_view _reshape_alias alias detach unsqueeze squeeze expand permute transpose t"
)
_NORMS = names("native_layer_norm _fused_rms_norm rms_norm")
# The argument that holds the rows, in the products that multiply each row by the same matrix.
_ROW_OPERAND = {"mm": 0, "addmm": 1, "bmm": 0, "linear": 0, "gemm_4bit": 0, "gemv_4bit": 0}


class RowMatmul(NamedTuple):
    """A matmul of a module's forward: enough to make a tensor of its result's shape."""

    op: OpOverload
    operand: int
    width: int
    dtype: torch.dtype


@dataclass
class _Rows:
    """What is known of a storage that was computed from the input."""

    offsets: np.ndarray  # of each row from the first
    products: frozenset[int]  # the matmuls that its values depend on


@cache
def bare_name(op: OpOverload) -> str:
    return schema_of(op).name.partition("::")[2].removesuffix("_")


def is_opaque(op: OpOverload) -> bool:
    """Whether only a trial can tell what the op does to rows. A custom op's name is no proof."""
    facts = facts_of(op)
    is_known = op.namespace == "bitsandbytes" or torch.Tag.pointwise in op.tags or facts.family == "attention"
    return facts.is_custom and op.namespace != "profiler" and not is_known


def row_axes(shape: Sequence[int], count: int) -> int:
    """How many leading axes hold `count` rows, or 0."""
    return next((axes for axes in range(1, len(shape) + 1) if math.prod(shape[:axes]) == count), 0)


def step_of(op: OpOverload, args: Any, kwargs: Any) -> Hashable | None:
    """What must be the same about an op whatever the number of rows. None if even its presence may vary."""
    name, facts = bare_name(op), facts_of(op)
    if name == "slice":
        start, stop = (*args[2:], None, None)[:2]
        return (name, *args[2:]) if start or (stop is not None and stop < 2**62) else None
    if facts.ignorable or name in ("clone", "_to_copy"):
        return None
    if facts.family == "matmul":
        return "matmul"
    if name in _ELEMENTWISE or name in ("arange", "scalar_tensor") or torch.Tag.pointwise in op.tags:
        return name, *(value for value in (*args, *kwargs.values()) if isinstance(value, int | float))
    return name


class RowTracker(LeanDispatchMode):
    def __init__(self, inputs: Sequence[Tensor], trial: KernelTrial | None = None) -> None:
        super().__init__()
        self._trial, self._kernels = trial, 0
        self.protected = weakref.WeakSet(tensor.untyped_storage() for tensor in inputs)
        self._products: dict[int, RowMatmul] = {}  # by their place among all the matmuls
        self._count = math.prod(inputs[0].shape[:-1])
        self._matmuls = 0
        self._rows: weakref.WeakKeyDictionary[torch.UntypedStorage, _Rows] = weakref.WeakKeyDictionary()
        self._constant: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.add_rows(inputs)

    def add_rows(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            self._rows[tensor.untyped_storage()] = _Rows(self._offsets(tensor, "it"), frozenset())

    def unread_products(self) -> dict[int, RowMatmul]:
        """The matmuls that no tensor still alive depends on."""
        held = frozenset().union(*(rows.products for rows in self._rows.values()))
        return {place: product for place, product in self._products.items() if place not in held}

    def check_result(self, tensor: Tensor) -> None:
        if tensor.untyped_storage() not in self._rows:
            raise MixesRows("its result does not follow from its input")
        self._check_order(tensor, "its result")

    @never_traced
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        if any(is_wrapper(tensor) and not is_shape_only(tensor) for tensor in operands):
            return NotImplemented  # a quantized weight comes back with its plain ops
        name, label, facts = bare_name(op), schema_of(op).name, facts_of(op)
        named = {argument.name: argument.default_value for argument in schema_of(op).arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        carriers = [tensor for tensor in operands if tensor.untyped_storage() in self._rows]
        for _, written in facts.writes:
            self._check_write(label, tree_leaves(named[written]), bool(carriers))
        if name.startswith("new_"):
            carriers = []
        if carriers and not is_opaque(op):
            self._check_op(op, named, operands, carriers)
        result = op(*args, **kwargs)
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        if facts.uninitialised and not carriers and getattr(result, "has_rows", False):
            self.add_rows(outputs)  # for a kernel to fill
        known = {tensor.untyped_storage() for tensor in operands}
        fresh = [tensor.untyped_storage() for tensor in outputs if tensor.untyped_storage() not in known]
        self._constant.update(fresh if name in _CONSTANT else ())
        if carriers and is_opaque(op):
            made = [tensor for tensor in outputs if tensor.untyped_storage() not in known and tensor.numel()]
            self._follow_kernel(label, op, op, args, kwargs, made)
        elif carriers and not facts.ignorable:
            self._note_rows(op, args, carriers, outputs)
        self._matmuls += facts.family == "matmul"
        return result

    def follow_launch(self, launch: Launch) -> None:
        if any(tensor.untyped_storage() in self._rows for tensor in launch.tensors):
            self._follow_kernel(launch.name, launch.kernel, launch.run, launch.args, launch.kwargs, [])

    def _follow_kernel(
        self, name: str, kernel: object, run: Callable[..., Any], args: Any, kwargs: Any, made: list[Tensor]
    ) -> None:
        """Any of its operands that has rows may have been written to, from any other."""
        tensors = {id(each): each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        operands, carried = [], []
        for tensor in tensors.values():
            axes, storage = 0, tensor.untyped_storage()
            if (rows := self._rows.get(storage)) is not None:
                self._check_order(tensor, name)
                axes = row_axes(tensor.shape, self._count)
                carried.append(rows)
            is_protected = not axes or storage in self.protected
            operands.append(Operand(tensor, axes, hasattr(tensor, "has_rows"), is_protected))
        products = frozenset().union(*(rows.products for rows in carried))
        for rows in carried:
            rows.products = products
        for tensor in made:
            self._rows[tensor.untyped_storage()] = _Rows(self._offsets(tensor, name), products)
        if self._trial is None:
            raise Untileable("its ops depend on the number of tokens")
        self._trial.see(self._kernels, OpaqueCall(name, kernel, run, args, kwargs, operands, self._count))
        self._kernels += 1

    def _check_write(self, label: str, targets: list[Any], from_rows: bool) -> None:
        for storage in (target.untyped_storage() for target in targets if isinstance(target, Tensor)):
            if from_rows and storage not in self._rows:
                raise MixesRows(f"{label} writes rows into a tensor that did not come from them")
            self._constant.discard(storage)

    def _check_op(self, op: OpOverload, named: dict[str, Any], operands: list[Tensor], carriers: Any) -> None:
        name, label, first = bare_name(op), schema_of(op).name, carriers[0]
        if name in _REARRANGING:
            return  # what it did is checked where the result is used
        if name == "mm" and first is named["mat2"] and first.shape[1] == self._count:
            raise Untileable(f"{label} takes each token as a column")
        for tensor in carriers:
            self._check_order(tensor, label)
        trailing = self._trailing_axes(first, label)
        others = [tensor for tensor in operands if not any(tensor is each for each in carriers)]
        if name in _ROW_OPERAND:
            arguments = list(named.values())
            place = _ROW_OPERAND[name]
            if (
                arguments[place] is not carriers[-1]
                or not trailing
                or any(arguments[place + 1] is t for t in carriers)
            ):
                raise MixesRows(f"{label} multiplies along the tokens")
            others = [tensor for tensor in others if tensor is arguments[0]]  # a bias
            if name == "bmm" and arguments[1].shape[0] > 1 and arguments[1].stride(0):
                raise MixesRows(f"{label} treats each sample in its own way")
        elif name in _NORMS:
            if len(named["normalized_shape"]) > trailing:
                raise MixesRows(f"{label} works along the tokens")
        elif name in _ALONG_DIM and torch.Tag.pointwise not in op.tags:
            dims = tree_leaves(named.get("dim", named.get("dims")))
            axes = first.ndim + (name == "stack")
            along = not dims or any(dim is None or dim % axes < first.ndim - trailing for dim in dims)
            if along and (name != "slice" or step_of(op, list(named.values()), {}) or named["step"] != 1):
                raise MixesRows(f"{label} works along the tokens")
        elif torch.Tag.pointwise not in op.tags and name not in _ELEMENTWISE:
            raise MixesRows(f"{label} is not known to treat each token by itself")
        if any(self._trailing_axes(tensor, label) != trailing for tensor in carriers):
            raise MixesRows(f"{label} pairs each token with others")
        for tensor in others:
            leading = zip(tensor.shape[: max(tensor.ndim - trailing, 0)], tensor.stride(), strict=False)
            if tensor.untyped_storage() not in self._constant and any(n > 1 and step for n, step in leading):
                raise MixesRows(f"{label} treats a token according to its position")

    def _note_rows(self, op: OpOverload, args: Any, carriers: list[Tensor], outputs: list[Tensor]) -> None:
        products = frozenset().union(*(self._rows[t.untyped_storage()].products for t in carriers))
        if (operand := _ROW_OPERAND.get(bare_name(op))) is not None:
            self._products[self._matmuls] = RowMatmul(op, operand, outputs[0].shape[-1], outputs[0].dtype)
            products |= {self._matmuls}
        for tensor in outputs:
            if tensor.numel():
                self._rows[tensor.untyped_storage()] = _Rows(
                    self._offsets(tensor, schema_of(op).name), products
                )

    def _trailing_axes(self, tensor: Tensor, user: str) -> int:
        if axes := row_axes(tensor.shape, self._count):
            return tensor.ndim - axes
        raise MixesRows(f"{user} works across the tokens")

    def _offsets(self, tensor: Tensor, user: str) -> np.ndarray:
        axes = tensor.ndim - self._trailing_axes(tensor, user)
        return np.array(tensor.stride()[:axes]) @ np.indices(tensor.shape[:axes]).reshape(axes, -1)

    def _check_order(self, tensor: Tensor, user: str) -> None:
        if not np.array_equal(self._offsets(tensor, user), self._rows[tensor.untyped_storage()].offsets):
            raise MixesRows(f"{user} works across the tokens")
