"""Tiny models and training steps that are hazardous for recomputing, one topic to a file.

Each runs deterministically and without error when it has no policy. test_every_rule.py trains each under
every rule of `benchmarks.harness.RULES`, and expects the same results, unless expectations.py says
otherwise. Some cases are harmless on purpose: they catch a runtime that refuses too much.
"""

from importlib import import_module
from pkgutil import iter_modules

from tests.hazards.case import CASES

__all__ = ["CASES"]

for _module in iter_modules(__path__):
    if not _module.name.startswith("test_"):
        import_module(f"{__name__}.{_module.name}")
