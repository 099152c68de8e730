"""Weights that accelerate or diffusers keep on the host, and bring to the device for each forward.

Where CPU tensors stand for a GPU's, `to(device)` moves nothing. So the copy's hooks are given moves that the
ledger sees. diffusers' are given them on a GPU too, since its own would pin memory and read files.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ckconf.memory.state import Holdings
from ckconf.memory.tracing.shape_tensor import ShapeTensor, info_of
from ckconf.memory.tracing.tracer import Tracer
from ckconf.runtime.layout import Layout
from ckconf.runtime.residency.hooks import diffusers_groups, onload_device


def accelerate_offloads(module: nn.Module) -> list[Any]:
    """The module's hooks that leave its weights on the meta device between calls."""
    hook = vars(module).get("_hf_hook")
    return [each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", False)]


def follow_offloading(tracer: Tracer, paths: Mapping[nn.Module, str]) -> list[Tensor]:
    """Changes the hooks of a fake model's modules, and returns the tensors that wait on the host."""
    stored = []
    for module, path in paths.items() if tracer.stands_in else ():
        for hook in accelerate_offloads(module):
            stored.append(hook.weights_map)
            hook.weights_map, hook.execution_device = _Fetched(tracer, hook.weights_map, path), tracer.device
    hosted = Holdings(stored).tensors
    for group, module in diffusers_groups(paths).items():
        device = tracer.device if tracer.stands_in else onload_device(group)
        # A quantized wrapper's own device is more than `data` can change, so diffusers moves that itself.
        is_plain = all(
            isinstance(each, ShapeTensor) for inner in group.modules for each in inner.parameters()
        )
        if tracer.stands_in or (is_plain and device.type != "cpu"):
            moves = _Moves(tracer, group, device, paths[module])
            group.onload_, group.offload_ = moves.onload, moves.offload
            group.onload_device = group.offload_device = device
            moves.offload()
            hosted += [tensor for tensor, _ in moves.homes]
    return hosted


def _on_device(tracer: Tracer, tensor: Tensor, device: torch.device, path: str) -> ShapeTensor:
    tensor = tracer.own(tensor)
    layout, nbytes = Layout.of(tensor)._replace(device=device), tensor.untyped_storage().nbytes()
    info = tracer.new_storage(nbytes, layout, "parameters", path, info_of(tensor).recipe)
    return ShapeTensor.owning(layout, nbytes, info)


class _Moves:
    """In place of those of a diffusers group. A weight that is away names the device, but takes no room."""

    def __init__(self, tracer: Tracer, group: Any, device: torch.device, path: str) -> None:
        self._tracer, self._path, self._stream = tracer, path, group.stream
        buffers = [each for inner in group.modules for each in inner.buffers()]
        weights = [each for inner in group.modules for each in inner.parameters()]
        tensors = [*weights, *buffers, *group.parameters, *group.buffers]
        if not (group.cpu_param_dict or getattr(group, "offload_to_disk_path", None)):
            # `Module.to` gives the modules new buffers, and from then on the group loads its old ones too.
            shared = set(map(id, buffers))
            tensors += [_away(each, device) for each in group.buffers if id(each) in shared]
        self.homes = [(each, _away(each, device)) for each in tensors if isinstance(each, ShapeTensor)]

    def onload(self) -> None:
        for tensor, home in self.homes:
            if info_of(tensor) is info_of(home):
                tensor.data = _on_device(self._tracer, home, home.device, self._path)
                if self._stream is not None:  # which has a cache of its own in the allocator
                    info_of(tensor).allocation.stream = self._stream.stream_id

    def offload(self) -> None:
        for tensor, home in self.homes:
            tensor.data = home


def _away(tensor: Tensor, device: torch.device) -> ShapeTensor:
    layout = Layout.of(tensor)._replace(device=device)
    return ShapeTensor.owning(layout, tensor.untyped_storage().nbytes(), info_of(tensor))


class _Fetched(Mapping[str, Tensor]):
    """In place of accelerate's map of offloaded weights: gives each as a new tensor on the device."""

    def __init__(self, tracer: Tracer, stored: Mapping[str, Tensor], path: str) -> None:
        self._tracer, self._stored, self._path = tracer, stored, path

    def __getitem__(self, name: str) -> Tensor:
        return _on_device(self._tracer, self._stored[name], self._tracer.device, self._path)

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)
