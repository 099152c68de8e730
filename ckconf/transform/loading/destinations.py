"""Which arriving weights leave their device, and for which store."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckconf._torch.arriving import own_parameters
from ckconf.devices.local import usable_bytes
from ckconf.errors import PolicyError
from ckconf.policy import Policy, Rule
from ckconf.runtime.identity import WeakIdDict
from ckconf.runtime.offload import host
from ckconf.runtime.offload.ledger import Kind
from ckconf.runtime.spec import RegionSpec
from ckconf.transform.decide import assign

# Shares of a device. Past the first, a model of unknown size spills; past the second, any model does.
_MOST_UNKNOWN, _FULL = 0.5, 0.9


class Destinations:
    """A model that fits in `share` of its device stays there. Of any other, the policy's modules leave.

    Where the model is unknown, or the policy finds nothing in it, weights go to `spare_store` once that share
    is taken. `policy` is None while it is still to be planned. A GPU counts as no larger than `limit`.
    """

    def __init__(
        self,
        policy: Policy | None,
        *,
        share: float = 0.0,
        spare_store: Kind | None = None,
        limit: int | None = None,
    ) -> None:
        rules = policy.rules if policy else ()
        stores = (rule.offload_weights for rule in rules if rule.offload_weights != "none")
        self.spare_store = spare_store or next(stores, None)
        self.offloads_optimizer = any(rule.offload_optimizer != "none" for rule in rules)
        # Wrappers that are put around the model later may be what a rule names.
        self._policy = policy and replace(policy, rules=tuple(replace(each, optional=True) for each in rules))
        self._share, self._limit = share, limit
        self._known: defaultdict[str, WeakIdDict[nn.Module, Kind | None]]
        self._known = defaultdict(WeakIdDict)  # by the type of device
        self._to_come = self._gone = self._kept_on_host = 0

    @property
    def may_hold_trained(self) -> bool:
        """Whether the policy could leave trained weights off the device too."""
        if self._policy is None:
            return not _has_ranks()
        return any(map(_moves_trained, self._policy.rules))

    def trained_away(self, model: nn.Module) -> set[nn.Module]:
        """The modules whose trained weights the policy leaves off the device."""
        regions = (module for module, spec in self._specs(model).items() if _moves_trained(spec))
        return {each for module in regions for each in module.modules()}

    def concerns(self, device: torch.device) -> bool:
        """On a CPU, only the disk frees anything."""
        return device.type in ("cpu", "cuda") and (self.spare_store == "disk" or _is_linked(device))

    def note_model(self, model: nn.Module, devices: Sequence[torch.device]) -> bool:
        """Call as a model begins to arrive on these devices. True if all of it is to stay there."""
        known = self._known[devices[0].type]
        if model in known:
            return all(known.get(each, self.spare_store) is None for each in model.modules())
        coming = {each: _bytes_once_loaded(each) for each in model.parameters() if each.device not in devices}
        if self._is_within(self._share, devices, sum(coming.values())):
            known.update(dict.fromkeys(model.modules()))
            return True
        specs = {each: spec for each, spec in self._specs(model).items() if spec.offload_weights != "none"}
        if specs:
            known.update(dict.fromkeys(model.modules()))
        for module, spec in specs.items():  # inner ones come later
            known.update(dict.fromkeys(module.modules(), spec.offload_weights))  # type: ignore[arg-type]
        going = (
            weight for each in model.modules() if known.get(each) for weight in own_parameters(each).values()
        )
        self._to_come = sum(coming.get(weight, 0) for weight in set(going))
        return False

    def store_for(self, module: nn.Module, device: torch.device, nbytes: int) -> Kind | None:
        """For a weight that has arrived. None if it stays."""
        known = self._known[device.type]
        share = _FULL if module in known else min(self._share, _MOST_UNKNOWN)
        store = known.get(module) or (None if self._is_within(share, [device], 0) else self.spare_store)
        if store is None or not (store == "disk" or _is_linked(device)):
            self._kept_on_host += nbytes * (device.type == "cpu")
            return None
        self._to_come, self._gone = max(self._to_come - nbytes, 0), self._gone + nbytes
        return store

    @property
    def expected_bytes(self) -> int:
        """Of the weights that will still leave. Pinned memory is packed by it, so a guess is a low one."""
        return self._to_come or self._gone // 8

    def _specs(self, model: nn.Module) -> dict[nn.Module, RegionSpec]:
        try:
            return assign(model, self._policy).specs if self._policy else {}
        except PolicyError:  # `apply` will say why
            return {}

    def _is_within(self, share: float, devices: Sequence[torch.device], more: int) -> bool:
        if not share:
            return False
        if devices[0].type == "cpu":
            return self._kept_on_host + more <= share * usable_bytes(devices[0])
        taken = sum(map(torch.cuda.memory_allocated, devices))
        # Ranks may be about to shard the model, and so to need less than it takes now.
        limit = math.inf if self._limit is None or _has_ranks() else self._limit
        return taken + more <= share * sum(min(_capacity(each), limit) for each in devices)


def _moves_trained(keys: Rule | RegionSpec) -> bool:
    return "none" not in (keys.offload_weights, keys.offload_optimizer)


def _has_ranks() -> bool:
    return (dist.is_available() and dist.is_initialized()) or os.environ.get("WORLD_SIZE", "1") != "1"


def _is_linked(device: torch.device) -> bool:
    return host.link_for(device) is not None


def _capacity(device: torch.device) -> float:
    return float(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def _bytes_once_loaded(weight: Tensor) -> int:
    """bitsandbytes quantizes a weight as it arrives."""
    if nn.parameter.is_lazy(weight):
        return 0
    kind = type(weight).__name__
    is_packed = getattr(weight, "quant_state", None) is not None
    size = 0.5 if kind == "Params4bit" and not is_packed else 1 if kind == "Int8Params" else weight.itemsize
    return int(weight.numel() * size)
