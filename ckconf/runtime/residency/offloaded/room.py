"""Whether the host has room for weights, asked before any of them moves."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ckconf._torch.streams import free_idle_pinned_memory
from ckconf.errors import CkconfError

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
_OVERRIDE = "CKCONF_HOST_GIB"


class Need(NamedTuple):
    """Who asks for host memory, in the words of a refusal."""

    key: str
    way_out: str
    purpose: str = ""


WEIGHTS = Need("offload_weights", "Use `offload_weights: disk`, or offload fewer modules")
OPTIMIZER = Need("offload_optimizer", "Offload fewer modules, or train fewer parameters")


def require_host_memory(nbytes: int, need: Need = WEIGHTS) -> None:
    """Pinned memory cannot be swapped out, so asking for too much gets the process killed."""
    if (room := available_host_bytes()) is not None and nbytes > room:
        free_idle_pinned_memory()  # torch's pool keeps what an earlier model had
        room = available_host_bytes()
    if room is not None and nbytes > room:
        raise CkconfError(
            f"{need.key}: cpu needs {_size(nbytes)} of host memory{need.purpose}, and {_size(room)} is "
            f"available. {need.way_out}. If more is available, set {_OVERRIDE} to it."
        )


def require_disk(directory: Path, nbytes: int) -> None:
    if nbytes > (room := shutil.disk_usage(directory).free):
        raise CkconfError(
            f"offload_weights: disk needs {_size(nbytes)} in {directory}, and {_size(room)} is free. Set the "
            "offload directory, or TMPDIR, to a directory with room, or offload fewer modules."
        )


def available_host_bytes() -> int | None:
    """The lesser of what the machine and the container have left. None where the system does not say."""
    if stated := os.environ.get(_OVERRIDE):
        try:
            return int(float(stated) * 2**30)
        except (ValueError, OverflowError):
            raise CkconfError(f"{_OVERRIDE}={stated} is not a number of GiB, such as 96.") from None
    found = []
    with suppress(OSError, ValueError, KeyError):
        found.append(_table(_MEMINFO)["MemAvailable:"] * 1024)
    for folder, limit, used, cache in (
        (_CGROUP, "memory.max", "memory.current", "file"),
        (_CGROUP / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
    ):
        with suppress(OSError, ValueError, KeyError):  # no limit reads "max"
            unused = int((folder / limit).read_text()) - int((folder / used).read_text())
            found.append(unused + _table(folder / "memory.stat")[cache])
    return min(found, default=None)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}


def _size(nbytes: int) -> str:
    return f"{nbytes / 2**30:.2f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:.2f} MiB"
