"""Measures rltrain beside its peers. Run it on a quiet Linux machine. A stopped benchmark continues where it was."""

import argparse
import compileall
import shutil
import sys
from pathlib import Path

from benchmarks import chart
from benchmarks.environment import PEERS_PYTHON, ROOT, describe, gpu, install_peers, vector_instructions
from benchmarks.measure import MeasurementError, measure
from benchmarks.results import Results
from benchmarks.rows import Row, all_rows
from benchmarks.sides import Side
from benchmarks.tables import fill, make_tables, number

PAGE = ROOT / "docs/benchmarks.md"
Turn = tuple[Row, Side, int]  # with its seed


def program(name: str) -> Path:
    if not (found := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"there is no program {name}")
    return Path(found).absolute()  # not resolved, since a virtual environment's Python is a link


def offered_rows(quick: bool) -> list[Row]:
    return all_rows(quick, vector_instructions() == "AVX-512", bool(gpu()))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to measure (default: all)")
    parser.add_argument("--list", action="store_true", help="name the rows, with the time that each still needs")
    parser.add_argument("--repeats", type=int, default=3, help="of each side (default: 3; 0 only reports)")
    parser.add_argument("--redo", action="store_true", help="forget what was measured of these rows")
    parser.add_argument("--results", type=Path, help="the JSON file (default: outputs/benchmark/results.json)")
    parser.add_argument("--peers-python", type=program, help="run the peers with this Python, and install nothing")
    purpose = parser.add_mutually_exclusive_group()
    purpose.add_argument("--quick", action="store_true", help="check once that the rows work; the timings mean nothing")
    purpose.add_argument("--publish", action="store_true", help="replace these rows in docs/, and keep the others")
    purpose.add_argument("--redraw", action="store_true", help="only rewrite docs/ from the results that it holds")
    purpose.add_argument("--publish-from", type=Path, metavar="JSON", help="only publish these results, of any machine")
    options = parser.parse_args()
    if options.redraw or options.publish_from:
        if options.rows or options.list or options.redo or options.results:
            parser.error("--redraw and --publish-from measure nothing, so give no rows, --list, --redo or --results")
        if options.publish_from and not options.publish_from.is_file():
            parser.error(f"there is no file {options.publish_from}")
        return options
    if sys.platform != "linux":
        parser.error("it needs Linux, to pin processes to cores")
    names = [row.name for row in offered_rows(options.quick)]
    for name in set(options.rows) - set(names):
        parser.error(f"there is no row {name}. The rows are {', '.join(names)}")
    options.repeats = min(options.repeats, 1) if options.quick else options.repeats
    options.results = options.results or ROOT / f"outputs/benchmark/{'quick' if options.quick else 'results'}.json"
    return options


def turns_left(rows: list[Row], repeats: int, results: Results) -> list[Turn]:
    """Sides alternate, so that a change in the machine's speed falls on all of them alike."""
    fastest = [comparison.rival.side for row in rows if (comparison := results.compare(row))]
    return [
        (row, side, seed)
        for row in rows
        for seed in range(repeats)
        for side in row.sides
        if (not side.once or seed == 0 or side in fastest)
        and seed not in {each["seed"] for each in results.of(row, side)}
    ]


def minutes(turns: list[Turn]) -> float:
    return sum(side.estimate for _, side, _ in turns) / 60


def run(turns: list[Turn], results: Results, machine: dict[str, str], peers_python: Path) -> list[str]:
    """Returns the faults. One of them does not cost the other rows their measurements."""
    faults = []
    for done, (row, side, seed) in enumerate(turns):
        name = f"{row.name}, {side.label}, seed {seed}"
        print(f"[{minutes(turns[done:]):4.1f} min left] {name}: ", end="", flush=True)
        try:
            measured = measure(side.command, seed, peers_python, side.build)
        except MeasurementError as error:
            print(error)
            faults.append(f"{name}: {error}")
            continue
        results.add(row, side, seed, machine, measured)
        figure = f"{number(side.figure(measured[0]))} {row.unit}" if len(row.sides) > 1 else "done"
        print(f"{figure} (took {measured[0]['seconds']:.0f} s)")
    return faults


def write_reports(rows: list[Row], results: Results) -> None:
    """Beside the file of the results."""
    tables = make_tables(rows, results)
    text = "\n\n".join(f"## {name}\n\n{table}" for name, table in tables.items())
    print(f"\n{text}\n")
    report = results.path.with_suffix(".md")
    report.write_text(fill(PAGE.read_text(), tables) if report.resolve() == PAGE else f"{text}\n")
    headline = [row for row in rows if row.section == "peers" and not row.variant]
    if charted := [comparison for row in headline if (comparison := results.compare(row))]:
        machines = [results.of(each.row, each.ours.side)[0]["machine"] for each in charted]
        cpus = " or ".join(dict.fromkeys(machine["CPU"] for machine in machines))
        report.with_suffix(".svg").write_text(chart.draw(charted, cpus))
    print(f"Results, tables and chart: {report.with_suffix('.*')}")


def publish(results: Results, rows: list[Row], published: Results) -> None:
    whole = {row.name for row in published.adopt(results, rows)}
    write_reports(all_rows(quick=False), published)
    if left_out := ({each["row"] for each in results.measurements} & {row.name for row in rows}) - whole:
        print(f"Not published, for a missing side, an outdated command or unequal work: {', '.join(sorted(left_out))}")


def main() -> None:
    options = parse_options()
    published = Results(PAGE.with_suffix(".json"))
    if options.redraw:
        write_reports(all_rows(quick=False), published)
        return
    if options.publish_from:
        publish(Results(options.publish_from), all_rows(quick=False), published)
        return
    results, rows, machine = Results(options.results), offered_rows(options.quick), describe(options.peers_python)
    if any(other != machine for other, _ in results.by_machine()):
        sys.exit(f"{results.path} is from another machine or other versions. Remove it, or choose other --results.")
    chosen = [row for row in rows if row.name in options.rows or not options.rows]
    if options.redo or options.quick:
        results.forget(chosen)
    turns = turns_left(chosen, options.repeats, results)
    if options.list:
        for row in chosen:
            print(f"{row.name:26}{minutes([turn for turn in turns if turn[0] is row]):4.1f} min  {row.title}")
    print(f"{len(turns)} measurements to take, in about {minutes(turns):.0f} min.", flush=True)
    if options.list:
        return
    if not options.peers_python and any(side.command.in_peers_venv for _, side, _ in turns):
        install_peers()
    compileall.compile_dir(ROOT / "rltrain", quiet=1)  # as pip does for an installed package
    options.results.parent.mkdir(parents=True, exist_ok=True)
    faults: list[str] = []
    while turns and not faults:  # again, if a side that was measured once has turned out to be the fastest peer
        faults = run(turns, results, machine, options.peers_python or PEERS_PYTHON)
        turns = turns_left(chosen, options.repeats, results)
    faults += [f"{row.name}: unequal work.\n    {work}" for row in rows if (work := results.unequal_work(row))]
    write_reports(rows, results)
    if options.publish:
        publish(results, chosen, published)
    if faults:
        sys.exit("\n".join(["These did not succeed:", *faults]))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("\nStopped. To continue, run it again without --redo.")
