"""``rltrain export``: write a saved policy as one file that runs without rltrain."""

import argparse
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from rltrain.core.console import log
from rltrain.core.errors import InputError, import_extra
from rltrain.core.files import require_writable, write_output
from rltrain.core.startup import import_libraries
from rltrain.runs.folder import in_launch_dir, read_config

_FORMATS = ("onnx", "pt2")


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain export",
        description="Write a saved policy as one file, from a batch of the env's observations to its actions.",
    )
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--format", choices=_FORMATS, help="pt2 is torch.export's (default: FILE's suffix, or onnx)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/policy.onnx or RUN/policy.pt2")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    options = parser.parse_args(arguments)
    run = options.run.resolve()
    config, kind = read_config(run), _choose_format(options.format, options.output)
    output = (options.output or options.run / f"policy.{kind}").expanduser()
    _check_output(output, kind)
    if kind == "onnx":
        for module in ("onnx", "onnxscript", "onnxruntime"):
            import_extra(module, "export")
    import_libraries()  # only now, since --help and a mistyped argument need not wait for torch
    from rltrain.export.exporting import export_run

    with redirect_stdout(sys.stderr), in_launch_dir(config):  # whatever an env prints is no part of the result
        content, lines = export_run(run, config, options.checkpoint, kind)
    write_output(output, content)
    log.info("\n".join([f"Wrote {output} ({len(content) / 1000:,.0f} kB, {options.checkpoint} checkpoint)", *lines]))


def _choose_format(given: str | None, output: Path | None) -> str:
    if output is None:
        return given or "onnx"
    if (suffix := _suffix(output)) not in _FORMATS:
        if given is None:
            raise InputError(f"--output {output} names no format. Give a file that ends in .onnx or .pt2.")
        return given
    if given not in (None, suffix):
        raise InputError(f"--format {given} does not fit --output {output}. End the name in .{given}.")
    return suffix


def _suffix(file: Path) -> str:
    return file.suffix.lower().removeprefix(".")


def _check_output(output: Path, kind: str) -> None:
    require_writable(output, "--output")
    if os.path.lexists(output) and _suffix(output) != kind:
        raise InputError(f"{output} exists, and only a .{kind} file is replaced. Choose another --output.")
