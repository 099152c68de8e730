"""The planner beside the best recipe that fits the same budget, and beside Chen's solver.

python -m benchmarks.plans [MODEL ...] [--repeats N] [--saved] [--publish]
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

import ckconf
from benchmarks import measuring, models, plans_models, plans_scale, recipes
from benchmarks.compare import PEERS
from benchmarks.isolation import in_own_process
from benchmarks.models import Workload
from benchmarks.plans_page import SHARES, publish, sections
from benchmarks.turns import seconds_in_turns
from ckconf.planner import Planner

_RESULTS = Path(__file__).with_name("results")
MEMORY_CAP_GIB = 10
_SCREENING_REPEATS = 3
CONTENDING = 0.05  # of the plain step: a recipe this near the fastest at its budget is timed in full

_RECIPES = [PEERS[name] for name in ("keep_matmuls", "per_op", "fairscale", "sequential")]


class Bench:
    """Candidates by name, each a twin of one workload."""

    def __init__(self, model: str) -> None:
        self.original = plans_models.build(model)
        self.step = ckconf.Step(self.original.batch, self.original.loss)
        self.workloads: dict[str, Workload] = {}
        self.memory: dict[str, int] = {}
        self._policies: dict[object, str] = {}
        held = [
            *self.original.model.parameters(),
            *self.original.model.buffers(),
            *self.original.batch.values(),
        ]
        self.resident = sum(storage.nbytes() for storage in {each.untyped_storage() for each in held})

    def add(self, name: str, recipe: recipes.Recipe, *, learns: bool = False) -> str:
        self.workloads[name] = workload = recipe(recipes.twin(self.original))
        if learns:
            measuring.warm_up(workload)
        self.memory[name] = measuring.step_memory(workload)
        return name

    def add_policy(self, name: str, policy: ckconf.Policy) -> str:
        """Returns the name of an earlier candidate, if that has the same rules."""
        if policy.rules not in self._policies:
            recipe = recipes.policy(ckconf.Policy(rules=policy.rules))
            self._policies[policy.rules] = self.add(name, recipe, learns=True)
        return self._policies[policy.rules]

    def recipes_within(self, budget: int) -> list[str]:
        """The hand recipes that fit, with the fewest first blocks that do."""

        def fits(name: str, recipe: recipes.Recipe) -> bool:
            try:
                return self.memory[name if name in self.memory else self.add(name, recipe)] <= budget
            except recipes.NotApplicable:
                return False

        fitting = [peer.label for peer in _RECIPES if fits(peer.label, peer.recipe)]
        count = _fewest(
            lambda count: fits(f"first {count} blocks", recipes.first_blocks(count)),
            len(self.original.blocks),
        )
        return [*fitting, f"first {count} blocks"] if count else fitting

    def chens_plan(self, name: str, budget: int) -> str | None:
        try:
            policy = ckconf.plan(self.original.model, self.step, self.resident + budget, solver="chen")
        except ckconf.BudgetError:
            return None
        return self.add_policy(name, policy)

    def is_exact(self, name: str) -> bool:
        plain, planned = self._gradients("plain"), self._gradients(name)
        return all(torch.equal(a, b) for a, b in zip(plain, planned, strict=True))

    def _gradients(self, name: str) -> list[torch.Tensor]:
        workload = self.workloads[name]
        torch.manual_seed(0)
        loss = workload.loss(workload.model, workload.batch)
        trained = [parameter for parameter in workload.model.parameters() if parameter.requires_grad]
        return [loss, *torch.autograd.grad(loss, trained)]

    def extra_times(self, names: Iterable[str | None], repeats: int) -> dict[str, float]:
        seconds = seconds_in_turns(
            {name: self.workloads[name] for name in ["plain", *names] if name}, repeats
        )
        return {name: each / seconds["plain"] - 1 for name, each in seconds.items()}


def _fewest(fits: Callable[[int], bool], most: int) -> int | None:
    """By bisection, since a step's memory does not rise with the number of recomputed blocks."""
    if not fits(most):
        return None
    low, high = 0, most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle, high)
    return high


def compare(model: str, repeats: int) -> dict[str, Any]:
    bench = Bench(model)
    plain = bench.memory[bench.add("plain", recipes.plain)]
    budgets = {share: int(share * plain) for share in SHARES}

    points: dict[float, dict[str, Any]] = {}
    for share, budget in budgets.items():
        start = time.process_time()
        try:
            policy = ckconf.plan(bench.original.model, bench.step, bench.resident + budget)
        except ckconf.BudgetError:
            policy = None
        points[share] = {"planning_seconds": time.process_time() - start, "plan": None}
        if policy is not None:
            points[share] |= {"plan": bench.add_policy(f"plan {share}", policy), "policy": policy.to_yaml()}
        points[share]["chen"] = bench.chens_plan(f"chen {share}", budget)

    for share, budget in budgets.items():
        points[share]["recipes"] = bench.recipes_within(budget)
    least_recipe = min(
        memory for name, memory in bench.memory.items() if not name.startswith(("plan", "chen"))
    )
    least = Planner(bench.original.model, bench.step).smallest().policy
    least_memory = bench.memory[bench.add_policy("least", least)]

    wanted = [name for point in points.values() for name in (point["plan"], point["chen"], *point["recipes"])]
    times = bench.extra_times(wanted, _SCREENING_REPEATS)
    for point in points.values():
        fastest = min((times[name] for name in point["recipes"]), default=0)
        point["contenders"] = [name for name in point["recipes"] if times[name] <= fastest + CONTENDING]
    finalists = [name for point in points.values() for name in (point["plan"], *point["contenders"])]
    times |= bench.extra_times(finalists, repeats)
    for point in points.values():
        point["exact"] = point["plan"] and bench.is_exact(point["plan"])
    flops = {name: measuring.step_work(bench.workloads[name]).flops for name in times}
    return {
        "points": [{"share": share, **point} for share, point in points.items()],
        "candidates": {
            name: {
                "memory": bench.memory[name] / plain,
                "flops": flops[name] / flops["plain"] - 1,
                "time": times[name],
            }
            for name in times
        },
        "least": least_memory / plain,
        "least_recipe": least_recipe / plain,
        "torch": torch.__version__,
        "repeats": repeats,
    }


def main() -> None:
    everything = [*models.MODELS, *plans_models.HELD_OUT, *plans_scale.CASES]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(everything)}")
    parser.add_argument("--repeats", type=int, default=25, help="timed steps of each candidate")
    parser.add_argument("--saved", action="store_true", help="measure nothing: use the last results")
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/planner.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(everything):
        parser.error(f"no such model: {', '.join(unknown)}")

    _RESULTS.mkdir(parents=True, exist_ok=True)
    files = {name: _RESULTS / f"plans-{name}.json" for name in everything}
    for name in () if arguments.saved else arguments.models or everything:
        job = (plans_scale.run, name) if name in plans_scale.CASES else (compare, name, arguments.repeats)
        files[name].write_text(json.dumps(in_own_process(MEMORY_CAP_GIB, *job), indent=1) + "\n")
    # Models that were not asked for keep the figures of their last run.
    results = {name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}
    print(*sections(results).values(), sep="\n\n")
    if arguments.publish:
        publish(results)


if __name__ == "__main__":
    main()
