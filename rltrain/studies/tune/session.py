"""One sitting of a study, from its first checks or its last stop to its end."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rltrain.core.devices import allowed_cpus
from rltrain.core.errors import InputError, Interrupted
from rltrain.core.tree import ABSENT, value_at
from rltrain.studies.cpus import jobs_at_once, share_of
from rltrain.studies.local import call_in_own_process
from rltrain.studies.tune.closing import conclude
from rltrain.studies.tune.job import rehearse
from rltrain.studies.tune.plan import DATABASE, Plan
from rltrain.studies.tune.pool import Pool
from rltrain.studies.tune.search import search
from rltrain.studies.tune.study import Study, open_study

log = logging.getLogger("rltrain")


def tune(folder: Path, asked: Plan | None, counts: Mapping[str, Any], jobs: int, dry_run: bool) -> None:
    """``asked`` is None to continue with the saved plan. ``counts`` replace the plan's."""
    folder = folder.expanduser().resolve()
    with ExitStack() as stack:
        study = stack.enter_context(open_study(folder)) if _holds_study(folder) else None
        plan = _agreed_plan(folder, study, asked, counts)
        pool = _pool(jobs, plan)
        _rehearse(plan, quietly=not dry_run)  # before a new study's folder is made, so that a mistake leaves no trace
        _announce(plan)
        if dry_run:
            return
        if study is None:
            study = stack.enter_context(open_study(folder))
            plan = _agreed_plan(folder, study, asked, counts)  # again, now that no other process can take the folder
        study.adopt(plan)
        log.info(f"Study: {study.shown}")
        try:
            pool.do(search(study))
            conclude(study, pool)
        except Interrupted as stop:
            stop.message += f" Continue with: rltrain tune {study.shown}"
            raise


def _holds_study(folder: Path) -> bool:
    if (folder / DATABASE).exists():
        return True
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise InputError(f"{folder} is in use, and holds no study. Give --output a new or empty folder.")
    return False


def _agreed_plan(folder: Path, study: Study | None, asked: Plan | None, counts: Mapping[str, Any]) -> Plan:
    saved = study.saved_plan() if study else None
    if (start := asked or saved) is None:
        raise InputError(f"The study in {folder} was stopped before it began. Give its whole command again.")
    if saved is None:
        return replace(start, **counts)
    plan = replace(saved, **counts)
    if difference := replace(start, seeds=plan.seeds).difference_from(saved):
        raise InputError(
            f"{folder} holds a different study: {difference}. "
            "Continue it as it was with 'rltrain tune' and the folder alone, or start anew with another --output."
        )
    return plan


def _pool(asked: int, plan: Plan) -> Pool:
    cpus = allowed_cpus()
    jobs = jobs_at_once(-1, [plan.base.checked] * min(asked, cpus), cpus)
    if jobs < asked:
        log.warning(f"Running {jobs} at once, not --jobs {asked}: no more fit on {cpus} CPUs.")
    return Pool(jobs, share_of(cpus, jobs), plan.base.launch_dir)


def _rehearse(plan: Plan, quietly: bool) -> None:
    """Only an env that is made can tell whether it exists, fits the loss, and takes the arguments to be searched."""
    new_keys = {key: one.probes()[0] for key, one in plan.space.items() if value_at(plan.base.settings, key) is ABSENT}
    points = [{}, new_keys] if new_keys else [{}]
    configs = [plan.base.config_at(point) | {"launch_dir": plan.base.launch_dir} for point in points]
    if error := call_in_own_process(partial(rehearse, configs, quietly)):
        raise error


def _announce(plan: Plan) -> None:
    config = plan.base.checked
    log.info(
        f"Tuning {config['name']}: {plan.trials} trials on {plan.seeds} seed{'s' * (plan.seeds > 1)} "
        f"of {config['trainer']['total_frames']:,} frames, over"
    )
    width = max(map(len, plan.space))
    for key, dimension in plan.space.items():
        log.info(f"  {key:{width}}  {dimension}")
