"""A record of all that training leaves behind."""

import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Step = Callable[[nn.Module], Any]  # runs forward and backward, and returns whatever else is to be compared


@dataclass(frozen=True)
class Seen:
    """A tensor as it was. `strides` leaves out the axes of one element, whose strides mean nothing."""

    values: Tensor
    strides: tuple[int, ...]


def seed(value: int = 1234) -> None:
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def strides_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return ()
    return tuple(stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)


def copied(value: Any) -> Any:
    """`value` as dicts and lists of `Seen` tensors and strings, which nothing can change afterwards."""
    if isinstance(value, Seen | str):
        return value
    if isinstance(value, Tensor):
        detached = value.detach()
        if type(detached) is Tensor:
            return Seen(detached.clone(), strides_of(value))
        # A clone of a chunked head's output could be computed later, from other weights.
        plain = torch.empty(value.shape, dtype=value.dtype, device=value.device)
        return Seen(plain.copy_(detached), strides_of(value))
    if isinstance(value, np.ndarray):
        return copied(torch.from_numpy(value.astype(np.float64)))
    if isinstance(value, Mapping):
        return {key: copied(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [copied(item) for item in value]
    return repr(value)


def random_states() -> dict[str, int]:
    _, words, *place = np.random.get_state()
    return {
        "torch": hash(torch.get_rng_state().numpy().tobytes()),
        "python": hash(random.getstate()[1]),
        "numpy": hash((words.tobytes(), *place)),
    }


def observe_step(model: nn.Module, step: Step) -> dict[str, Any]:
    """Run one step, and copy what it returns and leaves behind. A gradient of None is not one of zeros."""
    results = step(model)
    parameters = dict(model.named_parameters())
    return copied(
        {
            "results": results,
            "gradients": {name: parameter.grad for name, parameter in parameters.items()},
            "parameters": parameters,
            "buffers": dict(model.named_buffers()),
            "random": random_states(),
        }
    )


def observing(model: nn.Module, step: Step, steps: int = 4) -> Iterator[dict[str, Any]]:
    """Each step's record, as soon as the step is over. Four steps reach past the warm-up."""
    return (observe_step(model, step) for _ in range(steps))


def observe(model: nn.Module, step: Step, steps: int = 4) -> list[dict[str, Any]]:
    return list(observing(model, step, steps))
