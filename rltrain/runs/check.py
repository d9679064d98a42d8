"""Checks a whole config against the signatures of what it will build, before any of it is built."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any, Literal

from torch import nn

from rltrain.collectors import make_collector
from rltrain.core.changes import is_plain
from rltrain.core.console import log
from rltrain.core.conversion import convert_arguments
from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.origins import unbound
from rltrain.core.scoring import MEAN_RETURN, VALIDATION_LOSS, is_measured_on_data
from rltrain.core.settings import Count, Positive, Whole, check_settings, check_value, parameters_of, suggest_key
from rltrain.core.tree import by_dotted_key, keys_of, without_keys
from rltrain.datasets import Dataset
from rltrain.datasets.dataset import DATASET_KEYS
from rltrain.envs import make_env
from rltrain.envs.held_out import read_changes
from rltrain.envs.info import LoggedInfo
from rltrain.envs.lineup import AgentSettings
from rltrain.hooks.recorder import Recorder
from rltrain.loggers import Logger
from rltrain.losses import Loss, maker_of
from rltrain.models import MLP, with_memory
from rltrain.models.precision import Precision
from rltrain.replay import make_replay_buffer
from rltrain.runs.assembly import NOT_SETTINGS
from rltrain.runs.from_parts import make_trainer
from rltrain.runs.objects import by_label, takes_trainer
from rltrain.runs.offline import is_offline
from rltrain.runs.ranks import RANK_TIMEOUT
from rltrain.trainer import Hook
from rltrain.trainer.optimizers import check_optimizer
from rltrain.transforms import Transform

Section = dict[str, Any]

# Larger sizes can only be mistakes, which would fill the memory or start for hours.
_LARGEST = {
    "threads": 1024,
    "env.num_envs": 100_000,
    "collector.num_workers": 1024,
    "loss.num_critics": 1000,
    "loss.num_quantiles": 1000,
    "trainer.batch_size": 10_000_000,
}
_MOST_LAYERS = 100
_WIDEST_LAYER = 100_000


def config_root(
    name: str,
    seed: Whole,
    device: str,
    runtime: Literal["auto", "eager", "native", "compile", "cudagraph"],
    threads: Literal["auto"] | Count,
    env: Section,
    model: Section | None,
    loss: Section,
    collector: Section | None,
    trainer: Section,
    recorder: Section,
    transforms: Section | list[Any] | None = None,
    memory: Section | None = None,
    dataset: Section | None = None,
    agents: Section | None = None,
    replay_buffer: Section | None = None,
    logger: Section | list[Any] | None = None,
    optimizer: Any = None,
    precision: Precision = "float32",
    rank_timeout: Positive = RANK_TIMEOUT,
    ranks: Count = 1,
    user_config: Section | None = None,
    objects: Section | None = None,
    launch_dir: str | None = None,
) -> None:
    """The keys at the top of a config."""


config_root.__qualname__ = "rltrain"
OWN_PARTS = ("collector", "replay_buffer", "recorder")
_COLLECTOR_PARTS = ("envs", "actor", "runtime")
_WRITTEN_BY_RLTRAIN = ("ranks", "user_config", "objects", "launch_dir")


def check_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with each value as its target wants it, or an InputError that names the first wrong key.

    A config that has been checked comes back unchanged.
    """
    _refuse_stray_keys(config)
    checked = check_settings(config_root, config)
    trainer = dict(checked["trainer"])
    own: Section = {"hooks": _check_named(trainer.pop("hooks", None), "trainer.hooks")}
    # Parts from Python that no maker made.
    own |= {key: trainer.pop(key) for key in OWN_PARTS if not is_plain(trainer.get(key))}
    if callable(sampler := trainer.pop("sampler", None)):
        sampler = {"_target_": sampler}
    if check_value(sampler, Section | None, "trainer.sampler") is not None:
        own["sampler"] = _check_target(sampler, "trainer.sampler", "inner")
    replay, collector = checked.get("replay_buffer") or None, checked["collector"]
    dataset = _check_dataset(checked.get("dataset") or {})
    offline = is_offline({"dataset": dataset})
    if offline and (kind := (collector or {}).get("kind", "sync")) != "sync":
        raise InputError(f"collector={kind} has no effect on a dataset alone. Set dataset.share to collect frames too.")
    has_env = checked["env"].get("id") is not None or not offline
    if dataset and has_env and checked["env"].get("id") is None:
        raise InputError(f"dataset.share={dataset['share']} leaves the rest of each batch to an env. Set env.id.")
    # A section comes before those that borrow its values, so that an error names the key that the user set.
    checked |= {
        "env": _check_env(checked["env"], has_env),
        "dataset": dataset,
        "trainer": check_settings(make_trainer, trainer, "trainer.", NOT_SETTINGS) | own,
        **check_policy(checked),
        "optimizer": check_optimizer(checked.get("optimizer")),
        "replay_buffer": replay and check_settings(make_replay_buffer, replay, "replay_buffer.", ["envs"]),
        "collector": None
        if offline
        else collector and check_settings(make_collector, collector, "collector.", _COLLECTOR_PARTS),
        "recorder": check_settings(Recorder, checked["recorder"], "recorder."),
        "logger": _check_named(checked.get("logger"), "logger"),
    }
    if checked.get("agents"):
        checked["agents"] = check_settings(AgentSettings, checked["agents"], "agents.")
    LoggedInfo(checked["env"].get("log_info"))
    if held_out := read_changes(checked["recorder"].get("env")):
        checked["recorder"]["env"] = held_out
    if not checked["collector"] and (updates := checked["trainer"].get("total_updates")):
        checked["trainer"]["total_frames"] = updates
    if dataset and not has_env:
        _score_without_env(checked["recorder"], dataset)
    if is_measured_on_data(checked["recorder"].get("metric", MEAN_RETURN)):
        checked["recorder"]["goal"] = "min"
    _refuse_absurd_sizes(checked)
    return checked


