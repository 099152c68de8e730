"""From a budget to a policy that `estimate` has confirmed."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from torch import nn

from ckconf.errors import BudgetError, CkconfError, CkconfWarning
from ckconf.memory import Estimate, Step, estimate
from ckconf.memory.room import Room
from ckconf.memory.step import check_arguments
from ckconf.memory.tracing.fake_model import FakeModel, fake_model
from ckconf.memory.tracing.parallel import Parallel, world_size_of
from ckconf.memory.trial import Trial
from ckconf.planner.chain import find_chain
from ckconf.planner.chen import ChenSolver
from ckconf.planner.compiling import fused, with_compile
from ckconf.planner.costs import costs_for
from ckconf.planner.description import describe, needed
from ckconf.planner.options import Options
from ckconf.planner.problem import Plan
from ckconf.planner.recording import RecordedOp, record
from ckconf.planner.solver import Solver
from ckconf.planner.tiling import rules_that_match, tiled_blocks
from ckconf.planner.weights import Holder, Ladder, holders_in
from ckconf.planner.writing import in_order, rules_for
from ckconf.policy import Policy, Rule, format_size, load_policy
from ckconf.policy.schema import STORES
from ckconf.runtime.residency.offloaded import refuse_other_owners
from ckconf.transform import find_blocks
from ckconf.transform.own_checkpointing import all_own_checkpointing, find_own_checkpointing
from ckconf.transform.tree import build_tree

SOLVERS = ("optimal", "chen")

Offload = Literal["cpu", "disk", "none", False] | None

# For the estimate's error, as shares of what the step allocates: what is resident is counted exactly.
_MARGIN = 0.01
_MARGIN_WITH_CONVOLUTIONS = 0.02  # their workspace differs from one processor to the next
_MARGIN_ON_A_GPU = 0.02

_MOST_ROUNDS = 5
_CLOSE = 0.02  # as a share of what the step allocates: a prediction this near its estimate needs no remedy
_LEAST_CUT = 0.015  # of the room, after a plan that did not fit the card
_CURVE_POINTS = 16
_POINTS_FOR_WEIGHTS, _TRIES_FOR_WEIGHTS = 8, 3


@dataclass(frozen=True, kw_only=True)
class Outcome:
    policy: Policy
    estimate: Estimate
    extra_time: float | None  # as a share of the plain forward and backward; unknown for a built-in policy
    peak_with_margin: int


class Planner:
    """Traces the step once, and then plans for any budget. The model is left as it was."""

    def __init__(
        self,
        model: nn.Module,
        step: Step,
        *,
        target: str | None = None,
        world_size: int = 1,
        parallel: Parallel = None,
        offload: Offload = None,
        solver: str = "optimal",
        capacity: int | str | None = None,
        allocator: str | None = None,
        tiling: bool | None = None,
        offload_weights: Offload = None,
        offload_optimizer: Literal["cpu", "none", False] | None = None,
        compile: bool = False,
        progress: Callable[[str], None] = lambda stage: None,
    ) -> None:
        check_arguments(model, step)
        of_weights = {"offload_weights": offload_weights, "offload_optimizer": offload_optimizer}
        given = {"tiling": tiling, "offload": offload, **of_weights}
        _check_options(solver, given)
        if not isinstance(compile, bool):
            raise CkconfError(f"compile: {compile!r} is not True or False.")
        self._compiles = compile
        self._model, self._step, self._solver_name = model, step, solver
        self._offload = offload if offload == "cpu" or offload == "disk" else None
        self._left_out = [key for key, value in given.items() if value is None]
        self._forbidden = [key for key, value in given.items() if value in (False, "none")]
        self._stores: dict[str, str] = {
            key: value for key, value in of_weights.items() if value and value != "none"
        }
        self._placement: dict[str, Any] = {"target": target, "world_size": world_size, "parallel": parallel}
        self._placement |= {"capacity": capacity, "allocator": allocator}
        self._capacity = capacity
        self._tiling, self._progress = bool(tiling), progress
        self._estimates: dict[Policy, Estimate] = {}  # a cached method's cycle would hold the batch
        self._record(given=())
        self._plain_seconds, self._given_time = self.chain.seconds, 0.0

    def _record(self, given: tuple[Rule, ...]) -> None:
        """Traces the step under rules that every plan will end with."""
        model, step, offload, self._given = self._model, self._step, self._offload, given
        self._progress("tracing the step")
        root = build_tree(model)
        nodes, self._blocks = list(root.walk()), find_blocks(model)
        own = find_own_checkpointing(root, set(nodes))
        bare = replace(Trial.of(model, Policy(rules=given)), own_checkpointing=own)
        with fake_model(model, step, bare, **self._placement) as fake:
            self._target = fake.tracer.target
            costs = costs_for(self._target.card)
            costs = fused(costs) if self._compiles else costs
            for key, store in {"offload": offload, **self._stores}.items():
                if store is not None and store not in costs.offload_bytes:
                    way_out = "Plan" if key == "offload_optimizer" else "Use `disk`, or plan"
                    raise CkconfError(f"{key}: on a CPU, `cpu` moves nothing. {way_out} for a GPU.")
            self._holders, self._costs = self._movable(fake), costs
            recording = record(fake, costs)
        ops = [each for each in recording.events if isinstance(each, RecordedOp) and not each.facts.ignorable]
        convolves = any(each.facts.family == "conv" for each in ops)
        on_a_cpu = _MARGIN_WITH_CONVOLUTIONS if convolves else _MARGIN
        self._margin = on_a_cpu if self._target.kind == "cpu" else _MARGIN_ON_A_GPU
        state = sum(each.nbytes for each in recording.allocations if each.kind == "optimizer state")
        self._state_share = state / max(
            sum(each.nbytes for each in model.parameters() if each.requires_grad), 1
        )
        self.chain = find_chain(recording, set(self._blocks.values()), compiles=self._compiles)
        costs = costs.for_forward(len(ops), sum(op.seconds for op in ops))
        self._options = Options(self.chain, nodes, costs, compiles=self._compiles)

    def _movable(self, fake: FakeModel) -> list[Holder]:
        """None, unless they were asked for, where FSDP or another owner moves the weights."""
        try:
            refuse_other_owners(fake.model, "the plan")
        except CkconfError:
            if self._stores:
                raise
            return []
        return holders_in(fake)

    @cached_property
    def _ladder(self) -> Ladder:
        shares: dict[str, Any] = {"state_share": self._state_share, "batches": self._step.accumulate}
        return Ladder(self._model, self._holders, self._stores, self.chain, self._costs, **shares)

    @cached_property
    def solver(self) -> Solver | ChenSolver:
        if self._solver_name == "chen":
            return ChenSolver(self.chain, self._options)
        self._progress(f"pricing the choices for {len(self.chain.stages)} modules")
        return Solver(self._options.problem(self._offload))

    @cached_property
    def _chunked(self) -> "Planner | None":
        """The planner for the same step with its loss chunked, if that is allowed."""
        rules = rules_that_match(self._model, "head") if self._tiling and not self._given else ()
        if not rules:
            return None
        other = self._without("solver", "_smallest_plan")
        other._record(given=rules)
        # A loss with several reductions runs the head again.
        flops, plain_flops = (self._estimate(Policy(rules=each, source="plan")).flops for each in (rules, ()))
        other._given_time = max(flops / max(plain_flops, 1) - 1, 0.0)
        return other

    def _widening(self) -> Iterator["Planner"]:
        """This planner, and then one for each more that it may use if nothing else fits."""
        yield (planner := self)
        store: Literal["cpu", "disk"] = "cpu" if self._target.kind == "cuda" else "disk"
        for option in self._left_out if self._solver_name != "chen" else ():
            if option == "tiling":
                planner = planner._without("_chunked")
                planner._tiling = True
            elif option == "offload":
                planner = planner._without("_chunked", "solver", "_smallest_plan")
                planner._offload = store
            elif option == "offload_weights" or store == "cpu":
                moves, planner = planner._ladder.moves, planner._without("_ladder")
                planner._stores = planner._stores | {option: store}
                if planner._ladder.moves == moves:
                    continue
            else:
                continue
            yield planner

    def _without(self, *cached: str) -> "Planner":
        other = copy.copy(self)
        for name in cached:
            vars(other).pop(name, None)
        return other

    @cached_property
    def plain_peak_bytes(self) -> int:
        """The peak with nothing recomputed, even if the model's own checkpointing is on."""
        own = all_own_checkpointing(self._model)
        with own.off():
            return (self._new_estimate if own.switches else self._estimate)(Policy()).peak_bytes

    def plan(self, budget: int | str, reserve: int = 0) -> Outcome:
        """`budget` is a size, or the card that is the target. Raises `BudgetError` if nothing fits."""
        room = Room.of(
            budget, reserve, self._capacity, world_size_of(self._model, self._placement["world_size"])
        )
        if room.card not in (None, self._target.name):
            raise CkconfError(f"budget is the card {room.card}, but the target is {self._target.name}.")
        for planner in self._widening():
            # Weights that nobody asked to offload are reached only when the planners before have failed.
            found = planner._fastest_with_weights(room) if planner._stores == self._stores else None
            outcome = found or planner._with_fewest_weights(room)
            if room.holds(outcome.estimate):
                break
        else:
            chen = ["tiling", "offload"] * (self._solver_name == "chen")
            raise BudgetError(_out_of_reach(outcome, room, list(dict.fromkeys([*chen, *self._forbidden]))))
        rules = outcome.policy.rules
        if rules and room.budget is not None and outcome.peak_with_margin > room.budget - reserve:
            spare = format_size(room.budget - reserve - outcome.estimate.peak_bytes)
            warnings.warn(
                f"the plan with the least peak fits the budget by only {spare}, less than "
                f"the margin of {self._margin:.0%} for the estimate's error. Check it with ckconf.measure.",
                CkconfWarning,
                stacklevel=3,
            )
        description = describe(self._model, self._step, outcome.estimate, room, outcome.extra_time, rules)
        description += needed(rules, self._left_out)
        policy = Policy(rules=rules, description=description, validate=room.limits, source="plan")
        return replace(outcome, policy=policy)

    def smallest(self) -> Outcome:
        """The least peak that can be reached with every weight on the device."""
        outcomes = [self._smallest(), *([self._chunked._smallest()] if self._chunked else []), *self._tiled()]
        return min(outcomes, key=lambda outcome: outcome.estimate.peak_bytes)

    def _smallest(self) -> Outcome:
        if not self.chain.stages:
            return self._outcome([])
        plan = self._smallest_plan
        outcomes = [self._outcome(plan)]
        if self._solver_name != "chen" and self._error(plan, outcomes[0]) > 0:
            # The model does something that the planner does not follow, so the usual policies may do better.
            outcomes += [self._outcome([]), *self._built_in()]
        return min(outcomes, key=lambda outcome: outcome.estimate.peak_bytes)

    def curve(self) -> list[tuple[int, float]]:
        """The peak and extra time of the fastest plans, from the plain peak down to the least."""
        return list(
            dict.fromkeys((peak, self._extra_time(plan)) for peak, plan in self._front(_CURVE_POINTS))
        )

    def _front(self, points: int, highest: float = math.inf) -> list[tuple[int, Plan]]:
        """The plain plan, and the fastest at evenly spaced peaks from `highest` down to the least."""
        plain = self._options.plain()
        if not plain:
            return []
        problem = self.solver.problem
        top, least = problem.peak(plain), problem.peak(self._smallest_plan)
        limits = np.linspace(max(min(top, highest), least), least, points)[top <= highest : -1]
        plans = [plain, *filter(None, map(self.solver.fastest, limits)), self._smallest_plan]
        return [(problem.peak(plan), plan) for plan in plans]

    @cached_property
    def _smallest_plan(self) -> Plan:
        problem = self.solver.problem
        self._progress("searching for the least peak")
        plan = self.solver.smallest()
        least = problem.peak(plan)
        return in_order(self.solver.fastest(least + 1) or plan, problem, self.chain.stages, least)

    def _fastest_with_weights(self, room: Room) -> Outcome | None:
        """The fastest plan, where offloading some weights may spare more time than it takes."""
        best, ladder = self._fastest_of_all(room), self._ladder
        if not ladder.moves or (best is not None and best.extra_time == 0):
            return best
        promising = []
        for planner in filter(None, [self, self._chunked]):
            for peak, plan in planner._front(_POINTS_FOR_WEIGHTS, room.nbytes + ladder.most_relief):
                count = ladder.count_for(self._with_margin(peak, planner.chain.resident_bytes) - room.nbytes)
                time = planner._extra_time(plan) + ladder.seconds(count) / self._plain_seconds
                if 0 < count <= len(ladder.moves):
                    promising.append((time, count, planner, plan))
        for time, count, planner, plan in sorted(promising, key=itemgetter(0, 1))[:_TRIES_FOR_WEIGHTS]:
            if best is not None and time >= (best.extra_time or math.inf):
                break
            problem = planner.solver.problem
            plan = in_order(plan, problem, planner.chain.stages, problem.peak(plan))
            outcome = self._offloading(planner._rules_for(plan), planner._extra_time(plan), room, count)
            if self._excess(outcome, room) <= 0:
                return min(filter(None, [best, outcome]), key=lambda each: each.extra_time or math.inf)
        return best

    def _with_fewest_weights(self, room: Room) -> Outcome:
        """Lean activations, and as many of the ladder's moves as they need. Else the least peak."""
        least, ladder = self.smallest(), self._ladder
        if not ladder.moves or room.holds(least.estimate):
            return least
        # The optimizer's peak hides what the activations will take once its state has gone.
        hides = len(ladder.moves) > ladder.frozen_moves

        def size(outcome: Outcome) -> int:
            return outcome.estimate.activation_bytes if hides else outcome.estimate.peak_bytes

        bases = [
            *self._lean(ladder.block_bytes),
            *(self._chunked._lean(ladder.block_bytes) if self._chunked else ()),
        ]
        bases += [*self._tiled(), least]
        # A slower plan is not worth less than a block.
        first = next(each for each in bases if size(each) <= min(map(size, bases)) + ladder.block_bytes)
        tried = []
        for base in {
            each.policy.rules: each for each in (first, min(bases, key=size), least, *bases[-3:])
        }.values():
            guess = ladder.count_for(self._excess(base, room))
            tried.append(outcome := self._offloading(base.policy.rules, base.extra_time, room, guess))
            if self._excess(outcome, room) <= 0:
                return outcome
            if outcome.estimate.fixed_bytes > 2 * room.nbytes:
                break
        return min(
            [least, *tried], key=lambda each: (not room.holds(each.estimate), each.estimate.peak_bytes)
        )

    def _lean(self, slack: int) -> Iterator[Outcome]:
        """The fastest plan within `slack` bytes of the least peak, and then the usual ones."""
        if self.chain.stages:
            plan, problem = self._smallest_plan, self.solver.problem
            limit = problem.peak(plan) + slack
            yield self._outcome(
                in_order(self.solver.fastest(limit) or plan, problem, self.chain.stages, limit)
            )
        if self._blocks:
            (blocks,) = load_policy("builtin:full").rules
            yield self._confirmed((blocks, *self._given), None)
            if self._offload:
                yield self._confirmed((replace(blocks, offload=self._offload), *self._given), None)

    def _offloading(
        self, rules: tuple[Rule, ...], extra_time: float | None, room: Room, guess: int
    ) -> Outcome:
        """These rules with the fewest moves that fit `room`, or else with all."""
        ladder = self._ladder

        def outcome(count: int) -> Outcome:
            time = None if extra_time is None else extra_time + ladder.seconds(count) / self._plain_seconds
            return self._confirmed(ladder.rules(rules, count), time)

        return outcome(
            ladder.fewest(lambda count: self._excess(outcome(count), room), guess) or len(ladder.moves)
        )

    @staticmethod
    def _excess(outcome: Outcome, room: Room) -> int:
        over_budget = (
            -math.inf if room.budget is None else outcome.peak_with_margin + room.reserve - room.budget
        )
        return int(max(room.taken_by(outcome.estimate) - room.nbytes, over_budget))

    def _fastest_of_all(self, room: Room) -> Outcome | None:
        """The fastest plan. Tiles change rounding, so they are used only to be faster or to fit."""
        exact = self._fastest_in(room)
        if exact is not None and not exact.extra_time:
            return exact
        chunked = self._chunked._fastest_in(room) if self._chunked else None
        if found := [outcome for outcome in (exact, chunked) if outcome is not None]:
            return min(found, key=lambda outcome: outcome.extra_time or 0)
        tiled = next((outcome for outcome in self._tiled() if self._excess(outcome, room) <= 0), None)
        return tiled and self._without_needless_rules(tiled, room)

    def _without_needless_rules(self, outcome: Outcome, room: Room) -> Outcome:
        """Each rule inside the blocks runs its modules once more. The blocks' own rule comes first."""
        for name in [rule.name for rule in outcome.policy.rules[1:]]:
            rules = tuple(rule for rule in outcome.policy.rules if rule.name != name)
            if self._excess(fewer := self._confirmed(rules, None), room) <= 0:
                outcome = fewer
        return outcome

    def _tiled(self) -> Iterator[Outcome]:
        for rules in tiled_blocks(self._model, self._offload) if self._tiling else ():
            yield self._confirmed(rules, None)

    def _fastest_in(self, room: Room) -> Outcome | None:
        """The fastest plan that fits `room`, lowering the allocated bytes until the reserved ones fit too.

        Each round lowers them by half the shortfall, since another plan fragments differently.
        """
        allowed = room.nbytes
        for _ in range(2 * _MOST_ROUNDS):
            outcome = self._plain_within(allowed) or self._fastest_within(allowed)
            if outcome is None or room.holds(outcome.estimate):
                return outcome
            lacking = room.taken_by(outcome.estimate) - room.nbytes
            allowed = outcome.estimate.peak_bytes - int(max(lacking / 2, _LEAST_CUT * room.nbytes))
        return None

    def _plain_within(self, room: int) -> Outcome | None:
        if self.chain.plain_peak_bytes > room * (1 + _CLOSE):
            return None  # which spares a large model an estimate
        outcome = self._outcome([])
        return outcome if outcome.estimate.peak_bytes <= room else None

    def _fastest_within(self, room: int) -> Outcome | None:
        """The fastest plan within `room` bytes. Each round corrects the limit by the solver's last error."""
        resident = self.chain.resident_bytes
        limit = aim = resident + (room - resident) / (1 + self._margin)
        fitting: list[Outcome] = []
        for misses in range(_MOST_ROUNDS if self.chain.stages else 0):
            solver = self.solver
            self._progress(f"searching within {format_size(int(limit))}")
            plan = solver.fastest(limit)
            if plan is None:
                break
            plan = in_order(plan, solver.problem, self.chain.stages, limit)
            outcome = self._outcome(plan)
            error = self._error(plan, outcome)
            if outcome.peak_with_margin > room:
                if fitting:
                    break
                limit = min(aim - error * (1 + misses / 2), self.solver.problem.peak(plan) - 1)
            else:
                fitting.append(outcome)
                if misses or error >= -_CLOSE * (room - resident):
                    break
                limit = aim - error
        return min(fitting, key=lambda outcome: outcome.extra_time or 0, default=None)

    def _outcome(self, plan: Plan) -> Outcome:
        return self._confirmed(self._rules_for(plan), self._extra_time(plan))

    def _rules_for(self, plan: Plan) -> tuple[Rule, ...]:
        return rules_for(plan, self.chain.stages, list(self._blocks)) + self._given

    def _with_margin(self, peak_bytes: int, resident_bytes: int) -> int:
        return peak_bytes + int(self._margin * (peak_bytes - resident_bytes))

    def _confirmed(self, rules: tuple[Rule, ...], extra_time: float | None) -> Outcome:
        policy = Policy(rules=with_compile(self._model, rules) if self._compiles else rules, source="plan")
        found = self._estimate(policy)
        with_margin = self._with_margin(found.peak_bytes, found.resident_bytes)
        return Outcome(policy=policy, estimate=found, extra_time=extra_time, peak_with_margin=with_margin)

    def _built_in(self) -> Iterator[Outcome]:
        for name in ("full", "sqrt", "nested") if self._blocks else ():
            yield self._confirmed(load_policy(f"builtin:{name}").rules + self._given, None)

    def _estimate(self, policy: Policy) -> Estimate:
        if policy not in self._estimates:
            self._estimates[policy] = self._new_estimate(policy)
        return self._estimates[policy]

    def _new_estimate(self, policy: Policy) -> Estimate:
        self._progress("checking a candidate by estimate")
        with warnings.catch_warnings(action="ignore", category=CkconfWarning):
            return estimate(self._model, self._step, policy, **self._placement)

    def _extra_time(self, plan: Plan) -> float:
        return sum(option.seconds for option in plan) / self._plain_seconds + self._given_time

    def _error(self, plan: Plan, outcome: Outcome) -> int:
        return outcome.estimate.peak_bytes - self.solver.problem.peak(plan)


