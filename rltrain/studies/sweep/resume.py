"""``rltrain resume SWEEP``: run the jobs that have not finished, through the launcher that the sweep had."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.conf import HydraConf
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobRuntime
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.changes import apply_overrides
from rltrain.config.compose import own_hydra_state
from rltrain.config.internals import Callbacks
from rltrain.config.loader import Loader
from rltrain.config.overrides import parse_override
from rltrain.config.source import LAUNCHERS, PRIMARY
from rltrain.core.errors import InputError, suggest
from rltrain.core.tree import keys_of
from rltrain.runs.folder import as_typed, locked, read_config, write_config
from rltrain.runs.resuming import require_allowed_changes
from rltrain.studies.sweep.check import check_jobs
from rltrain.studies.sweep.folder import Job, read_jobs
from rltrain.studies.sweep.launcher import JobLauncher
from rltrain.studies.sweep.on_submitit import require_none_in_slurm

log = logging.getLogger("rltrain")

_LAUNCHER = "hydra.launcher."


def resume_sweep(folder: Path, overrides: Sequence[str]) -> None:
    with own_hydra_state(), locked(folder):
        jobs = read_jobs(folder)
        JobRuntime().set("name", "rltrain")
        _require_at_rest(folder, jobs)
        of_launcher = [each for each in overrides if each.lstrip("+").startswith((_LAUNCHER, f"{LAUNCHERS}="))]
        config = _hydra_config(folder, of_launcher)
        launcher = JobLauncher(folder, config, Callbacks())
        _change(jobs, [each for each in overrides if each not in of_launcher])
        if due := [job for job in jobs if job.summary()["status"] != "finished"]:
            log.info(f"Resuming {len(due)} of the {len(jobs)} jobs in {as_typed(folder)}")
        else:
            ends = {job.summary().get("stopped_by") for job in jobs} - {None, "hook"} or {"total_frames"}
            log.info(f"Every job has finished. To go on, raise {' and '.join(sorted(f'trainer.{e}' for e in ends))}.")
        with launcher.closing_with_table(jobs):
            launcher.launch(due)


def _require_at_rest(folder: Path, jobs: Sequence[Job]) -> None:
    """A cluster's jobs outlive the command that submitted them."""
    require_none_in_slurm(folder)
    for job in (job for job in jobs if job.summary()["status"] == "cut off"):
        try:
            with locked(job.folder):
                pass
        except InputError as error:
            raise InputError(f"Job {job} cannot be resumed yet. {error}") from None


def _hydra_config(folder: Path, overrides: Sequence[str]) -> DictConfig:
    file = folder / "multirun.yaml"
    try:
        typed = OmegaConf.structured(HydraConf)  # Hydra insists on that, though it adds keys of its own
        OmegaConf.set_struct(typed, False)
        config = OmegaConf.merge({"hydra": typed}, OmegaConf.load(file))
        target = config.hydra.launcher._target_
    except (OSError, TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}. Restore it from a copy.") from None
    assert isinstance(config, DictConfig)
    config.hydra.sweep.dir = str(folder)  # it may have moved
    parsed = [parse_override(each) for each in overrides]
    for choice in (each for each in parsed if each.key_or_group == LAUNCHERS):
        config.hydra.launcher = _launcher_named(choice)
        target = config.hydra.launcher._target_
    for setting in (each for each in parsed if each.key_or_group != LAUNCHERS):
        _set(config, setting)
    if target not in Plugins.instance().class_name_to_class:
        log.warning(f"The sweep's launcher, {target}, is not installed here, so its jobs run in turn.")
        config.hydra.launcher = {"_target_": "hydra._internal.core_plugins.basic_launcher.BasicLauncher"}
    return config


def _launcher_named(choice: Override) -> Any:
    if choice.is_sweep_override():
        raise InputError(f"{choice.input_line} has several values. Choose one launcher.")
    composed = Loader(None).load_configuration(PRIMARY, [str(choice.input_line)], RunMode.MULTIRUN)
    return OmegaConf.to_container(composed.hydra.launcher)


def _set(config: DictConfig, override: Override) -> None:
    """A ``+`` adds a key to a section of free keys, such as ``ray.remote``."""
    key = override.key_or_group
    known = {f"{_LAUNCHER}{name}" for name in keys_of(OmegaConf.to_container(config.hydra.launcher)) - {"_target_"}}
    added = (override.is_add() or override.is_force_add()) and key.rpartition(".")[0] in known
    if override.is_sweep_override() or not (key in known or added):
        hint = suggest(key, known) if known else "It runs its jobs in turn."
        raise InputError(f"The sweep's launcher does not take {override.input_line}. {hint}")
    OmegaConf.update(config, key, override.value(), force_add=True)


def _change(jobs: Sequence[Job], overrides: Sequence[str]) -> None:
    """All jobs or none, and before any runs, so that the changes hold if this resume is cut off too."""
    if not overrides:
        return
    before = [read_config(job.folder) for job in jobs]
    after, changes = check_jobs([apply_overrides(old, overrides) for old in before]), []
    for job, old, new in zip(jobs, before, after, strict=True):
        if isinstance(new, InputError):
            raise new
        require_allowed_changes(old, new, f" That is in job #{job.number}.")
        changes.append((job, new, _goes_on(job.summary(), old["trainer"], new["trainer"])))
    for job, new, goes_on in changes:
        with locked(job.folder):
            if goes_on:
                (job.folder / "summary.json").unlink()
            write_config(job.folder, new)  # of a job that stays finished too, or it would differ from its fellows


def _goes_on(summary: Mapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """Whether a job has finished, and what ended it changes between these settings of its trainer."""
    end = summary["stopped_by"] if summary.get("stopped_by") in old else "total_frames"
    keys = [end, "min_improvement"] if end == "patience" else [end]
    return summary["status"] == "finished" and any(new.get(key) != old.get(key) for key in keys)
