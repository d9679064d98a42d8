"""What may change when a run is resumed, and what the user is told of it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.settings import Count, check_value
from rltrain.core.tree import by_dotted_key

if TYPE_CHECKING:  # it needs torch, which a mistyped override should not wait for
    from rltrain.trainer import Trainer


# None of these bears on what is learned from which frames.
_MAY_CHANGE = (
    "trainer.total_frames",
    "trainer.target_return",
    "trainer.patience",
    "trainer.min_improvement",
    "trainer.max_time",
    "device",
    "runtime",
    "threads",
    "logger",
    "recorder",
    "trainer.log_interval",
    "trainer.progress",
    "trainer.profile",
    "trainer.checkpoint_interval",
    "trainer.keep_checkpoints",
    "replay_buffer.scratch_dir",
    "collector.address",
    "collector.resources",
    "collector.files",
    "collector.max_restarts",
    "collector.timeout",
    "rank_timeout",
    "launch_dir",
)
WHAT_MAY_CHANGE = (
    "A resumed run takes a larger trainer.total_frames, and changes to its stops, the device, loggers and evaluation."
)


def require_allowed_changes(before: Mapping[str, Any], after: Mapping[str, Any], where: str) -> None:
    old, new = by_dotted_key(before), by_dotted_key(after)
    for key in sorted(old.keys() | new.keys()):
        free = any(key == name or key.startswith(f"{name}.") for name in _MAY_CHANGE)
        if not free and repr(old.get(key)) != repr(new.get(key)):  # by repr, NaN equals itself
            raise InputError(f"{key} cannot change from {old.get(key)} to {new.get(key)}.{where} {WHAT_MAY_CHANGE}")
    key = "trainer.total_frames"
    budget, new_budget = (check_value(config.get(key), Count, key) for config in (old, new))  # YAML reads 2e6 as text
    if new_budget < budget:
        raise InputError(f"{key} can grow from {budget:,}, but not shrink.{where}")


def say_what_is_restored(trainer: "Trainer", config: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    parts = ["weights", "optimisers", "schedules", "random generators"]
    parts += ["targets"] * bool(trainer.loss.targets()) + ["replay"] * bool(config["replay_buffer"])
    parts += [f"transforms.{name}" for name in config["transforms"]]
    parts += [f"trainer.hooks.{name}" for name in config["trainer"]["hooks"]]
    log.info(f"Resuming at frame {saved['frames']:,}, update {saved['learner']['updates']:,}, with {', '.join(parts)}.")
    if changed := [key for key in ("device", "runtime", "threads") if config[key] != saved["config"][key]]:
        log.info(f"With another {' and '.join(changed)}, results may differ from an undisturbed run's by rounding.")
    if trainer.total_frames != saved["total_frames"]:
        _say_what_becomes_of_schedules(trainer, config, saved)


def _say_what_becomes_of_schedules(trainer: "Trainer", config: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    total, frames = trainer.total_frames, saved["frames"]
    log.info(f"The budget grows from {saved['total_frames']:,} to {total:,} frames.")
    old, new = (trainer.learner.rate(min(1.0, frames / budget)) for budget in (saved["total_frames"], total))
    if trainer.loss.lr_schedule == "constant":
        log.info(f"The constant schedule keeps loss.lr at {new:.3g}.")
    else:
        log.info(
            f"The {trainer.loss.lr_schedule} schedule of loss.lr stretches to it: from {old:.3g} to {new:.3g} now."
        )
    if "beta" in (config["replay_buffer"] or {}):
        log.info("The schedule of replay_buffer.beta stretches likewise.")
