"""``rltrain resume SWEEP``: run the jobs that have not finished, through the launcher that the sweep had."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.conf import HydraConf
from hydra.core.utils import JobRuntime
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.compose import own_hydra_state
from rltrain.config.internals import Callbacks
from rltrain.config.interpolation import refuse_if_too_large
from rltrain.config.overrides import apply_overrides
from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.yaml_file import read_saved
from rltrain.runs.folder import as_typed, locked, read_config, write_config
from rltrain.runs.resuming import require_allowed_changes
from rltrain.studies.launchers import change_launcher, is_about_launcher, require_at_rest
from rltrain.studies.sweep.folder import Job, read_jobs
from rltrain.studies.sweep.launch import JobLauncher
from rltrain.studies.sweep.start import check_jobs


def resume_sweep(folder: Path, overrides: Sequence[str]) -> None:
    with own_hydra_state(), locked(folder):
        jobs = read_jobs(folder)
        JobRuntime().set("name", "rltrain")
        cut_off = {f"Job {job}": job.folder for job in jobs if job.summary()["status"] == "cut off"}
        require_at_rest(folder, cut_off, "sweep")
        of_launcher = [each for each in overrides if is_about_launcher(each)]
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


def _hydra_config(folder: Path, overrides: Sequence[str]) -> DictConfig:
    file = folder / "multirun.yaml"
    try:
        typed = OmegaConf.structured(HydraConf)  # Hydra insists on that, though it adds keys of its own
        OmegaConf.set_struct(typed, False)
        config = OmegaConf.merge({"hydra": typed}, read_saved(file) or {})
        _ = config.hydra.launcher._target_  # a file that was cut short has none
    except (OSError, TypeError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise InputError(f"Cannot read {file}: {' '.join(str(error).split())}. Restore it from a copy.") from None
    assert isinstance(config, DictConfig)
    refuse_if_too_large(config)
    config.hydra.sweep.dir = str(folder)  # it may have moved
    change_launcher(config, overrides, "sweep")
    return config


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
