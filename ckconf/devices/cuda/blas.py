"""What CUDA's matmuls allocate inside: copies of awkward matrices, and cuBLAS's workspace."""

import os
import re
from typing import NamedTuple

from torch import Tensor

from ckconf._torch.releases import BLAS_WORKSPACE_IS_PER_OP
from ckconf.cards import Card
from ckconf.devices.requests import OpCall


class BlasSettings(NamedTuple):
    """What the environment says about the workspace."""

    is_kept: bool  # by each thread and stream, rather than allocated by each op
    kib: int | None  # None for the card's default
    lt_kib: int  # of cuBLASLt, which adds a bias as it multiplies
    uses_lt: bool


def blas_settings() -> BlasSettings:
    buffers = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    lt_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return BlasSettings(
        is_kept=not BLAS_WORKSPACE_IS_PER_OP or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1",
        kib=sum(int(kib) * int(count) for kib, count in buffers) if buffers else None,
        lt_kib=int(lt_kib) if lt_kib.isdecimal() else 1024,
        uses_lt=os.environ.get("DISABLE_ADDMM_CUDA_LT") != "1",
    )


def matmul(call: OpCall, card: Card, *, fuses_addend: bool = False) -> None:
    """cuBLAS takes a matrix with its rows or its columns in one piece. Any other is copied."""
    call.make()
    operands = [each for each in call.args if isinstance(each, Tensor)][-2:]
    if not all(each.numel() for each in operands):
        return
    call.take(*(each.nbytes for each in reversed(operands) if each.dim() > 1 and not _suits_blas(each)))
    settings = blas_settings()
    default = 32 * 1024 if card.capability[0] >= 9 else 8 * 1024 + 128
    nbytes = 1024 * (default if settings.kib is None else settings.kib)
    if settings.is_kept:
        call.keep_for_library(nbytes)
    else:
        call.borrow(1024 * settings.lt_kib if fuses_addend and settings.uses_lt else nbytes)


def addmm(call: OpCall, card: Card) -> None:
    """cuBLASLt takes the call if it can read the addend as it is: a bias, or a matrix in half precision."""
    addend, _, right = call.args[:3]
    beta = call.kwargs.get("beta", 1)
    is_bias = beta == 1 and addend.squeeze().shape == addend.shape[-1:] == right.shape[1:]
    is_matrix = beta != 0 and addend.shape == call.result.shape and addend.element_size() == 2
    is_plain = addend.is_contiguous() and min(right.shape) > 1
    matmul(call, card, fuses_addend=is_plain and (is_bias or is_matrix))


def _suits_blas(matrix: Tensor) -> bool:
    (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
    by_rows, by_columns = across == 1 and down >= columns, down == 1 and across >= rows
    return by_rows or by_columns or matrix.is_contiguous() or matrix.mT.is_contiguous()
