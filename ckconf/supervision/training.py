"""What a training has on its device: models, optimizers, and how ranks share them."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ckconf._torch.sharding import keeps_whole_gradients
from ckconf.errors import PolicyError
from ckconf.memory import Placement, Step
from ckconf.memory.meter import bucket_bytes, held_storages
from ckconf.memory.state import Holdings
from ckconf.memory.step import device_of
from ckconf.policy import Policy, Rule
from ckconf.supervision.batches import CallLoss
from ckconf.supervision.optimizers import rebuilt, unwrapped, with_state
from ckconf.transform import Assignment, assign
from ckconf.transform.tree import build_tree

_HOST = ("cpu", "meta")


class Training:
    """The policy goes on `models`. `others` and the optimizers only count. Any may be deleted meanwhile.

    An `outline` is for ckconf's own trainer: it is estimated in the model's place, and nothing else in the
    process is of the run.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Iterable[Any] = (),
        *,
        others: Iterable[nn.Module] = (),
        placement: Placement | None = None,
        outline: nn.Module | None = None,
    ) -> None:
        self._models = [weakref.ref(model)]
        self.placement, self.outline = placement or Placement(), outline
        self._device = device_of(model)
        self.has_several = False  # so only the whole first step shows what the policy does
        self.is_lenient = False  # a rule may come to nothing on one model, since it suits another
        self.worst_case: Step | None = None  # the user's own description of it, which is taken as it is
        self._no_sync = False  # the trainer has been seen to put off FSDP2's reduction
        self._others: list[weakref.ref[nn.Module]] = []
        self._optimizers: list[weakref.ref[Optimizer]] = []
        self.add_others(others)
        self.add_optimizers(unwrapped(optimizers))

    @property
    def models(self) -> list[nn.Module]:
        return [each for reference in self._models if (each := reference()) is not None]

    @models.setter
    def models(self, models: Iterable[nn.Module]) -> None:
        self._models = [weakref.ref(each) for each in models]

    @property
    def is_whole(self) -> bool:
        """Whether none of the models has been deleted."""
        return len(self.models) == len(self._models)

    def add_model(self, model: nn.Module) -> None:
        self._models.append(weakref.ref(model))

    def add_others(self, others: Iterable[nn.Module]) -> None:
        live = (other for reference in self._others if (other := reference()) is not None)
        self._others = [weakref.ref(each) for each in {id(each): each for each in (*live, *others)}.values()]

    def add_optimizers(self, optimizers: Iterable[Optimizer]) -> None:
        self._optimizers = [each for each in (*self._optimizers, *map(weakref.ref, optimizers)) if each()]

    @property
    def optimizers(self) -> list[Optimizer]:
        return unwrapped(reference() for reference in self._optimizers)

    @property
    def optimizer_bytes(self) -> int:
        """Of the state that is now on the device."""
        states = [list(optimizer.state.values()) for optimizer in with_state(self.optimizers)]
        return sum(held_storages(states, None, [self.device]).values())

    def idle_state_bytes(self, step: Step) -> int:
        """Of the optimizers' state for weights that the step does not train, such as an earlier stage's."""
        called = step.loss.modules if isinstance(step.loss, CallLoss) else [*self.models, *self.traced_others]
        trained = {id(each) for each in nn.ModuleList(called).parameters() if each.requires_grad}
        entries = (entry for each in with_state(self.optimizers) for entry in each.state.items())
        states = [state for weight, state in entries if id(weight) not in trained]
        return sum(held_storages(states, None, [self.device]).values())

    def setup(self, step: Step) -> int:
        """Stands for what decides the step's memory, other than its batch, and that a script may change."""
        weights = nn.ModuleList(self.models).parameters()
        kinds = tuple((each.dtype, each.requires_grad and step.gradients) for each in weights)
        groups = tuple(
            (type(each), len(group["params"]))
            for each in (self.optimizers if step.gradients else ())
            for group in each.param_groups
        )
        return hash((kinds, groups, step.autocast))

    @property
    def is_own(self) -> bool:
        return self.outline is not None

    @property
    def device(self) -> torch.device:
        """The one that the limits are for. An accelerator stays that when the models leave it."""
        found = device_of(nn.ModuleList(self.models))
        if found.type not in _HOST or self._device.type in _HOST:
            self._device = found
        return self._device

    def is_away(self, step: Step) -> bool:
        """Whether the step runs on the CPU, though the training is an accelerator's."""
        if self.is_own or self._device.type in _HOST:
            return False
        called = nn.ModuleList(step.loss.modules if isinstance(step.loss, CallLoss) else self.models)
        is_on_cpu = all(each.is_cpu for each in called.parameters())
        return is_on_cpu and all(each.device.type in _HOST for each in Holdings(step.batch).tensors)

    @property
    def named_models(self) -> dict[str, nn.Module]:
        """By class, with a number from the second of a class on."""
        names = [build_tree(model).cls.__name__ for model in self.models]
        counts = [names[: place + 1].count(name) for place, name in enumerate(names)]
        numbered = (f"{name}{count if count > 1 else ''}" for name, count in zip(names, counts, strict=True))
        return dict(zip(numbered, self.models, strict=True))

    @property
    def root(self) -> nn.Module:
        """The one module that is estimated and planned for."""
        if self.outline is not None:
            return self.outline
        return self.models[0] if len(self.models) == 1 else nn.ModuleDict(self.named_models)

    @property
    def others(self) -> list[nn.Module]:
        """Those on the device. Of one that holds a model of the policy's, its other parts."""
        live = [other for reference in self._others if (other := reference()) is not None]
        device = self.device
        return [
            each
            for each in parts_apart(live, self.models)
            if any(tensor.device == device for tensor in (*each.parameters(), *each.buffers()))
        ]

    @property
    def traced_others(self) -> list[nn.Module]:
        """A trace would leave FSDP's hooks on another model half way through a step."""
        return [each for each in self.others if self.worst_case is None and not is_sharded(each)]

    @property
    def bucket_bytes(self) -> int:
        """A trainer keeps its DDP wrapper out of sight."""
        if self.placement.parallel != "ddp":
            return sum(bucket_bytes(model, self.device) for model in self.models)
        return sum(each.nbytes for each in self.models[0].parameters() if each.requires_grad)

    def held(self, batch: Any = None) -> dict[int, int]:
        """The storages that an estimate counts and that exist between steps, by address."""
        states = [list(optimizer.state.values()) for optimizer in with_state(self.optimizers)]
        return held_storages([self.models, self.traced_others, states], batch, [self.device])

    def bytes_of(self, others: Sequence[nn.Module]) -> int:
        """What they hold on the device, and do not share with the policy's models."""
        theirs = held_storages(others, None, [self.device])
        own = held_storages(self.models, None, [self.device]) if theirs else {}
        return sum(size for address, size in theirs.items() if address not in own)

    def completed(self, step: Step) -> Step:
        """A trainer's step, with the other models, and optimizers like the trainer's."""
        if self.is_own or step is self.worst_case:
            return step
        # A batch that ends one accumulation may be as large as one that begins the next.
        self._no_sync |= keeps_whole_gradients(self.root)
        if self._no_sync and step.gradients:
            step = replace(step, no_sync=True, accumulate=2)
        # A third forward peaks no higher than the second.
        step = replace(step, others=self.traced_others, accumulate=min(step.accumulate, 2))
        trainable = [each for each in step.parameters(self.root) if each.requires_grad]
        return replace(step, optimizer=rebuilt(self.optimizers, trainable) if step.gradients else None)

    def assignments(self, policy: Policy) -> list[Assignment]:
        if len(self._models) == 1 and not self.is_lenient:
            return [assign(self.models[0], policy)]
        return [assign_leniently(name, model, policy) for name, model in self.named_models.items()]


