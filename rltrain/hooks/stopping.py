"""Ends a run before ``total_frames``: at a target score, on a plateau or after a wall time."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from time import perf_counter
from typing import Annotated, Any, NamedTuple

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.scoring import MEAN_RETURN, Metric, budget_key, score_of_evaluation, scoring_terms
from rltrain.core.settings import Positive, Rule
from rltrain.hooks.recorder import Recorder
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer

_SECONDS_IN = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)([dhms])"


def to_seconds(duration: float | str) -> float:
    """0 for text that is no duration."""
    if not isinstance(duration, str):
        return duration
    amounts = re.findall(_AMOUNT, duration) if re.fullmatch(f"(?:{_AMOUNT})+", duration) else []
    return sum(float(amount) * _SECONDS_IN[unit] for amount, unit in amounts)


Duration = Positive | Annotated[str, Rule(lambda text: to_seconds(text) > 0, "a time such as 90s, 30m or 1h30m")]


class Reason(NamedTuple):
    key: str
    text: str


@dataclass(frozen=True)
class Limits:
    """Named like their keys under ``trainer``."""

    target_return: float | None = None
    patience: int | None = None
    min_improvement: float = 0.0
    max_time: float | str | None = None

    def reached(
        self, metric: Metric, score: float | None, scores: Sequence[float | None], seconds: float
    ) -> Reason | None:
        """``score`` is the latest evaluation's, and ``scores`` are those that count for a plateau."""
        name = "the score" if metric.tag == MEAN_RETURN else metric.tag
        if self.target_return is not None and metric.merit(score) >= metric.merit(self.target_return):
            return Reason("target_return", f"{name} {score:.5g} reached trainer.target_return={self.target_return:g}")
        if self.patience is not None:
            best, since = self._last_improvement(metric, scores)
            if since >= self.patience:
                margin = f" by more than {self.min_improvement:g}" * bool(self.min_improvement)
                failing = "had no value" if best is None else f"not beaten {best:.5g}{margin}"
                return Reason("patience", f"{name} has {failing} in trainer.patience={self.patience} evaluations")
        if self.max_time is not None and seconds >= to_seconds(self.max_time):
            spent = timedelta(seconds=round(seconds))
            allowed = self.max_time if isinstance(self.max_time, str) else f"{self.max_time:g}"
            return Reason("max_time", f"it has run for {spent}, and trainer.max_time={allowed}")
        return None

    def _last_improvement(self, metric: Metric, scores: Sequence[float | None]) -> tuple[float | None, int]:
        """The score that last counted as one, and the number of evaluations since."""
        best, since = None, 0
        for score in scores:
            improves = metric.merit(score) > metric.merit(best) + self.min_improvement
            best, since = (score, 0) if improves else (best, since + 1)
        return best, since