def check_policy(config: Mapping[str, Any]) -> Section:
    """The sections that a policy is built from."""
    model = config["model"] and _without_foreign_keys(_unbound(config["model"]))
    loss = _check_target(_without_idle_keys(config["loss"]), "loss", "specs", *["network"] * bool(model))
    _refuse_idle_target_settings(loss)
    return {
        "loss": loss,
        "transforms": _check_named(config.get("transforms"), "transforms"),
        "model": model and _check_target(model, "model", "in_features", "out_features"),
        "memory": _check_memory(config.get("memory") or {}),
    }


def _check_env(section: Section, has_env: bool) -> Section:
    if has_env:
        return check_settings(make_env, section, "env.", ["transforms", "agents"])
    return {"id": None} | check_settings(
        make_env, without_keys(section, ["id"]), "env.", ["id", "transforms", "agents"]
    )


def _check_dataset(section: Section) -> Section | None:
    """Its keys are those of ``Dataset``, and any that the reader takes."""
    if section.get("_target_") is None:
        for key in (key for key in section if key not in ("_target_", "share")):
            raise InputError(f"dataset.{key} needs a dataset. Add dataset=minari, or another of its options.")
        if section.get("share"):  # which a loss's file may set
            log.warning("dataset.share has no effect without a dataset, so each batch comes from replay alone.")
        return None
    own = {key: section[key] for key in section if key in DATASET_KEYS}
    return _check_target(without_keys(section, own), "dataset") | check_settings(Dataset, own, "dataset.", ["source"])


def _score_without_env(recorder: Section, dataset: Section) -> None:
    if dataset.get("validation") == 0:
        recorder["episodes"] = 0
    elif recorder.get("metric", MEAN_RETURN) == MEAN_RETURN:
        recorder["metric"] = VALIDATION_LOSS


