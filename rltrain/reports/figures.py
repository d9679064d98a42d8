"""Charts, for papers and for the report's HTML page, which needs no network and runs no script."""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from rltrain.core.scoring import SEEDS_FOR_VERDICT
from rltrain.reports.grouping import show
from rltrain.reports.report import Group, Report, Section
from rltrain.reports.runs import EVALUATION, FRAMES, SECONDS, TRAINING
from rltrain.reports.statistics import Line, smooth
from rltrain.reports.text import compact, count, duration, printable, shorten, time_unit

# Each shows on white and on black.
_PALETTE = ("#2f7ed8", "#e8701a", "#1aa179", "#d6457f", "#8b63d9", "#c9a20a", "#22b0cc", "#a0673f")
GREY = "#9aa1ad"

_INK, _MUTED, _GRID = "#1c2330", "#5d6675", "#e4e7ec"
_STYLE = {
    "font.size": 10,
    "text.parse_math": False,  # a name with $ stays text
    "text.color": _INK,
    "axes.labelcolor": _MUTED,
    "axes.edgecolor": _GRID,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "grid.color": _GRID,
    "xtick.labelcolor": _MUTED,
    "ytick.labelcolor": _MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 6,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "rltrain",  # or else ids are random
    "pdf.fonttype": 42,  # publishers refuse type 3
}
_NO_DATE: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}
_ROWS_OF_SCORES = 30

Colours = Mapping[Group, str]


def choose_colours(report: Report) -> dict[Group, str]:
    """A label has the same colour in every env, if there are enough colours."""
    labels = list(dict.fromkeys(group.label for section in report.sections for group in section.named))
    return {
        group: _PALETTE[labels.index(group.label) if len(labels) <= len(_PALETTE) else rank]
        for section in report.sections
        for rank, group in enumerate(section.named)
    }


def as_image(report: Report, subject: str, kind: str) -> bytes:
    """A panel for each env, with its ``scores`` or with its curves over ``frames`` or ``seconds``."""
    colours = choose_colours(report)
    with _style():
        if subject == "scores":
            figure = _scores_figure(report.sections, colours, kind)
        else:
            figure = _curves_figure(report.sections, colours, subject, kind)
        return _save(figure, kind, bbox_inches="tight")


def inline_charts(section: Section, colours: Colours) -> list[str]:
    """SVG elements that take their colours from the page. Of the user's text they hold only a tag."""
    with _style():
        panels = [Figure(figsize=(5.4, 3.5)).add_axes((0.165, 0.15, 0.795, 0.82)) for _ in range(2)]
        for panel, axis in zip(panels, (FRAMES, SECONDS), strict=True):
            _draw_curves(panel, section, colours, axis)
            panel.yaxis.labelpad = 14  # a narrow page enlarges the text
        _mark_returns(panels)
        return [_inline(_save(panel.figure, "svg", transparent=True).decode()) for panel in panels]


def _inline(svg: str) -> str:
    svg = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    svg = re.sub(r'<g id="(?:(rank-\d+)|[^"]*)"', lambda found: f'<g class="of {found[1]}"' if found[1] else "<g", svg)
    svg = re.sub(r' xmlns(:xlink)?="[^"]*"|font-family: [^;"]*;?', "", svg)
    return svg.replace(_MUTED, "var(--muted)").replace(_GRID, "var(--line)").replace(GREY, "var(--grey)")


@contextmanager
def _style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # in an SVG, whose viewer has fonts of its own
        yield


def _save(figure: Any, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_NO_DATE[kind], **options)
    return file.getvalue()


