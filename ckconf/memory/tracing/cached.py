"""Keeps a trace's shape tensors out of the caches of `functools.lru_cache`."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, wraps
from types import ModuleType
from typing import Any

from torch import nn

from ckconf.memory.state import Holdings, dense_parts
from ckconf.memory.tracing.shape_tensor import ShapeTensor
from ckconf.runtime.replay.scope import CACHED_FUNCTION


def with_own_cache(cached: Any, function: Callable[..., Any]) -> Any:
    """A copy of `cached` that calls `function`. What the original has, maybe a model, is not made again."""
    tables = (each for each in gc.get_referents(cached) if type(each) is dict and each is not vars(cached))
    # A key is the lone argument, or all of them with a marker before the keywords.
    keys = (key if type(key) is tuple else (key,) for table in tables for key in table)
    known = {tuple(each for each in key if type(each) is not object) for key in keys}
    settings = cached.cache_parameters()

    @lru_cache(**settings)
    @wraps(function)
    def copy(*args: Any, **kwargs: Any) -> Any:
        types = map(type, (*args, *kwargs.values())) if settings["typed"] else ()
        key = (*args, *(each for item in kwargs.items() for each in item), *types)
        return (cached if known and key in known else function)(*args, **kwargs)

    return copy


@contextmanager
def shared_caches_cleaned(modules: Iterable[nn.Module]) -> Iterator[None]:
    """For those that no copy stands in for, as a library's: one that has taken a shape tensor is emptied."""
    classes = {cls for kind in set(map(type, modules)) for cls in kind.__mro__}
    packages = {str(cls.__module__).partition(".")[0] for cls in classes} - {
        "torch",
        *sys.stdlib_module_names,
    }
    files = [each for name, each in list(sys.modules.items()) if name.partition(".")[0] in packages]
    owners = [*classes, *(each for each in files if isinstance(each, ModuleType))]
    values = (value for owner in owners for value in list(vars(owner).values()))
    functions = (each.__func__ if type(each) in (staticmethod, classmethod) else each for each in values)
    before = {each: each.cache_info().misses for each in functions if type(each) is CACHED_FUNCTION}
    try:
        yield
    finally:
        for cached, misses in before.items():
            if cached.cache_info().misses != misses:
                held = Holdings([each for each in gc.get_referents(cached) if each is not vars(cached)])
                if any(isinstance(each, ShapeTensor) for each in dense_parts(held.tensors)):
                    cached.cache_clear()
