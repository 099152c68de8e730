"""Reads a `PYTORCH_CUDA_ALLOC_CONF` string."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from ckconf.devices.local import has_expandable_segments
from ckconf.errors import CkconfError
from ckconf.policy.faults import quote, suggest

MIB = 2**20
GRANULE = 512  # the allocator rounds every request up to a multiple of this

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch takes the first that is set
_DOUBLINGS = 16  # `roundup_power2_divisions` has a number for each, from 1 MiB up
_SIZES = {
    "max_split_size_mb": "max_split_size",
    "max_non_split_rounding_mb": "max_oversize",
    "large_segment_size_mb": "large_segment",
}
_NOT_MODELLED = ("backend", "garbage_collection_threshold")
_NO_EFFECT = (
    "graph_capture_record_stream_reuse",
    "release_lock_on_cudamalloc",
    "throw_on_cudamalloc_oom",
)
_KEYS = (
    "expandable_segments",
    "roundup_power2_divisions",
    "per_process_memory_fraction",
    *_SIZES,
    *_NOT_MODELLED,
    *_NO_EFFECT,
)


@dataclass(frozen=True, kw_only=True)
class AllocatorSettings:
    expandable: bool = False
    max_split_size: float = float("inf")
    max_oversize: int = 20 * MIB  # by how much a block that may not be split can exceed a request
    large_segment: int = 20 * MIB
    divisions: tuple[int, ...] = (0,) * _DOUBLINGS
    memory_fraction: float = 1.0
    not_modelled: tuple[str, ...] = field(default=(), compare=False)

    def rounded(self, nbytes: int) -> int:
        """The size that the allocator looks for."""
        doubling = nbytes.bit_length() - 1
        parts = self.divisions[min(max(doubling - 20, 0), _DOUBLINGS - 1)]
        step = (1 << doubling) // parts if parts > 1 and nbytes > GRANULE * parts else GRANULE
        return -(-nbytes // step) * step


def allocator_settings(text: str | None) -> AllocatorSettings:
    """With no text, this process's settings. Those are torch's to judge, so an unknown key is no error."""
    if text is not None and not isinstance(text, str):
        raise CkconfError(f"allocator must be a string such as 'expandable_segments:True', not {text!r}.")
    origin = "allocator" if text is not None else next((v for v in _VARIABLES if v in os.environ), "")
    plain = re.sub(r"\s", "", os.environ.get(origin, "") if text is None else text)
    values: dict[str, Any] = {}
    not_modelled = []
    for entry in re.findall(r"(?:\[[^]]*]|[^,])+", plain):
        key, colon, value = entry.partition(":")
        if not colon:
            raise CkconfError(f"{origin}: {quote(entry)} is not key:value, as in expandable_segments:True.")
        if key.startswith("pinned_") or key in _NO_EFFECT or entry == "backend:native":
            continue
        if key == "expandable_segments" and text is None and not has_expandable_segments():
            continue
        if key not in _KEYS and text is not None:
            raise CkconfError(f"{origin}: {quote(key)} is not a setting. {suggest(key, _KEYS)}")
        if key not in _KEYS or key in _NOT_MODELLED:
            not_modelled.append(entry)
            continue
        try:
            values.update(_read(key, value))
        except ValueError as error:
            raise CkconfError(f"{origin}: {key} must be {error}, not {quote(value)}.") from None
    return AllocatorSettings(**values, not_modelled=tuple(not_modelled))


def _read(key: str, value: str) -> dict[str, Any]:
    """Raises `ValueError` with what the value must be."""
    if key == "expandable_segments":
        if value not in ("True", "False"):
            raise ValueError("True or False, in that spelling")
        return {"expandable": value == "True"}
    if key == "per_process_memory_fraction":
        if not re.fullmatch(r"0?\.\d+|1(\.0*)?", value):
            raise ValueError("a number from 0 to 1")
        return {"memory_fraction": float(value)}
    if key == "roundup_power2_divisions":
        return {"divisions": _divisions(value)}
    least = 11 if key == "large_segment_size_mb" else 20
    if not re.fullmatch(r"[0-9]{1,12}", value) or int(value) < least:
        raise ValueError(f"a whole number from {least} up")
    return {_SIZES[key]: int(value) * MIB}


def _divisions(value: str) -> tuple[int, ...]:
    """From `4`, or from `[256:1,512:2,>:4]`, whose keys are sizes in MiB."""
    pairs = [pair.split(":") for pair in value[1:-1].split(",")] if value[:1] == "[" else [[">", value]]
    numbers = [part for pair in pairs for part in pair if part != ">"]
    if any(len(pair) != 2 for pair in pairs) or not all(
        re.fullmatch(r"[0-9]{1,9}", number) and int(number).bit_count() <= 1 for number in numbers
    ):
        raise ValueError("a power of two, or a list such as [256:1,512:2,>:4]")
    divisions, done = [0] * _DOUBLINGS, 0
    for size, parts in pairs:
        if size == ">":
            divisions[done:] = [int(parts)] * (_DOUBLINGS - done)
        else:
            index = min(max(int(size).bit_length() - 1, 0), _DOUBLINGS - 1)
            start = index if done else 0
            divisions[start : index + 1] = [int(parts)] * (index + 1 - start)
            done = index + 1
    return tuple(divisions)