def _check_options(solver: object, options: Mapping[str, object]) -> None:
    if not isinstance(options["tiling"], bool | None):
        raise CkconfError(f"tiling: {options['tiling']!r} is not True, False or None.")
    for key, stores in STORES.items():
        if options[key] not in (None, False, *stores):
            raise CkconfError(f"{key}: {options[key]!r} is not one of {', '.join(map(repr, stores))}, None.")
    if solver not in SOLVERS:
        raise CkconfError(f"solver: {solver!r} is not one of {', '.join(map(repr, SOLVERS))}.")
    for key, value in options.items() if solver == "chen" else ():
        if value and value != "none":
            raise CkconfError(f"solver: 'chen' only recomputes. Leave out {key}, or use the default solver.")


def _out_of_reach(least: Outcome, room: Room, forbidden: list[str]) -> str:
    found = least.estimate
    return " ".join(
        [
            f"No policy fits {room}. The least peak that can be reached "
            f"is {format_size(found.peak_bytes)} ({found.peak_bytes} bytes), in {found.peak_phase}, held by "
            f"{found.holders()}.",
            *([room.refusal(found)] if found.peak_bytes <= room.nbytes else []),
            *found.advice,
            *([f"The plan was not allowed {' or '.join(forbidden)}."] if forbidden else []),
        ]
    )