def _curves_figure(sections: Sequence[Section], colours: Colours, axis: str, kind: str) -> Figure:
    columns = 2 if len(sections) == 4 else min(len(sections), 3) or 1
    rows = math.ceil(len(sections) / columns) or 1
    legends = [_legend(section, colours, kind) for section in sections]
    legend_height = 0.2 * max((sum(text.count("\n") + 1 for text in texts) for texts, _ in legends), default=0)
    figure = Figure(figsize=(6 if columns == 1 else 4.6 * columns, (3.5 + legend_height) * rows), layout="constrained")
    for place, (section, (texts, handles)) in enumerate(zip(sections, legends, strict=True)):
        panel = figure.add_subplot(rows, columns, place + 1, title=_text(section.label, kind, 44))
        _draw_curves(panel, section, colours, axis)
        _mark_returns([panel])
        legend = panel.legend(handles, ["-"] * len(texts), loc="upper left", bbox_to_anchor=(0, -0.2), borderpad=0)
        for entry, text in zip(legend.get_texts(), texts, strict=True):  # legend() would drop a name that starts with _
            entry.set_text(text)
    return figure


def _legend(section: Section, colours: Colours, kind: str) -> tuple[list[str], list[Line2D]]:
    entries: list[tuple[str, str, Any]] = []
    for group in section.named:
        score = f", final score {section.show(group.sample.iqm)}" if group.sample else ""
        entries.append((f"{group.label} (n={len(group.scored)}{score})", colours[group], "solid"))
    if others := len(section.groups) - len(entries):
        entries.append((count(others, "other group"), GREY, "solid"))
    if any(_unfinished(group, FRAMES) for group in section.groups):
        entries.append(("a run that did not finish", GREY, "dotted"))
    handles = [Line2D([], [], color=colour, linestyle=style, linewidth=2) for _, colour, style in entries]
    return [_text(text, kind, 52) for text, _, _ in entries], handles


def _draw_curves(panel: Axes, section: Section, colours: Colours, axis: str) -> None:
    for rank, group in reversed(list(enumerate(section.groups))):  # the best on top
        curve, named = group.curves[axis], group in colours
        look: dict[str, Any] = {"color": colours.get(group, GREY), "gid": f"rank-{rank}"}
        _draw_runs(
            panel, _unfinished(group, axis), linestyle="dotted", linewidth=1.2, alpha=0.9 if named else 0.4, **look
        )
        if curve is None:
            continue
        if named:
            _draw_runs(panel, curve.rest, linewidth=0.7, alpha=0.5, **look)
        if named and curve.interval is not None:
            # A single point has only the band's outline, as a bar.
            band: dict[str, Any] = {
                "linewidth": 5 if len(curve.x) == 1 else 0,
                "alpha": 0.17 if len(section.named) < 5 else 0.11,
            }
            panel.fill_between(curve.x, curve.interval[0], curve.interval[1], **band, **look)
        weight: dict[str, Any] = {"linewidth": 1.7} if named else {"linewidth": 0.8, "alpha": 0.45}
        panel.plot(curve.x, curve.iqm, marker="o" * (len(curve.x) == 1), markersize=4, **weight, **look)
    panel.autoscale_view()
    end = 1.02 * panel.dataLim.x1 if panel.dataLim.x1 > 0 else 1.0
    size, unit = time_unit(end) if axis == SECONDS else (1, "")
    ticks = [tick for tick in MaxNLocator(6, steps=[1, 2, 2.5, 5, 10]).tick_values(0, end / size) if tick <= end / size]
    panel.set_xticks([tick * size for tick in ticks], [compact(tick) for tick in ticks])
    panel.set(xlim=(0, end), xlabel=f"Wall time ({unit})" if unit else section.unit.capitalize())
    panel.set_ylabel(_axis_title(section.curve_measure))
    panel.grid(visible=False, axis="x")
    if not panel.has_data():
        panel.set(xticks=[], yticks=[])
        panel.text(0.5, 0.5, "Nothing is logged yet", color=_MUTED, ha="center", transform=panel.transAxes)


def _axis_title(measure: str, start: str = "") -> str:
    if measure in (EVALUATION, TRAINING):
        return f"{start}{measure} return".capitalize()
    return start + re.sub(r"[^\w/.-]", "?", shorten(measure, 40))


