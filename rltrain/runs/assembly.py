"""Puts a trainer together from its parts."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from rltrain.collectors import Collector
from rltrain.collectors.collector import frames_of_policy
from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import seed_isolated
from rltrain.core.settings import Count, Fraction, NonNegative, Positive, Whole
from rltrain.datasets.dataset import as_dataset
from rltrain.datasets.loading import with_next_action
from rltrain.distributed.ranks import ALONE, Ranks
from rltrain.envs import EnvFactory
from rltrain.hooks.diagnosis import Diagnosis
from rltrain.hooks.lockstep import Lockstep
from rltrain.hooks.logbook import InfoLog, Logbook
from rltrain.hooks.profile import Profile
from rltrain.hooks.progress import make_progress
from rltrain.hooks.recorder import Recorder
from rltrain.hooks.self_play import OpponentPool
from rltrain.hooks.stopping import Duration, Limits, Stopping
from rltrain.loggers import JsonLinesLogger, Logger
from rltrain.losses import Loss
from rltrain.models import Policy
from rltrain.models.encoder import describe_inputs, image_axes
from rltrain.replay import ReplayBuffer, Sampler
from rltrain.replay.make import make_sampler
from rltrain.replay.turns import TurnSampler
from rltrain.runs.agents import require_supported
from rltrain.runs.checkpoints import Checkpoints, Kind, list_checkpoints
from rltrain.runs.data import plan_validation, require_suitable, take_in, validation_on
from rltrain.runs.warm_start import take_weights
from rltrain.runtime import Runtime
from rltrain.trainer.hook import Hook, as_hook
from rltrain.trainer.learner import Learner
from rltrain.trainer.optimizers import OptimizerChoice, check_optimizer
from rltrain.trainer.trainer import Trainer
from rltrain.transforms import RandomShift
from rltrain.transforms.normalisation import note_goals
from rltrain.transforms.transform import name_of, overrides

# Its arguments that a config gives in other sections than ``trainer``, or in its own way.
NOT_SETTINGS = (
    *("collector", "loss", "replay_buffer", "recorder", "loggers", "optimizer", "sampler", "dataset"),
    *("folder", "config", "seed", "ranks", "envs", "runtime"),
)


@standard_switches()
def assemble_trainer(
    collector: Collector | None,
    loss: Loss,
    *,
    total_frames: Count | None = None,
    total_updates: Count | None = None,
    batch_size: Count = 256,
    epochs: Count | None = None,
    updates_per_frame: Positive | None = None,
    average_last: Fraction = 0.0,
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
    hooks: Sequence[Hook | Callable[[Trainer], object]] = (),
    loggers: Sequence[Logger] = (),
    folder: Path | str | None = None,
    config: Mapping[str, Any] | None = None,
    seed: Whole = 0,
    ranks: Ranks = ALONE,
    sampler: Callable[[Any], Sampler] | None = None,
    envs: EnvFactory | None = None,
    runtime: Runtime | None = None,
    optimizer: OptimizerChoice = None,
    dataset: Any = None,
) -> Trainer:
    """Put a ``Trainer`` together. The plain arguments are the settings of the config's ``trainer`` section.

    An on-policy loss takes ``epochs`` (10), and any other takes ``replay_buffer`` and ``updates_per_frame`` (1).
    ``sampler`` is called with the sampler that these describe, and returns the one to use. A function in ``hooks`` is
    called with the trainer after each iteration. ``optimizer`` is a name such as "adamw", a torch optimiser's class or
    a ``partial`` of one. ``envs`` and ``runtime`` are the collector's, and are given only when there is none.

    With ``average_last``, the final policy is the mean of the actor's weights over that share of the run.

    ``dataset`` is a ``Dataset``, or episodes as that takes them. With None for the collector, the run makes
    ``total_updates`` updates on it, and ``replay_buffer`` only lends its settings, such as ``n_step``.

    ``folder`` becomes a run that ``load_policy``, ``evaluate``, ``resume`` and the commands open, and without one
    nothing is written. ``config`` holds notes of your own, for the loggers and the run's ``config.yaml``.
    """
    if loggers and folder is None:
        raise InputError("Loggers need a folder to write to.")
    dataset = None if dataset is None else as_dataset(dataset)
    require_suitable(dataset, loss, has_collector=collector is not None)
    total_frames = _budget(total_frames, total_updates, has_collector=collector is not None)
    if collector is not None and envs is None and runtime is None:
        _prepare_collector(collector, loss, total_frames)
        envs, runtime, schema = collector.envs, collector.runtime, collector.schema
    elif collector is None and envs is not None and not loss.on_policy:
        runtime = runtime or Runtime("auto", device_of(loss))
        schema = with_next_action(frames_of_policy(envs, Policy(envs.transforms, loss.actor)), loss)
        envs.transforms.to(device_of(loss))
        seed_isolated(seed)
    else:
        raise InputError("Give make_trainer a collector or, for an off-policy loss, None and envs=, but not both.")
    require_supported(envs, loss, replay_buffer, dataset, ranks)
    folder, config, team = None if folder is None else Path(folder), config or {}, envs.specs.team
    if recorder is not None and dataset is not None:
        plan_validation(recorder, dataset, envs)
    stopping = Stopping(Limits(target_return, patience, min_improvement, max_time), recorder, total_frames)
    if recorder is not None:
        recorder.check(envs, has_folder=folder is not None)
        recorder.check_metric(has_hooks=bool(hooks))
        recorder.check_interval(envs, total_frames)
    envs.transforms.note_images(image_axes(loss))
    _require_augmentable(envs, loss, has_replay=replay_buffer is not None or dataset is not None)
    for line in describe_inputs(loss.get_submodule("members.0") if team else loss):
        log.info(line)
    if replay_buffer is not None and replay_buffer.hindsight:
        note_goals(envs.transforms, replay_buffer.hindsight.goals.achieved, replay_buffer.hindsight.goals.desired)
    data, mixed_with = take_in(dataset, envs, loss, schema, replay_buffer, seed), None
    if dataset and data and dataset.share:
        mixed_with = data.training, dataset.share
    elif data:
        replay_buffer = data.training
    if collector is None and (data or total_updates):
        updates_per_frame = None  # an iteration is one update
    took_weights = _start_from(init_from, init_checkpoint, envs, loss, folder, config)
    if init_from is not None and collector is not None:
        collector.warm_up_with_policy()
        if took_weights and (frames := collector.init_random_frames):
            log.info(f"That policy plays the {frames:,} warm-up frames, in place of a random one.")
    if not loss.on_policy and replay_buffer is None and sampler is None:
        raise InputError(f"{type(loss).__name__} learns from replay. Use replay_buffer=uniform.")
    frames_per_batch = 1 if collector is None else collector.frames_per_batch
    rate = epochs, updates_per_frame
    standard = make_sampler(loss, replay_buffer, batch_size, *rate, seed, runtime, frames_per_batch, mixed_with)
    chosen = sampler(standard) if sampler else standard
    chosen = TurnSampler(chosen, team) if team and team.takes_turns else chosen
    learner = Learner(loss, envs.transforms, chosen, schema, runtime, ranks, check_optimizer(optimizer))
    if recorder is not None and data and data.held_out is not None:
        recorder.validation = validation_on(data.held_out, learner, envs, batch_size, schema)
    shown = config.get("user_config") or config
    logbook = Logbook([JsonLinesLogger(), *loggers] if folder and ranks.is_first else [], log_interval, shown)
    # The user's hooks see the Recorder's score, and what they log is in the same line.
    in_order = [
        recorder,
        OpponentPool(team.self_play, seed) if team and team.self_play else None,
        InfoLog(envs) if envs.log_info else None,
        *map(as_hook, hooks),
        stopping,
        Lockstep() if ranks.count > 1 else None,
        logbook,
        Diagnosis(logbook, recorder),
        Profile() if profile else None,
        None if folder is None else Checkpoints(checkpoint_interval, keep_checkpoints, recorder, config, took_weights),
        make_progress(logbook, stopping) if progress else None,
    ]
    present = [hook for hook in in_order if hook is not None]
    return Trainer(collector, learner, present, total_frames, folder, envs, data.survey if data else None, average_last)


def _budget(total_frames: int | None, total_updates: int | None, has_collector: bool) -> int:
    if total_updates is not None and has_collector:
        raise InputError("trainer.total_updates ends an offline run. With a collector, set trainer.total_frames.")
    if (budget := total_updates or total_frames) is None:
        raise InputError(f"make_trainer needs a value for {'total_frames' if has_collector else 'total_updates'}.")
    return budget


def _require_augmentable(envs: EnvFactory, loss: Loss, has_replay: bool) -> None:
    for each in (each for each in envs.transforms if overrides(each, "augment")):
        if not has_replay:
            raise InputError(
                f"The transform {name_of(each)} changes replayed batches, and {loss.title} has none here. "
                f"Switch it off with transforms.{name_of(each)}=null."
            )
        if isinstance(each, RandomShift) and not image_axes(loss):
            raise InputError("The transform random_shift finds no image. Remove it, or set env.from_pixels=true.")


def _prepare_collector(collector: Collector, loss: Loss, total_frames: int) -> None:
    if collector.policy.actor is not loss.actor:
        raise InputError(
            "The collector must act with the actor that the loss trains: make_collector(envs, loss.actor)."
        )
    if total_frames <= collector.init_random_frames:
        log.warning(
            f"trainer.total_frames={total_frames:,} ends within collector.init_random_frames="
            f"{collector.init_random_frames:,}, so nothing will be learned."
        )
    if 0 < (warm_up := collector.init_random_frames) < (step := collector.envs.frames_per_step):
        log.warning(
            f"collector.init_random_frames={warm_up:,} is less than one step of the {step:,} envs, so the warm-up "
            "sees only the starts of episodes. Raise it to many times env.num_envs."
        )
    if loss.on_policy:
        collector.require_fresh_policy()


def _start_from(
    run: str | Path | None, kind: Kind, envs: EnvFactory, loss: Loss, folder: Path | None, config: Mapping[str, Any]
) -> bool:
    """Whether weights were taken. A run that has a checkpoint of its own never needs the other run again."""
    if run is None:
        if kind != "last":
            log.warning(f"trainer.init_checkpoint={kind} has no effect without trainer.init_from.")
        return False
    if folder is not None and list_checkpoints(folder, "last"):
        return False
    take_weights(Path(run).expanduser(), kind, loss, envs, config)
    envs.transforms.end_episodes(range(envs.frames_per_step))  # those of the other run
    return True
