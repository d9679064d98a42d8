"""The ``rltrain`` command: a subcommand, or arguments for Hydra."""

import importlib
import io
import sys
from contextlib import nullcontext
from typing import NoReturn

from rltrain.core.console import console_logging, report_failure, standard_output_reserved
from rltrain.distributed.torchrun import label_of_rank

# Modules, imported only when asked for: most of them need torch.
SUBCOMMANDS = {
    "collect": "rltrain.cli.collect",
    "eval": "rltrain.cli.evaluate",
    "export": "rltrain.cli.export",
    "list": "rltrain.cli.listing",
    "report": "rltrain.cli.report",
    "resume": "rltrain.cli.resume",
    "tune": "rltrain.cli.tune",
}


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name with accents must not end a run in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    # These open envs, whose own output is no part of the result.
    with standard_output_reserved() if sys.argv[1:2] in (["collect"], ["eval"], ["export"]) else nullcontext():
        sys.exit(run_command(sys.argv[1:]))


def run_command(arguments: list[str]) -> int:
    """Return the exit code."""
    name = arguments[0] if arguments else ""
    with console_logging():
        try:
            if name in SUBCOMMANDS:
                importlib.import_module(SUBCOMMANDS[name]).main(arguments[1:])
            else:
                importlib.import_module("rltrain.cli.launch").main(arguments, list(SUBCOMMANDS))
        except (Exception, KeyboardInterrupt) as error:
            return report_failure(error, heading=label_of_rank())
    return 0
