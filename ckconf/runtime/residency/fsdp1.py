"""Regions inside FSDP1's units, and regions with units inside them, as PEFT's wrapping gives each adapter."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ckconf._torch import flat_sharding
from ckconf._torch.tiling import is_managed_by_fsdp
from ckconf.runtime.identity import WeakIdDict
from ckconf.runtime.residency.entrance import new_entrance, note_result
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.tensors import tensors_in
from ckconf.runtime.undo import Undo

# The units around each module that has been called.
_around: WeakIdDict[nn.Module, list[weakref.ref[Any]]] = WeakIdDict()


class Fsdp1(Residency):
    def moves(self, module: nn.Module) -> bool:
        if not is_managed_by_fsdp(module):
            return False
        if not _around.get(module):  # a call under `summon_full_params` may go past the units
            _around[module] = list(map(weakref.ref, flat_sharding.running_units()))
        return bool(_around[module])

    def bring(self, module: nn.Module, undo: Undo) -> None:
        around = (reference() for reference in _around[module])
        for unit in (*(each for each in around if each is not None), *flat_sharding.units_in(module)):
            flat_sharding.gather_out_of_turn(unit, undo.callback)

    def parts_in(self, module: nn.Module) -> list[nn.Module]:
        return [unit.module for unit in flat_sharding.units_in(module)] if is_managed_by_fsdp(module) else []

    def run_whole(self, module: nn.Module, arguments: list[Any], run: Callable[[], Any]) -> Any:
        # A region around this one has seen to those that have a `forward` of their own.
        modules = (each for each in (module, *arguments) if isinstance(each, nn.Module))
        found = {id(unit): unit for each in modules for unit in flat_sharding.units_in(each)}
        units = [unit for unit in found.values() if "forward" not in vars(unit)]
        if not units:
            return note_result(run())
        outputs: list[Tensor] = []
        with new_entrance() as entrance, Undo() as undo:
            for unit in units:
                undo.callback(vars(unit).pop, "forward", None)
                vars(unit)["forward"] = partial(_call_noted, flat_sharding.bare_forward(unit))
                flat_sharding.begin_forward(unit, tuple(tensors_in(arguments)))
                undo.callback(flat_sharding.end_forward, unit, outputs)
            output = run()
            outputs += tensors_in(output)
        entrance.gather = partial(_begin_backward, units)
        return output


def _call_noted(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return note_result(forward(*args, **kwargs))


def _begin_backward(units: list[Any]) -> None:
    for unit in reversed(units):  # the order of their hooks on the outputs
        flat_sharding.begin_backward(unit)
