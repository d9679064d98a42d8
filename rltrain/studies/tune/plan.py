"""What a study is asked to do. It is saved with the study, which is how the study continues."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import yaml

from rltrain.config.compose import own_hydra_state
from rltrain.core.errors import InputError
from rltrain.core.tree import by_dotted_key
from rltrain.core.yaml_file import load_saved
from rltrain.runs.folder import as_typed
from rltrain.studies.launchers import compose_launcher, is_about_launcher
from rltrain.studies.tune.base import Base, compose_base, default_base, fixed_keys
from rltrain.studies.tune.space import Choice, Range, Space, default_file, read_space, spell

DATABASE = "study.db"  # in a study's folder


@dataclass(frozen=True)
class Plan:
    base: Base
    space: Space
    trials: int = 40  # the baseline included
    seeds: int = 3
    check_seeds: int = 8
    launcher: dict[str, Any] | None = None  # hydra.launcher, if the command that began it chose one
    cluster_jobs: int = 1  # the last --jobs under Slurm or Ray

    def trial_seeds(self) -> range:
        first = self.base.checked["seed"]
        return range(first, first + self.seeds)

    def fresh_seeds(self) -> range:
        first = self.trial_seeds().stop
        return range(first, first + self.check_seeds)

    def difference_from(self, saved: Self) -> str | None:
        """The first reason that this plan's trials would not compare with those of the saved one."""
        old, new = saved._terms(), self._terms()
        if newer := new.keys() - old.keys():  # a setting that the saved study's rltrain lacked had its default
            old |= {
                name: value for name, value in _spelled(default_base(self.base.loss).checked).items() if name in newer
            }
        changed = next((name for name in old | new if old.get(name) != new.get(name)), None)
        return changed and f"{changed} was {old.get(changed, 'not set')}, and is now {new.get(changed, 'not set')}"

    def _terms(self) -> dict[str, str]:
        space = {f"the space of {key}": str(dimension) for key, dimension in self.space.items()}
        order = {"the order of the transforms": spell(list(self.base.checked["transforms"]))}
        return _spelled(self.base.checked) | order | space | {"--seeds": str(self.seeds)}

    def to_text(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        saved: dict[str, Any] = load_saved(text, "The study's plan")
        space = {key: Choice(**one) if "choices" in one else Range(**one) for key, one in saved.pop("space").items()}
        return cls(Base(**saved.pop("base")), space, **saved)


def _spelled(config: dict[str, Any]) -> dict[str, str]:
    return {key: spell(value) for key, value in by_dotted_key(config).items()}


def make_plan(overrides: Sequence[str], config_dir: Path | None, space_file: Path | None) -> Plan:
    settings = [each for each in overrides if not is_about_launcher(each)]
    base = compose_base(settings, config_dir)
    file = space_file or default_file(base.loss, config_dir)
    if not base.checked["recorder"]["episodes"]:
        without_env = " Without env.id, dataset.validation must be above 0 too." * (base.checked["env"]["id"] is None)
        raise InputError(f"Trials are scored by the Recorder, so recorder.episodes must be at least 1.{without_env}")
    with own_hydra_state():  # a launcher that only an experiment file names is for its sweeps
        launcher = compose_launcher(overrides, config_dir) if len(settings) < len(overrides) else None
    return Plan(base, read_space(file.expanduser(), base, fixed_keys(settings)), launcher=launcher)


def require_no_study(folder: Path) -> None:
    """``rltrain resume`` continues neither a study nor one of its runs."""
    for study in (each for each in [folder, *folder.parents[:3]] if (each / DATABASE).is_file()):
        if folder == study or folder.relative_to(study).parts[0] in ("trials", "check"):
            shown, what = as_typed(folder), "is a study" if folder == study else "belongs to a study"
            further = f", or train on from this run's weights in a new one with trainer.init_from={shown}"
            raise InputError(
                f"{shown} {what}. Continue the study with 'rltrain tune {as_typed(study)}'"
                f"{further * (folder / 'config.yaml').exists()}."
            )
