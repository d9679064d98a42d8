"""A run that a sweep or a study looks after. It trains in a process of its own, from what its folder holds.

The process that waits for it imports this too, and on a cluster does without torch.
"""

import logging
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from rltrain.core.console import explain
from rltrain.core.errors import RunError
from rltrain.core.signals import StopSignals, say_in_handler
from rltrain.runs.folder import cause_of, locked, summary_so_far, write_summary
from rltrain.studies.executor import Allotment
from rltrain.studies.local import Config, keep_within

if TYPE_CHECKING:
    from rltrain.distributed.ranks import Ranks
    from rltrain.trainer import Hook, Trainer


def finish_run(folder: Path, allotment: Allotment, hook: "Hook | None" = None) -> None:
    """Start the run or go on with it. ``hook`` is no part of its config."""
    from rltrain.core.devices import take_turn_of_gpus
    from rltrain.hooks.stopping import Stopping
    from rltrain.runs.build import build_trainer
    from rltrain.runs.run import Run

    def build(config: Config, folder: Path, ranks: "Ranks", was_on_gpu: bool) -> "Trainer":
        with keep_within(allotment.cpus, config):
            trainer = build_trainer(config, folder, ranks, was_on_gpu)
        if allotment.scheduled:
            line = "Asked to stop: saving after this iteration."
            trainer.signals = StopSignals(lambda _: say_in_handler(line), patient=True)
        if hook is not None:  # once an evaluation has its score, and before those that log and save the last iteration
            trainer.hooks.insert([type(each) for each in trainer.hooks].index(Stopping) + 1, hook)
        return trainer

    take_turn_of_gpus(allotment.seat)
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
    from rltrain.runs.run import open_train_log

    with suppress(OSError, RunError), closing(open_train_log(folder)) as file:
        file.handle(logging.makeLogRecord({"levelname": "ERROR", "msg": f"The run failed. {explain(error)}"}))
        write_summary(folder, summary_so_far(folder) | {"status": "failed", "cause": cause_of(error)})
