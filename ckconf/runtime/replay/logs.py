"""Logs: plain containers and counts outside the model, which its code adds to and never reads.

A replay's messages and counts of calls come twice, as a logger's lines do, so a hook can show that it ran.
Its tensors, objects and measured numbers are taken out, since a loss or a schedule may follow from those.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from ckconf.runtime.replay.containers import ATOMS, Cell, Part, Store, identical, parts_of, values_in
from ckconf.runtime.undo import Undo

_DICTS, _SEQUENCES = (dict, OrderedDict, defaultdict, Counter), (list, deque, set)
_ENTRIES = (Tensor, np.ndarray, np.generic, tuple, dict)  # of a list that is appended to
_SUMS = (Tensor, np.ndarray)
_DEEPEST, _MOST_ITEMS = 8, 1024


def is_log(value: Any, *, is_summed: bool, depth: int = _DEEPEST) -> bool:
    """An object's `update`, like `+=` on a tensor, changes state. A list's entries do not count."""
    if type(value) not in _DICTS + _SEQUENCES:
        return type(value) in ATOMS
    if is_summed and type(value) is list and value:  # `totals[layer] += loss` replaces an entry
        return False
    inner = list(islice(values_in(value), _MOST_ITEMS if type(value) in _DICTS else 1))
    if type(value) in _SEQUENCES and not is_summed and all(isinstance(each, _ENTRIES) for each in inner):
        return True
    return depth > 0 and all(is_log(each, is_summed=is_summed, depth=depth - 1) for each in inner)


def cells_of(logs: Iterable[Store], depth: int = _DEEPEST) -> Iterator[Cell]:
    """What the logs hold now. Of a list that is only what follows its present end, which is nothing."""
    for owner, part in logs:
        yield owner, part, (items := part.read(owner))
        values = owner if type(owner) is list else values_in(items)
        for each in (
            islice(values, _MOST_ITEMS) if depth and (values is not owner or _holds_containers(owner)) else ()
        ):
            if type(each) in _DICTS + _SEQUENCES:
                part = _tail(len(each)) if type(each) is list else parts_of(type(each))[0]
                yield from cells_of([(each, part)], depth - 1)


def protect_logs(logs: Iterable[Store], undo: Undo, *, wholly: bool) -> list[Cell]:
    """At `undo`, take the tensors out that have been added, or everything if `wholly`. Gives the cells."""
    cells, present = [], list(cells_of(logs))
    undo.callback(_put_back, present, wholly)
    for owner, part, items in present:
        if type(owner) not in _SEQUENCES and any(type(each) in _SUMS for each in values_in(items)):
            spares = [_spare(each) if type(each) in _SUMS else each for each in values_in(items)]
            items = dict(zip(items, spares, strict=True)) if isinstance(items, dict) else spares
            part.write(owner, items)  # `+=` would write to the tensor that was there
        cells.append((owner, part, items))
    return cells


def _spare(value: Any) -> Any:
    return value.detach().clone() if type(value) is Tensor else value.copy()


def _holds_containers(sequence: Any) -> bool:
    return type(next(iter(sequence), None)) in _DICTS + _SEQUENCES


def _tail(start: int) -> Part:
    return Part(lambda log: log[start:], partial(_write_tail, start))


def _write_tail(start: int, log: list[Any], items: list[Any]) -> None:
    log[start:] = items


def _put_back(cells: list[Cell], wholly: bool) -> None:
    """All or none, since a mean may be one log over another."""
    changed = [cell for cell in cells if not identical(cell[1].read(cell[0]), cell[2])]
    if wholly or not all(_is_plain(each) for cell in changed for each in _added_to(*cell)):
        for owner, part, items in changed:
            part.write(owner, items)


def _added_to(owner: Any, part: Part, items: Any) -> list[Any]:
    known = set(map(id, values_in(items)))
    return [each for each in values_in(part.read(owner)) if id(each) not in known]


def _is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether an entry is integers and text alone."""
    if type(value) in (*_DICTS, *_SEQUENCES, tuple):
        return depth > 0 and all(_is_plain(each, depth - 1) for each in values_in(value))
    return type(value) in ATOMS and type(value) is not float
