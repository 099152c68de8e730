"""Which fused attention kernel a card runs, and what each allocates inside."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ckconf._torch.releases import CUDNN_DROPOUT_IS_IN_SIXTEENTHS, EFFICIENT_ATTENTION_SHARES_HEADS
from ckconf.cards import Card
from ckconf.devices.requests import OpCall, rounded_up

Backend = Literal["cudnn", "flash", "efficient", "math"]

_FLOAT32 = 4


def choose_attention(
    card: Card,
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    enable_gqa: bool,
) -> Backend:
    """What `scaled_dot_product_attention` picks for a query, a key and a value."""
    query, key, value = tensors
    if not all(each.dim() == 4 and each.numel() and len(each) == len(query) for each in tensors):
        return "math"
    heads, key_heads, value_heads = (each.shape[1] for each in tensors)
    same_heads = heads == key_heads == value_heads
    grouped = key_heads == value_heads and (key_heads == 1 or (enable_gqa and heads % key_heads == 0))
    if not (same_heads or grouped) or any(each.stride(-1) != 1 for each in tensors):
        return "math"
    width, value_width = query.shape[-1], value.shape[-1]
    trains = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    major, half, switches = card.capability[0], query.element_size() == 2, torch.backends.cuda

    widths = (width, value_width)
    wide = major in (9, 10) and max(widths) <= 256 and (not trains or widths in ((192, 128), (256, 256)))
    cudnn = (
        switches.cudnn_sdp_enabled()
        and half
        and major >= 8
        and (max(widths) <= 128 or wide)
        and width % 8 == value_width % 8 == 0
        and ((dropout * 16).is_integer() or not CUDNN_DROPOUT_IS_IN_SIXTEENTHS)
        and key.shape[2] > 1
        and not (mask is not None and mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled()
    )
    little_shared_memory = card.capability in ((8, 6), (8, 9)) or major == 12
    flash = (
        switches.flash_sdp_enabled()
        and half
        and major >= 8
        and mask is None
        and width == value_width <= 256
        and not (trains and little_shared_memory and width > 192 and (width <= 224 or dropout))
        and (not is_causal or query.shape[2] == key.shape[2])
    )
    alignment = 8 if half else 4 if major >= 8 else 1
    efficient = (
        switches.mem_efficient_sdp_enabled()
        and query.dtype in (torch.float16, torch.float32, *[torch.bfloat16] * (major >= 8))
        and (same_heads or EFFICIENT_ATTENTION_SHARES_HEADS)
        and width % alignment == value_width % alignment == 0
        and (mask is None or mask.stride(-1) == 1)
    )
    # Hopper and B200 try cuDNN first, and the others last.
    if cudnn and (major in (9, 10) or not (flash or efficient or switches.math_sdp_enabled())):
        return "cudnn"
    return "flash" if flash else "efficient" if efficient else "math"


def choose_jagged_attention(card: Card, query: Tensor, key: Tensor, value: Tensor, *_: object) -> SDPBackend:
    """Likewise for jagged tensors, which never try cuDNN before these two."""
    flash = query.element_size() == 2 and card.capability[0] >= 8 and query.size(-1) == value.size(-1) <= 256
    if flash and torch.backends.cuda.flash_sdp_enabled():
        return SDPBackend.FLASH_ATTENTION
    return SDPBackend.EFFICIENT_ATTENTION


def flash_backward_by_token(call: OpCall, card: Card) -> None:
    """flash-attn's own op, and torch's for sequences joined end to end. Heads come after tokens."""
    grad, query, key, value = call.args[:4]
    call.take(0 if grad.is_contiguous() else grad.nbytes)
    call.make()
    heads, width = query.shape[-2:]
    if query.dim() == 4:
        rows = len(query) * rounded_up(query.shape[1], 128)
    else:
        starts = next(each for each in call.args if isinstance(each, Tensor) and each.dtype == torch.int32)
        rows = len(query) + 128 * (len(starts) - 1)
    row_sums = rows * heads * _FLOAT32
    call.take(row_sums * (len(call.results) > 1), row_sums * rounded_up(width, 32 if width <= 128 else 64))
    call.take(*_for_each_head(*(each.movedim(-2, 1) for each in (query, key, value))))


def flash_backward(call: OpCall, card: Card) -> None:
    """The queries' gradient is summed in float32, and shared keys and values get one for each query head."""
    grad, query, key, value, output = call.args[:5]
    call.take(_by_token(grad), _by_token(output))
    call.make()
    batch, heads, length, width = query.shape
    rows = batch * heads * rounded_up(length, 128)
    call.take(rows * _FLOAT32, rows * rounded_up(width, 32 if width <= 128 else 64) * _FLOAT32)
    call.take(*_for_each_head(query, key, value))


def efficient_forward(call: OpCall, card: Card) -> None:
    """A head that is too wide for the registers is summed in a float32 buffer."""
    query, _, value = call.args[:3]
    call.make(2, 3, 0, 1)
    if query.element_size() == 2 and max(query.shape[-1], value.shape[-1]) > 128:
        call.take(call.result.numel() * _FLOAT32)


def efficient_backward(call: OpCall, card: Card) -> None:
    grad, query, key, value = call.args[:4]
    call.take(_by_token(grad))
    call.make()
    call.take(*_for_each_head(query, key, value))
    batch, heads, length, width = query.shape
    half, widest = query.element_size() == 2, max(width, value.shape[-1])
    row_sums = batch * heads * length * _FLOAT32
    product = [] if half else call.take(grad.nbytes, row_sums)
    call.take(row_sums)
    call.free(product)
    # The tile of queries by keys that a thread block works on.
    roomy = card.capability in ((8, 0), (9, 0), (10, 0))
    rows = 128 if widest > 64 and roomy else 64
    columns = 128 if half and 64 < widest <= 128 and roomy else 64
    floats = -(-length // rows) * -(-width // columns) * (rows * columns + 4)
    if half and widest > rows:  # so the keys' and values' gradients leave the registers too
        splits = max(min(-(-key.shape[2] // columns), 200 // (batch * heads)), 1)
        floats += splits * columns * (rounded_up(width, rows) + rounded_up(value.shape[-1], rows))
    call.take(batch * heads * floats * _FLOAT32)


def cudnn_forward(call: OpCall, card: Card) -> None:
    call.make(6, 7)


def cudnn_backward(call: OpCall, card: Card) -> None:
    """Its workspace has the queries' gradient in float32, and a number for each row."""
    query = call.args[1]
    call.make()
    call.take((query.numel() + query.shape[:3].numel()) * _FLOAT32)


def _by_token(tensor: Tensor) -> int:
    """The size of the copy that puts each token's heads side by side, if one is needed."""
    return 0 if tensor.transpose(1, 2).is_contiguous() else tensor.nbytes


def _for_each_head(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    sharing = query.shape[1] // key.shape[1]
    return [sharing * each.nbytes for each in (key, value) if sharing > 1]
