"""What a study is asked to do. It is saved with the study, which is how the study continues."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import yaml

from rltrain.core.tree import by_dotted_key
from rltrain.studies.tune.base import Base
from rltrain.studies.tune.space import Choice, Range, Space, spell

DATABASE = "study.db"  # in a study's folder


@dataclass(frozen=True)
class Plan:
    base: Base
    space: Space
    trials: int = 40  # the baseline included
    seeds: int = 3
    check_seeds: int = 8

    def trial_seeds(self) -> range:
        first = self.base.checked["seed"]
        return range(first, first + self.seeds)

    def fresh_seeds(self) -> range:
        first = self.trial_seeds().stop
        return range(first, first + self.check_seeds)

    def difference_from(self, saved: Self) -> str | None:
        """The first reason that this plan's trials would not compare with those of the saved one."""
        old, new = saved._terms(), self._terms()
        changed = next((name for name in old | new if old.get(name) != new.get(name)), None)
        return changed and f"{changed} was {old.get(changed, 'not set')}, and is now {new.get(changed, 'not set')}"

    def _terms(self) -> dict[str, str]:
        space = {f"the space of {key}": str(dimension) for key, dimension in self.space.items()}
        settings = {key: spell(value) for key, value in by_dotted_key(self.base.checked).items()}
        order = {"the order of the transforms": spell(list(self.base.checked["transforms"]))}
        return settings | order | space | {"--seeds": str(self.seeds)}

    def to_text(self) -> str:
        return yaml.safe_dump(asdict(self), sort_keys=False)

    @classmethod
    def from_text(cls, text: str) -> Self:
        saved: dict[str, Any] = yaml.safe_load(text)
        space = {key: Choice(**one) if "choices" in one else Range(**one) for key, one in saved.pop("space").items()}
        return cls(Base(**saved.pop("base")), space, **saved)
