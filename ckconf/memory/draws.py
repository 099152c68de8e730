"""Gives back the random numbers that a trial has drawn, and not those of a loader's thread."""

import random
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch

from ckconf.devices import RandomState
from ckconf.memory.state import Holdings
from ckconf.memory.tracing.patches import follow_helpers, note_callers
from ckconf.runtime.replay.randomness import torch_streams


def _methods(module: ModuleType, generator: type) -> list[str]:
    """The module's functions that move its global generator."""
    names = (name for name in module.__all__ if not name.endswith("state"))
    return [name for name in names if isinstance(getattr(getattr(module, name), "__self__", None), generator)]


_MOVERS = {
    random: _methods(random, random.Random),
    np.random: [*_methods(np.random, np.random.RandomState), "seed", "sample", "ranf"],
    torch: ["manual_seed", "seed"],
}


def _imported_by_name(module: ModuleType) -> Iterator[tuple[ModuleType, list[str]]]:
    """The other modules that have some of its movers, with their names for them."""
    movers = {id(getattr(module, name)) for name in _MOVERS[module]}
    for other in list(sys.modules.values()):
        is_plain = type(other) is ModuleType and other is not module  # to look at a lazy one would load it
        if is_plain and not movers.isdisjoint(map(id, vars(other).values())):
            yield other, [name for name, value in list(vars(other).items()) if id(value) in movers]


@contextmanager
def random_state_kept(holdings: Holdings, *, is_traced: bool = False) -> Iterator[None]:
    """Puts back torch's, Python's and NumPy's random state, and that of the held generators.

    A global generator that another thread is seen to use is left as it is, or that would draw its samples
    again. An op that `is_traced` draws nothing, so torch's is then put back only after this thread's seed,
    or its work in a pool.
    """
    streams = {
        random: [RandomState(random.getstate, random.setstate)],
        np.random: [RandomState(np.random.get_state, np.random.set_state)],
        torch: torch_streams(tensor.device for tensor in holdings.tensors),
    }
    watched = [each for each in streams if is_traced or each is not torch] * (threading.active_count() > 1)
    users: defaultdict[ModuleType, set[int]] = defaultdict(set)

    helpers: list[Any] = []

    def put_back(module: ModuleType, stream: RandomState, state: Any) -> None:
        is_others = module is torch and not (users[module] or helpers)  # their ops are not seen
        if module not in watched or (users[module] <= {threading.get_ident()} and not is_others):
            stream.set(state)

    def note_seed(before: int) -> None:
        if torch.initial_seed() != before and not users[torch]:  # by a function that was imported by name
            users[torch].add(threading.get_ident())

    with ExitStack() as stack:
        for generator in holdings.generators:
            stack.callback(generator.set, generator.get())
        for module, its_streams in streams.items():
            for stream in its_streams:
                stack.callback(put_back, module, stream, stream.get())
        for module in watched:
            importers = () if module is torch else _imported_by_name(module)
            for owner, names in [(module, _MOVERS[module]), *importers]:
                note_callers(stack, owner, names, users[module])
        stack.callback(note_seed, torch.initial_seed())
        helpers = follow_helpers(stack)
        yield
