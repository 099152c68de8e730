"""The reports of a run's ranks, as closing lines and as its summary. This imports no torch."""

from collections.abc import Iterator, Sequence

from ckconf.policy import format_size
from ckconf.report.json_text import Document

_RANK_KEYS = (
    "rank",
    "estimated_peak_bytes",
    "measured_peak_bytes",
    "measured_step_bytes",
    "host_bytes",
    "disk_bytes",
    "estimated_reserved_bytes",
    "measured_reserved_bytes",
    "measured_by_device",
)
_NOT_IN_SUMMARY = (
    "only_evaluates",
    "rank",
    "error",
    "is_bad_input",
    "policy_yaml",
    "regions",
    "host_bytes",
    "disk_bytes",
)


def closing_lines(reports: Sequence[Document], *, has_failed: bool) -> Iterator[str]:
    """What was applied, and the estimated peak beside the measured one, for each model and rank."""
    trained = sorted((each for each in reports if "model" in each), key=lambda each: each["rank"])
    has_ranks = any(each["rank"] or (each["estimate"] or {}).get("world_size", 1) > 1 for each in trained)
    for report in trained:
        peak, estimated = report["measured_peak_bytes"], report["estimated_peak_bytes"]
        if has_failed and not (report["measured_step_bytes"] or report["peak_is_in_a_step"]):
            continue
        if report["rank"] == 0:
            regions = f"{report['regions']} region{'' if report['regions'] == 1 else 's'}"
            yield f"{report['policy_source']} on {report['model']}: {regions}"
        measured, rank = report["measured_step_bytes"], f"rank {report['rank']}: " if has_ranks else ""
        figures = [f"estimated {_size(estimated)}", f"measured {_size(measured)}"]
        if measured and estimated:
            figures[1] += f" ({round(measured / estimated - 1, 3) or 0:+.1%})"
        if baseline := report["baseline_peak_bytes"]:
            figures.append(f"without ckconf {format_size(baseline)}")
        if not _only_evaluates(report):
            yield f"{rank}peak: {', '.join(figures)}"
        if peak:
            where = "in a step" if report["peak_is_in_a_step"] else "between steps"
            yield f"{rank}whole run: measured {format_size(peak)}, {where}"
        if report["measured_reserved_bytes"]:
            estimated, measured = (
                _size(report[f"{how}_reserved_bytes"]) for how in ("estimated", "measured")
            )
            yield f"{rank}reserved: estimated {estimated}, measured {measured}"
        if report["rank"] == 0:
            yield from _remarks(report, has_failed)


def _only_evaluates(report: Document) -> bool:
    return report.get("only_evaluates", False)


def _remarks(report: Document, has_failed: bool) -> Iterator[str]:
    if (validated := report["validated_peak_bytes"] or 0) > (report["estimated_peak_bytes"] or 0):
        yield f"a larger batch than the measured one was estimated at {format_size(validated)}."
    if report["evaluation_peak_bytes"]:
        yield f"with gradients off, the highest estimate was {format_size(report['evaluation_peak_bytes'])}."
    if report["estimate_is_partial"]:
        yield "the estimate is of the models' calls, without the script's own loss."
    if report["other_models_bytes"]:
        yield f"the script's other models hold {format_size(report['other_models_bytes'])} of that."
    if report["unmeasured_because"]:
        yield f"not all was measured: {report['unmeasured_because']}."
    if report["card"] and report["fits"] and not has_failed:
        yield f"it fits the {report['card']}, with {format_size(report['spare_bytes'])} to spare."


def summary_of(reports: Sequence[Document], *, has_failed: bool) -> Document:
    """Of the model that was trained last. `models` has the peaks of each. A failed run is not said to fit."""
    trained = [each for each in reports if "model" in each]
    trained = [each for each in trained if not _only_evaluates(each)] or trained
    latest = sorted({each["rank"]: each for each in trained}.values(), key=lambda each: each["rank"])
    first = (
        latest[0] if latest else {"model": None, "estimated_peak_bytes": None, "baseline_peak_bytes": None}
    )
    fits = min((each["fits"] for each in latest if each["fits"] is not None), default=None)
    is_in_doubt = has_failed or any(each["fits"] is None for each in trained)
    return {
        **{key: value for key, value in first.items() if key not in _NOT_IN_SUMMARY},
        "measured_peak_bytes": max(
            filter(None, (each["measured_peak_bytes"] for each in latest)), default=None
        ),
        "measured_reserved_bytes": max(
            filter(None, (each["measured_reserved_bytes"] for each in latest)), default=None
        ),
        "fits": None if is_in_doubt and fits else fits,
        "ranks": [{key: each[key] for key in _RANK_KEYS} for each in latest],
        "models": [{key: each[key] for key in ("model", *_RANK_KEYS)} for each in trained],
        "warnings": list(dict.fromkeys(warning for each in reports for warning in each["warnings"])),
    }


def _size(nbytes: int | None) -> str:
    return "unknown" if nbytes is None else format_size(nbytes)
