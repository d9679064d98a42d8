"""A report as one HTML page, which needs no network and runs no script."""

from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from rltrain.reports import text
from rltrain.reports.figures import GREY, choose_colours, inline_charts
from rltrain.reports.grouping import show
from rltrain.reports.report import Report, Section
from rltrain.reports.statistics import SEEDS_FOR_VERDICT


def as_html(report: Report, sources: Sequence[Path]) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_printable, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"setting": show, "counted": text.count, "compact": text.compact, "duration": text.duration}
    environment.filters["percent"] = "{:.0%}".format
    template = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8"))
    colours = choose_colours(report)
    return template.render(
        report=report,
        sources=[str(source) for source in sources],
        colour=lambda group: colours.get(group, GREY),
        charts=lambda section: inline_charts(section, colours),
        scale=_scale,
        seeds_for_verdict=SEEDS_FOR_VERDICT,
    ).encode()


def _printable(value: Any) -> Any:
    return value if hasattr(value, "__html__") else text.printable(value)


def _scale(section: Section) -> Callable[[float], float]:
    """From a score to its place between the env's extremes, in percent."""
    scores = [run.score for group in section.groups for run in group.runs if run.score is not None]
    low, high = min(scores, default=0), max(scores, default=0)
    return lambda score: round(100 * (score - low) / (high - low), 2) if high > low else 50
