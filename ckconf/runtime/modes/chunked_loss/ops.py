"""Which uses of a stand-in go by rows, and those that work within a row."""

import inspect
from collections.abc import Callable
from functools import cache
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from ckconf.runtime.modes.chunked_loss import history, losses, trl, views
from ckconf.runtime.modes.chunked_loss.expression import Apply
from ckconf.runtime.modes.chunked_loss.logits import Logits, NotByRows, note_whole
from ckconf.runtime.modes.chunked_loss.use import Use, require, values_of
from ckconf.runtime.modes.tiling.gradients import wide

_CASTS = "float double half bfloat16 bool int long to type type_as cpu cuda contiguous"
_ELEMENTWISE = """
    clone add radd sub rsub subtract mul rmul multiply div rdiv truediv rtruediv divide true_divide neg
    negative pow rpow square sqrt rsqrt reciprocal abs sign exp exp2 expm1 log log2 log10 log1p logaddexp
    xlogy entr tanh sigmoid expit log_sigmoid softplus relu gelu silu clamp clip clamp_min clamp_max maximum
    minimum lerp masked_fill where nan_to_num isnan isinf isfinite eq ne lt le gt ge invert and or logical_not
    logical_and logical_or
"""
_OPERATORS_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__")
_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # which torch takes too
# Reducing all the axes in turn gives the same as reducing them at once.
_SEPARABLE = ("sum", "mean", "amax", "amin", "logsumexp", "any", "all")


