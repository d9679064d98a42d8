"""Chooses and writes the exported file. It imports torch only once the arguments have been checked."""

import os
import sys
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, Literal, get_args

from rltrain.core.console import console_logging, log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.files import require_writable, write_output
from rltrain.core.settings import checked
from rltrain.runs.folder import read_config

FileFormat = Literal["onnx", "pt2"]


@checked
def export_policy(
    run: str | Path,
    output: str | Path | None = None,
    *,
    format: FileFormat | None = None,
    checkpoint: Literal["last", "best"] = "last",
    env: Any = None,
    network: Callable[..., Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Path | dict[str, Path]:
    """Write a run's policy as one file that runs without rltrain, as ``rltrain export`` does, and return its path.

    ``output`` is by default ``policy.onnx`` in the run's folder, and ``format`` is by default its suffix.
    ``env``, ``network`` and ``overrides`` by dotted key give what the run could not save by name, or code that has
    moved. The file is checked on observations of the env, or on samples of its space if the run has no env to make.

    With several groups of agents, each has a file such as ``policy.speaker.onnx``, and their paths come by group.
    """
    path, kind = choose_file(Path(run), None if output is None else Path(output), format)
    from rltrain.export.exporting import export_run

    with console_logging():
        with redirect_stdout(sys.stderr):  # whatever an env prints is no part of the result
            folder = Path(run).expanduser().resolve()
            files = export_run(folder, checkpoint, kind, overrides or {}, env, network)
        paths = {group: path if len(files) == 1 else path.with_name(f"{path.stem}.{group}.{kind}") for group in files}
        for group, (content, lines) in files.items():
            write_output(paths[group], content)
            size = f"{len(content) / 1000:,.0f} kB"
            log.info("\n".join([f"Wrote {paths[group]} ({size}, {checkpoint} checkpoint)", *lines]))
    return path if len(files) == 1 else paths


def choose_file(run: Path, output: Path | None, given: str | None) -> tuple[Path, str]:
    """The path and the format, or an InputError if that file cannot be written."""
    read_config(run.expanduser().resolve())
    kind = _choose_format(given, output)
    path = (output or run / f"policy.{kind}").expanduser()
    require_writable(path, "--output")
    if os.path.lexists(path) and _suffix(path) != kind:
        raise InputError(f"{path} exists, and only a .{kind} file is replaced. Choose another --output.")
    for module in ("onnx", "onnxscript", "onnxruntime") if kind == "onnx" else ():
        import_extra(module, "export")
    return path, kind


def _choose_format(given: str | None, output: Path | None) -> str:
    if output is None:
        return given or "onnx"
    if (suffix := _suffix(output)) not in get_args(FileFormat):
        if given is None:
            raise InputError(f"--output {output} names no format. Give a file that ends in .onnx or .pt2.")
        return given
    if given not in (None, suffix):
        raise InputError(f"--format {given} does not fit --output {output}. End the name in .{given}.")
    return suffix


def _suffix(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")
