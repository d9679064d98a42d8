"""Which runs play the same env, which of those are seeds of one setting, and short names that tell them apart."""

import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar

from rltrain.core.scoring import VALIDATION_LOSS
from rltrain.core.tree import by_dotted_key, leaves, without_keys
from rltrain.core.yaml_file import read_settings
from rltrain.reports.runs import RunRecord
from rltrain.reports.text import printable, shorten
from rltrain.runs.offline import is_measured_on_data, unit_of

T = TypeVar("T")
Settings = Mapping[str, Any]  # by dotted key, in the keys' order

# These change what a return means, so scores are never compared across them.
_TASK = (
    "env.id",
    "env.tasks",
    "env.max_episode_steps",
    "transforms.step_limit",
    "recorder.max_steps",
    "recorder.env",
    "recorder.stochastic",
    "agents.self_play",
)
# These may, so scores are compared across them only if nothing else differs, as in a sweep over one of them.
_VARIANT = ("env.kwargs", "env.wrappers")
# These have no bearing on what is learned.
_INCIDENTAL = (
    "seed",
    "collector.seed",
    "replay_buffer.seed",
    "launch_dir",
    "objects",
    "logger",
    "recorder",
    "env.log_info",
    "trainer.log_interval",
    "trainer.checkpoint_interval",
    "trainer.keep_checkpoints",
    "trainer.progress",
    "trainer.profile",
    "rank_timeout",
    "collector.timeout",
    "collector.address",
    "collector.resources",
    "collector.files",
    "collector.max_restarts",
    "collector.start_method",
    "replay_buffer.scratch_dir",
)
# Nor have these, beyond rounding. But whoever runs the same seeds under two values wants them compared.
_IF_SWEPT = ("name", "device", "runtime", "threads", "replay_buffer.storage")
# These count where the evaluations decide when a run ends.
_IF_IT_STOPS = ("recorder.interval", "recorder.episodes", "recorder.metric", "recorder.goal")
# The key by which a saved section shows what it was made from.
_MADE_BY = {
    "loss": "_target_",
    "model": "_target_",
    "memory": "_target_",
    "dataset": "_target_",
    "optimizer": "_target_",
    "collector": "kind",
    "replay_buffer": "kind",
}
_CONFIGS = resources.files("rltrain.configs")
_KEYS_SHOWN = 3
# By importance.
_SECTIONS = ("loss", "dataset", "memory", "model", "optimizer", "trainer", "collector", "replay_buffer", "env")


