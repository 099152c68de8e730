"""The devices of this machine, for a program that chooses one and trains on it."""

import ctypes
import os
import sys

import torch

from ckconf.errors import CkconfError


def named_device(name: str, local_rank: int, *, has_peers: bool) -> torch.device:
    """`auto` is a GPU if there is one, and `cuda` is this rank's. The device need not be present."""
    kind, _, index = name.lower().partition(":")
    if (kind, index) == ("auto", ""):
        kind = "cuda" if torch.cuda.is_available() else "cpu"
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise CkconfError(f"'{name}' is not one of auto, cpu, cuda, cuda:N.")
    if kind == "cuda" and index and has_peers:
        raise CkconfError(f"every rank would use {name}. With `cuda`, each has its own.")
    return torch.device("cpu") if kind == "cpu" else torch.device("cuda", int(index or local_rank))


def require_present(device: torch.device) -> None:
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise CkconfError(
            f"there is no {device} here; torch sees {torch.cuda.device_count()} GPUs. "
            "`ckconf estimate target=cuda` needs none."
        )


def usable_bytes(device: torch.device) -> int:
    """The device's memory, less a wide margin for the rest of the process and of the machine."""
    if device.type == "cuda":
        return int(0.8 * torch.cuda.mem_get_info(device)[1])
    return int(0.5 * _host_bytes())


def _host_bytes() -> int:
    """This machine's memory, or that of a small one if the system will not say."""
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    kibibytes = ctypes.c_ulonglong()
    if sys.platform == "win32":
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
    return kibibytes.value << 10 or 8 << 30


def has_expandable_segments() -> bool:
    """torch's builds for Windows ignore that setting. A Mac has no CUDA, so its estimates are for Linux."""
    return sys.platform != "win32"


def join_process_group(local_rank: int) -> None:
    """Selects this rank's GPU first, or every rank would make a context on GPU 0."""
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank % torch.cuda.device_count())
    has_nccl = torch.cuda.is_available() and torch.distributed.is_nccl_available()
    torch.distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
