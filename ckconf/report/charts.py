"""The report's charts, as SVG to put inside a page."""

import io
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from ckconf.memory.results import Estimate, Phase, Sample
from ckconf.report.results import CurvePoint

P = ParamSpec("P")

_INK, _FAINT, _GRID, _ALARM = "#1f2933", "#66727f", "#e4e8ec", "#c62828"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 10,
    "text.color": _INK,
    "axes.edgecolor": _FAINT,
    "axes.labelcolor": _FAINT,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "xtick.color": _FAINT,
    "ytick.color": _FAINT,
    "grid.color": _GRID,
    "legend.frameon": False,
}
_WIDE, _HALF = (11.0, 3.5), (5.4, 3.4)
# Each phase has the same width under every policy, so that the curves line up.
_PHASE_WIDTHS: dict[Phase, float] = {"forward": 1.0, "backward": 2.0, "optimizer": 0.4}
_FARTHEST_LIMIT = 5  # times the highest peak
_CURVE, _CHOSEN = "#0072b2", "#d55e00"
_BACKING = {"facecolor": "white", "edgecolor": "none", "pad": 1}  # for a label that a line may cross
# In the order of stacking. What a policy cannot change is cool, and what it can is warm.
_KIND_COLOURS = {
    "parameters": "#2b4a6f",
    "buffers": "#6a994e",
    "optimizer state": "#5b87b5",
    "gradients": "#a5c8e4",
    "communication": "#8e7cc3",
    "batch": "#adb5bd",
    "activations": "#e4572e",
    "recomputed activations": "#f3a05a",
    "temporaries": "#f7d9a8",
    "workspace": "#a67c52",
}


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    estimate: Estimate


@dataclass(frozen=True)
class Limit:
    """A line across a chart."""

    label: str
    bytes: int


def _as_svg(draw: Callable[P, Figure]) -> Callable[P, str]:
    def render(*args: P.args, **kwargs: P.kwargs) -> str:
        text = io.StringIO()
        # The salt keeps one chart's ids from another's, and the same from run to run.
        with matplotlib.rc_context({**_STYLE, "svg.hashsalt": draw.__name__}):
            metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
            draw(*args, **kwargs).savefig(text, format="svg", metadata=metadata, transparent=True)
        svg = text.getvalue()
        return svg[svg.index("<svg") :]

    return render


@_as_svg
def memory_over_step(series: Sequence[Series], limit: Limit | None) -> Figure:
    figure, axes, unit = _memory_axes(_WIDE, [each.estimate.peak_bytes for each in series], limit)
    lines = []
    for index, each in enumerate(series):
        x, y = _aligned(each.estimate.timeline)
        # Earlier lines are wider, so that one which a later one covers still shows.
        width = 1.1 + 0.9 * (1 - index / len(series))
        lines += axes.plot(x, y / unit, color=each.colour, linewidth=width)
        axes.plot(x[y.argmax()], y.max() / unit, "o", color=each.colour, markeredgecolor="white", zorder=3)

    phases = [phase for phase, _ in _runs(series[0].estimate.timeline)]
    edges = np.cumsum([0, *(_PHASE_WIDTHS[phase] for phase in phases)])
    for phase, left, right in zip(phases, edges, edges[1:], strict=False):
        if phase == "backward":
            axes.axvspan(left, right, color=_GRID, alpha=0.35, linewidth=0, zorder=0)
    labels = phases if len(phases) <= 9 else [phase[0] for phase in phases]
    axes.set_xticks((edges[:-1] + edges[1:]) / 2, labels)
    axes.tick_params(axis="x", length=0)
    axes.set_xlim(0, edges[-1])
    figure.legend(lines, [_short(each.name) for each in series], loc="outside right upper")
    return figure


@_as_svg
def memory_against_recomputation(series: Sequence[Series], limit: Limit | None) -> Figure:
    figure, axes, unit = _memory_axes(_HALF, [each.estimate.peak_bytes for each in series], limit)
    points = [(each.estimate.recomputed_fraction, each.estimate.peak_bytes / unit) for each in series]
    right = max(0.05, *(x for x, _ in points))
    axes.set_xlim(-0.04 * right, 1.3 * right)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_xlabel("extra FLOPs")

    gap = 0.07 * axes.get_ylim()[1]
    labelled: list[tuple[float, float]] = []
    for (x, y), each in sorted(zip(points, series, strict=True), key=lambda pair: pair[0][1]):
        axes.plot(x, y, "o", color=each.colour, markersize=8, markeredgecolor="white", zorder=3)
        # A label takes the nearest free line, and if that is not its point's, a thread leads there.
        taken = [other_y for other_x, other_y in labelled if abs(other_x - x) < 0.2 * right]
        heights = (y + gap * lines for away in itertools.count() for lines in (away, -away))
        height = next(
            h for h in heights if h > gap / 2 and all(abs(h - other) > 0.9 * gap for other in taken)
        )
        thread = {"arrowstyle": "-", "color": each.colour, "linewidth": 0.6, "relpos": (0, 0.5), "shrinkB": 5}
        place = (x + 0.04 * right, height)
        axes.annotate(
            _short(each.name),
            (x, y),
            place,
            color=each.colour,
            va="center",
            bbox=_BACKING,
            arrowprops=thread if height != y else None,
        )
        labelled.append((x, height))
    return figure


