"""Where torch's meta kernels give other results than the real ones do, or refuse what those accept."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import pointwise_strides, written_arguments
from ckconf._torch.ops import OpOverload, aten
from ckconf._torch.releases import GROUP_NORM_KEEPS_CHANNELS_LAST, REDUCED_LOSS_KEEPS_STORAGE
from ckconf.devices.cpu.convolution import memory_format_of
from ckconf.devices.cuda.layers import convolution_layout
from ckconf.devices.requests import rounded_up

_PAGE = 4096


def results_of(op: OpOverload, args: Any, kwargs: dict[str, Any], target: str) -> Any:
    """Runs the op on fake tensors."""
    if torch.Tag.pointwise in op.tags and written_arguments(op) == ((0, "self"),):
        return args[0]
    correction = _pointwise if torch.Tag.pointwise in op.tags else _CORRECTIONS.get(op)
    return op(*args, **kwargs) if correction is None else correction(target, op, *args, **kwargs)


def _pointwise(target: str, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """The meta kernel first widens an expanded operand to a contiguous one, and then follows its layout."""
    result = op(*args, **kwargs)
    operands = [each for each in args if isinstance(each, Tensor) and each.dim()]
    is_expanded = not all(all(each.stride()) for each in operands)
    if len(operands) < 2 or not is_expanded or not isinstance(result, Tensor) or written_arguments(op):
        return result
    return result.new_empty_strided(result.shape, pointwise_strides(*torch.broadcast_tensors(*operands)))


def _norm(target: str, op: OpOverload, input: Tensor, *args: Any) -> Any:
    """Statistics are float32 on CUDA, and on a CPU if the weight is."""
    output, *statistics = op(input, *args)
    weights = [each.dtype for each in args if isinstance(each, Tensor)]
    if input.element_size() == 2 and (target == "cuda" or torch.float32 in weights):
        statistics = [each.float() for each in statistics]
    if op is aten.native_group_norm.default and (target == "cpu" or GROUP_NORM_KEEPS_CHANNELS_LAST):
        output = _like(input)
    return output, *statistics


def _rms_norm(target: str, op: OpOverload, input: Tensor, shape: list[int], *args: Any) -> Any:
    rows = (*input.shape[: -len(shape)], *[1] * len(shape))
    return input.new_empty(input.shape), input.new_empty(
        rows, dtype=torch.promote_types(input.dtype, torch.float32)
    )


def _rms_norm_backward(
    target: str, op: OpOverload, grad: Tensor, input: Tensor, shape: Any, *args: Any
) -> Any:
    of_input, of_weight = args[-1]
    return input.new_empty(input.shape) if of_input else None, input.new_empty(shape) if of_weight else None


def _batch_norm(target: str, op: OpOverload, input: Tensor, weight: Tensor | None, *args: Any) -> Any:
    """Spelt out, since the meta kernel takes a hundredth of a second and has the statistics' dtype wrong."""
    training = args[3]
    dtype = torch.float32 if target == "cuda" else (input if weight is None else weight).dtype
    channels = input.shape[1] if training or target == "cuda" else 0
    output = torch.empty_like(input) if target == "cuda" else _like(input)
    return output, input.new_empty(channels, dtype=dtype), input.new_empty(channels, dtype=dtype)


def _batch_norm_backward(
    target: str, op: OpOverload, grad: Tensor, input: Tensor, weight: Tensor | None, *args: Any
) -> Any:
    of_input, *of_weights = args[-1]
    like = input if weight is None else weight
    return (
        _like(input) if of_input else None,
        *(like.new_empty(input.shape[1]) if wanted else None for wanted in of_weights),
    )


def _like(tensor: Tensor) -> Tensor:
    return torch.empty(
        tensor.shape, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format_of(tensor)
    )


def _convolution(target: str, op: OpOverload, *args: Any) -> Any:
    """cuDNN's results are channels last if the input or the weight is. The meta kernel asks the CPU."""
    results = op(*args)
    if target != "cuda":
        return results
    if isinstance(results, Tensor):
        return results.contiguous(memory_format=convolution_layout(*args[:2]))
    layout = convolution_layout(*args[1:3])
    return *(
        None if each is None else each.contiguous(memory_format=layout) for each in results[:2]
    ), results[2]


