"""Ops of ckconf's own for compiled graphs. The compiler calls them as they are, and cannot fuse them."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.fx import Node

from ckconf._torch.missing import COMPILED, explained

aten = torch.ops.aten

_FILLS = {
    str(op): op
    for op in (
        aten.bernoulli_.float,
        aten.bernoulli_.Tensor,
        aten.cauchy_.default,
        aten.exponential_.default,
        aten.geometric_.default,
        aten.log_normal_.default,
        aten.normal_.default,
        aten.uniform_.default,
    )
}
# The compiler takes their results to have the operand's strides.
_ALWAYS_CONTIGUOUS = (aten.poisson.default, aten.rrelu_with_noise.default)


@cache
def own_ops() -> Any:
    """`draw` makes a tensor and fills it at random. A `serial` keeps like calls from being merged."""
    torch.library.define(
        "ckconf::draw",
        "(str fill, int serial, SymInt[] size, SymInt[] stride, Tensor? chances, float[] numbers, "
        "*, ScalarType dtype, Device device) -> Tensor",
        tags=[torch.Tag.nondeterministic_seeded],
    )
    torch.library.define("ckconf::copy", "(Tensor tensor, int serial=0) -> Tensor")
    for name, real, fake in (("draw", _draw, _blank), ("copy", _copy, _blank_copy)):
        torch.library.impl(f"ckconf::{name}", "CompositeExplicitAutograd", real)
        torch.library.register_fake(f"ckconf::{name}", fake)
    return torch.ops.ckconf


def _copy(tensor: Tensor, serial: int = 0) -> Tensor:
    return tensor.clone()


def _blank_copy(tensor: Tensor, serial: int = 0) -> Tensor:
    return torch.empty_like(tensor)


def _blank(fill: str, serial: int, size: Any, stride: Any, *_: Any, **options: Any) -> Tensor:
    """With no strides, it is contiguous."""
    return torch.empty_strided(size, stride, **options) if stride else torch.empty(size, **options)


def _draw(
    fill: str, serial: int, size: Any, stride: Any, chances: Tensor | None, numbers: Any, **options: Any
) -> Tensor:
    return _FILLS[fill](
        _blank(fill, serial, size, stride, **options), *([chances] if chances is not None else numbers)
    )


def fill_of(node: Node) -> Any:
    """The op that a `draw` stands for. None for any other node."""
    return _FILLS[str(node.args[0])] if node.target is own_ops().draw.default else None


@contextmanager
def fills_with_their_strides() -> Iterator[None]:
    """Traces each random fill as a `draw`.

    Which element gets which number depends on the strides, and the compiler's own fills choose theirs anew.
    """
    with explained(COMPILED):
        from torch._subclasses.functional_tensor import FunctionalTensorMode

    dispatch, draw, serials = (
        FunctionalTensorMode.__torch_dispatch__,
        own_ops().draw.default,
        itertools.count(),
    )

    def drawing(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _ALWAYS_CONTIGUOUS:
            with mode:
                args = (args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        if op is aten.randn_like.default:  # older releases would draw it contiguous
            with mode:
                return aten.empty_like.default(*args, **kwargs or {}).normal_()
        is_new = op is aten.bernoulli.p
        if not (is_new or str(op) in _FILLS) or (kwargs and kwargs.get("generator") is not None):
            return dispatch(mode, op, types, args, kwargs)
        tensor, *numbers = args
        chances = numbers.pop() if op is aten.bernoulli_.Tensor else None
        with mode:
            if is_new:
                op, tensor = aten.bernoulli_.float, tensor.new_empty(tensor.shape)
            layout, options = (
                (tensor.shape, tensor.stride()),
                {"dtype": tensor.dtype, "device": tensor.device},
            )
            return tensor.copy_(draw(str(op), next(serials), *layout, chances, numbers, **options))

    with patch.object(FunctionalTensorMode, "__torch_dispatch__", drawing):
        yield
