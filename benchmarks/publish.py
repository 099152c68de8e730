"""Saved results, and the tables and picture in docs/benchmarks.md that are made from them."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.compare import CANDIDATES, POLICIES, Row
from benchmarks.depth import DEPTHS, Point
from benchmarks.models import MODELS
from benchmarks.transfers import Transfer

ROOT = Path(__file__).parents[1]

Comparisons = dict[str, dict[str, Row]]


class Results:
    """One JSON file for each model and further benchmark, with the machine that it ran on."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def load(self, name: str) -> Any:
        path = self._directory / f"{name}.json"
        return json.loads(path.read_text())["results"] if path.exists() else None

    def save(self, name: str, machine: str, results: Any) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"machine": machine, "results": results}, indent=1)
        (self._directory / f"{name}.json").write_text(text + "\n")

    def machines(self) -> list[str]:
        paths = (self._directory / f"{name}.json" for name in (*MODELS, "depth", "gpu"))
        return sorted({json.loads(path.read_text())["machine"] for path in paths if path.exists()})

    def comparisons(self) -> Comparisons:
        saved = {model: rows for model in MODELS if (rows := self.load(model))}
        return {
            model: {name: Row(**rows[name]) for name in CANDIDATES if name in rows}
            for model, rows in saved.items()
        }


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _percent(share: float | None, sign: str = "") -> str:
    return "n/a" if share is None else f"{share:{sign}.1%}"


def _mib(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"


def _label(name: str) -> str:
    label = CANDIDATES[name].label
    return f"**ckconf** `{label}`" if name in POLICIES else label


def _model_table(model: str, rows: dict[str, Row]) -> str:
    plain = rows["plain"]
    duration = f", {plain.seconds:.2f} s" if plain.seconds else ""
    body = (
        [_label(name), _percent(row.memory), _percent(row.extra_time, "+"), _percent(row.recomputed_flops)]
        for name, row in rows.items()
        if name != "plain"
    )
    table = markdown(["recipe", "step memory", "extra time", "recomputed FLOPs"], body)
    return f"### {model}\n\nPlain step: {_mib(plain.step_bytes)}{duration}.\n\n{table}"


def _selective_table(comparisons: Comparisons) -> str:
    body = (
        [
            model,
            _percent(row.memory),
            _percent(row.extra_time, "+"),
            _percent(row.floor),
            row.recomputed_convolutions,
        ]
        for model, rows in comparisons.items()
        if (row := rows.get("selective"))
    )
    return markdown(["model", "step memory", "extra time", "floor", "recomputed convolutions"], body)


def _full_table(comparisons: Comparisons) -> str:
    body = []
    for model, rows in comparisons.items():
        if (ours := rows.get("full")) and (bare := rows.get("every_block")):
            time = None
            if ours.extra_time is not None and bare.extra_time is not None:
                time = (1 + ours.extra_time) / (1 + bare.extra_time) - 1
            body.append([model, _percent(ours.memory / bare.memory - 1, "+"), _percent(time, "+")])
    return markdown(["model", "step memory", "time"], body)


def _depth_table(points: list[Point]) -> str:
    body = []
    for stack, policy in dict.fromkeys((point.stack, point.policy) for point in points):
        series = [point for point in points if (point.stack, point.policy) == (stack, policy)]
        growth = series[-1].peak_bytes / series[-2].peak_bytes
        sizes = (_mib(point.peak_bytes) for point in series)
        body.append([f"{stack}, `{policy}`", *sizes, f"{growth:.2f}", max(p.most_runs for p in series)])
    depths = (f"{depth} blocks" for depth in DEPTHS)
    return markdown(["stack", *depths, f"{DEPTHS[-1]} over {DEPTHS[-2]}", "most runs of a block"], body)


def _gpu_table(transfers: list[Transfer]) -> str:
    body = ([row.label, _mib(row.step_bytes), _percent(row.extra_time, "+")] for row in transfers)
    return markdown(["recipe", "step memory", "time over the same with no offload"], body)


def tables(results: Results) -> dict[str, str]:
    """The text for each marked part of the page that there are results for."""
    parts = {"machine": "Measured on " + "; ".join(results.machines()) + "."}
    if comparisons := results.comparisons():
        parts["models"] = "\n\n".join(_model_table(model, rows) for model, rows in comparisons.items())
        parts["selective"] = _selective_table(comparisons)
        parts["full"] = _full_table(comparisons)
    if points := results.load("depth"):
        parts["depth"] = _depth_table([Point(**point) for point in points])
    if transfers := results.load("gpu"):
        parts["gpu"] = _gpu_table([Transfer(**transfer) for transfer in transfers])
    return parts


def rewrite(page: Path, parts: dict[str, str]) -> None:
    """Replace what stands between `<!-- begin NAME -->` and `<!-- end NAME -->`."""
    text = page.read_text(encoding="utf-8")
    for name, part in parts.items():
        marked = re.search(f"<!-- begin {name} -->\n(.*?)<!-- end {name} -->", text, re.DOTALL)
        if marked is None:
            raise ValueError(f"{page} has no markers for '{name}'")
        text = f"{text[: marked.start(1)]}\n{part}\n\n{text[marked.end(1) :]}"
    page.write_text(text, encoding="utf-8")


def grid_in_percent(panel: Any) -> None:
    from matplotlib.ticker import PercentFormatter

    panel.grid(alpha=0.3)
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))


def draw(comparisons: Comparisons, picture: Path) -> None:
    """Memory against time, a panel for each model that was timed."""
    from matplotlib.figure import Figure

    timed = {model: rows for model, rows in comparisons.items() if rows["plain"].seconds}
    if not timed:
        return
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    markers = dict(zip(CANDIDATES, "*1234osDvPX" + "o^<>sDvP", strict=True))
    handles = {}
    for index, (model, rows) in enumerate(timed.items(), start=1):
        panel = figure.add_subplot(2, 3, index, title=model, xlabel="step memory", ylabel="extra time")
        for name, row in rows.items():
            if row.extra_time is not None:
                colour = "tab:red" if name in POLICIES else "dimgray"
                handles[name] = panel.scatter(row.memory, row.extra_time, 55, colour, marker=markers[name])
        floor = panel.axhline(rows["plain"].floor or 0, color="tab:blue", linestyle=":")
        panel.set_xlim(0, 1.05)
        grid_in_percent(panel)
    shown = [name for name in CANDIDATES if name in handles]
    labels = [("ckconf " if name in POLICIES else "") + CANDIDATES[name].label for name in shown]
    figure.legend(
        [*map(handles.__getitem__, shown), floor], [*labels, "floor"], loc="outside lower center", ncols=4
    )
    picture.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(picture, dpi=90)