def _check_memory(section: Section) -> Section | None:
    """Its keys are those of ``with_memory``, and any that the cell takes."""
    if section.get("_target_") is None:
        for key in (key for key in section if key != "_target_"):
            raise InputError(f"memory.{key} needs a memory. Add memory=gru, or another of its options.")
        return None
    known = parameters_of(with_memory)[0].keys() - {"specs", "cell"}
    own = check_settings(with_memory, {key: section[key] for key in section if key in known}, "memory.", ["specs"])
    return _check_target({key: section[key] for key in section if key not in known}, "memory", "inputs", "size") | own


def _refuse_stray_keys(config: Mapping[str, Any]) -> None:
    """A key at the top has often just lost its indentation, so the hint looks inside the sections."""
    top = parameters_of(config_root)[0]
    for key in config:
        if key not in top:
            known = keys_of({name: config.get(name) for name in top if name not in _WRITTEN_BY_RLTRAIN})
            raise InputError(f"{key} is not a setting of rltrain. {suggest_key(str(key), known)}")


def _check_named(entries: Any, key: str) -> Section:
    """Entries by name, in order, without the ones that were switched off with null. A list is named by place."""
    if isinstance(entries, Mapping) and "_target_" in entries:
        entries = [entries]
    if isinstance(entries, list):
        entries = (
            dict(enumerate(entries)) if is_plain(entries, arrays=False) else by_label(entries, key != "trainer.hooks")
        )
    entries = check_value(entries, Section | None, key) or {}
    present = {str(name): entry for name, entry in entries.items() if entry is not None}
    present |= {name: {"_target_": entry} for name, entry in present.items() if isinstance(entry, type)}
    made = {name: entry for name, entry in present.items() if not isinstance(entry, dict) and not is_plain(entry)}
    whole = [name for name, entry in present.items() if name in made or (type(entry) is dict and "_target_" in entry)]
    for name in (name for name in present if name not in whole):
        hint = suggest(name, whole)
        if not hint.startswith("Did"):
            choose = "" if key == "trainer.hooks" else f"Choose an option that has it, as in {key}=[a,b], or set "
            hint = f"{choose or 'Set '}{key}.{name}._target_=my_file.py:MyClass."
        raise InputError(f"{key}.{name} has no _target_ that names its class. {hint}")
    return {name: made[name] if name in made else _check_entry(entry, key, name) for name, entry in present.items()}


def _check_entry(entry: Section, key: str, name: str) -> Section:
    is_function_hook = key == "trainer.hooks" and takes_trainer(_locate_target(entry, f"{key}.{name}"), entry)
    return _check_target(entry, f"{key}.{name}", *["trainer"] * is_function_hook)


def _unbound(section: Section) -> Section:
    """A ``partial``'s keywords become settings, and win over the defaults beside it."""
    target, keywords = unbound(section.get("_target_"))
    return {**section, "_target_": target, **keywords}


def _check_target(section: Section, key: str, *positional: str) -> Section:
    """A section whose ``_target_`` takes the other keys, after the ``positional`` arguments from rltrain."""
    if isinstance(section.get("_target_"), Loss | Transform | Hook | Logger):  # made already
        return {"_target_": section["_target_"]}
    target = _locate_target(section := _unbound(section), key)
    try:
        inspect.signature(target).bind_partial(*positional)
    except TypeError:
        raise InputError(f"{key}._target_={section['_target_']} must take ({', '.join(positional)}) first.") from None
    except ValueError:  # written in C, with no signature to check
        pass
    supplied = list(parameters_of(target)[0])[: len(positional)]
    settings = {name: value for name, value in section.items() if name != "_target_"}
    settings = check_settings(target, settings, f"{key}.", supplied)
    convert_arguments(target, settings, f"{key}.")  # only to find its mistakes now: the config keeps the plain values
    return {"_target_": section["_target_"], **settings}