def partition(items: Iterable[T], key: Callable[[T], str]) -> dict[str, list[T]]:
    parts: dict[str, list[T]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return dict(sorted(parts.items()))


def by_env(runs: Sequence[RunRecord]) -> list[tuple[Settings, list[RunRecord]]]:
    """Runs that are scored in different ways stand apart too."""
    flat = _settings_of(runs)
    tasks = {run: _task(flat[run], run.measure) for run in runs}
    envs: list[tuple[Settings, list[RunRecord]]] = []
    for task in partition(runs, lambda run: f"{tasks[run]} {run.measure}").values():
        alike = len({repr(_only(own, _VARIANT, keep=False)) for own, _ in by_setting(task)}) == 1
        for part in [task] if alike else partition(task, lambda run: repr(_only(flat[run], _VARIANT))).values():
            first, *others = (dict(sorted((tasks[run] | _only(flat[run], _VARIANT)).items())) for run in part)
            envs.append(({key: first[key] for key in first if all(first[key] == x.get(key) for x in others)}, part))
    return envs


def _task(settings: Settings, measure: str) -> dict[str, Any]:
    """The settings that give a score its meaning."""
    task = _only(settings, _TASK)
    if "env.id" not in settings or is_measured_on_data(measure):
        task |= without_keys(_only(settings, ("dataset",)), ["dataset.share"])
    if measure.startswith(VALIDATION_LOSS):
        task["loss"] = settings.get("loss")
    return task


def subject_of(task: Settings) -> str:
    """The env, or without one the dataset."""
    return show(task.get("env.id") or task.get("dataset.path") or task.get("dataset"))


def makes_a_variant(key: str) -> bool:
    return _under(key, _VARIANT)


def by_setting(runs: Sequence[RunRecord]) -> list[tuple[Settings, list[RunRecord]]]:
    flat = _settings_of(runs)
    own = {run: _only(flat[run], _TASK + _INCIDENTAL + _IF_SWEPT, keep=False) for run in runs}

    for run in runs:
        if run.in_a_search:  # its seeds chose the winner, so they must not join those that check it
            own[run]["study"] = "trial"
        if flat[run].keys() & {"trainer.target_return", "trainer.patience"}:
            own[run] |= {key: flat[run].get(key) for key in _IF_IT_STOPS}

    def parts() -> Iterable[list[RunRecord]]:
        return partition(runs, lambda run: repr(own[run])).values()

    for key in _IF_SWEPT:
        for part in parts():
            sides = partition(part, lambda run: repr(flat[run].get(key))).values()  # noqa: B023 - used at once
            if sum(len({run.seed for run in side}) for side in sides) > len({run.seed for run in part}):
                for run in part:
                    own[run][key] = flat[run].get(key)
    return [(own[part[0]], part) for part in parts()]


def leave_out_repeats(runs: Sequence[RunRecord]) -> None:
    """A seed is evidence once. The last by path counts, which in rltrain's folders is the newest."""
    for same_seed in partition(runs, lambda run: str(run.seed)).values():
        *earlier, kept = [run for run in same_seed if run.score is not None] or same_seed[-1:]
        for run in earlier:
            other = "" if run.score == kept.score else f" It scored {run.score:.6g}, and that one {kept.score:.6g}."
            run.leave_out("repeated", f"It has the settings and the seed of {kept.folder}.{other}")


def _settings_of(runs: Sequence[RunRecord]) -> dict[RunRecord, dict[str, Any]]:
    """One path or Python object can stand for different data, which then differ in ``dataset.hash``."""
    flat = {run: _flatten(run.config) for run in runs}
    for namesakes in partition(runs, lambda run: repr(_only(flat[run], ("dataset",)))).values():
        if len({run.data_hash for run in namesakes} - {None}) > 1:
            for run in namesakes:
                flat[run]["dataset.hash"] = run.data_hash and run.data_hash[:8]
    return flat


def _flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """By the keys of the command line, such as loss and env.wrappers.0.scale. A null counts as absent."""
    choices, settings = _read_choices(config)
    if isinstance(wrappers := settings["env"]["wrappers"], list):
        settings["env"]["wrappers"] = dict(enumerate(wrappers))
    flat = {key: _plain(value) for key, value in by_dotted_key(settings).items() if value not in (None, [])}
    flat |= {"memory": "none", "dataset": "none"} | choices
    if unit_of([config]) == "updates":  # its budget has two names
        flat["trainer.total_updates"] = flat.pop("trainer.total_frames", None)
    if not flat.get("recorder.stochastic"):  # like recorder.env, it describes an env only where it is set
        flat.pop("recorder.stochastic", None)
    if flat.get("agents.self_play") == "auto":  # likewise
        del flat["agents.self_play"]
    if isinstance(transforms := config.get("transforms"), dict):  # their order matters
        flat["transforms"] = [str(name) for name, each in transforms.items() if each is not None] or "none"
    return dict(sorted(flat.items()))


def _read_choices(config: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The options, such as sac for the loss, and the other settings, with defaults for keys newer than the run."""
    choices, root = {}, _shipped("config.yaml")
    settings = {**config, "agents": root["agents"] | (config.get("agents") or {})}
    config = {**config, "optimizer": config.get("optimizer") or _options("optimizer")["adam"]}
    defaults = {"env": _shipped("env/gymnasium.yaml"), "trainer": root["trainer"], "recorder": root["recorder"]}
    for group, key in _MADE_BY.items():
        if isinstance(section := config.get(group), dict) and key in section:
            options = {name: option for name, option in _options(group).items() if option.get(key) == section[key]}
            distances = {name: _distance(option, section) for name, option in options.items()}
            choices[group] = min(distances, key=distances.__getitem__, default=str(section[key]))
            settings[group] = options.get(choices[group], {}) | section
            del settings[group][key]
    for group, default in defaults.items():
        if isinstance(section := config.get(group), dict):
            settings[group] = default | section
    return choices, {key: value for key, value in root.items() if isinstance(value, str)} | settings


def _distance(first: Mapping[str, Any], second: Mapping[str, Any]) -> int:
    """In settings. It tells apart options that one function makes, as redq and droq."""
    one, other = dict(leaves(first)), dict(leaves(second))
    return sum(one.get(key) != other.get(key) for key in one.keys() | other.keys())


@cache
def _options(group: str) -> dict[str, dict[str, Any]]:
    names = sorted(file.name for file in (_CONFIGS / group).iterdir())
    files = {name.removesuffix(".yaml"): _shipped(f"{group}/{name}") for name in names if name.endswith(".yaml")}

    def settings(name: str) -> dict[str, Any]:
        """An option may build on another, as mappo does on ppo."""
        bases = [each for each in files[name].get("defaults", ()) if isinstance(each, str) and each in files]
        return (settings(bases[0]) if bases else {}) | dict(files[name].get(group, files[name]))

    return {name: settings(name) for name in files}


@cache
def _shipped(name: str) -> dict[str, Any]:
    return read_settings(Path(str(_CONFIGS / name)))


def _plain(value: Any) -> Any:
    """One form for equal values, such as 1e5 and 100000, and one that JSON can hold."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {str(key): _plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() and abs(value) < 1e15 else value
    return value if isinstance(value, int | str | None) else str(value)


def _only(settings: Settings, names: tuple[str, ...], keep: bool = True) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if _under(key, names) == keep}


@cache
def _under(key: str, names: tuple[str, ...]) -> bool:
    return any(key == name or key.startswith(f"{name}.") for name in names)


def differing(settings: Sequence[Settings]) -> list[str]:
    """The keys that do not have one value throughout, the most telling first."""
    keys = {key for each in settings for key in each}
    return sorted((key for key in keys if _kinds(settings, [key]) > 1), key=_precedence)


def show(value: Any, digits: int = 12) -> str:
    """As it is written on the command line."""
    if isinstance(value, list):
        return f"[{','.join(show(each, digits) for each in value)}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{printable(key)}:{show(each, digits)}' for key, each in value.items())}}}"
    if isinstance(value, float):
        return f"{value:.{digits}g}"
    return printable(value) if isinstance(value, str) else json.dumps(value)


def label_groups(settings: Sequence[Settings], runs: Sequence[Sequence[RunRecord]]) -> list[str]:
    """The algorithm stands for all that comes with it. Further keys tell apart the groups that share one."""
    labels = [""] * len(settings)
    namings = [_own(runs, lambda run: str(run.config.get("name") or "")), _own_folders(runs)]
    algorithms = partition(range(len(settings)), lambda place: show(settings[place].get("loss")))
    for algorithm, places in algorithms.items():
        family = [settings[place] for place in places]
        parts = _tell_apart(family)
        if len(algorithms) > 1 or len(family) == 1:
            parts = [f"loss={shorten(algorithm, 40)} {part}".strip() for part in parts]
        if len(_telling_keys(family)) > _KEYS_SHOWN or len({runs[place][0].in_a_search for place in places}) > 1:
            usable = ([names[place] for place in places] for names in namings)  # of whole recipes, or of trials
            parts = next(filter(all, usable), parts)
        for place, part in zip(places, parts, strict=True):
            labels[place] = part
    return _numbered(labels)


def label_envs(settings: Sequence[Settings], remarks: Sequence[str]) -> list[str]:
    labels = [""] * len(settings)
    for places in partition(range(len(settings)), lambda place: subject_of(settings[place]) + remarks[place]).values():
        for place, part in zip(places, _tell_apart([settings[place] for place in places]), strict=True):
            labels[place] = " ".join(filter(None, [shorten(subject_of(settings[place]), 60), part, remarks[place]]))
    return _numbered(labels)


def _own(groups: Sequence[Sequence[RunRecord]], name: Callable[[RunRecord], str]) -> list[str]:
    """Of each group, the name that all its runs have and no others, or else an empty one."""
    names = [{name(run) for run in runs} for runs in groups]
    users = Counter(each for own in names for each in own)
    return [shorten(printable(min(own)), 60) if len(own) == users[min(own)] == 1 else "" for own in names]


def _own_folders(groups: Sequence[Sequence[RunRecord]]) -> list[str]:
    """Such as trials/7."""
    return _own(groups, lambda run: "/".join(run.folder.resolve().parent.parts[-2:]))


def _telling_keys(settings: Sequence[Settings]) -> list[str]:
    return [key for key in differing(settings) if not _comes_with_a_choice(settings, key)]


def _tell_apart(settings: Sequence[Settings]) -> list[str]:
    shown = keys = _telling_keys(settings)
    if len(keys) > _KEYS_SHOWN:
        shown = []
        while _kinds(settings, shown) < _kinds(settings, keys):
            shown.append(max(keys, key=lambda key: _kinds(settings, [*shown, key])))
        shown.sort(key=_precedence)
    more = f" (+{len(keys) - len(shown)})" if len(shown) < len(keys) else ""
    for digits in range(4, 18):
        labels = [" ".join(_assignment(each, key, digits) for key in shown) + more for each in settings]
        if len(set(labels)) == _kinds(settings, shown):
            break
    return labels


def _comes_with_a_choice(settings: Sequence[Settings], key: str) -> bool:
    """As replay_buffer.alpha comes with replay_buffer=prioritized, which then speaks for it."""
    choice = key.partition(".")[0]
    one_value = _kinds([each for each in settings if key in each], [key]) == 1
    return key != choice and one_value and _kinds(settings, [choice, key]) == _kinds(settings, [choice])


def _assignment(settings: Settings, key: str, digits: int) -> str:
    return f"{shorten(printable(key), 50)}={shorten(show(settings.get(key), digits), 40)}"


def _kinds(settings: Sequence[Settings], keys: Sequence[str]) -> int:
    return len({repr([each.get(key) for key in keys]) for each in settings})


def _precedence(key: str) -> tuple[bool, int, str]:
    section, dot, _ = key.partition(".")
    return bool(dot), _SECTIONS.index(section) if section in _SECTIONS else len(_SECTIONS), key


def _numbered(labels: Sequence[str]) -> list[str]:
    """Shortening can make two labels alike."""
    totals = Counter(labels)
    return [
        f"{label} #{labels[: i + 1].count(label)}" if totals[label] > 1 else label for i, label in enumerate(labels)
    ]
