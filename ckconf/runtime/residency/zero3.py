"""DeepSpeed's ZeRO-3, whose hooks on every submodule gather its weights and give them empty `data` after.

Each such hook communicates, and moves DeepSpeed along the order of modules that it prefetches by. Here the
hooks inside a region stand aside, and what they would call is called once for each part, around the call.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ckconf._torch.autograd import node_number
from ckconf._torch.modules import forward_hook_tables
from ckconf.runtime.residency.entrance import new_entrance, note_result
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.tensors import is_strided, tensors_in
from ckconf.runtime.undo import Undo

_HOOKS = "deepspeed.runtime.zero.parameter_offload"
_HOOK_MODULES = (_HOOKS, "deepspeed.utils.nvtx")  # the second's decorator hides a function's own module


class Zero3(Residency):
    swaps = True

    def moves(self, module: nn.Module) -> bool:
        return "ds_id" in vars(module) or (
            # Inside a leaf module, which DeepSpeed gathers whole, only the weights are marked.
            _HOOKS in sys.modules and hasattr(next(module.parameters(), None), "ds_id")
        )

    def bring(self, module: nn.Module, undo: Undo) -> None:
        for part in _parts_of(module.modules()):
            if not part.is_in_use:
                part.gather(undo)

    def run_whole(self, module: nn.Module, arguments: list[Any], run: Callable[[], Any]) -> Any:
        inputs = list(tensors_in(arguments))
        inner = list(module.modules())[1:]
        parts = _parts_of(inner)
        with Undo() as undo, new_entrance() if parts else nullcontext() as entrance:
            for part in parts:
                if not part.is_in_use:  # by backward, where a checkpoint around the region repeats its call
                    part.gather(undo)
            for each in inner:
                _set_hooks_aside(each, undo)
            output = run()
        if entrance is not None:
            entrance.gather = _gather_for_backward(module, parts, inputs, output)
        return output


def restore_linear(undo: Undo) -> None:
    """ZeRO-3 makes `linear` a custom Function in the whole process, and tiles cannot follow that."""
    functional = torch.nn.functional
    if getattr(functional.linear, "__module__", None) == "deepspeed.runtime.zero.linear":
        undo.callback(setattr, functional, "linear", functional.linear)
        partitioning = sys.modules["deepspeed.runtime.zero.partition_parameters"]
        functional.linear = partitioning.InsertPostInitMethodToModuleSubClasses.linear_bk


class _Part:
    """A module whose hooks gather some weights, and the `DeepSpeedZeRoOffload` that they call."""

    def __init__(self, module: Any, owner: Any, weights: list[Any]) -> None:
        self.module, self.owner, self._weights = module, owner, weights

    @property
    def is_in_use(self) -> bool:
        return self.module.ds_id in self._weights[0].ds_active_sub_modules

    def gather(self, undo: Undo) -> None:
        undo.callback(self._release)
        self.owner.pre_sub_module_forward_function(self.module)

    def begin_backward(self, region: Any) -> None:
        """The region holds the weights too, since a checkpoint inside it runs hooks that free them."""
        self.owner.pre_sub_module_backward_function(self.module)
        for weight in self._weights:
            weight.ds_active_sub_modules.add(region.ds_id)
        _freed_with(region).update(self._weights)

    def end_backward(self, region: Any) -> None:
        _freed_with(region).difference_update(self._weights)
        for weight in self._weights:
            weight.ds_active_sub_modules.discard(region.ds_id)
        self.owner.post_sub_module_backward_function(self.module)

    def _release(self) -> None:
        running = sys.modules[_HOOKS].FWD_MODULE_STACK
        if running[-1] is self.module:
            running.pop()
            self.owner.post_sub_module_forward_function(self.module)


def _freed_with(module: nn.Module) -> set[Any]:
    """Other modules' weights that DeepSpeed frees after this one's backward. Older versions have none."""
    return vars(module).get("ds_recompute_parameters", set())


def _parts_of(modules: Iterable[Any]) -> list[_Part]:
    """Those that have weights, and whose hooks are not set aside."""
    parts, owner = [], None
    for module in modules:
        if hooks := list(filter(_is_zeros, forward_hook_tables(module)[0].values())):
            owner = owner or next(filter(None, map(_owner_of, hooks)))
            own = module.parameters(recurse=getattr(module, "_z3_leaf", False))
            if weights := [*own, *module._external_params.values()]:
                parts.append(_Part(module, owner, weights))
    return parts


def _is_zeros(hook: Any) -> bool:
    return getattr(hook, "__module__", None) in _HOOK_MODULES


def _owner_of(hook: Any) -> Any:
    function = inspect.unwrap(hook)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return cells["self"].cell_contents if "self" in cells else None


def _set_hooks_aside(module: nn.Module, undo: Undo) -> None:
    """A snapshot notes the hooks that stand in, so DeepSpeed's stay out of the call's replays too."""
    for table, stand_in in zip(forward_hook_tables(module), (_view_inputs, _view_output), strict=True):
        keys = [key for key, hook in table.items() if _is_zeros(hook)]
        for key in keys:
            undo.callback(table.__setitem__, key, table[key])
            table[key] = stand_in if key == keys[-1] else _do_nothing


def _view_inputs(module: nn.Module, args: Any) -> Any:
    """DeepSpeed gives each input and output a node, which sets the order in which gradients are summed."""
    return sys.modules[_HOOKS].apply_to_tensors_only(_view, args)


def _view_output(module: nn.Module, args: Any, output: Any) -> Any:
    return _view_inputs(module, note_result(output))


def _view(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad and is_strided(tensor) else tensor


def _do_nothing(*_: Any) -> None:
    pass


def _gather_for_backward(
    region: nn.Module, parts: list[_Part], inputs: list[Tensor], output: Any
) -> Callable[[], None]:
    """From the first gradient of an output until autograd leaves the call. DeepSpeed frees any left over.

    Returns the function that begins this, for a backward that comes another way.
    """
    held: dict[_Part, None] = {}
    earlier_calls = _calls_awaiting_backward(region)

    def gather(*_: Any) -> None:
        # With the output unused, DeepSpeed would end a backward of the region that it has not begun.
        if not held and _calls_awaiting_backward(region) > earlier_calls:
            parts[0].owner.pre_sub_module_backward_function(region)
        for part in reversed(parts):
            if not part.is_in_use:
                held[part] = None
                part.begin_backward(region)

    def release(_: Any) -> None:
        while held:
            held.popitem()[0].end_backward(region)

    # Autograd takes the latest node first, so it reaches this one as soon as it is done with the call.
    if nodes := [tensor.grad_fn for tensor in inputs if tensor.grad_fn is not None]:
        max(nodes, key=node_number).register_prehook(release)
    for tensor in tensors_in(output):
        if tensor.grad_fn is not None and not any(tensor is each for each in inputs):
            tensor.register_hook(gather)
    return gather


def _calls_awaiting_backward(module: nn.Module) -> int:
    return vars(module).get("applied_pre_backward_ref_cnt", 0)
