"""Which tensors hold a parameter's bytes."""

from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.estimating import inner_tensors
from ckconf._torch.tensors import has_storage
from ckconf.runtime.residency.offloaded.pager import Part
from ckconf.runtime.tensors import is_offloaded, is_wrapper

# Norms and biases are a thousandth of a model, and hand-written kernels often take their addresses.
_LARGEST_VECTOR_THAT_STAYS = 1 << 20
_LARGEST_SCALES_THAT_STAY = 4096  # a code book may serve many weights
_DEEPEST = 2  # objects around a tensor, as in `weight.quant_state.state2.absmax`


def tensors_of(parameter: Tensor) -> list[Tensor]:
    """What moves when the parameter is offloaded: itself or its inner tensors, and its scales."""
    if nn.parameter.is_lazy(parameter):
        return []
    if is_offloaded(parameter) or not is_wrapper(parameter) or not inner_tensors(parameter):
        if not is_offloaded(parameter) and (is_small_vector(parameter) or not is_movable(parameter)):
            return []
        return [parameter, *scales_of(parameter)]
    return [each for each in _leaves(parameter) if is_offloaded(each) or _is_large(each)]


def is_small_vector(tensor: Tensor) -> bool:
    return tensor.ndim < 2 and tensor.numel() * tensor.element_size() <= _LARGEST_VECTOR_THAT_STAYS


def is_hostable(parameter: Tensor) -> bool:
    """Whether `offload_optimizer` acts on the parameter when it is trained. It may still be on `meta`."""
    return (
        not nn.parameter.is_lazy(parameter)
        and (parameter.is_floating_point() or parameter.is_complex())
        and parameter.is_leaf
        and not (parameter.is_inference() or is_small_vector(parameter))
        and (is_offloaded(parameter) or parameter.is_meta or is_movable(parameter))
    )


def scales_of(parameter: Tensor) -> list[Tensor]:
    """The large tensors among the attributes of a subclass of `Parameter`, such as bitsandbytes has."""
    if type(parameter) is nn.Parameter or not issubclass(type(parameter), nn.Parameter):
        return []
    return [each for each in held_by(parameter) if is_offloaded(each) or _is_large(each)]


def held_by(owner: object, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """The tensors in an object's attributes, and in those of the plain objects there."""
    for value in list(vars(owner).values()):
        if isinstance(value, Tensor):
            yield value
        elif depth and _is_plain_object(value):
            yield from held_by(value, depth - 1)


def offloaded_weights(module: nn.Module) -> list[list[Tensor]]:
    """For each offloaded parameter in the module, its offloaded tensors and their aliases."""
    found: dict[Any, dict[int, Tensor]] = {}
    for each in module.modules() if Part.alive else ():  # the search takes a tenth of an estimate
        for tensor in (*_parts_of(each.parameters(recurse=False)), *held_by(each, 1)):
            if is_offloaded(tensor):
                found.setdefault(tensor.part.weight, {})[id(tensor)] = tensor  # type: ignore[attr-defined]
    return [list(tensors.values()) for tensors in found.values()]


def is_movable(tensor: Tensor) -> bool:
    """Whether the tensor is nothing but bytes in a storage, on a device that ckconf can copy from."""
    return (
        (not is_wrapper(tensor) or getattr(type(tensor), "is_shape_tensor", False))
        and tensor.layout is torch.strided
        and tensor.device.type in ("cpu", "cuda")
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
        and has_storage(tensor)
        and tensor.untyped_storage().nbytes() > 0
    )


def _parts_of(parameters: Iterable[Tensor]) -> Iterator[Tensor]:
    for parameter in parameters:
        yield from tensors_of(parameter)


def _leaves(tensor: Tensor) -> Iterator[Tensor]:
    for inner in inner_tensors(tensor).values():
        yield from _leaves(inner) if inner_tensors(inner) else [inner]


def _is_large(tensor: Tensor) -> bool:
    return (
        not tensor.requires_grad
        and is_movable(tensor)
        and tensor.numel() * tensor.element_size() > _LARGEST_SCALES_THAT_STAY
    )


def _is_plain_object(value: Any) -> bool:
    kind = type(value)
    return (
        not issubclass(kind, nn.Module | type | ModuleType)
        and not kind.__module__.startswith("ckconf.")
        and type(getattr(value, "__dict__", None)) is dict
    )
