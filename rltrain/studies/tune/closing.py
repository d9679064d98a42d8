"""The end of a study: its table, the check of its winner, and the winner's experiment file."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from omegaconf import OmegaConf
from optuna.trial import FrozenTrial, TrialState

from rltrain.config.source import CONFIG_FOLDER, GLOBAL, options_in
from rltrain.core.console import log, table
from rltrain.core.errors import RunError
from rltrain.core.files import replace_text
from rltrain.core.scoring import Goal, Metric
from rltrain.core.tree import ABSENT, by_dotted_key, value_at
from rltrain.runs.folder import as_typed
from rltrain.studies.executor import Work
from rltrain.studies.tune.base import Base, Point, compose_base
from rltrain.studies.tune.search import StudyRuns
from rltrain.studies.tune.space import spell
from rltrain.studies.tune.study import BASELINE, Study

Scores = Sequence[float | None]  # by seed; None for a run that failed

_SHOWN_TRIALS = 4
_CHANCE = 0.05
_SPELLED_OUT = {"transforms": "none", "replay_buffer": "none", "logger": "none"}


class TunedExperiment:
    """It needs no other file of the user's, and holds every value, so it stays the same if defaults change."""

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


def conclude(study: Study, runs: StudyRuns) -> None:
    if len(study.trials()) < study.plan.trials:
        log.info("Every setting of the space has been tried.")
    if not (ranking := study.ranking()):
        raise RunError(f"No trial finished. The causes are above, and in the logs under {study.shown}/trials.")
    winner = ranking[0]
    experiment = TunedExperiment(study.folder / "conf", study.plan.base, study.point(winner))
    origin = f"Trial {winner.number} of {len(study.trials())}, the best that rltrain tune found."
    if winner.number == BASELINE:
        findings = ["No trial beat the baseline, so the experiment is the starting setting."]
    else:
        findings = _check(study, runs, winner.number, experiment)
    tuned = [f"{key}={value}" for key, value in _setting(study, winner).items()]
    experiment.write([origin, *findings, f"Searched: {' '.join(tuned)}", "Continuing the study rewrites this file."])
    log.info("\n".join(["", *_overview(study), "", *findings, ""]))
    log.info(f"Experiment: {as_typed(experiment.file)}")
    log.info(f"Next: rltrain --config-dir {study.shown}/conf +experiment={experiment.name}")
    log.info(f"      rltrain report {study.shown}/{'trials' if winner.number == BASELINE else 'check'}")
    if len(study.trials()) >= study.plan.trials:
        log.info(f"      rltrain tune {study.shown} --trials {2 * len(study.trials())}")


def _check(study: Study, runs: StudyRuns, winner: int, experiment: TunedExperiment) -> list[str]:
    """The winner is composed from its file, so what is checked is what the user will run."""
    seeds = study.plan.fresh_seeds()
    log.info(f"Checking trial {winner} and the baseline on seeds {seeds[0]} to {seeds[-1]}.")
    settings = {winner: experiment.as_read, BASELINE: study.plan.base}
    scores: dict[tuple[int, int], float | None] = {}

    def play(number: int, seed: int) -> Work:
        folder = study.folder / "check" / str(number) / f"seed-{seed}"
        result = yield from runs.run(settings[number].to_run_at({"seed": seed}), folder)
        scores[number, seed] = result.score
        if result.score is None:
            log.warning(f"Trial {number} failed on seed {seed}. {result.cause}")

    runs.do(play(number, seed) for seed in seeds for number in settings)
    ours, theirs = ([scores[number, seed] for seed in seeds] for number in settings)
    return [
        f"On fresh seeds, the winner scores {_describe(ours)}",
        f"and the baseline {_describe(theirs)}.",
        verdict(ours, theirs, study.plan.base.metric.goal),
    ]


def verdict(winner: Scores, baseline: Scores, goal: Goal = "max") -> str:
    """By a one-sided sign test, which assumes nothing about how scores are spread and counts a failure as a loss."""
    pairs = [list(map(Metric(goal=goal).merit, pair)) for pair in zip(winner, baseline, strict=True)]
    wins, losses = sum(ours > theirs for ours, theirs in pairs), sum(ours < theirs for ours, theirs in pairs)
    chance = sum(math.comb(wins + losses, count) for count in range(wins, wins + losses + 1)) / 2 ** (wins + losses)
    if None in winner or None in baseline:
        is_ahead = (-winner.count(None), wins) > (-baseline.count(None), losses)
    else:
        is_ahead = fmean(ours - theirs for ours, theirs in pairs) > 0
    evidence = f"it won on {wins} of {len(pairs)} fresh seeds"
    if not is_ahead:
        return f"The winner is no better than the baseline: {evidence}, and is not ahead on the whole."
    if chance > _CHANCE:
        return f"Inconclusive: the winner is ahead, but {evidence}, which may be luck (p = {chance:.2g})."
    return f"The winner is better than the baseline: {evidence} (p = {chance:.2g})."


def _describe(scores: Scores) -> str:
    finished = [score for score in scores if score is not None]
    parts = [f"{fmean(finished):.5g} (from {min(finished):.5g} to {max(finished):.5g})"] if finished else []
    return ", ".join(parts + [f"{scores.count(None)} failed"] * (None in scores))


def _overview(study: Study) -> list[str]:
    """The best trials and the baseline side by side, since a space has more keys than a screen has columns."""
    trials, metric = study.trials(), study.plan.base.metric
    shown = [trial for trial in study.ranking()[:_SHOWN_TRIALS] if trial.number != BASELINE] + [trials[BASELINE]]
    columns = [["", "mean score", "worst seed", *study.plan.space]]
    for trial in shown:
        scores = trial.user_attrs.get("scores")
        results = [f"{metric.sign * merit:.5g}" for merit in (fmean(scores), min(scores))] if scores else ["failed", ""]
        name = "baseline" if trial.number == BASELINE else f"trial {trial.number}"
        columns.append([name, *results, *_setting(study, trial).values()])
    states = Counter(trial.state for trial in trials)
    counts = (
        f"{states[TrialState.COMPLETE]} finished, {states[TrialState.PRUNED]} pruned, {states[TrialState.FAIL]} failed"
    )
    scored_by = f". Scores are {metric}." * (metric != Metric())
    return [f"{len(trials)} trials: {counts}{scored_by}", "", table(list(zip(*columns, strict=True)))]


def _setting(study: Study, trial: FrozenTrial) -> dict[str, str]:
    config = study.plan.base.config_at(study.point(trial))
    values = {key: value_at(config, key) for key in study.plan.space}
    return {key: "not set" if value is ABSENT else spell(value) for key, value in values.items()}


def _write(file: Path, comments: Sequence[str], settings: dict[str, Any]) -> None:
    header = "".join(f"# {line}\n" for comment in [f"@package {GLOBAL}", *comments] for line in comment.splitlines())
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_text(file, header + OmegaConf.to_yaml(settings))
    except OSError as error:
        raise RunError(f"Cannot write {file}: {error.strerror}. Make room, then continue the study.") from None