@_as_svg
def memory_against_time(
    curve: Sequence[CurvePoint], chosen: CurvePoint | None, limit: Limit | None
) -> Figure:
    figure, axes, unit = _memory_axes(_WIDE, [point.peak_bytes for point in curve], limit)
    ordered = sorted(curve, key=lambda point: point.extra_time)
    x, y = [point.extra_time for point in ordered], [point.peak_bytes / unit for point in ordered]
    axes.step(x, y, "o-", where="post", color=_CURVE, markersize=4, linewidth=1.5)
    if chosen:
        place = (chosen.extra_time, chosen.peak_bytes / unit)
        axes.plot(*place, "o", color=_CHOSEN, markersize=10, markeredgecolor="white")
        axes.annotate("the plan", place, (9, 6), textcoords="offset points", color=_CHOSEN, bbox=_BACKING)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("predicted extra time")
    return figure


@_as_svg
def peak_by_kind(series: Sequence[Series]) -> Figure:
    figure = Figure(figsize=_HALF, layout="constrained")
    axes = figure.subplots()
    unit_name, unit = _unit(max(each.estimate.peak_bytes for each in series))
    kinds = dict.fromkeys(kind for each in series for kind in each.estimate.by_kind)
    rows, left = np.arange(len(series)), np.zeros(len(series))
    for kind in sorted(kinds, key=lambda kind: [*_KIND_COLOURS, kind].index(kind)):
        widths = np.array([each.estimate.by_kind.get(kind, 0) / unit for each in series])
        axes.barh(rows, widths, left=left, height=0.66, color=_KIND_COLOURS.get(kind, _FAINT), label=kind)
        left += widths
    axes.set_yticks(rows, [_short(each.name) for each in series], color=_INK)
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.set_xlim(0, 1.02 * left.max())
    axes.set_xlabel(unit_name)
    axes.grid(axis="x")
    figure.legend(loc="outside upper center", ncols=4, fontsize=9, handlelength=1, columnspacing=1)
    return figure


def _memory_axes(
    size: tuple[float, float], peaks: Sequence[int], limit: Limit | None
) -> tuple[Figure, Axes, int]:
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    if limit and limit.bytes > _FARTHEST_LIMIT * max(peaks):
        limit = None  # it would flatten the curves
    top = max(*peaks, limit.bytes if limit else 0)
    unit_name, unit = _unit(max(peaks))
    axes.set_ylim(0, 1.1 * top / unit)
    axes.set_ylabel(unit_name)
    axes.grid(axis="y")
    if limit:
        axes.axhline(limit.bytes / unit, color=_ALARM, linestyle=(0, (5, 3)), linewidth=1.2, gid="budget")
        axes.text(
            0.995,
            limit.bytes / unit,
            limit.label,
            color=_ALARM,
            ha="right",
            va="bottom",
            transform=axes.get_yaxis_transform(),
        )
    return figure, axes, unit


def _unit(size: int) -> tuple[str, int]:
    return next(
        (name, unit)
        for name, unit in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        if size >= unit or name == "KiB"
    )


def _runs(timeline: Sequence[Sample]) -> list[tuple[Phase, list[Sample]]]:
    return [(phase, list(run)) for phase, run in itertools.groupby(timeline, lambda sample: sample.phase)]


def _aligned(timeline: Sequence[Sample]) -> tuple[np.ndarray, np.ndarray]:
    x: list[float] = []
    left = 0.0
    for phase, samples in _runs(timeline):
        start, span = samples[0].progress, samples[-1].progress - samples[0].progress or 1
        x += [left + _PHASE_WIDTHS[phase] * (sample.progress - start) / span for sample in samples]
        left += _PHASE_WIDTHS[phase]
    return np.array(x), np.array([sample.bytes for sample in timeline])


def _short(name: str, limit: int = 22) -> str:
    return name if len(name) <= limit else f"…{name[1 - limit :]}"