def _locate_target(section: Section, key: str) -> Callable[..., Any]:
    if isinstance(given := section.get("_target_"), nn.Module) and key in ("model", "memory"):
        what, sizes = ("network", "in_features, out_features") if key == "model" else ("cell", "inputs, size")
        raise InputError(
            f"The {what} must be a class or a function that takes ({sizes}), not a "
            f"{type(given).__name__} that is made already: the actor and each critic need their own."
        )
    if not (isinstance(given, str) or callable(given)):
        raise InputError(f"{key} needs a _target_ that names its class, such as {key}._target_=my_file.py:MyClass.")
    try:
        target: Callable[..., Any] = locate(section["_target_"])
    except InputError as error:
        raise InputError(f"{key}._target_: {error}") from None
    if not callable(target):
        raise InputError(f"{key}._target_={section['_target_']} is neither a class nor a function.")
    return maker_of(target) if key == "loss" else target


def _without_foreign_keys(model: Section) -> Section:
    """Every loss brings the MLP's settings along, which a user's own network need not take."""
    parameters, takes_any = parameters_of(_locate_target(model, "model"))
    foreign = [key for key in model if key in parameters_of(MLP)[0] and key not in parameters and not takes_any]
    if foreign:
        log.info(f"{model['_target_']} does not take {', '.join(f'model.{key}' for key in foreign)}: left out.")
    return {key: value for key, value in model.items() if key not in foreign}


def _without_idle_keys(loss: Section) -> Section:
    """A shipped loss's file lists options that are switched off, which a user's own maker need not take."""
    target = _locate_target(loss, "loss")
    parameters, takes_any = parameters_of(target)
    is_own = not str(getattr(target, "__module__", "")).startswith("rltrain.") and not takes_any
    idle = [key for key in loss if is_own and key not in parameters and (loss[key] is None or loss[key] == {})]
    return {key: value for key, value in loss.items() if key not in idle}


def _refuse_idle_target_settings(loss: Section) -> None:
    """Every loss takes them, but they would change nothing in one without target networks."""
    maker = _locate_target(loss, "loss")
    made = inspect.signature(maker).return_annotation if inspect.isfunction(maker) else None
    if isinstance(made, type) and made is not Loss and getattr(made, "targets", None) is Loss.targets:
        for key in sorted({"tau", "target_interval"} & loss.keys()):
            raise InputError(f"loss.{key} would have no effect: {made.__name__} has no target networks. Remove it.")


def _refuse_absurd_sizes(config: Mapping[str, Any]) -> None:
    """For a config whose types have been checked. Replay and rollouts are refused by their makers."""
    values = by_dotted_key(config)
    for key, largest in _LARGEST.items():
        if isinstance(value := values.get(key), int) and value > largest:
            raise InputError(f"{key} must be at most {largest:,}, not {value:,}.")
    for key in ("model.hidden_sizes", "loss.critic_model.hidden_sizes"):
        sizes = values.get(key)
        if isinstance(sizes, list) and all(isinstance(size, int | float) for size in sizes):  # a user's may be others
            if len(sizes) > _MOST_LAYERS or not all(size <= _WIDEST_LAYER for size in sizes):
                raise InputError(f"{key} must have at most {_MOST_LAYERS} layers of {_WIDEST_LAYER:,} units.")
            _require_network_memory(key, sizes, values)


def _require_network_memory(key: str, sizes: list[int], values: Mapping[str, Any]) -> None:
    """Lower bounds, in float32, so that nothing which could run is refused."""
    critics = values.get("loss.num_critics")
    critics = critics if isinstance(critics, int) else 1
    weights = sum(inputs * outputs for inputs, outputs in pairwise(sizes))
    # With each weight come its gradient and Adam's two moments.
    require_memory(4 * 4 * weights * critics, f"{key}={sizes}", "Use smaller layers.")
    rows = values.get("trainer.batch_size", 1)
    if not values.get("replay_buffer.size"):  # a minibatch is no larger than its rollout
        rollout = values.get("collector.frames_per_batch")
        rows = min(rows, rollout) if isinstance(rollout, int) else rows
    # Each activation is kept for the backward pass, and gets a gradient.
    require_memory(4 * 2 * rows * sum(sizes) * critics, f"trainer.batch_size={rows:,}", "Lower it.")
