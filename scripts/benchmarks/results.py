"""The measurements so far, kept in a JSON file, and what follows from them."""

import json
import statistics
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import NamedTuple

from benchmarks import environment
from benchmarks.measure import Result
from benchmarks.rows import Row
from benchmarks.sides import Side


class Figures(NamedTuple):
    """One side of a row, over its repeats."""

    side: Side
    values: list[float]
    results: list[Result]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def megabytes(self) -> float:
        return max(result["megabytes"] for result in self.results)


class Comparison(NamedTuple):
    row: Row
    ours: Figures
    others: list[Figures]

    def lead(self, other: Figures) -> float:
        """How many times as fast the first side is."""
        return other.median / self.ours.median if self.row.unit == "s" else self.ours.median / other.median

    @property
    def rival(self) -> Figures:
        return min((other for other in self.others if not other.side.aside), key=self.lead)

    @property
    def ratio(self) -> float:
        return self.lead(self.rival)


class Results:
    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text()) if path.exists() else {"machine": environment.describe()}
        self.path, self.machine, self.measurements = path, saved["machine"], saved.get("measurements", [])

    def of(self, row: Row, side: Side) -> list[dict]:
        """One for each repeat. Those of a command that has changed since do not count."""
        wanted = {"row": row.name, "side": side.label, "command": asdict(side.command)}
        return [each for each in self.measurements if wanted.items() <= each.items()]

    def add(self, row: Row, side: Side, seed: int, results: list[Result]) -> None:
        origin = {"seed": seed, "commit": environment.commit(), "date": date.today().isoformat()}
        self.measurements.append(
            {"row": row.name, "side": side.label, **origin, "command": asdict(side.command), "results": results}
        )
        self.save(self.path)

    def forget(self, rows: list[Row]) -> None:
        self.measurements = [each for each in self.measurements if each["row"] not in {row.name for row in rows}]

    def save(self, path: Path) -> None:
        lines = ",\n".join(map(json.dumps, self.measurements))
        draft = path.with_suffix(".draft")
        draft.write_text(f'{{"machine": {json.dumps(self.machine)},\n"measurements": [\n{lines}\n]}}\n')
        draft.replace(path)

    def unequal_work(self, row: Row) -> str | None:
        """What each side counted, if they differ."""
        counted = [
            (side.label, result["work"])
            for side in row.sides
            for measurement in self.of(row, side)
            for result in measurement["results"]
            if "work" in result
        ]
        if all(work == counted[0][1] for _, work in counted):
            return None
        return "\n    ".join(dict.fromkeys(f"{label}: {work}" for label, work in counted))

    def compare(self, row: Row) -> Comparison | None:
        """None until every side is measured, and unless they all did the same work."""
        if len(row.sides) == 1 or not all(self.of(row, side) for side in row.sides) or self.unequal_work(row):
            return None
        ours, *others = (self.figures(row, side) for side in row.sides)
        return Comparison(row, ours, others)

    def figures(self, row: Row, side: Side) -> Figures:
        repeats = [measurement["results"] for measurement in self.of(row, side)]
        values = [statistics.mean(map(side.figure, copies)) for copies in repeats]
        return Figures(side, values, [result for copies in repeats for result in copies])
