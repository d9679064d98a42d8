"""``rltrain report``: compare runs."""

import argparse
import sys
from pathlib import Path

from rltrain.core.console import log
from rltrain.core.errors import import_extra
from rltrain.reports.outputs import DEFAULT_PAGE, check_outputs, default_page, write_report
from rltrain.reports.text import printable


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain report", description="Group runs by the settings in which they differ, and say which is best."
    )
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a run, a sweep or any folder above them")
    parser.add_argument(
        "--output",
        action="append",
        type=Path,
        metavar="FILE",
        help=f"a page (.html), tables (.csv) or figures (.pdf, .svg, .png). May be repeated (default: {DEFAULT_PAGE})",
    )
    parser.add_argument(
        "--metric", metavar="TAG", help="compare by this logged tag (default: the runs' recorder.metric)"
    )
    parser.add_argument(
        "--goal", choices=["max", "min"], help="which way is better (default: the runs' recorder.goal for it, or max)"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, and write no default page")
    options = parser.parse_intermixed_args(arguments)
    outputs = [file.expanduser() for file in options.output or ([] if options.json else [default_page()])]
    check_outputs(outputs)

    from rltrain.reports.runs import read_runs  # only now, since --help need not wait for numpy

    runs = read_runs(options.folders, options.metric, options.goal)
    for package in ("scipy", "matplotlib", "jinja2") if outputs else ("scipy",):
        import_extra(package, "report")
    from rltrain.reports.report import Report
    from rltrain.reports.tables import as_json, as_text

    report = Report.of(runs)
    log.info(as_json(report) if options.json else f"{as_text(report)}\n")
    for output in outputs:
        news = f"Wrote {', '.join(map(printable, write_report(report, output, options.folders)))}"
        if options.json:
            print(news, file=sys.stderr)
        else:
            log.info(news)
