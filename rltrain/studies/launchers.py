"""From ``hydra/launcher`` and its settings to an executor, for a sweep and a study alike."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from rltrain.config.hints import hydra_errors
from rltrain.config.loader import Loader
from rltrain.config.overrides import parse_override
from rltrain.config.source import LAUNCHERS, PRIMARY
from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.tree import keys_of
from rltrain.runs.folder import locked, remove_if_empty
from rltrain.studies.executor import Executor, StopRequest
from rltrain.studies.local import Config, LocalExecutor, jobs_at_once, local_cpus
from rltrain.studies.on_ray import RayExecutor
from rltrain.studies.on_submitit import SUBMITIT, LocalSubmititExecutor, SlurmExecutor, require_none_in_slurm

MakeExecutor = Callable[[Sequence[Config], StopRequest], Executor]

# Their own launch would hide the jobs until the last has ended, drop all at the first that is lost, and cancel none.
SCHEDULERS: dict[str, Callable[..., Executor]] = {
    "hydra_plugins.hydra_ray_launcher.ray_launcher.RayLauncher": RayExecutor,
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher": LocalSubmititExecutor,
    "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher": SlurmExecutor,
}
_JOBLIB = "hydra_plugins.hydra_joblib_launcher.joblib_launcher.JoblibLauncher"
_AWS = "hydra_plugins.hydra_ray_launcher.ray_aws_launcher.RayAWSLauncher"
_KEY = "hydra.launcher."
_WITHOUT_LAUNCHER = {"sweep": "in turn", "study": "on this machine"}


def executor_maker(config: DictConfig) -> MakeExecutor | None:
    """None for a launcher that is left to run the jobs itself, such as Hydra's basic one."""
    target = OmegaConf.select(config, f"{_KEY}_target_")
    if target == _AWS:
        raise InputError(
            "hydra/launcher=ray_aws is not supported: its machines would not see the sweep's folder. Start the cluster "
            f"with 'ray up', and on its head node use hydra/launcher=ray {_KEY}ray.init.address=auto."
        )
    if target != _JOBLIB and target not in SCHEDULERS:
        return None
    with hydra_errors([]):
        settings: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
    del settings["_target_"]
    if target in SCHEDULERS:
        return partial(SCHEDULERS[target], settings)
    if type(asked := settings["n_jobs"]) is not int or asked == 0:
        raise InputError(f"{_KEY}n_jobs must be a count, or -1 for as many as fit, not {asked}.")
    return partial(_side_by_side, asked)


def _side_by_side(asked: int, configs: Sequence[Config], _stop: StopRequest) -> Executor:
    return LocalExecutor(jobs_at_once(asked, configs, local_cpus()), local_cpus())


def is_about_launcher(override: str) -> bool:
    return override.lstrip("+").startswith((_KEY, f"{LAUNCHERS}="))


def compose_launcher(overrides: Sequence[str], config_dir: Path | None = None) -> Any:
    """``hydra.launcher``, with its interpolations."""
    composed = Loader(config_dir).load_configuration(PRIMARY, list(overrides), RunMode.MULTIRUN)
    return OmegaConf.to_container(composed.hydra.launcher)


def change_launcher(config: DictConfig, overrides: Sequence[str], what: str) -> None:
    """That which a sweep or a study has saved, for the time that it is continued."""
    parsed = [parse_override(each) for each in overrides]
    for choice in (each for each in parsed if each.key_or_group == LAUNCHERS):
        if choice.is_sweep_override():
            raise InputError(f"{choice.input_line} has several values. Choose one launcher.")
        config.hydra.launcher = compose_launcher([str(choice.input_line)])
    for setting in (each for each in parsed if each.key_or_group != LAUNCHERS):
        _set(config, setting, what)
    if (target := config.hydra.launcher.get("_target_")) not in Plugins.instance().class_name_to_class:
        instead = f"its jobs run {_WITHOUT_LAUNCHER[what]}"
        log.warning(f"The {what}'s launcher, {target}, is not installed here, so {instead}.")
        config.hydra.launcher = compose_launcher([])


def _set(config: DictConfig, override: Override, what: str) -> None:
    """A ``+`` adds a key to a section of free keys, such as ``ray.remote``."""
    key = override.key_or_group
    known = {f"{_KEY}{name}" for name in keys_of(OmegaConf.to_container(config.hydra.launcher)) - {"_target_"}}
    added = (override.is_add() or override.is_force_add()) and key.rpartition(".")[0] in known
    if override.is_sweep_override() or not (key in known or added):
        hint = suggest(key, known) if known else f"It runs its jobs {_WITHOUT_LAUNCHER[what]}."
        raise InputError(f"The {what}'s launcher does not take {override.input_line}. {hint}")
    OmegaConf.update(config, key, override.value(), force_add=True)


def require_at_rest(folder: Path, cut_off: Mapping[str, Path], what: str) -> None:
    """A scheduler's jobs outlive the command that submitted them. ``cut_off`` are runs with no summary, by name."""
    require_none_in_slurm(folder, what)
    for name, run in cut_off.items():
        try:
            with locked(run):
                pass
        except InputError as error:
            fix = error if what == "sweep" else "Another process is still training it. Wait for it to end."
            raise InputError(f"{name} cannot be resumed yet. {fix}") from None


def take_back(folder: Path, made: Iterable[Path]) -> None:
    """Remove what a launcher has left in a folder that nothing trained in, and the ``made`` folders that are empty."""
    (folder / ".lock").unlink(missing_ok=True)
    shutil.rmtree(folder / SUBMITIT, ignore_errors=True)
    remove_if_empty(made)
