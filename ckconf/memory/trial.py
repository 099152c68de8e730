"""A policy that is put on a model for one estimate or measurement."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from ckconf import runtime
from ckconf.policy import Policy, load_policy
from ckconf.transform import assign
from ckconf.transform.handle import outlasting_resets
from ckconf.transform.own_checkpointing import OwnCheckpointing
from ckconf.transform.roles import Roles


@dataclass(frozen=True)
class Trial:
    specs: Mapping[nn.Module, runtime.RegionSpec]
    own_checkpointing: OwnCheckpointing
    roles: Roles

    @classmethod
    def of(cls, model: nn.Module, policy: Any) -> Self:
        """With no policy, the regions on the model. Those too are installed afresh, to leave no mark."""
        assignment = assign(model, Policy() if policy is None else load_policy(policy))
        specs = (
            {each.module: each.spec for each in runtime.regions(model)}
            if policy is None
            else assignment.specs
        )
        return cls(specs, assignment.own_checkpointing, assignment.roles)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[list[runtime.Region]]:
        with (
            self.own_checkpointing.off(),
            runtime.installed(model, self.specs) as regions,
            outlasting_resets(model),
        ):
            yield regions