def _group_norm_backward(target: str, op: OpOverload, grad: Tensor, input: Tensor, *args: Any) -> Any:
    of_input, *of_weights = op(grad, input, *args)
    if of_input is not None:
        of_input = _like(input)
    return of_input, *of_weights


def _reduced_loss(target: str, op: OpOverload, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The scalar keeps the storage in which the loss of each element was computed."""
    loss = op(input, *args, **kwargs)
    return loss if loss.dim() or not input.numel() else loss.new_empty(input.numel()).as_strided((), ())


def _grouped_mm(
    target: str, op: OpOverload, left: Tensor, right: Tensor, offs: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    """The meta kernel knows only the fastest CUDA kernel's dtypes."""
    rows, columns = left.shape[-2], right.shape[-1]
    if left.dim() != right.dim():
        return left.new_empty(rows, columns)
    return left.new_empty(len(offs) if left.dim() == 2 else len(left), rows, columns)


def _lstm_layer(target: str, op: OpOverload, input: Tensor, *args: Any) -> Any:
    """oneDNN hands backward its gates and states in one opaque tensor, which the meta kernel leaves empty."""
    output, *states, saved = op(input, *args)
    if not saved.numel():
        steps, batch, hidden = output.shape
        own, widest = input.element_size(), max(hidden, input.shape[2])
        of_gates = [steps * _row_bytes(width, own) for width in (4 * hidden, hidden)]
        states_rows = [*(_row_bytes(widest, size) for size in (own, 4, 4)), hidden * own, hidden * 4]
        sizes = [*of_gates, *(2 * (steps + 1) * row for row in states_rows)]
        saved = saved.new_empty(sum(rounded_up(batch * size, _PAGE) for size in sizes))
    return output, *states, saved


def _lstm_layer_backward(target: str, op: OpOverload, *args: Any) -> Any:
    """oneDNN's gradients are float32, which torch 2.11's meta kernel does not know."""
    return tuple(each.float() for each in op(*args))


def _row_bytes(width: int, itemsize: int) -> int:
    """oneDNN pads a row to whole cache lines, and then away from multiples of 256 elements."""
    nbytes = rounded_up(width * itemsize, 64)
    return nbytes if nbytes % (256 * itemsize) else nbytes + 64


def _contiguous_result(target: str, op: OpOverload, *args: Any) -> Any:
    """The meta kernel follows the strides of its input, so that later ops would seem to need a copy."""
    results = op(*args)
    if isinstance(results, Tensor):
        return results.contiguous()
    return tuple(None if each is None else each.contiguous() for each in results)


def _folded(target: str, op: OpOverload, columns: Tensor, *args: Any) -> Tensor:
    """The image is written into a storage that was made as large as the columns."""
    image = op(columns, *args)
    return image.new_empty(max(columns.numel(), image.numel())).as_strided(image.shape, image.stride())


_CORRECTIONS: dict[OpOverload, Callable[..., Any]] = {
    aten._ctc_loss_backward.Tensor: lambda target, op, grad, scores, *args: scores.new_empty(scores.shape),
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten._grouped_mm.default: _grouped_mm,
    aten._log_softmax_backward_data.default: _contiguous_result,
    aten._softmax_backward_data.default: _contiguous_result,
    aten.binary_cross_entropy.default: _reduced_loss,
    aten.col2im.default: _folded,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution,
    aten.huber_loss_backward.default: _contiguous_result,
    aten.mkldnn_rnn_layer.default: _lstm_layer,
    aten.mkldnn_rnn_layer_backward.default: _lstm_layer_backward,
    aten.mse_loss_backward.default: _contiguous_result,
    aten.native_batch_norm.default: _batch_norm,
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_group_norm.default: _norm,
    aten.native_group_norm_backward.default: _group_norm_backward,
    aten.native_layer_norm.default: _norm,
    aten.native_layer_norm_backward.default: _contiguous_result,
    aten.smooth_l1_loss_backward.default: _contiguous_result,
}
if REDUCED_LOSS_KEEPS_STORAGE:
    _CORRECTIONS |= dict.fromkeys((aten.mse_loss.default, aten.smooth_l1_loss.default), _reduced_loss)
