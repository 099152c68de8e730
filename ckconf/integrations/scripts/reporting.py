"""The supervisor of `ckconf run`: it can plan the policy, always measures, and reports what it finds."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ckconf.cards import CARDS
from ckconf.errors import BudgetError, CkconfError, CkconfWarning, RecomputeError
from ckconf.integrations.limits import with_less_room
from ckconf.integrations.scripts import finding
from ckconf.integrations.scripts.exchange import Exchange, RunRequest
from ckconf.integrations.steps import CallLoss, extents_of, unwrapped
from ckconf.integrations.supervisor import NoEstimate, SkippedBatch, Supervisor
from ckconf.memory import Step, estimate
from ckconf.planner import plan
from ckconf.policy import Policy
from ckconf.policy.units import parse_size_or_share
from ckconf.report.documents import (
    assignment_document,
    estimate_document,
    measurement_document,
    peaks_document,
)
from ckconf.report.messages import say
from ckconf.report.results import Budget, Fit, room_to_fit, shortfalls
from ckconf.transform.own_checkpointing import all_own_checkpointing
from ckconf.transform.tree import build_tree


class ReportingSupervisor(Supervisor):
    def __init__(self, request: RunRequest, exchange: Exchange, *, chooses_model: bool) -> None:
        super().__init__(Policy() if request.budget else request.policy, None, request.offload_dir)
        self._request, self._exchange, self._chooses_model = request, exchange, chooses_model
        self._name = exchange.new_name()
        self._rank = dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK") or 0)
        self._warnings: list[str] = []
        self._failure: BaseException | None = None
        self._is_planned = False
        self._unseen_bytes = 0  # by how much a real step was above its estimate
        self._figures: dict[str, Any] = {}

    def start(self, model: nn.Module, optimizers: Iterable[Any], **context: Any) -> None:
        if self._chooses_model and (name := self._request.model):
            with self._stopping_on_failure():
                trained = finding.trained_by(unwrapped(optimizers))
                chosen = finding.the_one_named(name, finding.named(name, model), trained)
                if chosen is None:
                    raise finding.AmbiguousModel(
                        f"model={name} is no part of the {type(model).__name__} that trains."
                    )
            model, context["others"] = chosen, [model, *context.get("others", ())]
        super().start(model, optimizers, **context)

    def warn(self, message: str) -> None:
        if self._request.strict:
            raise CkconfWarning(message)
        if message not in self._warnings:
            self._warnings.append(message)
            self.inform(f"warning: {message}")

    def inform(self, message: str) -> None:
        if self._rank == 0:
            say(f"ckconf: {message}", sys.stderr)

    def report(self, failure: BaseException | None = None) -> None:
        self._failure = self._failure or failure
        if self.handle is not None:
            self._figures = self._current_figures()
        is_validation = isinstance(self._failure, BudgetError | RecomputeError | CkconfWarning)
        is_warning = isinstance(self._failure, Warning)
        self._exchange.write(
            self._name,
            {
                "rank": self._rank,
                "error": self._failure and f"{'strict=true: ' * is_warning}{self._failure}",
                "is_bad_input": self._failure is not None and not is_validation,
                "warnings": self._warnings,
                **self._figures,
            },
        )

    def _current_figures(self) -> dict[str, Any]:
        assert self.handle is not None and self._meter is not None
        measurement = self._meter.measurement
        limits = with_less_room(self.policy, self.other_bytes).validate
        room, judged = room_to_fit(limits, self.estimate), self.on_card or self.estimate
        fit = Fit.of(room, judged) if room and judged else None
        validated = peaks_document(self.estimate, self.baseline, Budget.of(limits), fit)
        like = self.as_measured
        beside_measured = peaks_document(like.estimate, like.baseline, None) if like else {}
        shown = like.estimate if like else self.estimate
        return {
            "model": build_tree(self.model).cls.__name__,
            **validated,
            **{key: value for key, value in beside_measured.items() if value is not None},
            "validated_peak_bytes": validated["estimated_peak_bytes"],
            **measurement_document(measurement),
            "unmeasured_because": None if measurement else self._meter.obstacle,
            "other_models_bytes": self.other_bytes,
            "estimate_is_partial": self.is_partial,
            "estimate": shown and estimate_document(shown),
            **assignment_document(self.assignment),
            "notes": list(self.handle.notes),
            "policy_yaml": self.policy.to_yaml(),
            "regions": len(self.assignment.specs),
        }

    def _measures(self) -> bool:
        return True

    def _hold_to_limits(self, step: Step) -> None:
        if self._request.budget and not self._is_planned:
            self._plan(step)
        try:
            super()._hold_to_limits(step)
        except BudgetError:
            if not self._may_plan_again():
                raise
            self._plan(step)
            super()._hold_to_limits(step)
        if self._request.strict and self.estimate:
            for line in shortfalls(self.estimate):
                self.warn(f"{self.policy.source}: {line}")

    def _go_without_estimate(self, reason: str) -> None:
        if self._request.budget and not self._is_planned:
            raise CkconfError(f"budget= needs an estimate to plan from: {reason} Choose a policy with ckpt=.")
        super()._go_without_estimate(reason)

    def _check_measured(self) -> None:
        assert self._meter is not None
        like, measurement = self._estimate_of_measured_step(), self._meter.measurement
        try:
            super()._check_measured()
        except BudgetError:
            if (
                not (self._may_plan_again() and like and measurement and self._meter.is_done)
                or self._unseen_bytes
            ):
                raise
            self._unseen_bytes = max(measurement.peak_bytes - like.peak_bytes, 1)
            self._plan(self._planned_step)
            self._meter.restart()

    def _may_plan_again(self) -> bool:
        """Sharded ranks must recompute alike, or their collectives would not pair up."""
        return self._is_planned and not (self.estimate and self.estimate.parallel == "fsdp")

    def _plan(self, step: Step) -> None:
        request, self._planned_step = self._request, step
        if isinstance(step.loss, CallLoss) and not self._unseen_bytes:
            whole = replace(step, loss=step.loss.with_cross_entropy())
        else:
            whole = step
        with self._others_named(), self._tracing():
            if not self._is_planned:
                self._budget = request.budget if request.budget in CARDS else self._size(request.budget, step)
                self._reserve = self._size(request.reserve or "0B", step)
            budget, reserve = self._budget, self._reserve
            room = reserve + self.other_bytes + self._unseen_bytes
            found = plan(
                self.model, whole, budget, reserve=room, **request.planner_options, **self._placement
            )
        found = replace(found, validate=replace(found.validate, reserve=reserve))
        if dist.is_initialized() and not self._is_planned:
            plans: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(plans, (extents_of(step.batch)["elements"], found))
            found = max(plans, key=lambda each: each[0])[1]
        again = " again, for a step that needs more" if self._is_planned else ""
        self.policy, self._is_planned = found, True
        self._apply()
        self.inform(f"planned{again}: {found.description}")

    def _size(self, typed: Any, step: Step) -> int:
        size = parse_size_or_share(typed)
        if isinstance(size, int):
            return size
        with all_own_checkpointing(self.model).off():
            return (
                int(size * estimate(self.model, step, Policy(), **self._placement).peak_bytes)
                + self.other_bytes
            )

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            with super()._stopping_on_failure():
                yield
        except (NoEstimate, SkippedBatch):
            raise
        except (CkconfError, CkconfWarning) as error:
            self.report(error)
            raise
        self.report()
