"""What a run keeps beside its metrics and checkpoints: ``config.yaml``, ``train.log`` and ``summary.json``."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rltrain.core.errors import RunError
from rltrain.distributed.torchrun import label_of_rank
from rltrain.runs.folder import cause_of, write_config, write_summary
from rltrain.trainer import Trainer


class _TrainLog(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk gets one clear error elsewhere, rather than a traceback for each line."""

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def open_train_log(folder: Path) -> logging.Handler:
    file = _TrainLog(folder / "train.log", encoding="utf-8")
    file.setFormatter(logging.Formatter(f"%(asctime)s %(levelname)s {label_of_rank()}%(message)s"))
    return file


@contextmanager
def recorded(trainer: Trainer, config: Mapping[str, Any]) -> Iterator[None]:
    """Writes the config before the block, and the summary however it ends. The folder may move meanwhile."""
    assert trainer.folder is not None
    write_config(trainer.folder, config)
    (trainer.folder / "summary.json").unlink(missing_ok=True)  # after a kill, it would tell an old story
    try:
        yield
        write_summary(trainer.folder, {"status": "finished", **trainer.summary()})
    except BaseException as error:
        status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        with suppress(RunError):  # the first fault is the one to report
            write_summary(trainer.folder, {"status": status, "cause": cause_of(error), **trainer.summary()})
        raise


def describe_start(trainer: Trainer, seed: int) -> str:
    envs, ranks = trainer.envs, trainer.ranks.count
    on_each = f" in each of {ranks} ranks" * (ranks > 1)
    source = f"on {envs.num_envs} x {envs.id}" if trainer.collector else "offline"
    return (
        f"Training {trainer.loss.title} {source}{on_each} for {trainer.total_frames:,} {trainer.unit}s "
        f"(seed {seed}, {trainer.learner.device}, {trainer.runtime.name} runtime)"
    )