def _mark_returns(panels: Sequence[Axes]) -> None:
    """One scale, with a tick at or beyond each extreme, so that a plateau lies between two numbers."""
    if limits := [limit for panel in panels if panel.has_data() for limit in panel.dataLim.intervaly]:
        locator = MaxNLocator(8, steps=[1, 2, 2.5, 5, 10])
        ticks = np.asarray(locator.tick_values(*locator.nonsingular(min(limits), max(limits))))
        margin = 0.02 * np.ptp(ticks)
        for panel in panels:
            panel.set(yticks=ticks, ylim=(ticks[0] - margin, ticks[-1] + margin))


def _unfinished(group: Group, axis: str) -> list[Line]:
    runs = [run for run in group.runs if run.score is None and run.status != "repeated"]
    return [smooth(line) for run in runs if len((line := run.returns(group.curve_measure, axis))[0])]


def _draw_runs(panel: Axes, lines: Sequence[Line], linewidth: float, linestyle: str = "solid", **look: Any) -> None:
    if lines:
        segments = [np.column_stack(line) for line in lines]
        panel.add_collection(LineCollection(segments, linewidths=linewidth, linestyles=linestyle, **look))
    if points := [(x[0], y[0]) for x, y in lines if len(x) == 1]:
        panel.plot(*zip(*points, strict=True), linestyle="none", marker=".", markersize=3, **look)


def _scores_figure(sections: Sequence[Section], colours: Colours, kind: str) -> Figure:
    heights = [max(1, min(len(section.ranked), _ROWS_OF_SCORES)) for section in sections] or [1]
    figure = Figure(figsize=(8, 0.36 * sum(heights) + 0.95 * len(heights)), layout="constrained")
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    for place, section in enumerate(sections):
        groups = section.ranked[:_ROWS_OF_SCORES]
        cut = f", the top {len(groups)} of {len(section.ranked)}" * (len(groups) < len(section.ranked))
        panel = figure.add_subplot(grid[place], title=_text(section.label + cut, kind, 50))
        for row, group in enumerate(groups):
            assert group.sample is not None
            sample, colour = group.sample, colours.get(group, GREY)
            if sample.interval:
                panel.hlines(row, *sample.interval, color=colour, linewidth=11, alpha=0.3)
            panel.plot(sample.scores, [row] * len(sample.scores), "o", color=colour, markersize=3.5, markeredgewidth=0)
            panel.plot(sample.iqm, row, "|", color=_INK, markersize=14, markeredgewidth=1.8)
        labels = [_text(f"{group.label} (n={len(group.scored)})", kind, 44) for group in groups]
        panel.set_yticks(range(len(groups)), labels, color=_INK, fontsize=9)
        panel.set(ylim=(heights[place] - 0.4, -0.6), xlabel=_axis_title(section.measure, "Final "))
        panel.locator_params(axis="x", nbins=6)
        panel.grid(visible=False, axis="y")
    return figure


def _text(text: str, kind: str, width: int) -> str:
    """On two lines at most. A letter that the font lacks becomes an escape, since all such would look alike."""
    if kind != "svg":
        known = get_font(findfont("DejaVu Sans")).get_charmap()
        text = "".join(letter if ord(letter) in known else ascii(letter)[1:-1] for letter in text)
    first, *others = textwrap.wrap(text, width, break_on_hyphens=False) or [""]
    return f"{first}\n{shorten(' '.join(others), width)}".rstrip()


def as_html(report: Report, sources: Sequence[Path]) -> bytes:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, finalize=_printable, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"setting": show, "counted": count, "compact": compact, "duration": duration}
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
    return value if hasattr(value, "__html__") else printable(value)


def _scale(section: Section) -> Callable[[float], float]:
    """From a score to its place between the env's extremes, in percent."""
    scores = [run.score for group in section.groups for run in group.runs if run.score is not None]
    low, high = min(scores, default=0), max(scores, default=0)
    return lambda score: round(100 * (score - low) / (high - low), 2) if high > low else 50
