"""Finished runs, in a small file each, so that those of several machines merge in git without a conflict."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rltrain.config.compose import compose_run
from rltrain.core.files import replace_text
from rltrain.core.tree import leaves
from scoring.rows import Row

Result = dict[str, Any]

# These do not change what a run learns or scores.
_INCIDENTAL = (
    *("name", "launch_dir", "logger", "recorder.interval", "trainer.log_interval", "trainer.progress"),
    *("trainer.profile", "trainer.checkpoint_interval", "trainer.keep_checkpoints"),
)


@dataclass(frozen=True)
class Run:
    row: Row
    seed: int

    @property
    def name(self) -> str:
        return f"{self.row.name}-{self.seed}"

    @property
    def overrides(self) -> list[str]:
        return [
            *(f"+experiment={self.row.recipe}", f"seed={self.seed}", f"trainer.total_frames={self.row.frames}"),
            *(f"recorder.interval={self.row.interval}", "device=cpu", "threads=1", "trainer.progress=false"),
        ]


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings: dict[tuple[str, ...], dict[str, Any]] = {}

    def get(self, run: Run) -> Result | None:
        """None also if the recipe has changed since."""
        if not self.file(run).exists():
            return None
        result = json.loads(self.file(run).read_text())
        return None if self.changes(run, result["config"]) else result

    def of(self, row: Row) -> list[Result | None]:
        return [self.get(Run(row, seed)) for seed in row.all_seeds]

    def add(self, run: Run, result: Result) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_entries(self.file(run), result)

    def file(self, run: Run) -> Path:
        return self.folder / f"{run.name}.json"

    def changes(self, run: Run, config: Mapping[str, Any]) -> list[str]:
        """The settings in which ``run`` would now differ from the one that had this config."""
        then, now = flat_settings(config), self._compose(*Run(run.row, 0).overrides) | {"seed": run.seed}
        if now.keys() - then.keys():  # a setting that rltrain has gained since is no change, at its default
            algorithm = run.row.recipe.partition("_")[0]
            defaults = self._compose(f"loss={algorithm}", f"env.id={now['env.id']}")
            then = {key: defaults[key] for key in defaults.keys() & now.keys()} | then
        return sorted(key for key in then.keys() | now.keys() if then.get(key, ...) != now.get(key, ...))

    def _compose(self, *overrides: str) -> dict[str, Any]:
        from rltrain.runs.check import check_config  # only now, since --help need not wait for torch

        if overrides not in self._settings:
            self._settings[overrides] = flat_settings(check_config(compose_run(overrides)[0]))
        return self._settings[overrides]


def write_entries(file: Path, entries: Mapping[str, Any]) -> None:
    """A JSON object with a line for each entry, so that a diff shows which has changed."""
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    replace_text(file, f"{{\n{lines}\n}}\n")


def flat_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = {".".join(path): value for path, value in leaves(json.loads(json.dumps(config)))}
    settings["transforms"] = list(config["transforms"])  # which there are, and their order
    incidental = tuple(f"{key}." for key in _INCIDENTAL)
    return {key: value for key, value in settings.items() if not f"{key}.".startswith(incidental)}
