"""Sees parameters arrive on a device, and offloads them."""

import gc
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.optim import Optimizer

from ckconf._torch.arriving import (
    Convert,
    conversions_through,
    own_parameters,
    unwatch_parameters,
    watch_parameters,
)
from ckconf._torch.optimizers import is_held_by_autograd
from ckconf._torch.tensors import is_fake, tensors_sharing
from ckconf.runtime.identity import WeakIdSet
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.residency.offloaded import follow_optimizers, offload
from ckconf.runtime.residency.offloaded.finding import tensors_of
from ckconf.runtime.residency.offloaded.owners import other_owner_of
from ckconf.runtime.residency.offloaded.pager import is_any_running
from ckconf.runtime.tensors import is_offloaded
from ckconf.transform.loading.destinations import Destinations
from ckconf.transform.loading.held import Holder, bring_back_trained, follow_ddp
from ckconf.transform.loading.libraries import Libraries

_with_policy: WeakIdSet[nn.Module] = WeakIdSet()
_open: list["Arrivals"] = []


def hand_over(model: nn.Module) -> None:
    """From now on, the model's policy says where its weights are."""
    if _open:
        _with_policy.update(model.modules())


class _Conversion(threading.local):
    model: nn.Module | None = None  # whose `to` is running, until its first weight has arrived
    depth = 0


