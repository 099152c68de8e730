"""Adapts a library that may not have been imported yet, and is too slow to import for that."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def once_imported(name: str, adapt: Callable[[ModuleType], None]) -> None:
    if (module := sys.modules.get(name)) is not None:
        adapt(module)
    else:
        sys.meta_path.insert(0, _Finder(name, adapt))


class _Finder:
    """It stays on `sys.meta_path`, through which another thread may be going."""

    def __init__(self, name: str, adapt: Callable[[ModuleType], None]) -> None:
        self._name, self._adapt, self._is_asking = name, adapt, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_asking or name in sys.modules:
            return None
        self._is_asking = True
        try:
            spec = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # an archive has one loader for all of its modules
                    self._adapt(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
