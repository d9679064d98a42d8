"""Does what a command line without a subcommand asks for: a run, a sweep, or one of Hydra's printouts."""

import importlib.metadata
import logging
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.cli.job import job
from rltrain.config.arguments import parse_arguments
from rltrain.config.compose import own_hydra_state
from rltrain.config.hints import hydra_errors
from rltrain.config.internals import Hydra, get_args_parser
from rltrain.config.interpolation import preview
from rltrain.config.loader import Loader
from rltrain.config.overrides import read_overrides
from rltrain.config.source import CONFIG_FOLDER, options_in, without_suffix
from rltrain.config.unused_folders import UnusedFolders
from rltrain.core.errors import InputError, suggest
from rltrain.distributed.torchrun import require_one_rank
from rltrain.studies.sweep.start import run_sweep

log = logging.getLogger("rltrain")


def main(arguments: list[str], subcommands: list[str]) -> None:
    if "--version" in arguments:
        print(f"rltrain {importlib.metadata.version('rltrain')}")
        return
    if arguments and not arguments[0].startswith(("-", "~")) and not any("=" in word for word in arguments[:2]):
        raise InputError(_not_a_command(arguments[0], subcommands))
    options = parse_arguments(arguments or ["--help"])
    with own_hydra_state(), _root_logging_restored():
        loader = Loader(options.config_dir)
        hydra, faults = Hydra("rltrain", loader), list[Exception]()
        try:
            with hydra_errors(loader.folders):
                if not _print_if_asked(hydra, options):
                    faults = _launch(hydra, loader, options)
            if faults:  # raised out here, where an error in the user's code cannot be taken for one in the config
                raise faults[0]
        except InputError as error:
            raise loader.with_origin(error) from None


def _not_a_command(word: str, subcommands: list[str]) -> str:
    name, hint = without_suffix(Path(word).name), suggest(word, subcommands)
    if name in options_in(CONFIG_FOLDER / "experiment"):
        hint = f"Did you mean 'experiment={name}'?"
    elif name != Path(word).name:
        hint = f"To run that file, put it in DIR/experiment/ and give --config-dir DIR experiment={name}."
    elif not hint.startswith("Did"):
        hint = f"The commands are {', '.join(subcommands)}. See rltrain --help."
    return f"'{word}' is neither a command nor key=value. {hint}"


def _print_if_asked(hydra: Hydra, options: Namespace) -> bool:
    name, overrides = options.config_name, options.overrides
    if options.help:
        hydra.app_help(name, get_args_parser(), Namespace(overrides=[], resolve=False))
    elif options.hydra_help:
        hydra.hydra_help(name, get_args_parser(), Namespace(overrides=[]))
    elif options.shell_completion:
        hydra.shell_completion(name, overrides)
    elif options.info:
        hydra.show_info(options.info, name, overrides)
    elif options.cfg:
        read_overrides(overrides, on_repeat=log.warning)
        _show_config(hydra, options)
    else:
        return False
    return True


def _show_config(hydra: Hydra, options: Namespace) -> None:
    if options.package not in (None, "_global_"):
        config = hydra.compose_config(options.config_name, options.overrides, RunMode.RUN)
        if OmegaConf.select(config, options.package, throw_on_resolution_failure=False) is None:
            raise InputError(f"--package {options.package} is not set. {suggest(options.package, map(str, config))}")
    hydra.show_cfg(options.config_name, options.overrides, options.cfg, options.package, options.resolve)


def _launch(hydra: Hydra, loader: Loader, options: Namespace) -> list[Exception]:
    """Return what a single run raised."""
    overrides = read_overrides(options.overrides, on_repeat=log.warning)
    faults: list[Exception] = []

    def guarded_job(config: DictConfig) -> float | None:
        try:
            return job(config)
        except Exception as error:  # Hydra would add a line of its own to the message
            faults.append(error)
            return None

    is_sweep = _is_sweep(hydra, options)
    used, idle = ("sweep", "run") if is_sweep else ("run", "sweep")
    keys = {override.key_or_group for override in overrides}
    if f"hydra.{idle}.dir" in keys and f"hydra.{used}.dir" not in keys:
        log.warning(f"hydra.{idle}.dir has no effect on a {used}. Set hydra.{used}.dir.")
    try:
        if is_sweep:
            require_one_rank("A sweep")
            run_sweep(loader, options.config_name, overrides)
        else:
            loader.check_job = preview
            hydra.run(options.config_name, guarded_job, options.overrides)
    except OSError as error:
        if error.filename is None:
            raise
        raise InputError(f"Cannot write to {error.filename}: {error.strerror}. Choose another folder.") from None
    finally:
        UnusedFolders.remove()
    return faults


def _is_sweep(hydra: Hydra, options: Namespace) -> bool:
    # Asking Hydra costs a composition, and no shipped config sets the mode.
    may_be_set = options.config_dir is not None or any("hydra" in word and "mode" in word for word in options.overrides)
    return options.multirun or (
        may_be_set and hydra.get_mode(options.config_name, options.overrides) == RunMode.MULTIRUN
    )


@contextmanager
def _root_logging_restored() -> Iterator[None]:
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)
