"""The changes that ``rltrain resume`` takes to a saved config."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from rltrain.config.overrides import adds_to_set, parse_override
from rltrain.config.source import CONFIG_FOLDER, options_in
from rltrain.core.errors import InputError, suggest
from rltrain.core.tree import by_dotted_key
from rltrain.core.yaml_file import read_settings
from rltrain.runs.resuming import WHAT_MAY_CHANGE


def apply_overrides(saved: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The saved config with the overrides in it. It is never composed again, since the YAML files may have changed."""
    config = copy.deepcopy(dict(saved))
    for override in sorted(map(_parse, overrides), key=lambda one: one.key_or_group != "logger"):  # before its keys
        key, value = override.key_or_group, override.value()
        if key == "logger":
            kept = [*config[key]] if adds_to_set(override) else []
            names = kept + [str(name) for name in (value if isinstance(value, list) else [value])]
            config[key] = _choose_loggers(names, saved[key])
        elif key == "launch_dir":
            if not Path(str(value)).is_dir():
                raise InputError(f"launch_dir={value} is not a folder. Give the one that holds the run's own files.")
            config[key] = str(Path(str(value)).resolve())
        elif key == "experiment" or isinstance(saved.get(key), Mapping) or key == "replay_buffer":
            raise InputError(f"{key} cannot be chosen again. {WHAT_MAY_CHANGE}")
        else:
            *sections, name = key.split(".")
            section = config
            for part in sections:
                if not isinstance(section.get(part), dict):
                    raise InputError(f"The run has no setting '{key}'. {suggest(key, by_dotted_key(config))}")
                section = section[part]
            section[name] = value
    return config


def _parse(text: str) -> Override:
    override = parse_override(text)
    if override.is_sweep_override() or override.is_delete():
        raise InputError(f"'{text}' must give one value. Write a list as [a,b].")
    return override


def _choose_loggers(names: Sequence[str], saved: Mapping[str, Any]) -> dict[str, Any]:
    """A logger that the run had already keeps its settings."""
    files = options_in(CONFIG_FOLDER / "logger")
    chosen: dict[str, Any] = {}
    for name in names:
        if name not in files and name not in saved:
            raise InputError(f"There is no logger '{name}'. {suggest(name, files)}")
        chosen |= {name: dict(saved[name])} if name in saved else read_settings(files[name])
    return chosen
