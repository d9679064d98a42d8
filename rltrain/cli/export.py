"""``rltrain export``: write a saved policy as one file that runs without rltrain."""

import argparse
from pathlib import Path
from typing import get_args

from rltrain.config.overrides import as_changes
from rltrain.core.startup import import_libraries
from rltrain.export.writing import FileFormat, choose_file, export_policy

_FORMATS = get_args(FileFormat)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "rltrain export",
        description="Write a saved policy as one file, from a batch of the env's observations to its actions.",
    )
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="where code is now, as env.id=file.py:Name")
    parser.add_argument("--format", choices=_FORMATS, help="pt2 is torch.export's (default: FILE's suffix, or onnx)")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: RUN/policy.onnx or RUN/policy.pt2")
    parser.add_argument("--checkpoint", choices=["last", "best"], default="last", help="which policy (default: last)")
    options = parser.parse_intermixed_args(arguments)
    changes = as_changes(options.overrides)
    choose_file(options.run, options.output, options.format)
    import_libraries()  # only now, since --help and a mistyped argument need not wait for torch
    export_policy(options.run, options.output, format=options.format, checkpoint=options.checkpoint, overrides=changes)
