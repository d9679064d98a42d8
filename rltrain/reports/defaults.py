"""A saved config in the terms of the config files that rltrain ships."""

import re
from collections.abc import Mapping
from functools import cache
from importlib import resources
from typing import Any

import yaml

from rltrain.core.tree import leaves, map_leaves

# The key by which a saved section shows what it was made from.
_MADE_BY = {"loss": "_target_", "model": "_target_", "collector": "kind", "replay_buffer": "kind"}


def read_choices(config: Mapping[str, Any]) -> tuple[dict[str, str], dict[str, Any]]:
    """The options, such as sac for the loss, and the other settings, with defaults for keys newer than the run."""
    choices, settings, root = {}, dict(config), _read("config.yaml")
    defaults = {"env": _read("env/gymnasium.yaml"), "trainer": root["trainer"], "recorder": root["recorder"]}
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
    names = sorted(file.name for file in (resources.files("rltrain.configs") / group).iterdir())
    files = {name.removesuffix(".yaml"): _read(f"{group}/{name}") for name in names if name.endswith(".yaml")}
    return {name: file.get(group, file) for name, file in files.items()}


@cache
def _read(name: str) -> dict[str, Any]:
    return dict(map_leaves(_as_saved, yaml.safe_load((resources.files("rltrain.configs") / name).read_bytes()) or {}))


def _as_saved(value: Any) -> Any:
    """PyYAML takes 3e-4 for text."""
    return float(value) if isinstance(value, str) and re.fullmatch(r"[\d.]+e-?\d+", value) else value
