"""The report as one HTML page, with no script and nothing to fetch."""

import itertools
import re
from collections.abc import Iterable, Sequence
from html import escape
from importlib import resources

from torch import nn

from ckconf.memory.results import Estimate, format_seconds
from ckconf.memory.room import Room
from ckconf.policy import format_size
from ckconf.report import charts
from ckconf.report.results import (
    Candidate,
    CurvePoint,
    Subject,
    format_change,
    format_count,
    saving,
    trial_notes,
)
from ckconf.report.tree import Treatment, tree_rows

_PLAIN_COLOUR = "#7b8794"
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#6f4fb3", "#8a9a1b", "#7f5539")


def render_page(
    *,
    subject: Subject,
    model: nn.Module,
    trials: Sequence[Candidate],
    baseline: Estimate,
    budget: Room | None,
    curve: Sequence[CurvePoint] = (),
    chosen: CurvePoint | None = None,
) -> str:
    colours = itertools.cycle(_COLOURS)
    shown = [
        (
            trial,
            charts.Series(
                trial.name, next(colours) if trial.assignment.specs else _PLAIN_COLOUR, trial.estimate
            ),
        )
        for trial in trials
        if trial.assignment and trial.estimate
    ]
    series = [each for _, each in shown]
    limit = _limit(trials, budget)
    sections = [
        _section("Peak memory", _summary(shown, baseline, budget), "summary"),
        _section("Memory over the step", charts.memory_over_step(series, limit), "timeline"),
        '<div class="pair">',
        _section(
            "Memory against recomputation", charts.memory_against_recomputation(series, limit), "tradeoff"
        ),
        _section("What holds the peak", charts.peak_by_kind(series), "kinds"),
        "</div>",
    ]
    if curve:
        chart = charts.memory_against_time(curve, chosen, limit)
        sections.append(_section("The planner's least memory for each cost in time", chart, "curve"))
    sections += [
        _section("Modules", _tree(model, [trial for trial, _ in shown]), "tree"),
        _section("Notes", _notes(trials, baseline), "notes"),
        _section("Policies", "".join(map(_policy_text, trials)), "policies"),
    ]
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(subject.model)}: memory by policy</title>
<style>{style}</style>
</head>
<body>
<header>
<p class="brand">ckconf</p>
<h1>{escape(subject.model_line)}</h1>
<p>{escape(subject.step_line)}</p>
</header>
<main>
{"".join(sections)}
</main>
</body>
</html>
"""


def _limit(trials: Sequence[Candidate], budget: Room | None) -> charts.Limit | None:
    """The lower of the budget and the capacity."""
    limits = [("budget", budget.spare(0), budget.reserve)] if budget else []
    rooms = {trial.fit.room for trial in trials if trial.fit}
    limits += [(room.card or "capacity", room.nbytes, room.reserve) for room in rooms]
    if not limits:
        return None
    name, size, reserve = min(limits, key=lambda limit: limit[1])
    return charts.Limit(f"{name}{' less reserve' if reserve else ''}, {format_size(size)}", size)


def _section(title: str, body: str, anchor: str) -> str:
    return (
        f'<section id="{anchor}"><h2>{title}</h2><div class="scroll">{body}</div></section>\n' if body else ""
    )


def _table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join(f"<tr>{''.join(row)}</tr>\n" for row in rows)
    return f"<table><thead><tr>{''.join(headers)}</tr></thead><tbody>\n{body}</tbody></table>"


def _cell(text: str, css: str = "", tag: str = "td") -> str:
    return f'<{tag} class="{css}">{escape(text)}</{tag}>'


def _summary(
    shown: Sequence[tuple[Candidate, charts.Series]], baseline: Estimate, budget: Room | None
) -> str:
    largest = max(each.estimate.peak_bytes for _, each in shown)
    has_devices = len(baseline.by_device) > 1
    fit = next((trial.fit for trial, _ in shown if trial.fit), None)
    rows = []
    for trial, each in shown:
        estimate = each.estimate
        offloaded = {"host": estimate.host_bytes, "disk": estimate.disk_bytes}
        figures = {
            "Estimated": format_size(estimate.peak_bytes),
            "Measured": format_size(trial.measured_peak_bytes) if trial.measured_peak_bytes else "",
            "Reserved": format_size(estimate.reserved_bytes) if estimate.reserved_bytes else "",
            **{name: format_size(peak) for name, peak in estimate.by_device.items() if has_devices},
            "Change": format_change(-saving(estimate.peak_bytes, baseline)),
            "Peak in": estimate.peak_phase,
            "Held for backward": format_size(estimate.activation_bytes),
            "Off device": ", ".join(
                f"{format_size(size)} to {place}" for place, size in offloaded.items() if size
            ),
            "FLOPs": format_change(estimate.recomputed_fraction),
            "Predicted time": format_seconds(estimate.step_seconds) if estimate.step_seconds else "",
            "Waiting for copies": format_seconds(wait) if (wait := estimate.copy_wait_seconds) else "",
            "Largest batch": f"{trial.largest.batch:,}" if trial.largest else "",
            "Most tokens": trial.largest.length_text if trial.largest else "",
            "Step": format_seconds(trial.step_seconds) if trial.step_seconds else "",
        }
        rows.append((trial, each, figures))
    titles = [title for title in rows[0][2] if any(figures.get(title) for _, _, figures in rows)]

    def cells(trial: Candidate, each: charts.Series, figures: dict[str, str]) -> list[str]:
        bar = f'<span style="width:{each.estimate.peak_bytes / largest:.1%};background:{each.colour}"></span>'
        return [
            f'<th title="{escape(trial.policy.description)}">{escape(trial.name)}</th>',
            f'<td class="bar">{bar}</td>',
            *(_cell(figures.get(title, ""), "figure") for title in titles),
            _verdict(budget.spare(each.estimate.peak_bytes)) if budget else "",
            _verdict(trial.fit.spare) if trial.fit else "",
        ]

    headers = ['<th colspan="2">Policy</th>', *(_cell(title, "figure", "th") for title in titles)]
    if budget:
        headers.append(_cell(f"In {format_size(budget.budget or 0)}", "figure", "th"))
    if fit:
        headers.append(_cell(f"In {fit.place}", "figure", "th"))
    return _table(headers, itertools.starmap(cells, rows))


def _verdict(spare: int) -> str:
    return _cell("fits", "figure fits") if spare >= 0 else _cell(f"{format_size(-spare)} over", "figure over")


def _tree(model: nn.Module, trials: Sequence[Candidate]) -> str:
    wrapping = {
        trial.name: trial.assignment for trial in trials if trial.assignment and trial.assignment.specs
    }
    rows = [
        [
            f'<th style="padding-left:{row.depth * 1.1 + 0.5:.1f}em"><code>{escape(row.name)}</code> '
            f"<small>{f'{row.count} &times; ' if row.count > 1 else ''}{escape(row.type)}</small></th>",
            _cell(format_count(row.parameters) if row.parameters else "", "figure"),
            *map(_treatment, row.treatments),
        ]
        for row in tree_rows(model, list(wrapping.values()))
    ]
    headers = [
        "<th>Module</th>",
        _cell("Parameters", "figure", "th"),
        *(_cell(name, "mode", "th") for name in wrapping),
    ]
    key = "A strong colour is a region, and a pale one lies inside a region. Identical layers share a row."
    return f'{_table(headers, rows)}<p class="key">{key}</p>'


def _treatment(treatment: Treatment | None) -> str:
    if treatment is None:
        return _cell("", "mode")
    if treatment.inherited:
        return _cell("", f"mode {treatment.mode} inside")
    text = ", ".join(filter(None, (treatment.mode, treatment.details)))
    return f'<td class="mode {treatment.mode}" title="rule {escape(treatment.rule)}">{escape(text)}</td>'


def _notes(trials: Sequence[Candidate], baseline: Estimate) -> str:
    notes = [(trial.name, trial.problem) for trial in trials if trial.problem]
    notes += [(trial.name, trial.fit.reason) for trial in trials if trial.fit and trial.fit.reason]
    notes += trial_notes(trials, baseline) + [("Assumed", note) for note in baseline.assumptions]
    items = [f"<li><b>{escape(about)}:</b> {_with_code(note)}</li>" for about, note in notes]
    return f"<ul>{''.join(items)}</ul>" if items else ""


def _with_code(note: str) -> str:
    return re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(note))


def _policy_text(trial: Candidate) -> str:
    return (
        f"<details><summary><b>{escape(trial.name)}</b> {escape(trial.policy.description)}</summary>"
        f"<pre>{escape(trial.policy.to_yaml())}</pre></details>\n"
    )
