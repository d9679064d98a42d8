"""The files of a report. Imports are late, so that a wrong name is refused before numpy and matplotlib load."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rltrain.core.errors import InputError
from rltrain.core.files import require_writable, write_output
from rltrain.reports.text import printable

if TYPE_CHECKING:
    from rltrain.reports.report import Report

DEFAULT_PAGE = Path("report.html")

_TABLES, _FIGURES = ("comparisons", "runs", "curves"), ("seconds", "scores")
# What is written beside the file that --output names, as NAME-runs.csv for instance.
_COMPANIONS = {".html": (), ".csv": _TABLES, ".pdf": _FIGURES, ".svg": _FIGURES, ".png": _FIGURES}
_SIGNATURE = b'<meta name="generator" content="rltrain report">'


def default_page() -> Path:
    """A file that the user did not name is replaced only if it is an earlier report."""
    try:
        foreign = DEFAULT_PAGE.exists() and _SIGNATURE not in DEFAULT_PAGE.read_bytes()
    except OSError:
        foreign = True
    if foreign:
        raise InputError(
            f"{DEFAULT_PAGE} exists and is not a report of rltrain's. Name the page with --output FILE.html."
        )
    return DEFAULT_PAGE


def check_outputs(outputs: Sequence[Path]) -> None:
    files = [file for output in outputs for file in _files(output)]
    for place, file in enumerate(files):
        require_writable(file, "--output")
        if file in files[:place]:
            raise InputError(f"That would write {printable(file)} twice. Give each --output a name of its own.")


def write_report(report: "Report", output: Path, sources: Sequence[Path]) -> list[Path]:
    """In the form that the suffix of ``output`` asks for. Returns the files."""
    from rltrain.reports.figures import as_html, as_image
    from rltrain.reports.tables import as_csv

    kind, files = output.suffix.lower(), _files(output)
    if kind == ".html":
        contents = [as_html(report, sources)]
    elif kind == ".csv":
        contents = [as_csv(report, table) for table in ("groups", *_TABLES)]
    else:
        contents = [as_image(report, figure, kind[1:]) for figure in ("frames", *_FIGURES)]
    for file, content in zip(files, contents, strict=True):
        write_output(file, content)
    return files


def _files(output: Path) -> list[Path]:
    if (companions := _COMPANIONS.get(output.suffix.lower())) is None:
        raise InputError(f"--output {printable(output)} must name a file that ends in one of {', '.join(_COMPANIONS)}.")
    return [output, *(output.with_stem(f"{output.stem}-{name}") for name in companions)]
