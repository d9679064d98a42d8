"""What becomes of an experiment's values when the command line chooses other options than it was written for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from hydra.core.default_element import GroupDefault
from hydra.plugins.config_source import ConfigResult

from rltrain.config.hints import shipped_keys
from rltrain.config.source import SET_GROUPS


@dataclass
class Experiment:
    """The experiment files of one composition, together."""

    choices: dict[str, Any]
    keys: set[str]
    other_keys: dict[str, set[str]]  # those that each of the other files sets

    @classmethod
    def among(cls, files: Mapping[str, ConfigResult], keys: Mapping[str, set[str]]) -> Self:
        """From all files in the order in which they are merged, and their dotted keys."""
        own = [path for path in keys if path.startswith("experiment/")]
        defaults = [default for path in own for default in files[path].defaults_list or []]
        return cls(
            {str(one.group).lstrip("/"): one.value for one in defaults if isinstance(one, GroupDefault)},
            {key for path in own for key in keys[path]},
            {path: keys[path] for path in keys if path not in own},
        )

    def give_way(self, group: str, option: str | list[str], settings: dict[str, Any]) -> list[str]:
        """Take out of ``settings`` what cannot go with ``group=option``, and return what the user should know."""
        if option == "none":
            settings[group] = {}
        if option in ("none", self.choices.get(group)):
            return []
        dropped = self._drop_foreign_keys(settings) if group == "loss" and group in self.choices else []
        kept = []
        if group in SET_GROUPS:  # the values for an entry that is no longer chosen go with it
            entries = settings.get(group, {}).items()
            settings[group] = {name: one for name, one in entries if not isinstance(one, dict) or "_target_" in one}
            kept = [f"{group}.{name}" for name in settings[group] if f"{group}.{name}._target_" in self.keys]
        elif group in ("loss", "model"):
            defaults = {key for path, keys in self.other_keys.items() if path.startswith(f"{group}/") for key in keys}
            kept = sorted(key for key in self.keys & defaults if key.count(".") == 1)
        warnings = {
            f"{group}={option} has no use for the experiment's {', '.join(dropped)}: left out.": dropped,
            f"With {group}={option}, the experiment still sets {', '.join(kept)}.": kept,
        }
        return [warning for warning, keys in warnings.items() if keys]

    def _drop_foreign_keys(self, settings: dict[str, Any]) -> list[str]:
        """Those that come with another loss. A misspelled one stays, to be refused."""
        shipped = {key for _, keys in shipped_keys(["loss", "replay_buffer"]) for key in keys}
        foreign = sorted(
            key for key in (self.keys & shipped).difference(*self.other_keys.values()) if key.count(".") == 1
        )
        for section, name in (key.split(".") for key in foreign):
            settings[section].pop(name, None)
        return foreign
