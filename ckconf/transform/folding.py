"""Shortens lists of module paths: `layers.0`, `layers.1` and `layers.2` become `layers.{0-2}`."""

import re
from collections.abc import Iterable
from itertools import groupby, pairwise

_NUMBER = re.compile(r"(0|[1-9][0-9]*)")
ROOT_LABEL = "(the model)"


def fold_names(names: Iterable[str]) -> list[str]:
    """Patterns that stand for exactly these paths, in order of first appearance."""
    # Splitting leaves text at the even positions and numbers at the odd ones.
    paths = [tuple(_NUMBER.split(name or ROOT_LABEL)) for name in names]
    for position in range(max(map(len, paths), default=1) - 2, 0, -2):
        alike: dict[tuple[tuple[str, ...], tuple[str, ...]], list[int]] = {}
        for path in paths:
            numbers = alike.setdefault((path[:position], path[position + 1 :]), [])
            numbers.extend(map(int, path[position : position + 1]))
        paths = [
            (*before, _fold_numbers(numbers), *after) if numbers else before
            for (before, after), numbers in alike.items()
        ]
    return ["".join(path) for path in paths]


def summarize_names(names: Iterable[str], limit: int = 4) -> str:
    """The folded paths as a phrase for a message, cut off after `limit` patterns."""
    folded = fold_names(names)
    return ", ".join(folded[:limit]) + (", ..." if len(folded) > limit else "")


def _fold_numbers(numbers: list[int]) -> str:
    numbers = sorted(set(numbers))
    if len(numbers) == 1:
        return str(numbers[0])
    strides = {after - before for before, after in pairwise(numbers)}
    if len(numbers) > 6 and len(strides) == 1 and strides != {1}:
        return f"{{{numbers[0]},{numbers[1]},...,{numbers[-1]}}}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) + "}"
