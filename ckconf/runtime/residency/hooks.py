"""The hooks by which accelerate and diffusers offload weights. Both stand in a module's `forward`.

Those on a region's submodules run again in a replay, and bring their own weights. They would do so for each
tile too, so there they are called once and then made idle. A snapshot notes them as idle.
"""

import sys
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.modules import modules_in
from ckconf.runtime.identity import WeakIdDict
from ckconf.runtime.residency.interface import Residency, note_use
from ckconf.runtime.undo import Undo

# By a module that accelerate offloads: the parameters that its tiles see, which have no data between calls.
_lasting: WeakIdDict[nn.Module, dict[str, nn.Parameter]] = WeakIdDict()
# By a module: the one that contains it, where the hook that moves its weights may be.
_parents: WeakIdDict[nn.Module, weakref.ref[nn.Module]] = WeakIdDict()
# By a hook that tells diffusers of a module's calls: its callback, until that has been called.
_untold: weakref.WeakKeyDictionary[Any, list[Callable[[], None]]] = weakref.WeakKeyDictionary()


class AccelerateHooks(Residency):
    """`dispatch_model`, `cpu_offload` and `disk_offload` leave a weight on the meta device between uses."""

    swaps = True

    def moves(self, module: nn.Module) -> bool:
        return "accelerate.hooks" in sys.modules and any(map(_accelerates_hook, modules_in(module)))

    def bring(self, module: nn.Module, undo: Undo) -> None:
        """Nothing to do. Where the hook is outside the wrapper, the snapshot holds the weights it loaded."""

    def hold_for_tiles(self, module: nn.Module, undo: Undo) -> None:
        for each in module.modules():
            if (hook := _accelerates_hook(each)) is not None:
                weights = dict(each.named_parameters(recurse=hook.place_submodules))
                if all(weight.is_meta and not weight.requires_grad for weight in weights.values()):
                    _load_and_idle(each, hook, list(weights), undo)


def _accelerates_hook(module: nn.Module) -> Any:
    if (hook := vars(module).get("_hf_hook")) is None:
        return None
    return next(
        (each for each in getattr(hook, "hooks", [hook]) if getattr(each, "offload", 0) is True), None
    )


def _load_and_idle(module: nn.Module, hook: Any, names: list[str], undo: Undo) -> None:
    """The hook makes a new `Parameter` each time, and backward must find those that the snapshot has."""
    emptied: list[Tensor] = []
    undo.callback(_empty, emptied)
    undo.callback(hook.post_forward, module, None)
    hook.pre_forward(module)
    undo.callback(setattr, hook, "offload", True)
    hook.offload = False
    for name in names:
        loaded = module.get_parameter(name)
        lasting = _lasting.setdefault(module, {}).get(name)
        if lasting is None or (lasting.dtype, lasting.device) != (loaded.dtype, loaded.device):
            lasting = _lasting[module][name] = loaded
        if name not in hook.tied_params_names:  # or another module may be using it
            emptied.append(lasting)
        lasting.data = loaded.data
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, lasting)


def _empty(weights: list[Tensor]) -> None:
    for weight in weights:
        weight.data = weight.data.new_empty(0)


class DiffusersHooks(Residency):
    """Group offloading gives each weight of a group its `data` on the device, and then on the host."""

    swaps = True

    def moves(self, module: nn.Module) -> bool:
        if "diffusers.hooks.group_offloading" not in sys.modules:
            return False
        if _diffusers_hook(module) is not None:  # a copy of a model has had no `install`
            note_parents(module)
        return bool(_hooks_around(module)) or any(map(_diffusers_hook, modules_in(module)))

    def bring(self, module: nn.Module, undo: Undo) -> None:
        if next(module.parameters(), None) is None:
            return
        # A forward that has started this backward still needs the group that it has loaded.
        around = [hook for hook in _hooks_around(module) if _may_be_away(hook.group)]
        for hook in filter(_is_active, (*around, _diffusers_hook(module))):
            _load(hook.group, undo)
        # A hook loads its group and prefetches the next, and a replay may stop before either is sent back.
        for hook in filter(_is_active, map(_diffusers_hook, module.modules())):
            for group in filter(None, (hook.group, hook.next_group)):
                undo.callback(group.offload_)

    def hold_for_tiles(self, module: nn.Module, undo: Undo) -> None:
        inside = list(module.modules())
        is_outside = isinstance(vars(module).get("forward"), partial)  # its own hook, around the wrapper
        for each in inside:
            _track_once(each)
        for hook in filter(_is_active, map(_diffusers_hook, inside[is_outside:])):
            if set(inside).issuperset((group := hook.group).modules):
                _load(group, undo)
                undo.callback(setattr, hook, "group", group)
                hook.group = _IdleGroup(group)
        for weight in module.parameters():  # a head reads them after its hook has let them go
            note_use(weight)


