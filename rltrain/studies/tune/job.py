"""What the processes of a study do: one ordinary run each."""

import logging
import os
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from rltrain.core.console import exit_is_a_fault, explain
from rltrain.core.errors import InputError, RunError
from rltrain.runs.build import build_trainer
from rltrain.runs.check import check_config
from rltrain.runs.folder import OUTPUT, cause_of, in_launch_dir
from rltrain.studies.unattended import finish_run
from rltrain.trainer import Hook, Trainer

log = logging.getLogger("rltrain")


def train(folder: Path, cpus: int | None, may_prune: bool, link: int) -> str | None:
    """Return the cause if it fails. Warnings and scores go to the study by ``link``, a descriptor."""
    study = Connection(link)
    log.handlers = [_Warnings(study)]
    try:
        _print_into(folder / OUTPUT)
        finish_run(folder, cpus, _Pruning(study) if may_prune else None)
    except Exception as error:
        return cause_of(error)
    return None


def rehearse(configs: Sequence[dict[str, Any]], quietly: bool) -> InputError | RunError | None:
    """Build all that the runs need, and return what keeps one from starting."""
    try:
        for place, config in enumerate(configs):
            log.disabled = quietly or place > 0  # it would say the same again
            with exit_is_a_fault(), in_launch_dir(config), closing(build_trainer(check_config(config), Path.cwd())):
                pass
    except Exception as error:
        return (InputError if isinstance(error, InputError) else RunError)(explain(error).removeprefix("Error: "))
    return None


class _Pruning(Hook):
    def __init__(self, study: Connection) -> None:
        self._study = study

    def on_iteration_end(self, trainer: Trainer) -> None:
        if trainer.evaluation.get("frames") == trainer.frames and not trainer.done:
            with suppress(EOFError, OSError):  # a study that was killed is no fault of this setting
                self._study.send((trainer.frames, trainer.evaluation["return_mean"]))
                if self._study.recv():
                    trainer.stopped_by = "pruning"


class _Warnings(logging.Handler):
    def __init__(self, study: Connection) -> None:
        super().__init__()
        self._study = study

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            with suppress(OSError):
                self._study.send(record.getMessage())


def _print_into(file: Path) -> None:
    """What the user's code and libraries print would bury the study's own lines."""
    sys.stdout = sys.stderr = file.open("a", buffering=1, encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
