"""What Hydra's own ``main`` does, through its private parts: read the arguments, and print the config or run it."""

import argparse
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from hydra._internal.callbacks import Callbacks
from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser as _hydras_parser
from hydra.core.utils import run_job
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.config.interpolation import as_if_launched, to_plain
from rltrain.config.loader import Loader
from rltrain.config.source import PRIMARY
from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.synonyms import SYNONYMS, translate
from rltrain.runs.folder import missing_folders, remove_if_empty

__all__ = ["Callbacks", "Hydra", "get_args_parser", "is_sweep", "print_if_asked", "run_as_job"]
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


def get_args_parser() -> ArgumentParser:
    """From Python 3.14 on, argparse checks each help text as it is added, and Hydra has one that is no string."""
    ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        return _hydras_parser()
    finally:
        del ArgumentParser._check_help  # type: ignore[attr-defined]


def print_if_asked(loader: Loader, options: Namespace) -> bool:
    hydra, name, overrides = Hydra("rltrain", loader), options.config_name, options.overrides
    if options.help:
        hydra.app_help(name, get_args_parser(), Namespace(overrides=[], resolve=False))
    elif options.hydra_help:
        hydra.hydra_help(name, get_args_parser(), Namespace(overrides=[]))
    elif options.shell_completion:
        hydra.shell_completion(name, overrides)
    elif options.info:
        hydra.show_info(options.info, name, overrides)
    elif options.cfg:
        if options.package not in (None, "_global_"):
            _require_set(options.package, loader.load_configuration(name, overrides, RunMode.RUN))
        hydra.show_cfg(name, overrides, options.cfg, options.package, options.resolve)
    else:
        return False
    return True


def _require_set(package: str, config: DictConfig) -> None:
    if OmegaConf.select(config, package, throw_on_resolution_failure=False) is None:
        raise InputError(f"--package {package} is not set. {suggest(package, map(str, config))}")


def is_sweep(loader: Loader, options: Namespace) -> bool:
    # Asking Hydra costs a composition, and no shipped config sets the mode.
    may_be_set = options.config_dir is not None or any("hydra" in word and "mode" in word for word in options.overrides)
    return options.multirun or (
        may_be_set and Hydra("rltrain", loader).get_mode(options.config_name, options.overrides) == RunMode.MULTIRUN
    )


def run_as_job(loader: Loader, options: Namespace, task: Callable[[DictConfig], object]) -> None:
    """With all that the ``hydra`` section asks for: callbacks, logging, a working folder and environment variables."""
    name = options.config_name
    config = Hydra("rltrain", loader).compose_config(name, options.overrides, RunMode.RUN, with_log_configuration=True)
    if (launcher := config.hydra.runtime.choices.get("hydra/launcher", "basic")) != "basic":
        log.warning(f"hydra/launcher={launcher} has no effect on a single run, which trains here. Add -m.")
    with as_if_launched(config):
        to_plain(config)  # a missing value is refused before anything starts
        folder = Path(config.hydra.run.dir).resolve()
    config.hydra.mode = RunMode.RUN
    # A user's env may write into the folder as it is made, which is before rltrain can refuse that env.
    callbacks, made = Callbacks(config), missing_folders(folder)
    try:
        callbacks.on_run_start(config=config, config_name=name)
        result = run_job(task, config, "hydra.run.dir", None, HydraContext(loader, callbacks))
        callbacks.on_run_end(config=config, config_name=name, job_return=result)
    finally:
        remove_if_empty(made)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = get_args_parser()
    parser.error = _refuse  # type: ignore[method-assign]
    options, unknown = parser.parse_known_intermixed_args(arguments)
    if unknown:
        flag = unknown[0].partition("=")[0]
        raise InputError(f"There is no flag {flag}. {_hint_for(flag)}")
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


def _hint_for(flag: str) -> str:
    if (name := flag.lstrip("-").replace("-", "_")) in SYNONYMS:
        return translate(name)
    hint = suggest(flag, _FLAGS) if flag.startswith("--") else ""
    return hint if hint.startswith("Did") else f"Settings take no dashes: write {name}=VALUE."


def _refuse(message: str) -> NoReturn:
    raise InputError(f"{message[0].upper()}{message[1:]}. See rltrain --help.")
