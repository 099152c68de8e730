"""A region's parameters. There are many and forward seldom touches them, so they are watched in bulk."""

import re
import threading
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckconf._torch.autograd import any_has_gradient_hooks, gradient_hooks_of
from ckconf._torch.compiler import never_traced
from ckconf._torch.ops import tree_leaves
from ckconf._torch.tensors import set_version, version_of, versions_of
from ckconf.runtime.region import Region
from ckconf.runtime.replay.guard import Guard, TensorPath, describe, freed, overwritten
from ckconf.runtime.tensors import is_offloaded, is_strided, memory_of, was_freed
from ckconf.runtime.undo import Undo

_is_trainable = attrgetter("requires_grad")
_READS_NO_VALUES = re.compile(
    r"__(get|set|len|hash)__|detach|requires_grad_|size|dim|numel|stride|element_size|is_.*|(untyped_)?storage.*"
)


class Weights:
    """Parameters as a call begins: `unguarded` ones, which have no `Guard`, and then the rest."""

    def __init__(
        self, region: Region, unguarded: list[tuple[Tensor, TensorPath]], guards: list[Guard]
    ) -> None:
        leaves = [(guard.itself, guard.path) for guard in guards if guard.itself is not None]
        guarded = [leaf for leaf in leaves if leaf[0].requires_grad or type(leaf[0]) is not Tensor]
        self._region = region
        self._unguarded = unguarded
        self._guarded = guarded
        self.tensors = [tensor for tensor, _ in unguarded + guarded]
        self._versions = versions_of(self.tensors[: len(unguarded)])
        self._trainable = list(map(_is_trainable, self.tensors))
        self._gradients = [(tensor, path, _gradient_stamp(tensor)) for tensor, path in guarded]
        self._began_backward = False
        self._extras = [_extras_stamp(tensor) for tensor, _ in guarded]

    def watch_gradients(self) -> None:
        """Call if the first run starts a backward, so that `finish` looks at every gradient."""
        if not self._began_backward:
            self._began_backward = True
            self._gradients += [(tensor, path, _gradient_stamp(tensor)) for tensor, path in self._unguarded]

    def finish(self) -> None:
        """Look at what the first run did to the guarded ones."""
        for tensor, path, gradient in self._gradients:
            # Another thread's backward changes gradients too.
            if _gradient_stamp(tensor) != gradient and (
                self._began_backward or self._region.habits.takes_gradients or threading.active_count() == 1
            ):
                raise self._region.refusal(
                    f"its forward changes the gradient of {describe(path)}, as a call of `backward` does, "
                    "and would do so twice",
                    "Use `mode: selective`, which does not call forward again",
                )
        for (tensor, _), extras in zip(self._guarded, self._extras, strict=True):
            if _extras_stamp(tensor) != extras:
                self._region.habits.touches_parameters = True

    def restore(self, undo: Undo) -> list[tuple[Tensor, TensorPath]]:
        """Returns the unguarded ones that have changed."""
        unguarded = self.tensors[: len(self._unguarded)]
        is_as_it_was = versions_of(unguarded) == self._versions and not any(map(was_freed, unguarded))
        changed = [] if is_as_it_was else self._changed()
        # A GAN's critic is frozen for one forward, and thawed before that forward's backward.
        # And a replay may stop before forward thaws what it has frozen itself.
        undo.callback(_set_trainable, self.tensors, list(map(_is_trainable, self.tensors)))
        _set_trainable(self.tensors, self._trainable)
        for tensor, path in self._guarded if self._region.habits.rebound else ():
            if path in self._region.habits.rebound:
                undo.callback(set_version, tensor, version_of(tensor))
        if any_has_gradient_hooks(self.tensors):
            undo.callback(remove_new_hooks, self.tensors, hook_keys(self.tensors))
        return changed

    def set_gradients_aside(self, undo: Undo) -> None:
        """A replay gets copies. It may find gradients to clear or change where the first run found none."""
        for tensor in self.tensors:
            if tensor.is_leaf and (is_strided(tensor) or is_offloaded(tensor)):
                undo.callback(setattr, tensor, "grad", gradient := tensor.grad)
                tensor.grad = None if gradient is None else gradient.detach().clone()

    def _changed(self) -> list[tuple[Tensor, TensorPath]]:
        changed = []
        for (tensor, path), version in zip(self._unguarded, self._versions, strict=True):
            if version_of(tensor) != version:
                changed.append((tensor, path))
            elif was_freed(tensor):
                raise freed(self._region, path)
        return changed


class RefusingReads(TorchFunctionMode):
    """Refuses a replay that uses a changed tensor. A call may reach many that it never uses."""

    def __init__(self, region: Region, changed: list[tuple[Tensor, TensorPath]]) -> None:
        super().__init__()
        self._region, self._paths = region, {_key_of(tensor): path for tensor, path in changed}
        self._views: list[Tensor] = []

    @never_traced
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        reads = not _READS_NO_VALUES.fullmatch(getattr(function, "__name__", ""))
        for each in tree_leaves((args, kwargs)):
            if isinstance(each, Tensor) and (path := self._paths.get(_key_of(each))) is not None:
                if reads:
                    self._region.habits.touches_parameters = True
                    raise overwritten(self._region, path)
                if isinstance(result, Tensor):  # a wrapper's view has no storage to be known by
                    self._views.append(result)
                    self._paths.setdefault(_key_of(result), path)
        return result


def _set_trainable(tensors: list[Tensor], flags: list[bool]) -> None:
    if list(map(_is_trainable, tensors)) != flags:
        for tensor, flag in zip(tensors, flags, strict=True):
            if tensor.requires_grad != flag and tensor.is_leaf:
                tensor.requires_grad_(flag)


def _key_of(tensor: Tensor) -> object:
    return id(tensor) if (memory := memory_of(tensor)) is None else memory


def _gradient_stamp(tensor: Tensor) -> tuple[int, int] | None:
    gradient = tensor.grad if tensor.is_leaf else None
    return None if gradient is None else (id(gradient), version_of(gradient))


def _extras_stamp(tensor: Tensor) -> tuple[int, ...]:
    """Of what code hangs on a parameter: hooks and attributes."""
    return *map(len, gradient_hooks_of(tensor)), *map(id, vars(tensor).values())


def hook_keys(tensors: list[Tensor]) -> set[Any]:
    return {key for tensor in tensors for hooks in gradient_hooks_of(tensor) for key in hooks}


def remove_new_hooks(tensors: list[Tensor], known: set[Any]) -> None:
    for tensor in tensors:
        for hooks in gradient_hooks_of(tensor):
            for key in hooks.keys() - known:
                del hooks[key]
