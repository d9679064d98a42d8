"""Does what a command line without a subcommand asks for: a run, a sweep, or one of Hydra's printouts."""

import importlib.metadata
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from rltrain.config.compose import own_hydra_state
from rltrain.config.hints import hydra_errors
from rltrain.config.internals import is_sweep, parse_arguments, print_if_asked, run_as_job
from rltrain.config.interpolation import to_plain
from rltrain.config.loader import Loader
from rltrain.config.overrides import read_overrides
from rltrain.config.source import CONFIG_FOLDER, options_in, without_suffix
from rltrain.core.console import exit_is_a_fault, log
from rltrain.core.errors import InputError, suggest
from rltrain.core.scoring import score_of_run
from rltrain.core.startup import import_libraries
from rltrain.distributed.torchrun import require_one_rank
from rltrain.runs.folder import cannot_write_to


def main(arguments: list[str], subcommands: list[str]) -> None:
    if "--version" in arguments:
        print(f"rltrain {importlib.metadata.version('rltrain')}")
        return
    if arguments and not arguments[0].startswith(("-", "~")) and not any("=" in word for word in arguments[:2]):
        raise InputError(_not_a_command(arguments[0], subcommands))
    options = parse_arguments(arguments or ["--help"])
    with own_hydra_state():
        loader, faults = Loader(options.config_dir), list[Exception]()
        if options.cfg:
            read_overrides(options.overrides, on_repeat=log.warning)
        try:
            with hydra_errors(loader.folders):
                if not print_if_asked(loader, options):
                    _launch(loader, options, faults)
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


def _launch(loader: Loader, options: Namespace, faults: list[Exception]) -> None:
    overrides = read_overrides(options.overrides, on_repeat=log.warning)
    used, idle = ("sweep", "run") if is_sweep(loader, options) else ("run", "sweep")
    keys = {override.key_or_group for override in overrides}
    if f"hydra.{idle}.dir" in keys and f"hydra.{used}.dir" not in keys:
        log.warning(f"hydra.{idle}.dir has no effect on a {used}. Set hydra.{used}.dir.")
    try:
        if used == "sweep":
            from rltrain.studies.sweep.start import run_sweep  # a single run need not wait for it

            require_one_rank("A sweep")
            run_sweep(loader, options.config_name, overrides)
        else:
            run_as_job(loader, options, partial(_train, faults))
    except OSError as error:
        if error.filename is None:
            raise
        raise cannot_write_to(error.filename, error) from None


def _train(faults: list[Exception], config: DictConfig) -> Any:
    """Return the score for Hydra's callbacks. What the run raises goes into ``faults``, out of Hydra's sight."""
    try:
        paths, settings = HydraConfig.get().runtime, to_plain(config)
        import_libraries()  # only now, since a misspelled key need not wait for torch
        from rltrain.runs.run import Run

        with exit_is_a_fault():
            return score_of_run(Run(Path(paths.output_dir)).start(settings, Path(paths.cwd)).summary)
    except Exception as error:
        faults.append(error)
        return None
