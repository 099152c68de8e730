"""What an op gives a GPU's kernel to do: the bytes that it moves, and the FLOPs that it really spends."""

import re
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.ops import OpOverload, aten, schema_of
from ckconf.devices.cuda.speed import Pattern, Work
from ckconf.graph.ops import facts_of, written_tensors
from ckconf.memory.tracing.arguments import leaves

_GATHERS = re.compile(r"embedding|index|index_select|gather")  # they read no more than they return
_PICKS = re.compile(r"nll_loss(2d)?_forward")  # one number of each row
_REDUCES = re.compile(r".*(softmax|_norm|pool).*")
_FEWEST_CHANNELS = 8  # in a group, for tensor cores


def bytes_touched(tensor: Tensor) -> int:
    """Less than its size, if it is expanded."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def work_of(op: OpOverload, args: Any, kwargs: dict[str, Any], returned: Any, flops: int) -> tuple[Work, ...]:
    """`flops` are those of the op's formula, whatever its kernel can skip."""
    facts, name = facts_of(op), op.overloadpacket.__name__
    if facts.ignorable or facts.uninitialised or facts.family == "collective":
        return ()
    changed = list(written_tensors(facts, args, kwargs))
    written = list({id(each): each for each in (*changed, *leaves(returned, Tensor))}.values())
    read = [] if facts.is_factory or _PICKS.fullmatch(name) else leaves((args, kwargs), Tensor)
    if facts.overwrites or name.startswith("nll_loss"):
        read = read[2:] if name.endswith("backward") else read[1:]
    if op.overloadpacket in (aten.convolution, aten.convolution_backward):
        return _convolutions(args, returned, is_backward=op.overloadpacket is aten.convolution_backward)
    bytes_out = sum(map(bytes_touched, written))
    bytes_in = bytes_out if _GATHERS.fullmatch(name) else sum(map(bytes_touched, read))
    if flops:
        named = dict(zip((each.name for each in schema_of(op).arguments), args, strict=False)) | kwargs
        flops //= 2 if named.get("is_causal") or named.get("causal") else 1
        pattern: Pattern = "attention" if facts.family == "attention" else "matmul"
        return (Work(pattern, bytes_in + bytes_out, flops, (read or written)[0].element_size() > 2),)
    if facts.reduces or _REDUCES.fullmatch(name):
        passes = 2 if "batch_norm" in name else 1  # no channel fits in a cache
        return (Work("reducing", passes * bytes_in + bytes_out),)
    layouts = {(each.shape, each.stride(), each.dtype) for each in (*read, *written) if each.dim()}
    is_streaming = len(layouts) <= 1 or name.startswith(("_foreach_", "_fused_", "native_dropout"))
    return (Work("streaming" if is_streaming else "scattered", bytes_in + bytes_out),)


def _convolutions(args: Any, returned: Any, *, is_backward: bool) -> tuple[Work, ...]:
    """Backward is one kernel for each of the two large gradients."""
    result, source, weight = args[:3] if is_backward else (returned, *args[:2])
    is_transposed, groups = (args[7], args[9]) if is_backward else (args[6], args[8])
    flops = 2 * (source if is_transposed else result).numel() * weight.shape[1:].numel()
    nbytes = source.nbytes + result.nbytes + weight.nbytes
    is_narrow = groups > 1 and weight.shape[1] < _FEWEST_CHANNELS
    is_pointwise = weight.shape[2:].numel() == 1
    if not (is_narrow or is_pointwise or source.stride(1) == 1):
        nbytes *= 3  # cuDNN puts the channels last, and back
    work = Work("grouped" if is_narrow else "conv", nbytes, flops, source.dtype == torch.float32)
    return (work,) * (sum(args[10][:2]) if is_backward else 1)
