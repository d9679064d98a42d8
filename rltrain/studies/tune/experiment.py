"""Writes a setting as an experiment that needs no other file of the user's."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from rltrain.config.source import CONFIG_FOLDER, GLOBAL, options_in
from rltrain.core.errors import RunError
from rltrain.core.files import replace_text
from rltrain.core.tree import by_dotted_key
from rltrain.studies.tune.base import Base, Point, compose_base

_SPELLED_OUT = {"transforms": "none", "replay_buffer": "none", "logger": "none"}


class Experiment:
    """Every value is in the file, so that it stays the same setting if defaults change."""

    def __init__(self, config_dir: Path, base: Base, point: Point) -> None:
        stem = re.sub(r"[^\w-]+", "_", str(base.checked["name"]))
        self.config_dir, self.name = config_dir, f"{stem}_tuned"
        self.file = config_dir / "experiment" / f"{self.name}.yaml"
        self._settings = {key: value for key, value in base.settings_at(point).items() if key != "name"}
        self._choices = {"loss": base.loss if base.loss in options_in(CONFIG_FOLDER / "loss") else "ppo"}
        self.as_read = self._write_and_read()  # what running the file gives
        # An experiment cannot take a key away. If shipped options add some, the groups get options of their own.
        if by_dotted_key(self.as_read.settings).keys() - by_dotted_key(self._settings).keys() - {"name"}:
            for group in ("loss", "env", "model", "collector"):
                self._choices[group] = self.name
                _write(config_dir / group / self.file.name, [f"Part of {self.name}."], {group: self._settings[group]})
            self.as_read = self._write_and_read()

    def write(self, comments: Sequence[str]) -> None:
        defaults = [{f"override /{group}": option} for group, option in (self._choices | _SPELLED_OUT).items()]
        _write(self.file, comments, {"defaults": defaults, **self._settings})

    def _write_and_read(self) -> Base:
        self.write(["The best setting that rltrain tune has found, not yet checked on fresh seeds."])
        return compose_base([f"experiment={self.name}"], self.config_dir)


def _write(file: Path, comments: Sequence[str], settings: dict[str, Any]) -> None:
    header = "".join(f"# {line}\n" for comment in [f"@package {GLOBAL}", *comments] for line in comment.splitlines())
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_text(file, header + OmegaConf.to_yaml(settings))
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}. Make room, then continue the study.") from None