class Arrivals:
    """A weight leaves as the next one comes. Until then its loader may still hold its memory, or fill it."""

    def __init__(self, destinations: Destinations, directory: Path | None) -> None:
        self._destinations, self._directory = destinations, directory
        self._holders: dict[Kind, Holder] = {}
        self._arrived: dict[tuple[weakref.ref[nn.Module], str], None] = {}
        self._watched: WeakIdSet[nn.Module] = WeakIdSet()
        # Their trained weights stay. torch cannot swap a weight that has a weak reference of its own.
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._conversion = _Conversion()
        self._lock = threading.RLock()  # diffusers loads shards in threads

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as undo:
            self._libraries = Libraries(undo, self._note_model)
            _open.append(self)
            undo.callback(self._close)
            undo.callback(register_module_parameter_registration_hook(self._on_parameter).remove)
            undo.callback(register_module_module_registration_hook(self._on_child).remove)
            undo.enter_context(conversions_through(self._convert))
            undo.enter_context(mock.patch.object(Optimizer, "add_param_group", self._adding_groups()))
            self._libraries.adapt()
            for each in gc.get_objects():  # by type, since `isinstance` would ask lazy proxies for theirs
                if issubclass(type(each), nn.Module):
                    self._watch(each)
            yield
            self._sweep()
            for holder in self._holders.values():
                holder.release_all()

    def _close(self) -> None:
        _open.remove(self)
        if not _open:
            _with_policy.clear()
        for module in self._watched:
            unwatch_parameters(module)

    # The ways in

    def _on_parameter(self, module: nn.Module, name: str, weight: Tensor | None) -> None:
        """Is called before the module has it."""
        if weight is None or is_fake(weight) or torch.compiler.is_compiling():
            return
        self._libraries.adapt()
        if self._is_new(weight, own_parameters(module).get(name)):
            self._sweep()
            self._note(module, name)

    def _on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None and not torch.compiler.is_compiling():
            self._watch(child)

    def _watch(self, module: nn.Module) -> None:
        """For as long as it has weights without data."""
        if _is_hollow(module):
            self._watched.add(module)
            watch_parameters(module, partial(self._on_entry, weakref.ref(module)))

    def _on_entry(self, reference: weakref.ref[nn.Module], name: str, old: Tensor | None) -> None:
        if (module := reference()) is None:
            return
        if (weight := own_parameters(module).get(name)) is not None and self._is_new(weight, old):
            self._sweep()
            self._note(module, name)
        if not _is_hollow(module):
            unwatch_parameters(module)

    def _convert(self, module: nn.Module, convert: Convert, proceed: Callable[[Convert], Any]) -> Any:
        """Around `to` on each module of a model. torch puts a converted weight in place after `convert`."""
        conversion, plain = self._conversion, getattr(convert, "without_ckconf", convert)
        devices = {name: each.device for name, each in own_parameters(module).items() if not is_fake(each)}

        def note_moved() -> None:
            now = own_parameters(module)
            for name in [name for name, was in devices.items() if name in now and now[name].device != was]:
                del devices[name]
                if self._is_new(now[name], None):
                    if (model := conversion.model) is not None:
                        conversion.model = None
                        self._destinations.note_model(model, [now[name].device])
                    self._note(module, name)
            self._sweep()

        def converted(tensor: Tensor) -> Tensor:
            note_moved()
            return plain(tensor)  # type: ignore[no-any-return]

        converted.without_ckconf = plain  # type: ignore[attr-defined]
        has_weights = bool(devices)
        conversion.model = conversion.model if conversion.depth else module
        conversion.depth += 1
        try:
            result = proceed(converted if has_weights else plain)
            if has_weights:
                note_moved()
            return result
        finally:
            conversion.depth -= 1
            conversion.model = conversion.model if conversion.depth else None

    def _note_model(self, model: nn.Module, devices: list[torch.device]) -> bool:
        for module in model.modules():
            self._watch(module)
        return self._destinations.note_model(model, devices)

    def _adding_groups(self) -> Callable[..., None]:
        """An optimizer may put its weights into one flat buffer, as DeepSpeed's does."""
        original = Optimizer.add_param_group

        @wraps(original)
        def add_param_group(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if not self._destinations.may_hold_trained:
                weights = [each for each in optimizer.param_groups[-1]["params"] if not is_fake(each)]
                self._optimizers.add(optimizer)
                bring_back_trained(weights)

        return add_param_group

    # The way out

    def _is_new(self, weight: Tensor, old: Tensor | None) -> bool:
        """Whether it takes room on a device, and not merely that of the parameter before it."""
        if is_fake(weight) or is_offloaded(weight) or not self._destinations.concerns(weight.device):
            return False
        return old is None or old.device != weight.device or any(map(is_offloaded, tensors_of(old)))

    def _note(self, module: nn.Module, name: str) -> None:
        with self._lock:
            self._arrived[weakref.ref(module), name] = None

    def _sweep(self) -> None:
        """Offloads what has arrived. A weight that something else still refers to waits for another turn."""
        if not self._arrived or is_any_running():
            return
        with self._lock:
            groups = (group for each in self._optimizers for group in each.param_groups)
            trained = {id(each) for group in groups for each in group["params"] if each.requires_grad}
            found = {key: each for key in self._arrived if (each := self._movable(*key, trained)) is not None}
            self._arrived = dict.fromkeys(found)
            unique = {id(tensor): tensor for _, tensors in found.values() for tensor in tensors}
            ours = Counter(
                each.untyped_storage() for each in unique.values() if not is_held_by_autograd(each)
            )
            going: dict[Kind, dict[int, list[Tensor]]] = {}
            for key, (module, tensors) in found.items():
                storages = {each.untyped_storage() for each in tensors}
                if all(tensors_sharing(each) <= ours[each] for each in storages):
                    del self._arrived[key]
                    nbytes = sum(each.nbytes for each in tensors)
                    if store := self._destinations.store_for(module, tensors[0].device, nbytes):
                        going.setdefault(store, {})[id(tensors[0])] = tensors
            for store, weights in going.items():
                if whole := _with_all_their_aliases(list(weights.values())):
                    offload(whole, self._holder(store), expected=self._destinations.expected_bytes)

    def _movable(
        self, reference: weakref.ref[nn.Module], name: str, trained: set[int]
    ) -> tuple[nn.Module, list[Tensor]] | None:
        if (module := reference()) is None or module in _with_policy or other_owner_of(module):
            return None
        if isinstance(module, nn.RNNBase):  # it is about to put its weights into one buffer for cuDNN
            return None
        weight = own_parameters(module).get(name)
        if weight is None or id(weight) in trained or hasattr(weight, "device_mesh"):
            return None
        tensors = tensors_of(weight) if self._is_new(weight, None) else []
        return (module, tensors) if tensors and not any(map(is_offloaded, tensors)) else None

    def _holder(self, store: Kind) -> Holder:
        if store not in self._holders:
            follow_ddp()
            follow_optimizers()
            self._holders[store] = Holder(store, self._directory)
            self._holders[store].trained_away = self._destinations.trained_away
        return self._holders[store]


def _is_hollow(module: nn.Module) -> bool:
    return any(each.is_meta for each in own_parameters(module).values())


def _with_all_their_aliases(weights: list[list[Tensor]]) -> list[list[Tensor]]:
    """Leaves out a weight that shares its memory with one that stays, since they would part."""
    counts = Counter(each.untyped_storage() for tensors in weights for each in tensors)
    split = {storage for storage, count in counts.items() if tensors_sharing(storage) > count}
    return [tensors for tensors in weights if split.isdisjoint(each.untyped_storage() for each in tensors)]
