"""The table, summary and picture in docs/planner.md."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.models import MODELS
from benchmarks.plans_models import HELD_OUT
from benchmarks.plans_scale import CASES
from benchmarks.publish import ROOT, grid_in_percent, markdown, rewrite

SHARES = (0.7, 0.5, 0.35)  # of the plain step's memory

Results = dict[str, dict[str, Any]]
Figures = dict[str, float]


class Point(NamedTuple):
    """One budget on one model. Where a way to fit it was not found, its figures are None."""

    model: str
    share: float
    plan: Figures | None
    chen: Figures | None
    recipe: Figures | None  # the fastest that fits
    recipe_name: str | None
    recipe_flops: float | None  # the fewest of any that fits


def _points(results: Results) -> Iterator[Point]:
    for model in results:
        found = results[model]["candidates"]
        for point in results[model]["points"]:
            best = min(point["contenders"], key=lambda name: found[name]["time"], default=None)
            flops = min((found[name]["flops"] for name in point["recipes"]), default=None)
            figures = (found.get(name) for name in (point["plan"], point["chen"], best))
            yield Point(model, point["share"], *figures, best, flops)


def _cell(figures: Figures | None) -> str:
    return "none fits" if figures is None else f"{figures['time']:+.1%}, {figures['flops']:.1%}"


def _table(results: Results) -> str:
    rows = (
        [
            point.model,
            f"{point.share:.0%}",
            f"{point.plan['memory']:.1%}" if point.plan else "",
            _cell(point.plan),
            _cell(point.recipe) + (f" ({point.recipe_name})" if point.recipe_name else ""),
            _cell(point.chen),
        ]
        for point in _points(results)
    )
    return markdown(["model", "budget", "plan's memory", "plan", "fastest recipe", "`solver=chen`"], rows)


def _summary(results: Results) -> str:
    points = list(_points(results))
    pairs = [(p.plan, p.recipe, p.recipe_flops or 0) for p in points if p.plan and p.recipe]
    if not pairs:
        return ""
    time = sum(plan["time"] for plan, _, _ in pairs) / sum(recipe["time"] for _, recipe, _ in pairs)
    flops = sum(plan["flops"] for plan, _, _ in pairs) / sum(fewest for _, _, fewest in pairs)
    faster = sum(plan["time"] < recipe["time"] for plan, recipe, _ in pairs)
    planned = [point for found in results.values() for point in found["points"] if point["plan"]]
    within = sum(point.plan["memory"] <= point.share for point in points if point.plan)
    first = next(iter(results.values()))
    return (
        f"A recipe fits {len(pairs)} of these budgets too, and the plan is faster at {faster}. In sum the "
        f"plans take **{time:.2f}** of the recipes' extra time and {flops:.2f} of their recomputed FLOPs. Of "
        f"{len(planned)} plans, {within} were measured within budget, and "
        f"{sum(point['exact'] for point in planned)} gave bitwise the plain loss and gradients. Times are "
        f"from {first['repeats']} steps, on torch {first['torch']}."
    )


def _least(results: Results) -> str:
    rows = (
        [
            model,
            f"{found['least']:.1%}",
            f"{found['least_recipe']:.1%}",
            f"{max(point['planning_seconds'] for point in found['points']):.1f} s",
        ]
        for model, found in results.items()
    )
    return markdown(["model", "least step memory", "least of any recipe", "longest time to plan"], rows)


def sections(results: Results) -> dict[str, str]:
    """The page's generated parts, by the names of their markers."""
    fitted, held_out = (
        {name: results[name] for name in names if name in results} for names in (MODELS, HELD_OUT)
    )
    large = (
        [case.label, f"{found['planning_seconds']:.0f} s", f"{found['resident_bytes'] / 2**20:,.0f} MiB"]
        for name, case in CASES.items()
        if (found := results.get(name))
    )
    return {
        "plans": f"{_table(fitted)}\n\n{_summary(fitted)}",
        "held out": f"{_table(held_out)}\n\n{_summary(held_out)}",
        "least": _least(fitted | held_out),
        "scale": markdown(["plan", "processor time", "the process's peak RAM"], large),
    }


def _draw(results: Results) -> None:
    from matplotlib.figure import Figure

    styles = {"plan": ("ckconf plan", "o-", "tab:red"), "recipe": ("fastest recipe", "s--", "dimgray")}
    styles["chen"] = "Chen et al.", "^:", "tab:blue"
    figure = Figure(figsize=(12, 7), layout="constrained")
    points = list(_points(results))
    for index, model in enumerate(dict.fromkeys(point.model for point in points), start=1):
        panel = figure.add_subplot(2, 3, index, title=model, xlabel="budget, of plain step memory")
        for field, (label, line, colour) in styles.items():
            found = {p.share: f["time"] for p in points if p.model == model and (f := getattr(p, field))}
            panel.plot(list(found), list(found.values()), line, color=colour, label=label)
        panel.axhline(0, color="black", linewidth=0.5)
        panel.set(xlim=(0.3, 0.75), xticks=SHARES, ylabel="extra time")
        grid_in_percent(panel)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(ROOT / "docs/images/plans.png", dpi=90)


def publish(results: Results) -> None:
    parts = sections(results)
    if "example" in results:
        parts["example"] = f"```yaml\n{results['example']['policy']}```"
    rewrite(ROOT / "docs/planner.md", parts)
    _draw({name: results[name] for name in MODELS if name in results})
