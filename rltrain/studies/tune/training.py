"""What the processes of a study do: one ordinary run each, which leaves notes for the study in its folder."""

import logging
import os
import re
import sys
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from rltrain.core.console import divert_log, exit_is_a_fault, explain, log
from rltrain.core.errors import InputError, RunError
from rltrain.core.scoring import score_of_evaluation
from rltrain.runs.build import build_trainer
from rltrain.runs.check import check_config
from rltrain.runs.folder import OUTPUT, cause_of, in_launch_dir, read_json, write_json
from rltrain.studies.executor import Allotment
from rltrain.studies.unattended import finish_run
from rltrain.trainer import Hook, Trainer

LOOKS = 4  # a run is looked at in quarters, from its second on: some good settings start slowly
# Files of notes, which the study removes when it has read them.
WARNINGS = ".warnings.json"  # the first message of each kind
LOOKED_AT = ".looks.json"  # by look: the trial's mean score, and whether it was pruned for that


@dataclass(eq=False)
class TrialPruning(Hook):
    """Stops the run at a look where the mean of its score and of the ``earlier`` seeds' is below that look's bar.

    These are merits, of which higher is better: the scores times ``sign``.
    """

    bars: dict[int, float]
    earlier: list[float]
    interval: int  # of the evaluations
    total_frames: int
    sign: int = 1

    def on_iteration_end(self, trainer: Trainer) -> None:
        if trainer.evaluation.get("frames") != trainer.frames or trainer.done:
            return
        due = trainer.frames - trainer.frames % self.interval  # the same for all, whatever the size of a batch
        if (look := LOOKS * due // self.total_frames) in self.bars:
            assert trainer.folder is not None
            if (score := score_of_evaluation(trainer.evaluation)) is None:  # a later one may have a value
                return
            mean = fmean([*self.earlier, self.sign * score])
            # The first evaluation of a quarter decides, also for a run that has been resumed since.
            _, pruned = _note_first(trainer.folder / LOOKED_AT, str(look), (mean, mean < self.bars[look]))
            if pruned:
                trainer.stopped_by = "pruning"


def train(folder: Path, pruning: TrialPruning | None, allotment: Allotment) -> str | None:
    """Return the cause if it fails."""

    def keep_warning(level: int, message: str) -> None:
        if level == logging.WARNING:
            _note_first(folder / WARNINGS, re.sub(r"\d+", "", message), message)

    divert_log(keep_warning)
    try:
        # What the user's code and libraries print would bury the study's own lines.
        sys.stdout = sys.stderr = (folder / OUTPUT).open("a", buffering=1, encoding="utf-8")
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        finish_run(folder, allotment, pruning)
    except Exception as error:
        return cause_of(error)
    return None


def rehearse(
    configs: Sequence[dict[str, Any]], searched: Collection[str], quietly: bool
) -> InputError | RunError | None:
    """Build all that the runs need, and return what keeps one from starting."""
    try:
        for place, config in enumerate(configs):
            log.disabled = quietly or place > 0  # it would say the same again
            with (
                exit_is_a_fault(),
                in_launch_dir(config),
                closing(build_trainer(check_config(config), Path.cwd())) as trainer,
            ):
                if trainer.envs.specs.team and "replay_buffer.n_step" in searched:
                    raise InputError(
                        "replay_buffer.n_step cannot be searched with several agents. Add replay_buffer.n_step=1."
                    )
    except Exception as error:
        return (InputError if isinstance(error, InputError) else RunError)(explain(error).removeprefix("Error: "))
    return None


def read_notes(file: Path) -> dict[str, Any]:
    with suppress(InputError):
        return read_json(file)
    return {}


def _note_first(file: Path, key: str, value: Any) -> Any:
    """Return the first value that was noted under ``key``."""
    if key not in (notes := read_notes(file)):
        with suppress(RunError):  # a full disk gets its own error
            write_json(file, notes | {key: value})
    return notes.get(key, value)
