"""Weights that accelerate or diffusers keep on the host, and bring to the device for each forward.

Where CPU tensors stand for a GPU's, `to(device)` moves nothing. So the copy's hooks are given moves that the
ledger sees.
"""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ckconf.memory.state import Holdings
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Tracer
from ckconf.runtime.layout import Layout


def accelerate_offloads(module: nn.Module) -> list[Any]:
    """The module's hooks that leave its weights on the meta device between calls."""
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def follow_offloading(tracer: Tracer, paths: Mapping[nn.Module, str]) -> list[Tensor]:
    """Changes the hooks of a fake model's modules, and returns the tensors that wait on the host."""
    stored = []
    for module, path in paths.items():
        for hook in accelerate_offloads(module):
            stored.append(hook.weights_map)
            hook.weights_map, hook.execution_device = _Fetched(tracer, hook.weights_map, path), tracer.device
    hosted = Holdings(stored).tensors
    for group, path in _diffusers_groups(paths).items():
        tensors = [*group.parameters, *group.buffers]
        tensors += [each for inner in group.modules for each in (*inner.parameters(), *inner.buffers())]
        homes = [(t, ShapeTensor.viewing(Layout.of(t), t)) for t in tensors if isinstance(t, ShapeTensor)]
        group.onload_, group.offload_ = partial(_onload, tracer, homes, path), partial(_offload, homes)
        group.onload_device = tracer.device
        hosted += [tensor for tensor, _ in homes]
    return hosted


def _diffusers_groups(paths: Mapping[nn.Module, str]) -> dict[Any, str]:
    registries = ((vars(module).get("_diffusers_hook"), path) for module, path in paths.items())
    hooks = ((hook, path) for each, path in registries for hook in getattr(each, "hooks", {}).values())
    return {hook.group: path for hook, path in hooks if hasattr(getattr(hook, "group", None), "onload_")}


def _on_device(tracer: Tracer, tensor: Tensor, path: str) -> ShapeTensor:
    tensor = tracer.own(tensor)
    layout, nbytes = Layout.of(tensor)._replace(device=tracer.device), tensor.untyped_storage().nbytes()
    info = tracer.new_storage(nbytes, layout, "parameters", path, info_of(tensor).recipe)
    return ShapeTensor.owning(layout, nbytes, info)


def _onload(tracer: Tracer, homes: list[tuple[ShapeTensor, ShapeTensor]], path: str) -> None:
    for tensor, home in homes:
        if info_of(tensor) is info_of(home):
            tensor.data = _on_device(tracer, home, path)


def _offload(homes: list[tuple[ShapeTensor, ShapeTensor]]) -> None:
    for tensor, home in homes:
        tensor.data = home


class _Fetched(Mapping[str, Tensor]):
    """In place of accelerate's map of offloaded weights: gives each as a new tensor on the device."""

    def __init__(self, tracer: Tracer, stored: Mapping[str, Tensor], path: str) -> None:
        self._tracer, self._stored, self._path = tracer, stored, path

    def __getitem__(self, name: str) -> Tensor:
        return _on_device(self._tracer, self._stored[name], self._path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