def assign_leniently(name: str, model: nn.Module, policy: Policy) -> Assignment:
    """For one model of several: any rule may come to nothing, and paths may begin with the model's `name`."""
    lenient = replace(policy, rules=tuple(replace(rule, optional=True) for rule in policy.rules))
    try:
        found = assign(model, policy)
    except PolicyError:
        found = assign(model, lenient)
    return found if found.specs else assign(nn.ModuleDict({name: model}), lenient)


def unmatched_rules(policy: Policy, models: Sequence[nn.Module]) -> tuple[Rule, ...]:
    """Those that are not `optional`, and come to nothing on each of the models."""

    def matches(rule: Rule, model: nn.Module) -> bool:
        alone = replace(policy, rules=(replace(rule, optional=True),))
        name = build_tree(model).cls.__name__
        names = [name, *(f"{name}{count}" for count in range(2, len(models) + 1) if rule.match.name)]
        roots = (model, *(nn.ModuleDict({each: model}) for each in names))
        try:
            return any(assign(root, alone).placements for root in roots)
        except PolicyError:  # about what it has matched
            return True

    weighty = [each for each in models if next(each.parameters(), None) is not None]
    return tuple(r for r in policy.rules if not (r.optional or any(matches(r, each) for each in weighty)))


def parts_apart(modules: Iterable[nn.Module], models: Sequence[nn.Module]) -> list[nn.Module]:
    """The outermost of `modules` and their descendants that have no module in common with `models`."""
    taken = set(nn.ModuleList(models).modules())
    found, seen, pending = [], set(taken), list(modules)
    for module in pending:
        if module not in seen:
            seen.add(module)
            if taken.isdisjoint(module.modules()):
                found.append(module)
            else:
                pending += module.children()
    inner = {child for each in found for parent in each.modules() for child in parent.children()}
    return [each for each in found if each not in inner]


def is_sharded(model: nn.Module) -> bool:
    return any(
        type(each).__name__.startswith(("FSDP", "FullyShardedDataParallel")) for each in model.modules()
    )
