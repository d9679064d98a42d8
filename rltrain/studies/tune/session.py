"""One sitting of a study, from its first checks or its last stop to its end."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from rltrain.config.compose import own_hydra_state
from rltrain.core.console import log
from rltrain.core.errors import InputError, Interrupted
from rltrain.core.scoring import Metric
from rltrain.core.tree import ABSENT, value_at
from rltrain.runs.folder import as_typed, missing_folders, summary_so_far
from rltrain.runs.offline import unit_of
from rltrain.studies.executor import Executor, StopRequest
from rltrain.studies.launchers import (
    SCHEDULERS,
    change_launcher,
    compose_launcher,
    executor_maker,
    require_at_rest,
    take_back,
)
from rltrain.studies.local import LocalExecutor, call_in_own_process, jobs_at_once, local_cpus
from rltrain.studies.scheduled import ScheduledExecutor
from rltrain.studies.tune.closing import conclude
from rltrain.studies.tune.plan import DATABASE, Plan
from rltrain.studies.tune.search import StudyRuns, search
from rltrain.studies.tune.study import Study, open_study
from rltrain.studies.tune.training import rehearse

Counts = dict[str, Any]  # of trials and seeds, by the names of a plan's fields

_ON_THE_CPU = {"device": "cpu", "runtime": "eager", "precision": "float32"}  # a login node may have no GPU


def tune(
    folder: Path, asked: Plan | None, counts: Counts, jobs: int | None, launcher: list[str], dry_run: bool
) -> None:
    """``asked`` is None to continue with the saved plan. ``counts`` replace the plan's.

    ``launcher`` are overrides of the plan's launcher, for this time.
    """
    folder = folder.expanduser().resolve()
    with ExitStack() as afterwards, ExitStack() as stack:
        study = stack.enter_context(open_study(folder)) if _holds_study(folder) else None
        plan, stop, made = _agreed_plan(folder, study, asked, counts), StopRequest(folder), missing_folders(folder)
        cut_off = [run for run in folder.glob("*/*/seed-*") if summary_so_far(run)["status"] == "cut off"]
        require_at_rest(folder, {as_typed(run): run for run in cut_off}, "study")
        executor = stack.enter_context(closing(_executor(plan, jobs, launcher, stop)))
        scheduled = isinstance(executor, ScheduledExecutor)
        _rehearse(plan, scheduled, not dry_run)  # before a new study's folder is made, so a mistake leaves no trace
        _announce(plan)
        if dry_run:
            return
        if is_new := study is None:
            study = stack.enter_context(open_study(folder))
            plan = _agreed_plan(folder, study, asked, counts)  # again, now that no other process can take the folder
        assert study is not None
        study.adopt(replace(plan, cluster_jobs=jobs) if scheduled and jobs else plan)
        log.info(f"Study: {study.shown}")
        runs = StudyRuns(executor, stop, plan.base.launch_dir)
        try:
            with stop.made_by_signals(announce=not scheduled):
                runs.do(search(study, runs))
                conclude(study, runs)
        except Interrupted as error:
            error.message += f" Continue with: rltrain tune {study.shown}"
            raise
        except InputError:
            if is_new and isinstance(executor, ScheduledExecutor) and not executor.has_begun:
                afterwards.callback(_take_back, folder, made)  # once the database is closed
            raise


def _take_back(folder: Path, made: set[Path]) -> None:
    """A study whose first jobs the scheduler has refused."""
    shutil.rmtree(folder / "trials", ignore_errors=True)
    (folder / DATABASE).unlink()
    take_back(folder, made)


def _holds_study(folder: Path) -> bool:
    if (folder / DATABASE).exists():
        return True
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is in use, and holds no study. Give --output a new or empty folder.")
    return False


def _agreed_plan(folder: Path, study: Study | None, asked: Plan | None, counts: Counts) -> Plan:
    saved = study.saved_plan() if study else None
    if (start := asked or saved) is None:
        raise InputError(f"The study in {folder} was stopped before it began. Give its whole command again.")
    if saved is None:
        return replace(start, **counts)
    plan = replace(saved, launcher=start.launcher, **counts)
    if difference := replace(start, seeds=plan.seeds).difference_from(saved):
        raise InputError(
            f"{folder} holds a different study: {difference}. "
            "Continue it as it was with 'rltrain tune' and the folder alone, or start anew with another --output."
        )
    return plan


def _executor(plan: Plan, jobs: int | None, overrides: Sequence[str], stop: StopRequest) -> Executor:
    config, cpus = plan.base.checked, local_cpus()
    hydra = _hydra_config(plan, overrides, stop.folder) if plan.launcher or overrides else None
    if hydra and (make := executor_maker(hydra)) and hydra.hydra.launcher._target_ in SCHEDULERS:
        executor = make([config] * (asked := jobs or plan.cluster_jobs), stop)
    elif hydra and not hydra.hydra.launcher._target_.endswith(".BasicLauncher"):
        raise InputError("Of the launchers, a study takes submitit and Ray. For several runs at once here, use --jobs.")
    else:
        executor = LocalExecutor(jobs_at_once(-1, [config] * min(asked := jobs or 1, cpus), cpus), cpus)
    if executor.at_once < asked:
        log.warning(f"Running {executor.at_once} at once, not --jobs {asked}: no more fit on {cpus} CPUs.")
    return executor


def _hydra_config(plan: Plan, overrides: Sequence[str], folder: Path) -> DictConfig:
    """The launcher, among all that its settings may refer to. The study's folder stands for the sweep's."""
    known = {"sweep": {"dir": str(folder)}, "job": {"name": "rltrain"}, "runtime": {"cwd": plan.base.launch_dir}}
    with own_hydra_state():
        hydra = known | {"launcher": plan.launcher or compose_launcher([])}
        config = OmegaConf.create({**plan.base.settings, "hydra": hydra})
        change_launcher(config, overrides, "study")
    return config


def _rehearse(plan: Plan, scheduled: bool, quietly: bool) -> None:
    """Only an env that is made can tell whether it exists, fits the loss, and takes the arguments to be searched."""
    new_keys = {key: one.probes()[0] for key, one in plan.space.items() if value_at(plan.base.settings, key) is ABSENT}
    points = [{}, new_keys] if new_keys else [{}]
    here = {"launch_dir": plan.base.launch_dir, **(_ON_THE_CPU if scheduled else {})}
    configs = [plan.base.config_at(point) | here for point in points]
    if error := call_in_own_process(partial(rehearse, configs, list(plan.space), quietly)):
        raise error


def _announce(plan: Plan) -> None:
    config, scored_by = plan.base.checked, f"by {plan.base.metric}, " * (plan.base.metric != Metric())
    log.info(
        f"Tuning {config['name']}: {plan.trials} trials on {plan.seeds} seed{'s' * (plan.seeds > 1)} "
        f"of {config['trainer']['total_frames']:,} {unit_of([config])}, {scored_by}over"
    )
    width = max(map(len, plan.space))
    for key, dimension in plan.space.items():
        log.info(f"  {key:{width}}  {dimension}")
