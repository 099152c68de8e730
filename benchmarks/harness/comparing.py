"""Compares the records of a run under a policy with those of the unwrapped model."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

import ckconf
from benchmarks.harness.observing import Seen, copied


@dataclass(frozen=True)
class Verdict:
    """How a run ended. It is `invalid` if it fails without a policy, and steps count from 1."""

    kind: Literal["exact", "refused", "wrong", "crashed", "invalid"]
    step: int = 0
    detail: str = ""
    error: Exception | None = None

    @property
    def is_fault(self) -> bool:
        return self.kind in ("wrong", "crashed")

    def __str__(self) -> str:
        return f"{self.kind} at step {self.step}: {self.detail}" if self.step else self.kind


def differences(expected: Any, found: Any, rounding: float = 0.0) -> list[str]:
    """Where and how the two differ. `rounding` is both the absolute and the relative error allowed."""
    return list(_differences(copied(expected), copied(found), rounding, ""))


def assert_same(found: Any, expected: Any, rounding: float = 0.0) -> None:
    if faults := differences(expected, found, rounding):
        raise AssertionError("\n".join(faults))


def judge(expected: Iterable[Any], found: Iterator[Any], rounding: float = 0.0) -> Verdict:
    """Draw the steps of `found` one by one. A wrong step stays wrong, whatever a later one would raise."""
    with warnings.catch_warnings(action="ignore", category=ckconf.CkconfWarning):
        for step, truth in enumerate(expected, 1):
            try:
                record = next(found)
            except ckconf.RecomputeError as refusal:
                return Verdict("refused", step, str(refusal), refusal)
            except Exception as error:
                return Verdict("crashed", step, repr(error), error)
            if faults := differences(truth, record, rounding):
                return Verdict("wrong", step, "; ".join(faults[:3]))
    return Verdict("exact")


def _differences(expected: Any, found: Any, rounding: float, path: str) -> Iterator[str]:
    if isinstance(expected, dict) and isinstance(found, dict) and expected.keys() == found.keys():
        for key in expected:
            yield from _differences(expected[key], found[key], rounding, f"{path}/{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        for place, pair in enumerate(zip(expected, found, strict=True)):
            yield from _differences(*pair, rounding, f"{path}/{place}")
    elif isinstance(expected, Seen) and isinstance(found, Seen):
        if fault := _tensor_fault(expected, found, rounding):
            yield f"{path} {fault}"
    elif not (isinstance(expected, str) and expected == found):
        yield f"{path} is {_outline(found)}, not {_outline(expected)}"


def _tensor_fault(expected: Seen, found: Seen, rounding: float) -> str | None:
    truth, values = expected.values, found.values
    if (truth.shape, truth.dtype, truth.device) != (values.shape, values.dtype, values.device):
        return f"is {_outline(found)}, not {_outline(expected)}"
    if expected.strides != found.strides:
        return f"has strides {found.strides}, not {expected.strides}"
    if torch.equal(truth, values):
        return None
    if rounding and truth.is_floating_point() and torch.allclose(values, truth, rounding, rounding):
        return None
    error = (values.double() - truth.double()).abs().max()
    return f"is off by {error:.2g} in values of up to {truth.double().abs().max():.2g}"


def _outline(value: Any) -> str:
    if isinstance(value, Seen):
        return f"{value.values.dtype}{list(value.values.shape)} on {value.values.device}"
    if isinstance(value, dict):
        return f"a dict of {list(value)}"
    return f"a list of {len(value)}" if isinstance(value, list) else value[:60]
