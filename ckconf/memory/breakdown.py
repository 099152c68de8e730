"""Sums the bytes at the peak by module, at a level that a person can read."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from torch import nn

from ckconf.memory.tracing.ledger import Allocation
from ckconf.transform import fold_names


def by_module(
    allocations: Iterable[Allocation], paths: Mapping[nn.Module, str], blocks: Mapping[str, nn.Module]
) -> dict[str, int]:
    """A block counts with all that is in it, and layers that are built alike share a line."""
    modules = {path: module for module, path in paths.items()}
    sizes: Counter[str] = Counter()
    for allocation in allocations:
        sizes[allocation.module] += allocation.nbytes
    held: Counter[str] = Counter()
    for path, size in (+sizes).items():
        held[_enclosing(path, blocks)] += size
    alike = defaultdict(list)
    for path in sorted(held, key=_numbers_in_order):
        alike[_build(path, modules.get(path))].append(path)
    folded = Counter(
        {", ".join(fold_names(group)): sum(held[each] for each in group) for group in alike.values()}
    )
    return dict(folded.most_common())


def _enclosing(path: str, blocks: Mapping[str, nn.Module]) -> str:
    parts = path.split(".")
    prefixes = (".".join(parts[:length]) for length in range(1, len(parts)))
    return next((prefix for prefix in prefixes if prefix in blocks), path)


def _numbers_in_order(path: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), path)


def _build(path: str, module: nn.Module | None) -> object:
    """Siblings of one class in one stack are alike, though a few may have an extra weight."""
    return re.sub(r"\d+(?=\D*$)", "#", path), type(module).__name__
