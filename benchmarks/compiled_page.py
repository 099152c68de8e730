"""The table, summary and picture in docs/compile.md."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.models import MODELS
from benchmarks.plans_models import HELD_OUT
from benchmarks.publish import ROOT, grid_in_percent, markdown, rewrite

UNBUDGETED = "compiler 1.0"

_TIE = 0.01  # of the plain step's time

Results = dict[str, dict[str, Any]]
Figures = dict[str, Any]


class Point(NamedTuple):
    """The peak that one of the compiler's budgets gives one model. What cannot fit that peak is None."""

    model: str
    plain: Figures
    unbudgeted: Figures
    compiler: Figures
    peer: Figures  # the fastest that fits, of the compiler's budgets and the hand recipes
    recipe: Figures | None  # the fastest hand recipe
    compiled: Figures | None
    eager: Figures | None

    @property
    def lead(self) -> float | None:
        """By how much of the plain step's time the better plan beats the fastest peer."""
        times = [plan["time"] for plan in (self.compiled, self.eager) if plan and self.fits(plan)]
        return self.peer["time"] - min(times) if times else None

    def fits(self, figures: Figures) -> bool:
        return figures["step_bytes"] <= self.compiler["step_bytes"]

    def memory(self, figures: Figures) -> float:
        return figures["step_bytes"] / self.plain["step_bytes"]


def _points(results: Results) -> Iterator[Point]:
    for model, result in results.items():
        found = result["candidates"]
        compilers = [found[UNBUDGETED], *(found[point["compiler"]] for point in result["points"])]
        for point in result["points"]:
            compiler, recipes = found[point["compiler"]], [found[name] for name in point["recipes"]]
            fitting = [each for each in compilers if each["step_bytes"] <= compiler["step_bytes"]]
            yield Point(
                model,
                found["plain"],
                found[UNBUDGETED],
                compiler,
                min(fitting + recipes, key=lambda each: each["time"]),
                min(recipes, key=lambda each: each["time"], default=None),
                found.get(point["compiled"]),
                found.get(point["eager"]),
            )


def _by_model(results: Results) -> dict[str, list[Point]]:
    return {model: list(_points({model: result})) for model, result in results.items()}


def _time(figures: Figures | None) -> str:
    return "none" if figures is None else f"{figures['time']:+z.0%}"


def _gradient_error(point: Point) -> float:
    return point.compiled["gradient_error"] / point.plain["gradient_error"] if point.compiled else 0.0


def _row(points: list[Point]) -> list[str]:
    first = points[0]
    cells = [first.model, f"{first.memory(first.unbudgeted):.0%}, {_time(first.unbudgeted)}"]
    for point in points:
        times = map(_time, (point.peer, point.compiled, point.eager))
        cells += [f"{point.memory(point.compiler):.0%}", " / ".join(times)]
    errors = [f"{point.compiled['estimate_error']:+z.1%}" for point in points if point.compiled]
    return [*cells, ", ".join(errors), f"{max(map(_gradient_error, points)):.2f}" if errors else ""]


def _table(results: Results) -> str:
    times = "peer / compiled / eager"
    header = ["model", "no budget", "budget 0.6", times, "budget 0.3", times, "estimates", "gradients"]
    return markdown(header, map(_row, _by_model(results).values()))


def _summary(results: Results) -> str:
    points = list(_points(results))
    leads = [(point.lead, point.model) for point in points if point.lead is not None]
    planned = [(point, point.compiled) for point in points if point.compiled]
    ours = sum(plan["time"] - point.unbudgeted["time"] for point, plan in planned)
    theirs = sum(point.compiler["time"] - point.unbudgeted["time"] for point, _ in planned)
    errors = [plan["estimate_error"] for _, plan in planned]
    (worst, model), first = min(leads), next(iter(results.values()))
    unfit = f" No plan fits {len(points) - len(leads)}." * (len(leads) < len(points))
    missing = ", ".join(name for name in MODELS | HELD_OUT if name not in results)
    return (
        f"- At **{sum(lead >= -_TIE for lead, _ in leads)} of these {len(points)}** peaks the better plan is "
        f"faster than the fastest peer, or within a point of it. At worst it is {-100 * worst:+.1f} points, "
        f"on {model}.{unfit}\n"
        f"- Over the compiled model with no budget, the {len(planned)} compiled plans take "
        f"**{100 * ours:+.0f}** points in sum, and the compiler's budgets {100 * theirs:+.0f}.\n"
        f"- {sum(point.fits(plan) for point, plan in planned)} of them were measured within budget. "
        f"{sum(abs(error) <= 0.05 for error in errors)} estimates are within 5% of the measured peak, and "
        f"all are between {min(errors):+z.1%} and {max(errors):+z.1%}.\n"
        f"- Their gradients' error is at most {max(map(_gradient_error, points)):.2f} times the plain "
        f"model's, and {sum(plan['has_same_random_state'] for _, plan in planned)} leave its random state.\n"
        f"- Times are from {first['repeats']} steps, on torch {first['torch']}."
        + f" Not yet measured: {missing}."
        * bool(missing)
    )


def sections(results: Results) -> dict[str, str]:
    """The page's generated parts, by the names of their markers."""
    return {"compiled": f"{_table(results)}\n\n{_summary(results)}"}


def _draw(results: Results) -> None:
    from matplotlib.figure import Figure

    styles = {
        "compiler": ("torch.compile, with budgets 1, 0.6 and 0.3", "D-", "tab:blue"),
        "recipe": ("fastest hand recipe", "s--", "dimgray"),
        "compiled": ("ckconf plan, compiled", "o-", "tab:red"),
        "eager": ("ckconf plan, eager", "^:", "tab:orange"),
    }
    figure, columns = Figure(figsize=(12, 8.5), layout="constrained"), math.ceil(len(results) / 3)
    for index, (model, points) in enumerate(_by_model(results).items(), start=1):
        panel = figure.add_subplot(3, columns, index, title=model, xlabel="step memory", ylabel="extra time")
        for field, (label, line, colour) in styles.items():
            shown = [points[0].unbudgeted] * (field == "compiler")
            shown += filter(None, (getattr(point, field) for point in points))
            memory, time = list(map(points[0].memory, shown)), [each["time"] for each in shown]
            panel.plot(memory, time, line, color=colour, label=label)
        panel.axhline(0, color="black", linewidth=0.5)
        panel.set_xlim(0, max(1.05, panel.get_xlim()[1]))
        grid_in_percent(panel)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(ROOT / "docs/images/compiled.png", dpi=90)


def publish(results: Results) -> None:
    rewrite(ROOT / "docs/compile.md", sections(results))
    _draw(results)
