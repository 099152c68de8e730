"""Gives back the random numbers that a trial has drawn, and not those of a loader's thread."""

import random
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
from ckconf.memory.tracing.patches import note_callers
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


@contextmanager
def random_state_kept(holdings: Holdings, *, is_traced: bool = False) -> Iterator[None]:
    """Puts back torch's, Python's and NumPy's random state, and that of the held generators.

    While other threads live, a global generator is put back only if this thread alone has used it, or they
    would draw their samples again. An op that `is_traced` draws nothing, so only a seed moves torch's then.
    """
    streams = {
        random: [RandomState(random.getstate, random.setstate)],
        np.random: [RandomState(np.random.get_state, np.random.set_state)],
        torch: torch_streams(tensor.device for tensor in holdings.tensors),
    }
    watched = [each for each in streams if is_traced or each is not torch] * (threading.active_count() > 1)
    users: defaultdict[ModuleType, set[int]] = defaultdict(set)

    def put_back(module: ModuleType, stream: RandomState, state: Any) -> None:
        if module not in watched or users[module] == {threading.get_ident()}:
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
            note_callers(stack, module, _MOVERS[module], users[module])
        stack.callback(note_seed, torch.initial_seed())
        yield
