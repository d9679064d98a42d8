"""The measurements so far, kept in a JSON file, and what follows from them."""

import json
import statistics
from dataclasses import asdict
from datetime import date
from pathlib import Path
from typing import NamedTuple

from benchmarks import environment
from benchmarks.measure import Command, Result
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

    @property
    def seconds(self) -> float:
        return statistics.median(result["seconds"] for result in self.results)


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
        saved = json.loads(path.read_text()) if path.exists() else []
        self.path, groups = path, saved if isinstance(saved, list) else [saved]
        self.measurements = [each | {"machine": group["machine"]} for group in groups for each in group["measurements"]]

    def by_machine(self) -> list[tuple[dict[str, str], list[dict]]]:
        """Published rows may come from several machines, but all the measurements of one row come from one."""
        machines = {str(each["machine"]): each["machine"] for each in self.measurements}.values()
        return [(machine, [each for each in self.measurements if each["machine"] == machine]) for machine in machines]

    def of(self, row: Row, side: Side) -> list[dict]:
        """One for each repeat. Those of a command that has changed since do not count."""
        named = [each for each in self.measurements if (each["row"], each["side"]) == (row.name, side.label)]
        return [each for each in named if Command(**each["command"]) == side.command]

    def add(self, row: Row, side: Side, seed: int, machine: dict[str, str], results: list[Result]) -> None:
        origin = {"seed": seed, "commit": environment.commit(), "date": date.today().isoformat(), "machine": machine}
        self.measurements.append(
            {"row": row.name, "side": side.label, **origin, "command": asdict(side.command), "results": results}
        )
        self.save()

    def forget(self, rows: list[Row]) -> None:
        self.measurements = [each for each in self.measurements if each["row"] not in {row.name for row in rows}]

    def adopt(self, newer: "Results", rows: list[Row]) -> list[Row]:
        """Replace each of these rows of which ``newer`` has every side, and all of them did the same work."""
        whole = [row for row in rows if all(newer.of(row, side) for side in row.sides) and not newer.unequal_work(row)]
        self.forget(whole)
        self.measurements += [each for row in whole for side in row.sides for each in newer.of(row, side)]
        self.save()
        return whole

    def save(self) -> None:
        groups = []
        for machine, measurements in self.by_machine():
            lines = ",\n".join(json.dumps({key: it[key] for key in it if key != "machine"}) for it in measurements)
            groups.append(f'{{"machine": {json.dumps(machine)},\n"measurements": [\n{lines}\n]}}')
        draft = self.path.with_suffix(".draft")
        draft.write_text("[" + ",\n".join(groups) + "]\n")
        draft.replace(self.path)

    def unequal_work(self, row: Row) -> str | None:
        """What each side counted, if they differ in any count that both have."""
        counted = [
            (side.label, result["work"])
            for side in row.sides
            for measurement in self.of(row, side)
            for result in measurement["results"]
            if "work" in result
        ]
        counts = {count for _, work in counted for count in work.items()}
        if len(counts) == len(dict(counts)):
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
