"""`drop_output` and `group`: a region offers its outputs, and whoever would hold one drops it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckconf._torch.tensors import version_of
from ckconf.runtime.ranks import has_other_ranks
from ckconf.runtime.region import Region
from ckconf.runtime.replay.fingerprint import Fingerprint, differing, fingerprint
from ckconf.runtime.replay.sample import Sample, sample
from ckconf.runtime.residency import residency_of
from ckconf.runtime.saved.values import Original, Value, View
from ckconf.runtime.spec import GroupPlace
from ckconf.runtime.tensors import ByStorage, is_strided, tensors_in, whole_storage


@dataclass(frozen=True, slots=True)
class _Offer:
    region: Region
    value: Value
    version: int
    contents: Fingerprint | None  # taken in a checked call
    sample: Sample  # of a CPU's tensor, in any other

    def was_written(self, tensor: Tensor) -> bool:
        if self.contents is not None:
            return bool(differing([(self.contents, fingerprint(whole_storage(tensor)))]))
        return self.sample is not None and self.sample != sample(whole_storage(tensor))

    def is_open_to(self, taker: GroupPlace | None) -> bool:
        spec = self.region.spec
        if spec.drop_output:
            return True
        assert spec.group is not None
        return taker is not None and taker.name == spec.group.name and taker.position > spec.group.position


offers: ByStorage[_Offer] = ByStorage()


def offers_outputs(region: Region) -> bool:
    group = region.spec.group
    has_successor = group is not None and group.position + 1 < group.size
    return region.habits.may_drop_outputs and (region.spec.drop_output or has_successor)


def own_outputs(output: Any, foreign: Collection[torch.UntypedStorage] = ()) -> dict[int, Tensor]:
    """The tensors that a call made and returned, one for each storage, by place in the output."""
    found: dict[torch.UntypedStorage, tuple[int, Tensor]] = {}
    for place, tensor in enumerate(tensors_in(output)):
        if is_strided(tensor) and tensor.untyped_storage() not in foreign:
            found.setdefault(tensor.untyped_storage(), (place, tensor))
    return dict(found.values())


def offer(region: Region, tensor: Tensor, value: Value, *, checking: bool) -> None:
    """Say that `value` can make `tensor`'s storage again."""
    # Whether the tensor outlives forward is up to each rank's cycle collector. If making it again
    # communicates, all ranks must do so.
    is_shared = region.habits.communicates or (has_other_ranks() and residency_of(region.module) is not None)
    value.original = Original(tensor, is_shared=is_shared)
    contents = fingerprint(whole_storage(tensor)) if checking else None
    few = sample(whole_storage(tensor)) if tensor.is_cpu and not checking else None
    offers.add(tensor, _Offer(region, value, version_of(tensor), contents, few))


def withdraw_offers() -> None:
    """An output that outlives the forward, as logits do, must not keep its region's inputs alive."""
    offers.clear()


def find_dropped(tensor: Tensor, taker: GroupPlace | None = None) -> View | None:
    """A stand-in for `tensor` that holds no memory, if some region can make it again."""
    if not offers or not is_strided(tensor):
        return None
    found = offers.find(tensor)
    if found is None or found.version != version_of(tensor) or not found.is_open_to(taker):
        return None
    if found.was_written(tensor):
        found.region.habits.may_drop_outputs = False
        found.region.notify("its output is kept, as something writes to it without autograd's knowledge")
        return None
    return View(tensor, found.value)
