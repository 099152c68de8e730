"""The calls that may reach oneDNN, each with the axes along which it can be made smaller."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from math import prod
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.estimating import convolution_backend
from ckconf._torch.onednn import onednn_takes
from ckconf._torch.ops import OpOverload, aten
from ckconf.devices.cpu.probing import Dim, Problem
from ckconf.devices.cpu.rules import KernelCall

# Each argument's last dimensions, as in `einsum`. A dot is one that is never cut short.
_Subscripts = Mapping[int | str, str]

_MATMULS: dict[OpOverload, tuple[str, ...]] = {
    aten.addbmm.default: ("mn", "bmk", "bkn"),
    aten.addmm.default: ("mn", "mk", "kn"),
    aten.addmv.default: ("m", "mk", "k"),
    aten.baddbmm.default: ("bmn", "bmk", "bkn"),
    aten.bmm.default: ("bmk", "bkn"),
    aten.mm.default: ("mk", "kn"),
    aten.mv.default: ("mk", "k"),
}
_ATTENTION: dict[OpOverload, tuple[str, ...]] = {
    aten._scaled_dot_product_flash_attention_for_cpu.default: ("bhq.", "bhk.", "bhk."),
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: (
        *("bhq.", "bhq.", "bhk.", "bhk.", "bhq.", "bhq"),
    ),
}
_LSTM_INPUTS = ("tb.", "", "", "", "", "b.", "b.")
_LSTM: dict[OpOverload, tuple[str, ...]] = {
    aten.mkldnn_rnn_layer.default: _LSTM_INPUTS,
    aten.mkldnn_rnn_layer_backward.default: (*_LSTM_INPUTS, *("tb.", "b.", "b.") * 2),
}
_WORK_PER_BYTE = 8  # of reordering a convolution's tensors
_SHORT_SIDES = {1: 128, 2: 16, 3: 6}  # of a convolution's output, by its number of dimensions


def problem_of(op: OpOverload, call: KernelCall) -> Problem | None:
    """None for a call that runs one of torch's own kernels."""
    describe = _FAMILIES.get(op)
    return describe(op, call) if describe and all(each.numel() for each in _tensors(call)) else None


def _tensors(call: KernelCall) -> list[Tensor]:
    return [each for each in (*call.args, *call.kwargs.values(), *call.outputs) if isinstance(each, Tensor)]


def _nbytes(call: KernelCall) -> int:
    return sum(each.nbytes for each in _tensors(call))


def _many() -> int:
    """Examples enough to tell a buffer for each thread from one for each example, within a bound."""
    return min(max(2, torch.get_num_threads()), 8)


