"""Results as Markdown tables, by the names of their places in docs/benchmarks.md."""

import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import pairwise

from benchmarks.results import Comparison, Figures, Results
from benchmarks.rows import Row

Line = Sequence[object]


def make_tables(rows: list[Row], results: Results) -> dict[str, str]:
    compared = [comparison for row in rows if (comparison := results.compare(row))]

    def section(*names: str) -> list[Comparison]:
        return [each for each in compared if each.row.section in names]

    tables = {
        "machine": _machine(results),
        **{name: _sides(section(name)) for name in ("peers", "avx2", "ranks", "gpu")},
        "work": _work(section("peers", "ranks", "gpu")),
        "stops": _stops(section("peers")),
        "runtime": _runtime(section("runtime")),
        "loading": _loading(section("loading")),
        "threads": _threads([row for row in rows if row.section == "threads"], results),
        "envs": _envs([row for row in rows if row.section == "envs"], results),
        "agents": _agents([row for row in rows if row.section == "agents"], results),
    }
    for row in rows:
        if row.section not in tables and (measured := results.of(row, row.sides[0])):
            tables[row.section] = measured[-1]["results"][0]["table"]
    return {name: markdown(*lines) for name, table in tables.items() if len(lines := list(table)) > 1}


def fill(page: str, tables: dict[str, str]) -> str:
    """Replace what stands between each ``<!-- table NAME -->`` and its ``<!-- end -->``."""
    return re.sub(
        r"(<!-- table (\w+) -->).*?(<!-- end -->)",
        lambda match: f"{match[1]}\n\n{tables.get(match[2], 'Not measured.')}\n\n{match[3]}",
        page,
        flags=re.DOTALL,
    )


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def markdown(header: Line, *lines: Line) -> str:
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in (header, ["---"] * len(header), *lines))


def _spread(figures: Figures) -> str:
    values = figures.values
    return f"{number(min(values))} to {number(max(values))}" if len(values) > 1 else "one run"


def _machine(results: Results) -> Iterator[Line]:
    """A column for each. The one with the most measurements stands for the rows that no other lists."""
    groups = sorted(results.by_machine(), key=lambda group: -len(group[1]))
    if not groups:
        return

    def listed(key: str, form: str = "{}") -> list[str]:
        return [", ".join(dict.fromkeys(form.format(each[key]) for each in measured)) for _, measured in groups]

    yield "Rows", "all others" if groups[1:] else "all", *listed("row", "`{}`")[1:]
    for key in dict.fromkeys(key for machine, _ in groups for key in machine):
        yield key, *(machine.get(key, "") for machine, _ in groups)
    yield "Date", *listed("date")


def _sides(compared: list[Comparison]) -> Iterator[Line]:
    yield "Work", "Side", "Median", "Range", "Runs", "Speed-up", "Process, s", "Peak MB"
    for each in compared:
        for figures in (each.ours, *each.others):
            first, lead = figures is each.ours, number(each.lead(figures))
            yield (
                each.row.title if first else "",
                figures.side.label,
                f"{number(figures.median)} {each.row.unit}",
                _spread(figures),
                len(figures.values),
                "" if first else f"**{lead}**" if figures is each.rival else lead,
                number(figures.seconds),
                number(figures.megabytes),
            )


def _work(compared: list[Comparison]) -> Iterator[Line]:
    """One side stands for all, since a row whose sides counted differently is not compared."""
    counted = {each.row.title: work for each in compared if (work := each.ours.results[0].get("work"))}
    names = list(dict.fromkeys(name for work in counted.values() for name in work))
    yield "Work", *map(str.capitalize, names)
    for title, work in counted.items():
        values = (work.get(name, "") for name in names)
        yield title, *(value if isinstance(value, str) else f"{value:,}" for value in values)


def _stops(compared: list[Comparison]) -> Iterator[Line]:
    yield "Work", "Side", "Frames of each run", "Mean return of each run"
    for each in compared:
        for figures in (each.ours, *each.others):
            if "score" in figures.results[0]:
                cells = ("; ".join(map(form.format_map, figures.results)) for form in ("{frames:,}", "{score:.0f}"))
                yield each.row.title if figures is each.ours else "", figures.side.label, *cells


def _threads(rows: list[Row], results: Results) -> Iterator[Line]:
    yield "Work", "`threads=auto`, frames/s", "`threads=1`, frames/s", "Times as fast", "Range"
    for row in rows:
        if (ratios := results.figures(row, row.sides[0])).values:
            rates = (statistics.median(result[key] for result in ratios.results) for key in ("auto", "one"))
            yield row.title, *map(number, rates), f"**{number(ratios.median)}**", _spread(ratios)


def _envs(rows: list[Row], results: Results) -> Iterator[Line]:
    yield "`env.num_envs`", "Frames/s", "Peak MB", "kB for each env added"
    runs = {int(row.name.rpartition("_")[2]): results.figures(row, row.sides[0]) for row in rows}
    sizes = {count: figures.megabytes for count, figures in runs.items() if figures.values}
    for fewer, count in pairwise([None, *sizes]):
        added = number(1000 * (sizes[count] - sizes[fewer]) / (count - fewer)) if fewer else ""
        yield f"{count:,}", number(runs[count].median), number(sizes[count]), added


def _agents(rows: list[Row], results: Results) -> Iterator[Line]:
    yield "Agents", "Frames/s", "VMAS, µs a frame", "rltrain, µs a frame", "Peak MB", "MB that training adds"
    for row in rows:
        for run in results.figures(row, row.sides[0]).results[:1]:
            theirs = 1e6 * run["simulator_seconds"] / run["work"]["frames"]
            figures = run["rate"], theirs, 1e6 / run["rate"] - theirs, run["megabytes"]
            yield row.name.rpartition("_")[2], *map(number, (*figures, run["megabytes"] - run["megabytes_before"]))


def _loading(compared: list[Comparison]) -> Iterator[Line]:
    yield "Format", "Frames", "Seconds", "Range", "Peak MB", "µs for each frame added", "Bytes for each frame added"
    for each in compared:
        sizes = {int(figures.side.label.replace(",", "")): figures for figures in (each.ours, *each.others)}
        for fewer, frames in pairwise([None, *sizes]):
            figures, added = sizes[frames], ["", ""]
            if fewer:
                rises = figures.median - sizes[fewer].median, figures.megabytes - sizes[fewer].megabytes
                added = [number(1e6 * rise / (frames - fewer)) for rise in rises]
            measured = number(figures.median), _spread(figures), number(figures.megabytes)
            yield "" if fewer else each.row.title, figures.side.label, *measured, *added


def _runtime(compared: list[Comparison]) -> Iterator[Line]:
    yield "Work", "Unit", "Measured", "Beside", "Outcome"
    for each in compared:
        for other in each.others:
            cells = [f"{it.side.label}: {number(it.median)} ({_spread(it)})" for it in (each.ours, other)]
            share = each.ours.median / other.median
            outcome = f"{share:.2f} times as long" if each.row.unit == "s" else f"{share:.0%} of the peak"
            yield each.row.title, each.row.unit, *cells, f"**{outcome}**"
