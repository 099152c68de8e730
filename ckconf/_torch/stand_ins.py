"""The places at which a trace takes over `flex_attention` and attention on jagged tensors.

Their modules take a second to import, which a model that is never estimated is spared. Every estimate passes
through here, so a place that has gone is left alone: only a model that uses it is affected.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from ckconf._torch.missing import ESTIMATES, needed_for, private_or


@needed_for(ESTIMATES)
def python_dispatch_is_off() -> bool:
    """It is inside `torch.tensor`, which reads each tensor in a list as a number."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def inside_compiled_function() -> bool:
    """Whether a caller went through `torch.compile`, though the stance may have run it eagerly."""
    return any(
        frame.f_code.co_name == "compile_wrapper" and frame.f_globals["__name__"].startswith("torch._dynamo")
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


@contextmanager
def flex_attention_replaced(kernel: Callable[..., Any], *, as_cuda: bool) -> Iterator[None]:
    """`flex_attention` checks its arguments as ever, and hands `kernel` those of its higher-order op."""
    from torch.nn.attention import flex_attention

    to_blocks = getattr(flex_attention, "_convert_mask_to_block_mask", None)
    changes: dict[str, Any] = {
        "flex_attention_hop": kernel,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,
        "setup_compilation_env": nullcontext,
        "_validate_device": (lambda *tensors: None) if as_cuda else None,  # which refuses backward on a CPU
        "create_mask": partial(_create_mask, flex_attention.create_mask, as_cuda),
        "_convert_mask_to_block_mask": partial(_to_blocks, to_blocks),
    }
    with patch.multiple(
        flex_attention,
        **{name: new for name, new in changes.items() if new and hasattr(flex_attention, name)},
    ):
        yield


def _create_mask(
    usual: Any, as_cuda: bool, mod_fn: Any, B: Any, H: Any, Q_LEN: int, KV_LEN: int, device: Any = None
) -> Tensor:
    """Compiled, `create_block_mask` never holds the mask of every query by every key."""
    device = "cpu" if as_cuda else device
    if inside_compiled_function() and sys._getframe(1).f_code.co_name == "create_block_mask":
        return torch.ones((), dtype=torch.bool, device=device).expand(B, H, Q_LEN, KV_LEN)
    return usual(mod_fn, B, H, Q_LEN, KV_LEN, device)


def _to_blocks(usual: Any, mask: Tensor, **options: Any) -> Any:
    if not inside_compiled_function():
        return usual(mask, **options)
    *outer, queries, keys = mask.shape
    shape = (*outer, -(-queries // options["Q_BLOCK_SIZE"]), -(-keys // options["KV_BLOCK_SIZE"]))
    partial_blocks = mask.new_ones(shape, dtype=torch.int8)
    return partial_blocks, torch.zeros_like(partial_blocks) if options["separate_full_blocks"] else None


def prepare_jagged_tensors() -> None:
    """torch keeps the first one that it makes for good, so it must not be made of shape tensors."""
    private_or("torch.nested._internal.nested_tensor._nt_view_dummy", bool)()


def jagged_attention_chosen_by(choose: Callable[..., SDPBackend]) -> Any:
    """`choose` takes the query, key, value, mask, dropout, `is_causal` and `enable_gqa`."""
    path = "torch.nested._internal.sdpa._select_sdp_backend"
    return patch(path, choose) if private_or(path, None) else nullcontext()
