"""Triton kernels in a trace, and the code around them, which takes other paths on a CPU than on a GPU."""

import sys
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ckconf.cards import Card
from ckconf.devices.triton import Launch
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of

_NOT_RUN = "a Triton kernel only works on the tensors that it is given, and its FLOPs are few"
_TUNED = "an autotuned Triton kernel may meet a new key at any launch, and takes 256 MiB to time its configs"


def skip(launch: Launch) -> bool:
    """A Triton kernel goes past the dispatcher, but its tensors come from torch."""
    tensors = [each for each in launch.tensors if isinstance(each, ShapeTensor)]
    for info in map(info_of, tensors):
        info.tracer.assume(_NOT_RUN)
        if info.recipe is not None and info.recipe.is_blank:  # the kernel may well have written to it
            info.recipe = None
    if not tensors:
        return False
    tracer = info_of(tensors[0]).tracer
    tracer.launch(launch.tensors)
    if tracer.target.kind == "cuda" and (sizes := launch.tuning_sizes):
        tracer.assume(_TUNED)
        tracer.borrow(sizes, tensors[0])
    return True


class _Gpu(str):
    """Reads as a GPU's device. To torch's functions it is "cpu", where the shape tensors really are."""

    type = "cuda"
    index = -1  # type: ignore[assignment]  # selecting this one does nothing

    def __eq__(self, other: object) -> bool:
        return str(other) == "cpu"

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


_GPU = _Gpu("cpu")


def as_on(card: Card) -> Iterator[tuple[Any, str, Any]]:
    """The attributes to patch, to tell a file that imports Triton that shape tensors are on the card."""
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        total_memory=card.memory,
        warp_size=32,
    )
    select = torch.cuda.device.__init__

    def for_kernels(attribute: Any, answer: object) -> property:
        return property(lambda tensor: answer if _caller_has_kernels() else attribute.__get__(tensor))

    def of_the_card(usual: Callable[..., Any], answer: object) -> Callable[..., Any]:
        return lambda device=None: answer if _is_shown(device) else usual(device)

    def selecting(self: Any, device: Any) -> None:
        select(self, _GPU.index if device is _GPU else device)

    attributes = {"device": _GPU, "is_cuda": True, "is_cpu": False}
    answers = {"get_device_properties": properties, "get_device_capability": card.capability}
    for name, answer in attributes.items():
        yield ShapeTensor, name, for_kernels(getattr(Tensor, name), answer)
    for name, answer in answers.items():
        yield torch.cuda, name, of_the_card(getattr(torch.cuda, name), answer)
    yield torch.cuda.device, "__init__", selecting


def _is_shown(device: Any) -> bool:
    return device is _GPU or device == _GPU.index


def _caller_has_kernels() -> bool:
    names = sys._getframe(2).f_globals
    return type(names.get("triton")) is ModuleType and not names["__name__"].startswith("torch.")
