"""What may change when a run is resumed, and what the user is told of it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.scoring import budget_key
from rltrain.core.settings import Count, check_value
from rltrain.core.tree import by_dotted_key

if TYPE_CHECKING:  # it needs torch, which a mistyped override should not wait for
    from rltrain.trainer import Trainer


# Of these, only the learning rate bears on what is learned from which frames.
_MAY_CHANGE = (
    "loss.lr",
    "trainer.total_frames",
    "trainer.total_updates",
    "dataset.path",  # a hash holds its episodes
    "trainer.average_last",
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
    "A resumed run takes a larger trainer.total_frames, "
    "and changes to loss.lr, its stops, the device, loggers and evaluation."
)
_RELEASED_OPTIMIZER = {"_target_": "torch.optim.Adam"}  # of a run whose config names none


def require_allowed_changes(before: Mapping[str, Any], after: Mapping[str, Any], where: str) -> None:
    old, new = (
        by_dotted_key({**config, "optimizer": config.get("optimizer") or _RELEASED_OPTIMIZER})
        for config in (before, after)
    )
    for key in sorted(old.keys() | new.keys()):
        free = any(key == name or key.startswith(f"{name}.") for name in _MAY_CHANGE)
        same = old.get(key) == new.get(key) or repr(old.get(key)) == repr(new.get(key))  # by repr, NaN equals itself
        if not (free or same):
            raise InputError(f"{key} cannot change from {old.get(key)} to {new.get(key)}.{where} {WHAT_MAY_CHANGE}")
    key = f"trainer.{budget_key(after['trainer'])}"
    # YAML reads 2e6 as text.
    budget, new_budget = (check_value(config.get("trainer.total_frames"), Count, key) for config in (old, new))
    if new_budget < budget:
        raise InputError(f"{key} can grow from {budget:,}, but not shrink.{where}")


def require_own_budget_key(before: Mapping[str, Any], after: Mapping[str, Any]) -> None:
    """For two ``trainer`` sections. ``total_updates`` would undo the change in silence."""
    budgets = [{each.get(key) for each in (before, after)} for key in ("total_updates", "total_frames")]
    if after.get("total_updates") and len(budgets[0]) < len(budgets[1]):
        raise InputError("This run ends at trainer.total_updates. Raise that, and not trainer.total_frames.")


def take_new_learning_rate(config: Mapping[str, Any], saved: Mapping[str, Any], asked: bool = False) -> None:
    """Put ``loss.lr`` into the saved state, in place of any hook's, if it was ``asked`` for or has changed since."""
    rate, settings = config["loss"].get("lr"), saved["hyperparameters"]
    configured = saved["config"]["loss"].get("lr")
    if rate is not None and (asked or rate != configured):
        before = settings.get(("loss", "lr"), configured)
        log.info(f"loss.lr changes {f'from {before:.3g} ' if before is not None else ''}to {rate:.3g}.")
        settings["loss", "lr"] = rate
    elif rate is not None and settings.get(("loss", "lr"), rate) != rate:
        log.info(f"loss.lr stays at {settings['loss', 'lr']:.3g}, where the run had taken it from {rate:.3g}.")


def say_what_is_restored(trainer: "Trainer", config: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    parts = ["weights", "optimisers", "schedules", "random generators"]
    parts += ["targets"] * bool(trainer.loss.targets()) + ["replay"] * bool(
        config["replay_buffer"] and trainer.collector
    )
    parts += [f"transforms.{name}" for name in config["transforms"]]
    parts += [f"trainer.hooks.{name}" for name in config["trainer"]["hooks"]]
    frame = f"frame {saved['frames']:,}, " * bool(trainer.collector)
    log.info(f"Resuming at {frame}update {saved['learner']['updates']:,}, with {', '.join(parts)}.")
    if changed := [key for key in ("device", "runtime", "threads") if config[key] != saved["config"][key]]:
        log.info(f"With another {' and '.join(changed)}, results may differ from an undisturbed run's by rounding.")
    if trainer.total_frames != saved["total_frames"]:
        _say_what_becomes_of_schedules(trainer, config, saved)


def _say_what_becomes_of_schedules(trainer: "Trainer", config: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    total, frames = trainer.total_frames, saved["frames"]
    log.info(f"The budget grows from {saved['total_frames']:,} to {total:,} {trainer.unit}s.")
    schedules, rate = trainer.learner.schedules, saved["hyperparameters"].get(("loss", "lr"), trainer.loss.lr)
    schedule = schedules.of_learning_rate()
    old, new = (schedule.value(rate, frames, budget) for budget in (saved["total_frames"], total))
    if old == new:
        log.info(f"The {schedule.kind} schedule keeps loss.lr at {new:.3g}.")
    else:
        log.info(f"The {schedule.kind} schedule of loss.lr stretches to it: from {old:.3g} to {new:.3g} now.")
    for key, schedule in schedules.by_key.items():
        if key != "lr" and schedule.kind != "constant" and schedule.until is None:
            log.info(f"The schedule of loss.{key} stretches too, and so moves back towards its start.")
    if "beta" in (config["replay_buffer"] or {}):
        log.info("The schedule of replay_buffer.beta stretches likewise.")
