"""``rltrain report``: compare runs."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rltrain.core.errors import InputError, import_extra
from rltrain.core.files import require_writable, write_output
from rltrain.reports.text import printable

if TYPE_CHECKING:
    from rltrain.reports.report import Report

log = logging.getLogger("rltrain")

_TABLES, _FIGURES = ("comparisons", "runs", "curves"), ("seconds", "scores")
# What is written beside the file that --output names, as NAME-runs.csv for instance.
_COMPANIONS = {".html": (), ".csv": _TABLES, ".pdf": _FIGURES, ".svg": _FIGURES, ".png": _FIGURES}
_DEFAULT = Path("report.html")
_SIGNATURE = b'<meta name="generator" content="rltrain report">'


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
        help=f"a page (.html), tables (.csv) or figures (.pdf, .svg, .png). May be repeated (default: {_DEFAULT})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, and write no default page")
    options = parser.parse_intermixed_args(arguments)
    outputs = [file.expanduser() for file in options.output or ([] if options.json else [_default()])]
    _check([file for output in outputs for file in _files(output)])

    from rltrain.reports.runs import read_runs  # only now, since --help need not wait for numpy

    runs = read_runs(options.folders)
    for package in ("scipy", "matplotlib", "jinja2") if outputs else ("scipy",):
        import_extra(package, "report")
    from rltrain.reports.report import Report
    from rltrain.reports.tables import as_json
    from rltrain.reports.terminal import as_text

    report = Report.of(runs)
    log.info(as_json(report) if options.json else f"{as_text(report)}\n")
    for output in outputs:
        for file, content in zip(_files(output), _render(report, output, options.folders), strict=True):
            write_output(file, content)
        news = f"Wrote {', '.join(map(printable, _files(output)))}"
        if options.json:
            print(news, file=sys.stderr)
        else:
            log.info(news)


def _default() -> Path:
    """A file that the user did not name is replaced only if it is an earlier report."""
    try:
        foreign = _DEFAULT.exists() and _SIGNATURE not in _DEFAULT.read_bytes()
    except OSError:
        foreign = True
    if foreign:
        raise InputError(f"{_DEFAULT} exists and is not a report of rltrain's. Name the page with --output FILE.html.")
    return _DEFAULT


def _files(output: Path) -> list[Path]:
    if (companions := _COMPANIONS.get(output.suffix.lower())) is None:
        raise InputError(f"--output {printable(output)} must name a file that ends in one of {', '.join(_COMPANIONS)}.")
    return [output, *(output.with_stem(f"{output.stem}-{name}") for name in companions)]


def _check(files: Sequence[Path]) -> None:
    for place, file in enumerate(files):
        require_writable(file, "--output")
        if file in files[:place]:
            raise InputError(f"That would write {printable(file)} twice. Give each --output a name of its own.")


def _render(report: "Report", output: Path, sources: Sequence[Path]) -> list[bytes]:
    from rltrain.reports.figures import as_image
    from rltrain.reports.page import as_html
    from rltrain.reports.tables import as_csv

    kind = output.suffix.lower()
    if kind == ".html":
        return [as_html(report, sources)]
    if kind == ".csv":
        return [as_csv(report, table) for table in ("groups", *_TABLES)]
    return [as_image(report, figure, kind[1:]) for figure in ("frames", *_FIGURES)]
