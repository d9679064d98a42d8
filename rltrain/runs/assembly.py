"""Puts a trainer together from its parts."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rltrain.collectors import Collector
from rltrain.core.errors import InputError
from rltrain.core.settings import Count, NonNegative, Positive, Whole, checked
from rltrain.distributed.ranks import ALONE, Ranks
from rltrain.hooks.info_log import InfoLog
from rltrain.hooks.lockstep import Lockstep
from rltrain.hooks.logbook import Logbook
from rltrain.hooks.profile import Profile
from rltrain.hooks.progress import make_progress
from rltrain.hooks.recorder import Recorder
from rltrain.hooks.stopping import Duration, Limits, Stopping
from rltrain.loggers import JsonLinesLogger, Logger
from rltrain.losses import Loss
from rltrain.replay import ReplayBuffer
from rltrain.runs.checkpoints import Checkpoints, Kind, list_checkpoints
from rltrain.runs.warm_start import take_weights
from rltrain.trainer.hook import Hook
from rltrain.trainer.learner import Learner
from rltrain.trainer.metrics import Metrics
from rltrain.trainer.off_policy import Replay
from rltrain.trainer.on_policy import Epochs
from rltrain.trainer.trainer import Trainer
from rltrain.trainer.updates import Updates

log = logging.getLogger("rltrain")


@checked
def make_trainer(
    collector: Collector,
    loss: Loss,
    *,
    total_frames: Count,
    batch_size: Count = 256,
    epochs: Count | None = None,
    updates_per_frame: Positive | None = None,
    target_return: float | None = None,
    patience: Count | None = None,
    min_improvement: NonNegative = 0.0,
    max_time: Duration | None = None,
    init_from: str | Path | None = None,
    init_checkpoint: Kind = "last",
    log_interval: Whole = 1000,
    checkpoint_interval: Literal["auto"] | Whole = "auto",
    keep_checkpoints: Count = 3,
    progress: bool = True,
    profile: bool = False,
    replay_buffer: ReplayBuffer | None = None,
    recorder: Recorder | None = None,
    hooks: Sequence[Hook] = (),
    loggers: Sequence[Logger] = (),
    folder: Path | str | None = None,
    config: Mapping[str, Any] | None = None,
    seed: Whole = 0,
    ranks: Ranks = ALONE,
) -> Trainer:
    """An on-policy loss takes ``epochs`` (10); any other takes ``replay_buffer`` and ``updates_per_frame`` (1).

    Without a ``folder`` nothing is written. ``config`` is only shown to the loggers and kept in checkpoints.
    """
    if collector.policy.actor is not loss.actor:
        raise InputError(
            "The collector must act with the actor that the loss trains: make_collector(envs, loss.actor)."
        )
    if loggers and folder is None:
        raise InputError("Loggers need a folder to write to.")
    if total_frames <= collector.init_random_frames:
        log.warning(
            f"trainer.total_frames={total_frames:,} ends within collector.init_random_frames="
            f"{collector.init_random_frames:,}, so nothing will be learned."
        )
    if loss.on_policy:
        collector.require_fresh_policy()
    folder, config = None if folder is None else Path(folder), config or {}
    stopping = Stopping(Limits(target_return, patience, min_improvement, max_time), recorder, total_frames)
    if recorder is not None:
        recorder.check(collector.envs, has_folder=folder is not None)
    took_weights = _start_from(init_from, init_checkpoint, collector, loss, folder, config)
    learner = Learner(loss, collector.policy.transforms, collector.runtime, Metrics(), ranks)
    learning = _make_updates(learner, batch_size, epochs, updates_per_frame, replay_buffer, seed)
    logbook = Logbook([JsonLinesLogger(), *loggers] if folder and ranks.is_first else [], log_interval, config)
    # The user's hooks see the Recorder's score, and what they log is in the same line.
    in_order = [
        recorder,
        InfoLog(collector.envs) if collector.envs.log_info else None,
        *hooks,
        stopping,
        Lockstep() if ranks.count > 1 else None,
        logbook,
        Profile() if profile else None,
        None if folder is None else Checkpoints(checkpoint_interval, keep_checkpoints, recorder, config, took_weights),
        make_progress(logbook, stopping) if progress else None,
    ]
    present = [hook for hook in in_order if hook is not None]
    return Trainer(collector, learning, present, total_frames, folder)


def _start_from(
    run: str | Path | None, kind: Kind, collector: Collector, loss: Loss, folder: Path | None, config: Mapping[str, Any]
) -> bool:
    """Whether weights were taken. A run that has a checkpoint of its own never needs the other run again."""
    if run is None:
        if kind != "last":
            log.warning(f"trainer.init_checkpoint={kind} has no effect without trainer.init_from.")
        return False
    collector.warm_up_with_policy()
    if folder is not None and list_checkpoints(folder, "last"):
        return False
    take_weights(Path(run).expanduser(), kind, loss, collector.envs, config)
    collector.policy.transforms.end_episodes(range(collector.envs.frames_per_step))  # those of the other run
    if collector.init_random_frames:
        log.info(f"That policy plays the {collector.init_random_frames:,} warm-up frames, in place of a random one.")
    return True


def _make_updates(
    learner: Learner,
    batch_size: int,
    epochs: int | None,
    updates_per_frame: float | None,
    replay_buffer: ReplayBuffer | None,
    seed: int,
) -> Updates:
    name = type(learner.loss).__name__
    if learner.loss.on_policy:
        if replay_buffer is not None:
            raise InputError(f"{name} learns from fresh rollouts only. Use replay_buffer=none.")
        if updates_per_frame is not None:
            raise InputError(f"{name} is on-policy: set trainer.epochs, not trainer.updates_per_frame.")
        return Epochs(learner, batch_size, epochs or 10, seed)
    if replay_buffer is None:
        raise InputError(f"{name} learns from replay. Use replay_buffer=uniform.")
    if epochs is not None:
        raise InputError(f"{name} is off-policy: set trainer.updates_per_frame, not trainer.epochs.")
    return Replay(learner, batch_size, updates_per_frame or 1, replay_buffer)
