"""One call of a wrapped module, and the interface of the modes that carry it out."""

from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

from torch import nn

from ckconf.runtime.region import Region
from ckconf.runtime.residency.interface import Residency
from ckconf.runtime.saved.holding import Keeper

Forward = Callable[..., Any]


class Call(NamedTuple):
    module: nn.Module  # under DataParallel, a replica of the region's
    forward: Forward  # without the wrapper
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    keeper: Keeper  # takes whatever the call holds for backward
    residency: Residency | None  # what moves the module's weights

    def run(self) -> Any:
        return self.forward(*self.args, **self.kwargs)


class Mode:
    """How a region runs its calls. Each region has an instance, which holds what that mode has learnt."""

    rounds: ClassVar[Literal["nothing", "gradients", "values"]] = "nothing"  # by summing otherwise
    repeats_forward: ClassVar[bool] = False  # in a replay, or for each tile
    follows_functions: ClassVar[bool] = False  # with a function mode around the whole call
    acts_without_gradients: ClassVar[bool] = False
    makes_tiles: ClassVar[bool] = False  # so `compile` is for a tile's work, and not for the call
    takes_logits: ClassVar[bool] = False  # else a chunked head's output is made whole for it
    recomputes_when_compiled: ClassVar[bool] = True
    lost_when_compiled: ClassVar[str] = ""  # for the warning

    def __init__(self, region: Region) -> None:
        self.region = region

    def run(self, call: Call) -> Any:
        raise NotImplementedError
