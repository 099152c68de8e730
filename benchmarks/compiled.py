"""Plans, compiled and not, beside `torch.compile` with its own memory budget, at the same peak.

python -m benchmarks.compiled [MODEL ...] [--repeats N] [--saved] [--publish]
"""

import argparse
import copy
import os
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import ckconf
from benchmarks import models, plans_models, recipes, saved
from benchmarks.compiled_page import UNBUDGETED, publish, sections
from benchmarks.isolation import in_own_process
from benchmarks.models import Workload
from benchmarks.plans import CONTENDING, MEMORY_CAP_GIB, Bench

RESULTS = Path(__file__).with_name("results") / "compiled.json"

_MODELS = [*models.MODELS, *plans_models.HELD_OUT]
_COMPILERS_BUDGETS = (0.6, 0.3)
# Turns count the time of one thread, and would miss the disk's.
_NO_OFFLOADING: dict[str, Any] = {"offload": "none", "offload_weights": "none"}


class _InFloat64(TorchFunctionMode):
    """Norms and losses that ask for float32 would round the reference."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        function = Tensor.double if function is Tensor.float else function
        return function(*map(widened, args), **{key: widened(each) for key, each in (kwargs or {}).items()})


def _gradient(workload: Workload) -> tuple[Tensor, Tensor]:
    """Those of all weights as one vector, and the random state that the step leaves."""
    torch.manual_seed(0)
    workload.loss(workload.model, workload.batch).backward()
    found = [each.grad.flatten() for each in workload.model.parameters() if each.grad is not None]
    workload.model.zero_grad()
    return torch.cat(found), torch.get_rng_state()


def _true_gradient(workload: Workload) -> Tensor:
    model = copy.deepcopy(workload.model).double()
    if hasattr(model, "set_experts_implementation"):
        model.set_experts_implementation("eager")  # type: ignore[operator]  # grouped_mm has no float64
    batch = {key: each.double() if each.is_floating_point() else each for key, each in workload.batch.items()}
    with _InFloat64():
        return _gradient(replace(workload, model=model, batch=batch))[0]


class _Comparison(Bench):
    def __init__(self, model: str) -> None:
        super().__init__(model)
        self.details: dict[str, dict[str, Any]] = {}
        self._truth = _true_gradient(self.original)
        self._plain_gradient, self._plain_state = _gradient(self.workloads[self.add("plain", recipes.plain)])

    def add_compiler(self, name: str, budget: float) -> str:
        print(f"compiling for {name}", file=sys.stderr, flush=True)
        return self.add(name, recipes.compiled_blocks(budget), learns=True)

    def add_plan(self, name: str, budget: int, *, compiles: bool) -> str | None:
        try:
            policy = ckconf.plan(
                self.original.model, self.step, self.resident + budget, compile=compiles, **_NO_OFFLOADING
            )
        except ckconf.BudgetError:
            return None
        with warnings.catch_warnings(record=True, action="always", category=ckconf.CkconfWarning) as said:
            name = self.add_policy(name, policy)
        if name not in self.details:
            estimate = ckconf.estimate(self.original.model, self.step, policy)
            gradient, state = _gradient(self.workloads[name])
            self.details[name] = {
                "estimate_error": estimate.peak_bytes / (self.resident + self.memory[name]) - 1,
                "gradient_error": self._error(gradient),
                "has_same_random_state": torch.equal(state, self._plain_state),
                "warnings": sorted({str(each.message) for each in said or ()}),
                "policy": policy.to_yaml(),
            }
        return name

    def _error(self, gradient: Tensor) -> float:
        return float((gradient - self._truth).norm() / self._truth.norm())

    def candidate(self, name: str) -> dict[str, Any]:
        details = {"gradient_error": self._error(self._plain_gradient)} if name == "plain" else {}
        return {"step_bytes": self.memory[name], **self.details.get(name, details)}


def compare(model: str, repeats: int) -> dict[str, Any]:
    """Each of the compiler's budgets gives a peak, which the plans and the hand recipes must then fit."""
    bench = _Comparison(model)
    compilers = [bench.add_compiler(UNBUDGETED, 1.0)]
    compilers += [bench.add_compiler(f"compiler {share}", share) for share in _COMPILERS_BUDGETS]
    points: list[dict[str, Any]] = []
    for share, compiler in zip(_COMPILERS_BUDGETS, compilers[1:], strict=True):
        budget = bench.memory[compiler]
        points.append({
            "compiler": compiler,
            "compiled": bench.add_plan(f"compiled plan {share}", budget, compiles=True),
            "eager": bench.add_plan(f"eager plan {share}", budget, compiles=False),
            "recipes": bench.recipes_within(budget),
        })  # fmt: skip

    times = bench.extra_times((name for point in points for name in point["recipes"]), 1)
    finalists = list(compilers)
    for point in points:
        fastest = min(map(times.__getitem__, point["recipes"]), default=0)
        point["recipes"] = [name for name in point["recipes"] if times[name] <= fastest + CONTENDING]
        finalists += [point["compiled"], point["eager"], *point["recipes"]]
    times = bench.extra_times(finalists, repeats)
    return {
        "points": points,
        "candidates": {name: {"time": time, **bench.candidate(name)} for name, time in times.items()},
        "torch": torch.__version__,
        "repeats": repeats,
    }


def last_results() -> dict[str, Any]:
    """Of each model that has been measured."""
    results = saved.load(RESULTS)
    return {name: results[name] for name in _MODELS if name in results}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.compiled", description=__doc__.splitlines()[0]
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"by default all: {', '.join(_MODELS)}")
    parser.add_argument("--repeats", type=int, default=25, help="timed steps of each candidate")
    parser.add_argument("--saved", action="store_true", help="measure nothing: use the last results")
    parser.add_argument("--publish", action="store_true", help="rewrite the figures in docs/compile.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(_MODELS):
        parser.error(f"no such model: {', '.join(unknown)}")

    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    for name in () if arguments.saved else arguments.models or _MODELS:
        found = in_own_process(MEMORY_CAP_GIB, compare, name, arguments.repeats)
        saved.save(RESULTS, saved.load(RESULTS) | {name: found})
    results = last_results()
    print(*sections(results).values(), sep="\n\n")
    if arguments.publish:
        publish(results)


if __name__ == "__main__":
    main()
