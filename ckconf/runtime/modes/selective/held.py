"""How a selective region holds the storages that its recipes read."""

import weakref
from collections.abc import Callable

from torch import Tensor

from ckconf._torch.autograd import graph_is_retained
from ckconf._torch.tensors import version_of
from ckconf.runtime.modes.selective.recipes import RecipeOwner
from ckconf.runtime.region import Region
from ckconf.runtime.replay.guard import Guard, freed, overwritten
from ckconf.runtime.replay.probe import LazyCopy
from ckconf.runtime.saved.values import Value
from ckconf.runtime.tensors import is_shape_only, was_freed


class Unguarded:
    """A held storage that nothing has been known to write to. A CPU's is shared lazily if `is_exposed`."""

    __slots__ = ("_copy", "_name", "_region", "_tensor", "_version")

    def __init__(self, region: Region, tensor: Tensor, name: str | None, *, is_exposed: bool) -> None:
        self._copy = LazyCopy.of(tensor) if is_exposed and type(tensor) is Tensor else None
        self._region = region
        self._tensor = tensor
        self._name = name
        self._version = version_of(tensor)

    def get(self) -> Tensor:
        tensor = self._tensor
        if version_of(tensor) != self._version:
            error = overwritten(self._region, self._name or path_to(tensor))
            if self._copy is not None:
                return self._copy.contents()
            if not is_shape_only(tensor):
                raise error
        self._copy = self._copy if graph_is_retained() else None
        if was_freed(tensor):
            raise freed(self._region, self._name or path_to(tensor))
        return tensor


def path_to(tensor: Tensor) -> str:
    return f"a tensor of shape {list(tensor.shape)} that it reads"


class Guarded:
    __slots__ = ("_guard",)

    def __init__(self, guard: Guard) -> None:
        self._guard = guard

    def get(self) -> Tensor:
        storage = self._guard.contents()
        # Layouts count from the start of the storage.
        return storage.clone() if storage.storage_offset() else storage


class Borrowed:
    """The recipe for an input that another region has dropped and will make again."""

    def __init__(
        self, owner: RecipeOwner, lender: Value, borrower: Value, on_fill: Callable[[Tensor], None] | None
    ) -> None:
        self._on_fill = on_fill
        self.owner = owner
        self.inputs = [lender]
        self._borrower = weakref.ref(borrower)

    def run(self) -> None:
        if (borrower := self._borrower()) is not None:
            tensor = self.inputs[0].get()
            if self._on_fill is not None:
                self._on_fill(tensor)
            borrower.fill(tensor)