def by_rows(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `function`, which torch calls `name`. Raises `NotByRows` if it takes the whole."""
    if function is trl.log_probs_and_entropy:
        use = Use(name, function, args, kwargs)
        return trl.reduce(use, *use.args)
    require(
        (getattr(function, "__module__", None) or "torch").startswith("torch") and kwargs.get("out") is None
    )
    is_in_place = name in _OPERATORS_IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    name = name[3:-2] if name in _OPERATORS_IN_PLACE else name.strip("_").removeprefix("special_")
    handler = _HANDLERS.get(name)
    require(handler is not None and not kwargs.get("inplace"))
    if is_in_place:
        require(handler is _elementwise)
        handler = _in_place
    assert handler is not None
    kwargs = {_NUMPYS_NAMES.get(key, key): value for key, value in kwargs.items()}
    use = Use(name, function, args, kwargs)
    try:
        _signature(handler).bind(use, *use.args, **use.kwargs)
    except TypeError as error:
        raise NotByRows from error
    return handler(use, *use.args, **use.kwargs)


_signature = cache(inspect.signature)


def _applied(use: Use, function: Callable[..., Any]) -> Apply:
    kwargs = {key: use.node_of(value) for key, value in use.kwargs.items()}
    return Apply(function, *map(use.node_of, use.args), **kwargs)


def _elementwise(use: Use, *args: Any, **kwargs: Any) -> Any:
    if use.name in ("eq", "ne") and not isinstance(args[-1], Tensor | Number):  # as in `None in outputs`
        return use.function(torch.empty(0), *args[1:], **kwargs)
    return use.mapped(_applied(use, use.function))


def _filled(use: Use, input: Tensor, *args: Any, requires_grad: bool = False, **kwargs: Any) -> Any:
    require(not requires_grad)
    with torch.no_grad():
        return use.mapped(_applied(use, use.function), is_copy=True)


@cache
def _on_a_copy(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensor, *args, **kwargs: function(tensor.clone(), *args, **kwargs)


def _in_place(use: Use, *args: Any, **kwargs: Any) -> Tensor:
    return use.overwrite(_applied(use, _on_a_copy(use.function)), _on_a_copy(use.function))


def _cast(use: Use, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    require(input is use.first and "memory_format" not in kwargs)
    blank = torch.empty(0, 1, dtype=input.dtype, device=input.device)
    args, kwargs = history.replace(
        (args, kwargs), Tensor, lambda t: torch.empty(0, dtype=t.dtype, device=t.device)
    )
    result = use.function(blank, *args, **kwargs)
    if not isinstance(result, Tensor):  # `type()` gives a name
        return result
    if result.is_cpu and not input.is_cpu:
        return _read(use)
    if use.name == "contiguous":
        require(not kwargs)
        if input.is_contiguous():
            return input
        return use.mapped(Apply(Tensor.clone, use.node_of(input)), is_copy=True)
    if result is blank:
        return input
    if len(use.tensors) > 1:
        return input.to(result.device, result.dtype, copy=True)
    return use.mapped(
        Apply(Tensor.to, use.node_of(input), result.device, result.dtype, copy=True), is_copy=True
    )


def _read(use: Use, *args: Any, **kwargs: Any) -> Any:
    """A use that neither writes to a stand-in nor returns a view of it needs the values of that one only."""
    require(use.name not in _CASTS.split() or not (use.first.requires_grad and torch.is_grad_enabled()))

    def values(logits: Logits) -> Tensor:
        head = logits.meaning.head
        if len(logits.meaning.rows) > head.size:
            note_whole(head, f"`{use.name}`")
        head.tiler(may_wait=True)  # which refuses a changed weight
        return values_of(logits)

    args, kwargs = history.replace((use.args, use.kwargs), Logits, values)
    return use.function(*args, **kwargs)


def _is_columns(use: Use, input: Tensor, dim: Any) -> bool:
    dim = dim[0] if isinstance(dim, tuple | list) and len(dim) == 1 else dim
    return (
        input is use.first and isinstance(dim, int) and dim in (use.source.axis, use.source.axis - input.ndim)
    )


def _along_columns(use: Use, input: Tensor, dim: Any, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
    require(_is_columns(use, input, dim))
    return use.mapped(Apply(getattr(torch, use.name), use.node_of(input), -1, dtype=dtype))


def _reduce(use: Use, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    name = use.name
    if name in ("max", "min") and isinstance(options.get("other", dim), Tensor):
        return _elementwise(use)
    require(options.keys() <= {"dtype"} and isinstance(dim, int | tuple | list | None))
    if _is_columns(use, input, dim):
        node = Apply(getattr(torch, name), use.node_of(input), -1, **options)
        results = use.reduced(node, keeps_axis=keepdim)
        return results[0] if len(results) == 1 else getattr(torch.return_types, name)(results)
    name = f"a{name}" if name in ("max", "min") and dim is None else name
    require(input is use.first and name in _SEPARABLE and not isinstance(dim, int))
    dims = sorted(each % input.ndim for each in dim or range(input.ndim))
    require(use.source.axis in dims and input.numel())
    if name in ("sum", "mean") and input.is_floating_point():
        dtype = use.sample(Apply(getattr(torch, name), use.node_of(input), -1, **options))[0].dtype
        if len(dims) == input.ndim and not keepdim:
            scale = torch.full(
                (), 1 / input.numel() if name == "mean" else 1, dtype=wide(dtype), device=input.device
            )
            node = Apply(torch.sum, use.node_of(input), -1, dtype=wide(dtype))
            return use.reduced(node, scale=scale, dtype=dtype)[0]
        by_row = getattr(torch, name)(input, use.source.axis, True, dtype=wide(dtype))
        return getattr(torch, name)(by_row, dims, keepdim).to(dtype)
    # Rows with unequal numbers of ties would share out the gradient of a maximum differently.
    require(name not in ("amax", "amin") or not (input.requires_grad and torch.is_grad_enabled()))
    by_row = getattr(torch, name)(input, use.source.axis, True, **options)
    return getattr(torch, name)(by_row, dims, keepdim, **options)


def _spread(use: Use, input: Tensor, dim: Any, *, keepdim: bool = False, **options: Any) -> Tensor:
    require(_is_columns(use, input, dim) and not isinstance(dim, bool))
    return use.reduced(
        Apply(getattr(torch, use.name), use.node_of(input), -1, **options), keeps_axis=keepdim
    )[0]


def _topk(use: Use, input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    require(_is_columns(use, input, dim))
    values, indices = use.reduced(Apply(torch.topk, use.node_of(input), k, -1, largest, sorted))
    return torch.return_types.topk((values, indices))


def _gather(use: Use, input: Tensor, dim: int, index: Tensor) -> Tensor:
    require(_is_columns(use, input, dim) and not isinstance(index, Logits) and index.ndim == input.ndim)
    axis = use.source.axis
    require(index.shape[:axis] + index.shape[axis + 1 :] == use.source.rows.ids.shape)
    tile = use.node_of(input)
    is_normalized = isinstance(tile, Apply) and tile.function in (torch.log_softmax, torch.softmax)
    likely_next = None if is_normalized or not input.is_floating_point() else Apply(torch.logsumexp, tile, -1)
    node = Apply(torch.gather, tile, -1, use.node_of(index, columns=index.shape[axis]))
    return use.reduced(node, likely_next=likely_next)[0]


def _take_along_dim(use: Use, input: Tensor, indices: Tensor, dim: int) -> Tensor:
    require(_is_columns(use, input, dim))
    return _gather(use, input, dim, torch.where(indices < 0, indices + input.shape[dim], indices))


def _handlers() -> dict[str, Callable[..., Any]]:
    table: dict[str, Callable[..., Any]] = {
        _CASTS: _cast,
        _ELEMENTWISE: _elementwise,
        "zeros_like ones_like full_like": _filled,
        "repr format tolist item equal allclose multinomial": _read,
        "softmax log_softmax cumsum": _along_columns,
        " ".join((*_SEPARABLE, "max min argmax argmin")): _reduce,
        "var std": _spread,
        "topk": _topk,
        "gather": _gather,
        "take_along_dim": _take_along_dim,
        "cross_entropy nll_loss": losses.classification,
        "kl_div mse_loss l1_loss smooth_l1_loss huber_loss": losses.elementwise,
        "binary_cross_entropy_with_logits": losses.elementwise,
        "view reshape flatten unflatten squeeze unsqueeze": views.reshape,
        "transpose swapaxes permute movedim moveaxis t T mT": views.permute,
        "detach data": views.detach,
        "getitem": views.getitem,
        "narrow": views.narrow,
        "select": views.select,
        "index_select": views.index_select,
        "unbind": views.unbind,
        "split chunk tensor_split": views.split,
        "cat concat concatenate stack": views.join,
    }
    return {name: handler for names, handler in table.items() for name in names.split()}


_HANDLERS = _handlers()
