"""What a step leaves behind, and how two such outcomes differ."""

import hashlib
import math
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import nn

from ckconf._torch.sharding import reshard
from ckconf.memory.state import Holdings, dense_parts, is_freed
from ckconf.memory.step import Step, device_of, run_step
from ckconf.transform import canonical_names

Kind = Literal["loss", "gradient", "buffer", "parameter", "attribute", "batch", "random state"]
Outcome = dict[tuple[Kind, str], torch.Tensor]

# Sums taken in another order agree in about this share of their significant digits.
_AGREEING_DIGITS = 0.7


@dataclass(frozen=True, kw_only=True)
class Difference:
    """One value that the policy changed. `error` is infinite if it is missing, or of another shape."""

    kind: Kind
    name: str
    error: float  # the largest absolute difference
    scale: float  # the largest magnitude without the policy

    def __str__(self) -> str:
        if self.kind == "random state":
            return f"random state of {self.name}"
        subject = f"{self.kind} {'of ' if self.kind == 'gradient' else ''}{self.name}".rstrip()
        if math.isinf(self.error):
            return f"{subject}: missing, not finite or of another shape in one of the runs"
        return f"{subject}: off by {self.error:.3g}, in values up to {self.scale:.3g}"


def outcome_of(model: nn.Module, step: Step) -> Outcome:
    """Runs forward and backward, and copies the results to the host."""
    outcome: Outcome = {("loss", ""): host_copy(run_step(model, step))}
    reshard(model.modules())  # the gradients are the shards'
    for module, path in canonical_names(model).items():
        for kind, name, value in _own_state(module):
            outcome[kind, f"{path}.{name}" if path else name] = host_copy(value)
    for index, tensor in enumerate(Holdings(step.batch).tensors):
        outcome["batch", f"tensor {index}"] = host_copy(tensor)
        if tensor.is_leaf and tensor.grad is not None:
            outcome["gradient", f"the batch's tensor {index}"] = host_copy(tensor.grad)
    for name, state in _random_states(model, step).items():
        outcome["random state", name] = state
    return outcome


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Flat, and of a sharded tensor this rank's part."""
    tensor = tensor.detach()
    if tensor.is_nested:
        return torch.cat([host_copy(row) for row in tensor.unbind()])
    parts = dense_parts([tensor if tensor.layout == torch.strided else tensor.to_dense()])
    return torch.cat([torch.empty(0, dtype=p.dtype) if is_freed(p) else p.cpu().flatten() for p in parts])


def _own_state(module: nn.Module) -> Iterator[tuple[Kind, str, torch.Tensor]]:
    for name, parameter in module.named_parameters(recurse=False):
        if nn.parameter.is_lazy(parameter):
            continue
        if parameter.grad is not None:
            yield "gradient", name, parameter.grad
        # A forward seldom writes to a parameter, so a digest serves in place of one more copy of the model.
        yield "parameter", name, _digest(host_copy(parameter).view(torch.uint8).numpy().data)
    for name, buffer in module.named_buffers(recurse=False):
        if not nn.parameter.is_lazy(buffer):
            yield "buffer", name, buffer
    for name, value in vars(module).items():
        if isinstance(value, torch.Tensor):
            yield "attribute", name, value
        elif type(value) in (int, float) and abs(value) < 1e300:
            yield "attribute", name, torch.tensor(float(value), dtype=torch.float64)


def _random_states(model: nn.Module, step: Step) -> dict[str, torch.Tensor]:
    states = {
        "torch": torch.get_rng_state(),
        "Python": _digest(pickle.dumps(random.getstate())),
        "NumPy": _digest(pickle.dumps(np.random.get_state())),
    }
    if (device := device_of(model, step.batch)).type != "cpu":
        states[f"torch on {device}"] = torch.get_device_module(device).get_rng_state(device)
    for index, generator in enumerate(Holdings(model, step.batch).generators):
        states[f"the model's generator {index}"] = _as_tensor(generator.get())
    return states


def _as_tensor(state: object) -> torch.Tensor:
    if isinstance(state, torch.Generator):
        return state.get_state()
    return state if isinstance(state, torch.Tensor) else _digest(pickle.dumps(state))


def _digest(data: bytes | memoryview) -> torch.Tensor:
    return torch.tensor(list(hashlib.sha256(data).digest()), dtype=torch.uint8)


def largest_error(expected: torch.Tensor | None, found: torch.Tensor | None) -> float:
    """Zero only if they are equal, with NaN equal to NaN."""
    if expected is None or found is None or (expected.shape, expected.dtype) != (found.shape, found.dtype):
        return math.inf
    if torch.equal(expected.view(torch.uint8), found.view(torch.uint8)):
        return 0.0
    expected, found = _widened(expected), _widened(found)
    same = (expected == found) | (expected.isnan() & found.isnan())
    return float((expected - found).abs().nan_to_num(math.inf, math.inf).masked_fill(same, 0).max())


def magnitude(tensor: torch.Tensor | None) -> float:
    if tensor is None or not tensor.numel():
        return 0.0
    return float(_widened(tensor).abs().nan_to_num(0, 0).max())


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_complex() else tensor.double()


def compare(expected: Outcome, found: Outcome) -> list[Difference]:
    errors = {key: largest_error(expected.get(key), found.get(key)) for key in expected | found}
    return [
        Difference(kind=kind, name=name, error=error, scale=magnitude(expected.get((kind, name))))
        for (kind, name), error in errors.items()
        if error
    ]


class Rounding:
    """How far a value of one outcome may move when sums are taken in another order."""

    def __init__(self, outcome: Outcome, dtypes: Iterable[torch.dtype]) -> None:
        """`dtypes` are those that the step computes in, whatever its results are stored in."""
        self._outcome = outcome
        self._dtypes = tuple(dtypes)
        self._largest_gradient = max(
            (magnitude(value) for (kind, _), value in outcome.items() if kind == "gradient"), default=0.0
        )

    def epsilon(self, value: torch.Tensor | None) -> float:
        if value is None or not (value.is_floating_point() or value.is_complex()):
            return 0.0
        return max(torch.finfo(dtype).eps for dtype in (value.dtype, *self._dtypes))

    def relative(self, value: torch.Tensor | None) -> float:
        return self.epsilon(value) ** _AGREEING_DIGITS

    def allowance(self, difference: Difference) -> float:
        value = self._outcome.get((difference.kind, difference.name))
        # A gradient that is zero on paper, such as a bias's before a norm, is nothing but rounding.
        floor = self._largest_gradient * self.epsilon(value) if difference.kind == "gradient" else 0.0
        return self.relative(value) * difference.scale + floor


def worst_errors(comparisons: Iterable[Sequence[Difference]]) -> Mapping[tuple[Kind, str], Difference]:
    differences = sorted((d for comparison in comparisons for d in comparison), key=lambda d: d.error)
    return {(difference.kind, difference.name): difference for difference in differences}
