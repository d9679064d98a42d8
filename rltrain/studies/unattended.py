"""A run that a sweep or a study looks after. It trains in a process of its own, from what its folder holds."""

import logging
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rltrain.core.console import explain
from rltrain.core.errors import RunError
from rltrain.core.signals import StopSignals
from rltrain.distributed.ranks import Ranks
from rltrain.runs.build import build_trainer
from rltrain.runs.folder import cause_of, locked, summary_so_far, write_summary
from rltrain.runs.run import Run, open_train_log
from rltrain.studies.cpus import keep_within
from rltrain.trainer import Hook, Trainer


def finish_run(folder: Path, cpus: int | None, hook: Hook | None = None, signals: StopSignals | None = None) -> None:
    """Start the run or go on with it. ``cpus`` is its share. ``hook`` and ``signals`` are no part of its config."""

    def build(config: Mapping[str, Any], folder: Path, ranks: Ranks) -> Trainer:
        with keep_within(cpus, config):
            trainer = build_trainer(config, folder, ranks)
        trainer.signals = signals or trainer.signals
        if hook is not None:  # after the Recorder, and before those that log and save the last iteration
            trainer.hooks.insert(1, hook)
        return trainer

    with locked(folder):
        if summary_so_far(folder)["status"] == "finished":
            return
        (folder / "summary.json").unlink(missing_ok=True)
    try:
        Run(folder, hints=False, build=build).resume(chdir=not folder.samefile("."))  # hydra.job.chdir put it there
    except Exception as error:
        record_failure(folder, error)
        raise


def record_failure(folder: Path, error: Exception) -> None:
    """One that the run could not record itself: before training began, or by the death of its process."""
    if (folder / "summary.json").exists():
        return
    with suppress(OSError, RunError), closing(open_train_log(folder)) as file:
        file.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": f"The run failed. {explain(error)}"}))
        write_summary(folder, summary_so_far(folder) | {"status": "failed", "cause": cause_of(error)})
