"""Short names for groups and envs, from the settings that tell them apart."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from rltrain.reports.grouping import Settings, partition
from rltrain.reports.runs import RunRecord
from rltrain.reports.text import printable, shorten

_KEYS_SHOWN = 3
_SECTIONS = ("loss", "model", "trainer", "collector", "replay_buffer", "env")  # the most telling first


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
    for env, places in partition(range(len(settings)), lambda place: show(settings[place].get("env.id"))).items():
        for place, part in zip(places, _tell_apart([settings[place] for place in places]), strict=True):
            labels[place] = " ".join(filter(None, [shorten(env, 60), part, remarks[place]]))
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
