"""Puts wrappers on a model and takes them off."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from torch import nn

from ckconf.runtime.offload import Offloader
from ckconf.runtime.ranks import watch_for_refusals
from ckconf.runtime.region import Region, RuleRecord
from ckconf.runtime.residency.hooks import note_parents
from ckconf.runtime.residency.offloaded import (
    Host,
    Pager,
    Placement,
    bring_back_gradients,
    follow_optimizers,
    hostable,
    place,
    placement_of,
    refuse_other_optimizers,
    refuse_other_owners,
    require_room_to_train,
    unwatch,
    wanted_placement,
    watch,
)
from ckconf.runtime.spec import RegionSpec
from ckconf.runtime.wrapper import Wrapper, wrapper_of

Specs = Mapping[nn.Module, RegionSpec]
Directory = str | os.PathLike[str] | None


def regions(model: nn.Module) -> list[Region]:
    return [wrapper.region for wrapper in _wrappers(model) if wrapper.region is not None]


def reinstate(model: nn.Module) -> None:
    """Puts back the wrappers that someone else's change of a `forward` has taken off."""
    for wrapper in _wrappers(model):
        wrapper.reinstate()


def shadows_forwards(model: nn.Module) -> bool:
    """Whether a wrapper stands on someone else's `forward`, whose owner may restore the one before that."""
    return any(wrapper.shadowed is not None for wrapper in _wrappers(model))


def uninstall(model: nn.Module) -> None:
    _place_weights(model, [])
    _take_wrappers_off(model)


def _take_wrappers_off(model: nn.Module) -> None:
    for wrapper in _wrappers(model):
        wrapper.take_off()


def remove(model: nn.Module, which: Iterable[Region]) -> None:
    """Take off those of `which` that are still on the model, and leave any other region."""
    going = set(which)
    _place_weights(model, [region for region in regions(model) if region not in going])
    staying = {region.module for region in regions(model) if region not in going and region.spec.drop_output}
    ancestors = _ancestors(model, staying)
    for wrapper in _wrappers(model):
        if wrapper.region is None or wrapper.region in going:
            wrapper.take_off()
            if wrapper.module in ancestors:
                Wrapper(wrapper.module, None).put_on()


def install(model: nn.Module, specs: Specs, *, offload_dir: Directory = None) -> list[Region]:
    """Replace whatever wrappers the model has. An error leaves those in place, and the weights too."""
    directory = None if offload_dir is None else Path(offload_dir)
    kinds = {spec.offload for spec in specs.values()}
    offloaders: dict[str, Offloader] = {kind: Offloader(kind, directory) for kind in kinds if kind != "none"}
    records: defaultdict[str, RuleRecord] = defaultdict(RuleRecord)
    stores = {spec.offload_weights for spec in specs.values()}
    pagers: dict[str, Pager] = {kind: Pager(kind, directory) for kind in {*stores, "cpu"} if kind != "none"}
    hosts = {"cpu": Host()}
    made = {}
    for module, spec in specs.items():
        pager, host = pagers.get(spec.offload_weights), hosts.get(spec.offload_optimizer)
        trained_pager = pager and host and pagers["cpu"]  # a file would be written in every step
        made[module] = Region(
            module, spec, offloaders.get(spec.offload), records[spec.rule], pager, host, trained_pager
        )
    ancestors = _ancestors(model, {module for module, spec in specs.items() if spec.drop_output})
    for region in made.values():
        if region.host is not None:
            refuse_other_optimizers(region.module, region.label)
        if region.pager is not None:
            refuse_other_owners(region.module, region.label)
    _place_weights(model, made.values())
    _take_wrappers_off(model)
    watch_for_refusals()
    note_parents(model)
    for module in made.keys() | ancestors:
        Wrapper(module, made.get(module)).put_on()
    return list(made.values())


@contextmanager
def installed(model: nn.Module, specs: Specs, *, offload_dir: Directory = None) -> Iterator[list[Region]]:
    """`install` for the length of a block. The earlier wrappers come back with all that they had learnt."""
    earlier, placement = _wrappers(model), placement_of(model)
    # Weights that are on disk already need not be written again, there and back.
    offload_dir = offload_dir or next((each.store.directory for each in placement), None)
    made = install(model, specs, offload_dir=offload_dir)
    try:
        yield made
    finally:
        _take_wrappers_off(model)
        for wrapper in earlier:
            wrapper.put_on()
        _place_all(model, placement, [each.region for each in earlier if each.region is not None])


def _place_weights(model: nn.Module, regions: Iterable[Region]) -> None:
    regions = list(regions)
    pagers = {region.module: region.pager for region in regions if region.pager is not None}
    trained = {
        parameter: region.trained_pager
        for region in regions
        if region.trained_pager is not None
        for parameter in hostable(region.module)
    }
    placement = wanted_placement(model, pagers, trained)
    require_room_to_train((each for r in regions if r.host for each in hostable(r.module)), placement)
    _place_all(model, placement, regions)


def _place_all(model: nn.Module, placement: Placement, regions: list[Region]) -> None:
    """The weights, and then where their gradients go."""
    hosted = {parameter for region in regions if region.host for parameter in hostable(region.module)}
    others = [parameter for parameter in model.parameters() if parameter not in hosted]
    bring_back_gradients(others)
    place(model, placement)
    unwatch(others)
    for region in regions:
        if region.host is not None:
            watch(region.module.parameters(), region.host)
            follow_optimizers()


def _wrappers(model: nn.Module) -> list[Wrapper]:
    return [wrapper for module in model.modules() if (wrapper := wrapper_of(module)) is not None]


def _ancestors(module: nn.Module, of: set[nn.Module]) -> set[nn.Module]:
    """The modules with a forward of their own that contain any of `of`."""
    found: set[nn.Module] = set()

    def contains(parent: nn.Module) -> bool:
        if any([contains(child) | (child in of) for child in parent.children()]):  # noqa: C419 (visit them all)
            if type(parent).forward is not nn.Module.forward:
                found.add(parent)
            return True
        return False

    if of:
        contains(module)
    return found