class _IdleGroup:
    """A hook moves a group only for its leader. With this one it still sends the arguments to the device."""

    modules, onload_leader, offload_leader = (), False, False

    def __init__(self, group: Any) -> None:
        self.onload_device, self.non_blocking = group.onload_device, group.non_blocking


def _diffusers_hook(module: nn.Module, name: str = "group_offloading") -> Any:
    registry = vars(module).get("_diffusers_hook")
    return None if registry is None else registry.get_hook(name)


def cast_back_later(module: nn.Module, undo: Undo) -> None:
    """diffusers' layerwise casting widens a layer's weights for its forward, in which a replay may stop."""
    if "diffusers.hooks.layerwise_casting" in sys.modules:
        for each in modules_in(module):
            if (hook := _diffusers_hook(each, "layerwise_casting")) is not None:
                undo.callback(hook.post_forward, each, None)


def note_parents(model: nn.Module) -> None:
    """Lets a region find the hooks on the modules around it, whenever those are put on."""
    for parent in model.modules():
        _parents.update(dict.fromkeys(parent.children(), weakref.ref(parent)))


def _hooks_around(module: nn.Module) -> list[Any]:
    """Those on the modules that contain this one, whose groups have its weights."""
    line = [module]
    while line[-1] in _parents and (parent := _parents[line[-1]]()) is not None:
        if id(parent) in map(id, line):
            break
        line.append(parent)
    hooks = filter(_is_active, map(_diffusers_hook, line[1:]))
    return [hook for hook in hooks if any(id(each) in map(id, line) for each in hook.group.modules)]


def diffusers_groups(modules: Iterable[nn.Module]) -> dict[Any, nn.Module]:
    """The groups of weights that diffusers moves for these modules, each with a module that has its hook."""
    return {hook.group: module for module in modules if _is_active(hook := _diffusers_hook(module))}


def learns_prefetching(modules: Iterable[nn.Module]) -> bool:
    """Whether diffusers has yet to see a forward, after which it loads each group during the one before."""
    return any(_diffusers_hook(module, "lazy_prefetch_group_offloading") is not None for module in modules)


def onload_device(group: Any) -> torch.device:
    """Where diffusers brings the group's weights. The CPU, if that is a GPU and there is none."""
    if (device := torch.device(group.onload_device)).type != "cuda":
        return device
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _track_once(module: nn.Module) -> None:
    """diffusers prefetches by the order of the first forward's calls, to which traces and tiles would add."""
    if (tracker := _diffusers_hook(module, "layer_execution_tracker")) is not None and tracker not in _untold:
        _untold[tracker] = [tracker.execution_order_update_callback]
        tracker.execution_order_update_callback = partial(_tell_once, weakref.ref(tracker))


def _tell_once(tracker: Callable[[], Any]) -> None:
    while callbacks := _untold[tracker()]:
        callbacks.pop()()


def _is_active(hook: Any) -> bool:
    return hook is not None and not isinstance(hook.group, _IdleGroup)


def _may_be_away(group: Any) -> bool:
    away = torch.device(group.offload_device)
    return any(weight.device == away for module in group.modules for weight in module.parameters())


def _load(group: Any, undo: Undo) -> None:
    undo.callback(group.offload_)
    group.onload_()
    if group.stream is not None:
        group.stream.synchronize()