def _problem(
    op: OpOverload, call: KernelCall, subscripts: _Subscripts, short: dict[str, int], each: float
) -> Problem:
    """`each` is the work at one point of the axes."""
    arguments: dict[int | str, Any] = dict([*enumerate(call.args), *call.kwargs.items()])
    named = {
        key: list(zip(letters[len(letters) - tensor.dim() :], tensor.shape, strict=True))
        for key, letters in subscripts.items()
        if letters and isinstance(tensor := arguments.get(key), Tensor)
    }
    # A size of 1 is broadcast. Any other is a multiple of the axis, as query heads are of shared keys'.
    lengths: dict[str, int] = {}
    for axis, size in (dim for dims in named.values() for dim in dims if dim[0] != "." and dim[1] > 1):
        lengths[axis] = min(size, lengths.get(axis, size))
    dims = {
        key: [Dim(axis, size // lengths[axis]) if axis in lengths else None for axis, size in sizes]
        for key, sizes in named.items()
    }
    work = int(each * prod(lengths.values()))
    return Problem(op, call.args, call.kwargs, dims, lengths, short, work, _nbytes(call))


def _matmul(op: OpOverload, call: KernelCall) -> Problem | None:
    dtype = call.args[0].dtype
    if not onednn_takes(dtype):
        return None
    short = {"b": _many(), "m": 512, "k": 512, "n": 512}
    # Half precision is quicker, and its scratch follows no law of the size: more is worth running whole.
    return _problem(op, call, dict(enumerate(_MATMULS[op])), short, 1 if dtype == torch.float32 else 1 / 8)


def _attention(op: OpOverload, call: KernelCall) -> Problem | None:
    query = call.args[0]
    if query.dtype == torch.float32 or not onednn_takes(query.dtype):
        return None
    short = {"b": 1, "h": 2, "q": 768, "k": 512}  # where its tiles stop growing
    subscripts: _Subscripts = {**dict(enumerate(_ATTENTION[op])), "attn_mask": "bhqk"}
    return _problem(op, call, subscripts, short, query.shape[1] // call.args[1].shape[1] * query.shape[3])


def _lstm(op: OpOverload, call: KernelCall) -> Problem:
    weights = call.args[1].numel() + call.args[2].numel()
    problem = _problem(op, call, dict(enumerate(_LSTM[op])), {"t": 8, "b": 8}, weights)
    if op is aten.mkldnn_rnn_layer_backward.default:
        problem = replace(problem, args=call.args[:-1], work=3 * problem.work, launcher=_after_lstm_forward)
    return replace(problem, pools_buffers=True)


def _after_lstm_forward(op: OpOverload, *args: Any) -> Callable[[], object]:
    """Backward's last argument is opaque, so only a forward can make it."""
    reverse, mode, hidden, layers, has_biases, train, both_ways, batch_sizes, batch_first = args[13:]
    settings = (reverse, batch_sizes, mode, hidden, layers, has_biases, both_ways, batch_first, train)
    return partial(op, *args, aten.mkldnn_rnn_layer(*args[:7], *settings)[3])


def _convolution(op: OpOverload, call: KernelCall) -> Problem | None:
    args, is_forward = call.args, op is aten.convolution.default
    at = 0 if is_forward else 1  # the input's position
    input, weight, output = args[at], args[at + 1], call.outputs[0] if is_forward else args[0]
    settings = args[at + 3 : at + 9]
    backend = convolution_backend(input, weight, *settings)[0]
    if backend.startswith("Slow"):
        return None
    transposed, groups, sides = settings[3], settings[5], input.dim() - 2
    stride, padding, dilation = (list(each) * (sides // len(each)) for each in settings[:3])

    # An axis for each side counts the places at which the kernel is applied.
    places = (input if transposed else output).shape[2:]
    lengths = {"n": len(input), "i": input.shape[1], "o": output.shape[1]}
    lengths.update((str(side), size) for side, size in enumerate(places))
    short = {"n": _many()} | ({"i": 64, "o": 64} if groups == 1 else {})
    for side, width in enumerate(weight.shape[2:]):
        reach = max(width * dilation[side], 2 * padding[side])
        short[str(side)] = max(_SHORT_SIDES[sides], reach // stride[side] + 2)
    fine, coarse = (
        [Dim(str(side), step) for side, step in enumerate(each)] for each in (stride, [1] * sides)
    )
    n, i, o = (Dim(axis, 1) for axis in "nio")
    dims: dict[int | str, Any] = {
        at: [n, i, *(coarse if transposed else fine)],
        at + 1: [*((i, o) if transposed else (o, i)), *[None] * sides],
    }
    if not is_forward:
        dims[0] = [n, o, *(fine if transposed else coarse)]
        args = (*args[:3], None, *args[4:])  # the bias's size, which only an empty input needs
    elif args[2] is not None:
        dims[2] = [o]
    work = len(input) * prod(places) * weight.numel() * (1 if is_forward else 2)
    work += _WORK_PER_BYTE * _nbytes(call)

    # torch keeps the smallest calls for its own kernels, and pointwise ones on fewer than 16 examples.
    for attempt in count():
        problem = Problem(op, args, {}, dims, lengths, short, work, _nbytes(call), pools_buffers=True)
        cut = [args[each].new_empty(problem.shape(each, problem.shortened())) for each in (at, at + 1)]
        if convolution_backend(*cut, *settings)[0] == backend:
            break
        short = {axis: 2 * size for axis, size in short.items()} if attempt else short | {"n": 16}
    return problem


_FAMILIES: dict[OpOverload, Callable[[OpOverload, KernelCall], Problem | None]] = {
    **dict.fromkeys(_MATMULS, _matmul),
    **dict.fromkeys(_ATTENTION, _attention),
    **dict.fromkeys(_LSTM, _lstm),
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution,
}
