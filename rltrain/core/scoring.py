"""The metric by which evaluations, trials and runs are compared."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rltrain.core.tree import by_dotted_key

Goal = Literal["max", "min"]

MEAN_RETURN, VALIDATION_LOSS = "eval/return_mean", "eval/validation_loss"
SEEDS_FOR_VERDICT = 4  # with three each, chance alone parts two equal groups wholly one time in ten


@dataclass(frozen=True)
class Metric:
    """A logged tag, and which way is better. Its value at an evaluation is that evaluation's score."""

    tag: str = MEAN_RETURN
    goal: Goal = "max"

    @classmethod
    def of(cls, recorder: Mapping[str, Any]) -> "Metric":
        """From a config's ``recorder`` section, which in an older run names none."""
        return cls(str(recorder.get("metric", cls.tag)), recorder.get("goal", cls.goal))

    @property
    def sign(self) -> int:
        return -1 if self.goal == "min" else 1

    def merit(self, score: float | None) -> float:
        """Higher is better, whatever the goal, and no score is the worst."""
        return -math.inf if score is None else self.sign * score

    def __str__(self) -> str:
        return self.tag + " (lower is better)" * (self.goal == "min")


def is_measured_on_data(tag: str) -> bool:
    """On a dataset's held-out episodes. All such tags are errors, of which lower is better."""
    return tag in (VALIDATION_LOSS, "eval/action_error") or tag.startswith(f"{VALIDATION_LOSS}/")


def budget_key(trainer: Mapping[str, Any]) -> str:
    """The key that ends a run with this ``trainer`` section."""
    return "total_updates" if trainer.get("total_updates") else "total_frames"


def score_of_evaluation(evaluation: Mapping[str, Any]) -> float | None:
    """None if the metric had no finite value. One from an older checkpoint has the mean return alone."""
    score: float | None = evaluation.get("score", evaluation.get("return_mean"))
    return score


def score_of_run(summary: Mapping[str, Any]) -> float | None:
    """Of a run's last evaluation. An older summary has the mean return alone."""
    score: float | None = summary.get("score", summary["eval_return_mean"])
    return score


def scoring_terms(recorder: Mapping[str, Any]) -> tuple[Any, ...]:
    """What must be equal in two ``recorder`` sections for their scores to compare, as plain data."""
    metric, env = Metric.of(recorder), recorder.get("env")
    changes = by_dotted_key(env if isinstance(env, Mapping) else {"id": env}) if env is not None else {}
    played = json.dumps(changes, sort_keys=True, default=_name) if changes else None
    newer = metric.tag, metric.goal, recorder.get("stochastic", False), played
    # Defaults are left out, as they are in the checkpoints from before those settings.
    return recorder["episodes"], recorder["max_steps"], *(() if newer == (MEAN_RETURN, "max", False, None) else newer)


def _name(value: object) -> str:
    """The same in every process."""
    if isinstance(value, os.PathLike):
        return str(value)
    return str(getattr(value, "__qualname__", type(value).__qualname__))
