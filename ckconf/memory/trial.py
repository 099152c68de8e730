"""A policy that is put on a model for one estimate or measurement."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from torch import nn

from ckconf import runtime
from ckconf.policy import load_policy
from ckconf.transform import assign
from ckconf.transform.own_checkpointing import OwnCheckpointing


@dataclass(frozen=True)
class Trial:
    specs: Mapping[nn.Module, runtime.RegionSpec]
    own_checkpointing: OwnCheckpointing = field(default_factory=OwnCheckpointing)

    @classmethod
    def of(cls, model: nn.Module, policy: Any) -> Self:
        """With no policy, the regions on the model. Those too are installed afresh, to leave no mark."""
        if policy is None:
            return cls({region.module: region.spec for region in runtime.regions(model)})
        assignment = assign(model, load_policy(policy))
        return cls(assignment.specs, assignment.own_checkpointing)

    @contextmanager
    def on(self, model: nn.Module) -> Iterator[list[runtime.Region]]:
        with self.own_checkpointing.off(), runtime.installed(model, self.specs) as regions:
            yield regions
