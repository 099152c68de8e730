"""Keeps resampling ops whole in a compiled graph. Their pieces have tables larger than the op's result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ckconf._torch.missing import COMPILED, explained

aten = torch.ops.aten

_SCALES = "bool align_corners, float? scale_h, float? scale_w"


@contextmanager
def resampling_kept_whole() -> Iterator[None]:
    """Traces `grid_sample` and bicubic `interpolate` as ops of ckconf's own, which call torch's kernels."""
    with explained(COMPILED):
        from torch._decomp import decompositions
        from torch._subclasses.functional_tensor import FunctionalTensorMode

    dispatch, ops = FunctionalTensorMode.__torch_dispatch__, _ops()

    def sampling(mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op = ops.grid_sample.default if op is aten.grid_sampler_2d.default else op
        return dispatch(mode, op, types, args, kwargs)

    with (
        patch.object(FunctionalTensorMode, "__torch_dispatch__", sampling),
        # This one is taken apart before autograd sees it.
        patch.object(decompositions, "upsample_bicubic2d_default", ops.bicubic.default),
    ):
        yield


@cache
def _ops() -> Any:
    for name, arguments, real, fake in (
        ("grid_sample", "Tensor grid, int mode, int padding, bool align_corners", _grid_sample, _sampled),
        ("bicubic", f"SymInt[] size, {_SCALES}", _bicubic, _resized),
        ("bicubic_backward", f"SymInt[] size, {_SCALES}", _bicubic_backward, _resized),
    ):
        torch.library.define(f"ckconf::{name}", f"(Tensor image, {arguments}) -> Tensor")
        torch.library.impl(f"ckconf::{name}", "CompositeExplicitAutograd", real)
        torch.library.register_fake(f"ckconf::{name}", fake)
    torch.library.register_autograd("ckconf::bicubic", _differentiate, setup_context=_note_arguments)
    return torch.ops.ckconf


def _grid_sample(image: Tensor, grid: Tensor, *options: Any) -> Any:
    return aten.grid_sampler_2d(image, grid, *options).contiguous()


def _sampled(image: Tensor, grid: Tensor, *_: Any) -> Tensor:
    return image.new_empty(*image.shape[:2], *grid.shape[1:3])


def _bicubic(image: Tensor, size: Any, *options: Any) -> Any:
    return aten.upsample_bicubic2d(image, size, *options).contiguous(memory_format=_format_of(image))


def _bicubic_backward(gradient: Tensor, size: Any, *options: Any) -> Any:
    shape = *gradient.shape[:2], *size
    result = aten.upsample_bicubic2d_backward(gradient, gradient.shape[2:], shape, *options)
    return result.contiguous(memory_format=_format_of(gradient))


def _resized(image: Tensor, size: Any, *_: Any) -> Tensor:
    shape = *image.shape[:2], *size
    return torch.empty(shape, dtype=image.dtype, device=image.device, memory_format=_format_of(image))


@explained(COMPILED)
def _format_of(image: Tensor) -> Any:
    from torch._prims_common import suggest_memory_format

    return suggest_memory_format(image)


def _note_arguments(ctx: Any, inputs: Any, output: Tensor) -> None:
    image, _, *options = inputs
    ctx.arguments = list(image.shape[2:]), *options


def _differentiate(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    return _ops().bicubic_backward(gradient, *ctx.arguments), None, None, None, None