class Stopping(Hook):
    """Keeps its record even without limits, since a resumed run may set some."""

    state_key = "Stopping"

    def __init__(self, limits: Limits, recorder: Recorder | None, total_frames: int) -> None:
        _require_evaluations(limits, recorder, total_frames)
        self.limits, self._recorder, self._scores = limits, recorder, list[float | None]()
        self._scored_on = recorder and recorder.terms
        self._allowed_seconds = math.inf if limits.max_time is None else to_seconds(limits.max_time)
        self._reason: Reason | None = None

    @property
    def seconds_left(self) -> float:
        return self._allowed_seconds - (perf_counter() - self._start)

    def on_start(self, trainer: Trainer) -> None:
        self._trainer, self._start = trainer, perf_counter() - trainer.summary()["train_seconds"]

    def on_iteration_end(self, trainer: Trainer) -> None:
        self._await_score(trainer)
        evaluated = trainer.evaluation.get("frames") == trainer.frames
        if evaluated and trainer.updates:  # the warm-up is no plateau
            self._scores.append(score_of_evaluation(trainer.evaluation))
        if evaluated or self.seconds_left <= 0:
            self._stop_if_reached(trainer, trainer.evaluation if evaluated else {})

    def on_end(self, trainer: Trainer) -> None:
        self._await_score(trainer)

    def close(self, trainer: Trainer) -> None:
        del self._trainer  # or the two would keep each other, and the replay, alive

    def state_dict(self) -> dict[str, Any]:
        return {
            "scores": self._scores,
            "scored_on": self._scored_on,
            "seconds": perf_counter() - self._start,
            "stopped": self._reason is not None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        comparable = state.get("scored_on") == self._scored_on  # unless a resumed run evaluates in another way
        self._scores, self._start = state["scores"] if comparable else [], perf_counter() - state["seconds"]
        if state["stopped"]:  # asked again, since the limits may have changed
            self._stop_if_reached(self._trainer, self._trainer.evaluation if comparable else {})

    def _await_score(self, trainer: Trainer) -> None:
        """This is the first hook after the user's, any of which may log the metric."""
        if self._recorder is not None:
            self._recorder.after_hooks(trainer)

    def _stop_if_reached(self, trainer: Trainer, evaluation: Mapping[str, Any]) -> None:
        if not trainer.done:
            metric, seconds = self._recorder.scoring if self._recorder else Metric(), perf_counter() - self._start
            self._reason = self.limits.reached(metric, score_of_evaluation(evaluation), self._scores, seconds)
            if self._reason:
                log.info(f"Stopping at {trainer.unit} {trainer.frames:,}: {self._reason.text}.")
                trainer.stopped_by = self._reason.key


def why_it_cannot_go_on(
    saved: Mapping[str, Any], settings: Mapping[str, Any], recorder: Mapping[str, Any] | None = None
) -> str | None:
    """What keeps a finished run's ``saved`` state finished under these sections of a config, and what would not."""
    limits = Limits(**{field.name: settings[field.name] for field in fields(Limits) if field.name in settings})
    # The last of that name, since the user's own hooks come first.
    records = [state for name, state in saved["hooks"].items() if name.startswith(f"{Stopping.state_key}-")]
    record: Any = records[-1] if records else {"scores": [], "seconds": 0.0}
    score, scores = score_of_evaluation(saved["evaluation"]), record["scores"]
    if recorder and record.get("scored_on") not in (None, scoring_terms(recorder)):
        score, scores = None, []
    finished = f"The run finished at {'frame' if saved['collector'] else 'update'} {saved['frames']:,}"
    at_its_end = saved["frames"] >= settings["total_frames"] or (
        saved["stop_requested"] and settings["total_frames"] == saved["total_frames"]
    )
    if at_its_end:
        return f"{finished}. To go on, raise trainer.{budget_key(settings)}."
    if reason := limits.reached(metric := Metric.of(recorder or {}), score, scores, record["seconds"]):
        move = "lower" if (reason.key, metric.goal) == ("target_return", "min") else "raise"
        return f"{finished}: {reason.text}. To go on, {move} trainer.{reason.key} or set it to null."
    return None


def how_to_go_on(summary: Mapping[str, Any], settings: Mapping[str, Any]) -> str:
    """The override with which a finished run resumes, given its ``trainer`` section."""
    if summary["stopped_by"] in (field.name for field in fields(Limits)):
        return f"trainer.{summary['stopped_by']}=null"
    return f"trainer.{budget_key(settings)}={2 * max(settings['total_frames'], summary['frames'])}"


def _require_evaluations(limits: Limits, recorder: Recorder | None, total_frames: int) -> None:
    for key in (key for key in ("target_return", "patience") if getattr(limits, key) is not None):
        if recorder is None or not (recorder.episodes and recorder.interval):
            raise InputError(
                f"trainer.{key} goes by the evaluations during the run, and there are none. "
                f"Set recorder.interval and recorder.episodes above 0, or trainer.{key}=null."
            )
        if recorder.interval >= total_frames:
            log.warning(f"trainer.{key} has no effect: recorder.interval={recorder.interval:,} spans the whole run.")
    if limits.min_improvement and limits.patience is None:
        log.warning("trainer.min_improvement has no effect without trainer.patience.")
