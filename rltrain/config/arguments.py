"""Hydra's command line, with flags and overrides in any order."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from rltrain.config.internals import get_args_parser
from rltrain.config.source import PRIMARY
from rltrain.core.errors import InputError, suggest

_ACTIONS = ("run", "multirun", "cfg", "info", "shell_completion")
_FLAGS = (
    "--help",
    "--hydra-help",
    "--version",
    "--cfg",
    "--resolve",
    "--package",
    "--multirun",
    "--info",
    "--config-dir",
)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = suggest(flag, _FLAGS) if flag.startswith("--") else ""
        raise InputError(f"There is no flag {flag}. {hint if hint.startswith('Did') else _as_override(flag)}")
    if len(actions := [f"--{action.replace('_', '-')}" for action in _ACTIONS if getattr(options, action)]) > 1:
        raise InputError(f"{actions[0]} and {actions[1]} cannot be combined.")
    if (options.resolve and not (options.cfg or options.help)) or (options.package and not options.cfg):
        raise InputError("--resolve and --package only go with --cfg job.")
    if options.config_path is not None:
        raise InputError("--config-path would replace all of rltrain's configs. Add yours with --config-dir.")
    if options.experimental_rerun is not None:
        raise InputError("rltrain loads no pickle, so it has no --experimental-rerun. See rltrain resume.")
    if sum(argument.partition("=")[0] in ("--config-dir", "-cd") for argument in arguments) > 1:
        raise InputError("--config-dir is given twice, and only one folder is read.")
    options.config_dir = config_folder(options.config_dir)
    options.config_name = options.config_name or PRIMARY
    return options


def config_folder(given: str | None) -> Path | None:
    """The value of ``--config-dir``."""
    if given is None:
        return None
    if not (folder := Path(given).expanduser()).is_dir():
        raise InputError(f"--config-dir {given} is not a folder. Give the folder that holds experiment/NAME.yaml.")
    return folder.resolve()


def _as_override(flag: str) -> str:
    return f"Settings take no dashes: write {flag.lstrip('-').replace('-', '_')}=VALUE."


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message[0].upper()}{message[1:]}. See rltrain --help.")
