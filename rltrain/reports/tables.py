"""A report as tables: JSON and CSV for other programs, and text with no markup, which can be piped and pasted."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from rltrain.core.console import table
from rltrain.reports.report import Group, Report, Section
from rltrain.reports.runs import FRAMES, SECONDS
from rltrain.reports.text import compact, count, printable

Row = tuple[Any, ...]


def as_json(report: Report) -> str:
    tables = {
        name: [dict(zip(columns.split(), row, strict=True)) for row in rows(report)]
        for name, (rows, columns) in _TABLES.items()
        if name != "curves"
    }
    return json.dumps(tables, allow_nan=False)


def as_csv(report: Report, name: str) -> bytes:
    rows, columns = _TABLES[name]
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(_cell, row) for row in [columns.split(), *rows(report)]
    )
    return text.getvalue().encode()


def _cell(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value)
    if isinstance(value, str):  # a spreadsheet runs what starts like a formula, unless an apostrophe comes first
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + printable(value)
    return value


def _envs(report: Report) -> Iterator[Row]:
    for each in report.sections:
        winner = each.winner and each.winner.label
        yield (
            each.label,
            each.measure,
            each.curve_measure,
            winner,
            each.conclusion,
            each.notes,
            each.settings,
            each.goal,
        )


def _groups(report: Report) -> Iterator[Row]:
    for section in report.sections:
        for group in section.groups:
            sample, n = group.sample, len(group.scored)
            scores = (
                (sample.iqm, *(sample.interval or [None] * 2), sample.scores.mean().item()) if sample else [None] * 4
            )
            lengths = group.length(FRAMES), group.length(SECONDS)
            yield section.label, group.label, n, len(group.runs) - n, *scores, *lengths, group.settings


def _comparisons(report: Report) -> Iterator[Row]:
    for section in report.sections:
        for (first, second), result in section.comparisons.items():
            figures = result.probability, *result.interval, result.p_value
            verdict = "inconclusive" if result.doubt else "better"
            yield section.label, first.label, second.label, *figures, verdict, result.doubt


def _runs(report: Report) -> Iterator[Row]:
    for run in report.runs:
        home = [part.label for part in report.homes[run]] if run in report.homes else [None] * 2
        lengths = int(run.reached(FRAMES)), run.reached(SECONDS)
        yield *home, str(run.folder), run.seed, run.status, run.cause, run.score, *lengths


def _curves(report: Report) -> Iterator[Row]:
    for section in report.sections:
        for group in section.groups:
            for axis, curve in group.curves.items():
                if curve:
                    ends = [[None] * len(curve.x)] * 2 if curve.interval is None else curve.interval.tolist()
                    for x, *figures in zip(curve.x.tolist(), curve.iqm.tolist(), *ends, strict=True):
                        yield section.label, group.label, section.curve_measure, axis, x, curve.n, *figures


_TABLES = {
    "envs": (_envs, "env measure curve_measure winner conclusion notes settings goal"),
    "groups": (_groups, "env group n left_out iqm low high mean frames seconds settings"),
    "comparisons": (_comparisons, "env first second probability low high p_value verdict reason"),
    "runs": (_runs, "env group folder seed status cause score frames seconds"),
    "curves": (_curves, "env group measure axis x n iqm low high"),
}


def as_text(report: Report) -> str:
    blocks = [_section(section) for section in report.sections]
    if runs := report.left_out:
        lines = [f"  {run.status}: {run.folder}: {' '.join(str(run.cause).split())}" for run in runs]
        blocks.append([f"{count(len(runs), 'run')} left out", *lines])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _section(section: Section) -> list[str]:
    headings = "Group", "n", "IQM", "95% interval", section.unit.capitalize(), "P(top beats it)", "Verdict"
    columns = len(headings) if section.comparisons else len(headings) - 2
    rows = [row[:columns] for row in [headings, *(_row(section, group) for group in section.groups)]]
    lines = table(rows, to_the_right=range(1, len(headings) - 1)).split("\n")
    return [section.label, *(f"  {line}" for line in lines), section.conclusion, *section.notes]


def _row(section: Section, group: Group) -> Sequence[str]:
    n = f"{len(group.scored)}" + f" of {len(group.runs)}" * (len(group.scored) < len(group.runs))
    if not (sample := group.sample):
        return group.label, n, "-", "-", "-", "", ""
    chance, verdict = "", "best" if section.winner else "top"
    if result := section.against_top(group):
        chance = f"{result.probability:.0%} ({100 * result.interval[0]:.0f}-{result.interval[1]:.0%})"
        verdict = "inconclusive" if result.doubt else "worse"
    scores = section.show(sample.iqm), section.show_interval(sample) or "-"
    return group.label, n, *scores, compact(group.length(FRAMES) or 0), chance, verdict
