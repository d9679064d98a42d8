"""A search space: which keys a study varies, and over what."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rltrain.config.source import CONFIG_FOLDER, GROUPS, SEARCH, options_in
from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.core.settings import check_value
from rltrain.core.tree import ABSENT, value_at, without_keys
from rltrain.core.yaml_file import read_settings
from rltrain.runs.offline import rescales
from rltrain.studies.tune.base import Base, overlap

_FORMS = "a list of choices, such as [64, 128], or a range, such as {low: 1e-5, high: 1e-2, log: true}"
_SAME_FOR_ALL = ("seed", "name", "hydra", "logger", "recorder", "trainer.total_frames", "trainer.total_updates")


def spell(value: Any) -> str:
    """As on the command line."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    log: bool = False
    whole: bool = False

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}" + ", whole numbers" * self.whole + ", log scale" * self.log

    def probes(self) -> list[Any]:
        """The values to check before a study starts."""
        return [self.low, self.high]

    def rounded(self, value: float) -> float:
        """Three significant digits read better, and are used wherever the range is too wide for the rest to matter."""
        short = float(f"{value:.3g}")
        is_near = self.low <= short <= self.high and abs(short - value) < (self.high - self.low) / 100
        return short if is_near and not self.whole else value


@dataclass(frozen=True)
class Choice:
    choices: list[Any]

    def __str__(self) -> str:
        return f"one of {', '.join(self.by_label())}"

    def probes(self) -> list[Any]:
        return self.choices

    def by_label(self) -> dict[str, Any]:
        return {spell(choice): choice for choice in self.choices}


Space = dict[str, Range | Choice]


def default_file(loss: str, config_dir: Path | None) -> Path:
    """The user's own for this loss, or else the shipped one."""
    for folder in filter(None, [config_dir, CONFIG_FOLDER]):
        if file := options_in(folder / SEARCH).get(loss):
            return file
    raise InputError(f"loss={loss} has no default search space. Write one, and give it as --space FILE.")


def read_space(file: Path, base: Base, fixed: Collection[str]) -> Space:
    """The file's dimensions, checked against the base, without those whose keys are ``fixed``."""
    written = read_settings(file)
    try:
        space = _parse(written, base.settings)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if left_out := [key for key in space if any(overlap(key, other) for other in fixed)]:
        log.info(f"Not searched, since the command line sets them: {', '.join(left_out)}")
        space = {key: dimension for key, dimension in space.items() if key not in left_out}
    is_shipped = file.parent == CONFIG_FOLDER / SEARCH
    if is_shipped:
        space = {key: dimension for key, dimension in space.items() if value_at(base.checked, key) is not ABSENT}
    if unfair := [key for key in space if rescales(key, base.metric.tag)]:
        reason = f"a trial could win by changing the scale of {base.metric.tag}: {', '.join(unfair)}"
        if is_shipped:
            log.info(f"Not searched, since {reason}")
            space = without_keys(space, unfair)
        else:
            log.warning(f"In this space, {reason}. Set env.id to compare returns.")
    if not space:
        raise InputError(f"{file} leaves nothing to search. Under each key, it takes {_FORMS}.")
    space = {key: _checked(key, dimension, base, file) for key, dimension in space.items()}
    if is_shipped:  # it knows nothing of the task, so the starting value is always among its choices
        for key, dimension in space.items():
            if isinstance(dimension, Choice):
                space[key] = _distinct([*dimension.choices, value_at(base.checked, key)])
    return space


def _parse(written: Mapping[Any, Any], settings: Mapping[str, Any]) -> Space:
    space: Space = {}
    for key, entry in _entries(written, settings, ""):
        if key in (*GROUPS, "experiment", "defaults"):
            raise InputError(f"{key} chooses from a group, which holds for a whole study. Search the keys inside it.")
        if any(overlap(key, other) for other in _SAME_FOR_ALL):
            raise InputError(f"{key} cannot be searched: trials are compared on the same seeds, budget and episodes.")
        if twin := next((other for other in space if overlap(key, other)), None):
            raise InputError(f"{key} and {twin} search the same setting. Keep one.")
        space[key] = _range(key, entry) if isinstance(entry, dict) else _choice(key, entry)
    return space


def _entries(section: Mapping[Any, Any], settings: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """Keys may be dotted, or nested as in an experiment."""
    for name, entry in section.items():
        key = f"{prefix}{name}".lstrip("+")
        current = value_at(settings, key)
        if isinstance(entry, dict) and _is_section(entry, current):
            yield from _entries(entry, settings, f"{key}.")
        elif not (entry is None and isinstance(current, dict)):  # a section whose lines are all commented out
            yield key, entry


def _is_section(entry: Mapping[Any, Any], current: Any) -> bool:
    if current is ABSENT or current is None:
        return any(isinstance(part, dict | list) for part in entry.values())
    return isinstance(current, dict)


def _choice(key: str, entry: Any) -> Choice:
    if not isinstance(entry, list) or not entry:
        raise InputError(f"{key} must be {_FORMS}. To set one value, put it on the command line.")
    if len(Choice(entry).by_label()) < len(entry):
        raise InputError(f"{key} lists a choice twice. A choice that is a list has brackets of its own: [[64, 64]].")
    return Choice(entry)


def _range(key: str, entry: Mapping[Any, Any]) -> Range:
    if not {"low", "high"} <= entry.keys() <= {"low", "high", "log"}:
        hints = (suggest(name, ["low", "high", "log"]) for name in entry if name not in ("low", "high", "log"))
        raise InputError(" ".join([f"{key} must be {_FORMS}.", *(hint for hint in hints if hint.startswith("Did"))]))
    low, high = (_number(entry[end], f"The {end} of {key}") for end in ("low", "high"))
    is_log = check_value(entry.get("log", False), bool, f"The log of {key}")
    if low >= high:
        raise InputError(f"The low of {key} must be below its high, but they are {low:g} and {high:g}.")
    if is_log and low <= 0:
        raise InputError(f"The low of {key} must be above 0 on a log scale. To try 0 too, list choices.")
    if not math.isfinite(high - low):
        raise InputError(f"The range of {key} is too wide.")
    return Range(low, high, is_log)


def _number(value: Any, name: str) -> float:
    number: float = check_value(value, float, name)
    return value if type(value) is int else number


def _distinct(choices: list[Any]) -> Choice:
    return Choice(list(Choice(choices).by_label().values()))


def _checked(key: str, dimension: Range | Choice, base: Base, file: Path) -> Range | Choice:
    """The setting's own type says whether a range is of whole numbers, so 0 to 1 does not mean 0 or 1."""

    def check(value: Any) -> Any:
        try:
            return value_at(base.checked_at({key: value}), key)
        except InputError as error:
            reason = str(error) if str(error).startswith(key) else f"With {key}={spell(value)}: {error}"
            raise InputError(f"{file}: {reason}") from None

    values = [check(value) for value in dimension.probes()]
    if isinstance(dimension, Choice):  # as a run takes them: 1e3 and "1000" are 1000
        pairs = zip(dimension.choices, values, strict=True)
        return _distinct([choice if value is ABSENT or "${" in spell(choice) else value for choice, value in pairs])
    if all(type(value) is int for value in values) and not isinstance(value_at(base.checked, key), float):
        return replace(dimension, low=int(dimension.low), high=int(dimension.high), whole=True)
    check(dimension.low + (dimension.high - dimension.low) / math.pi)  # another key may follow it, and need whole ones
    return replace(dimension, low=float(dimension.low), high=float(dimension.high))
