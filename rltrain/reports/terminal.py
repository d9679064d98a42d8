"""A report as plain text. Nothing in it is markup, and nothing is cut to fit, so that it can be piped and pasted."""

from collections.abc import Sequence

from rich.cells import cell_len

from rltrain.reports.report import Group, Report, Section
from rltrain.reports.runs import FRAMES
from rltrain.reports.text import compact, count, printable

_HEADINGS = ("Group", "n", "IQM", "95% interval", "Frames", "P(top beats it)", "Verdict")


def as_text(report: Report) -> str:
    blocks = [_section(section) for section in report.sections]
    if runs := report.left_out:
        lines = [f"  {run.status}: {run.folder}: {' '.join(str(run.cause).split())}" for run in runs]
        blocks.append([f"{count(len(runs), 'run')} left out", *lines])
    return "\n\n".join("\n".join(map(printable, block)) for block in blocks)


def _section(section: Section) -> list[str]:
    columns = len(_HEADINGS) if section.comparisons else len(_HEADINGS) - 2
    rows = [row[:columns] for row in [_HEADINGS, *(_row(section, group) for group in section.groups)]]
    return [section.label, *_aligned(rows), section.conclusion, *section.notes]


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


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def pad(cell: str, width: int, heading: str) -> str:
        space = " " * (width - cell_len(cell))
        return f"  {cell}{space}" if heading in ("Group", "Verdict") else f"  {space}{cell}"

    return ["".join(map(pad, row, widths, _HEADINGS)).rstrip() for row in rows]
