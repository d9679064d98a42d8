"""Runs a study's trials: each plays the same seeds in turn, until it has played all or falls behind."""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np
import optuna
from optuna.trial import TrialState

from rltrain.core.console import log
from rltrain.studies.executor import Work
from rltrain.studies.tune.runs import StudyRuns
from rltrain.studies.tune.space import spell
from rltrain.studies.tune.study import BASELINE, Study
from rltrain.studies.tune.training import LOOKED_AT, LOOKS, TrialPruning, read_notes

_FEWEST_PEERS = 4


def search(study: Study, runs: StudyRuns) -> Iterator[Work]:
    while (trial := study.next_trial()) is not None:
        yield _Attempt(study, trial).work(runs)


def pruning_bar(peers: list[float], seeds: int) -> float:
    """For a mean over ``seeds``. ``peers`` are what the finished trials had at the very same point.

    One seed may just be unlucky, so on that evidence a trial must be behind three quarters of them, not half.
    """
    return float(np.quantile(peers, 0.25 if seeds == 1 else 0.5)) if len(peers) >= _FEWEST_PEERS else -math.inf


class _Attempt:
    def __init__(self, study: Study, trial: optuna.Trial) -> None:
        self._study, self._trial = study, trial
        self._scores: list[float] = []  # of the seeds that have finished

    def work(self, runs: StudyRuns) -> Work:
        plan, number, point = self._study.plan, self._trial.number, self._study.point(self._trial)
        setting = " ".join(f"{key}={spell(value)}" for key, value in point.items())
        log.info(f"Trial {number}: {setting or 'the starting setting, as the baseline'}")
        for seed in plan.trial_seeds():
            folder = self._study.folder / "trials" / str(number) / f"seed-{seed}"
            result = yield from runs.run(plan.base.config_at({**point, "seed": seed}), folder, self._pruning())
            pruned = any(self._report(int(look), *seen) for look, seen in read_notes(folder / LOOKED_AT).items())
            (folder / LOOKED_AT).unlink(missing_ok=True)
            if pruned:
                return
            if result.score is None:
                self._trial.set_user_attr("failure", result.cause)
                self._study.end(self._trial, TrialState.FAIL)
                log.warning(f"Trial {number} failed on seed {seed}. {result.cause}")
                return
            mean = fmean([*self._scores, result.score])
            if self._report(LOOKS, mean, self._is_new(LOOKS) and mean < self._bar(LOOKS)):
                return
            self._scores.append(result.score)
        self._trial.set_user_attr("scores", self._scores)
        self._study.end(self._trial, TrialState.COMPLETE, fmean(self._scores))
        best = self._study.ranking()[0]
        log.info(f"Trial {number} scored {fmean(self._scores):.5g}. The best is trial {best.number}, {best.value:.5g}.")

    def _pruning(self) -> TrialPruning:
        """For the next run. It judges itself, by the trials that have finished when it is ordered."""
        config = self._study.plan.base.checked
        bars = {look: self._bar(look) for look in range(2, LOOKS) if self._is_new(look)}
        return TrialPruning(bars, list(self._scores), config["recorder"]["interval"], config["trainer"]["total_frames"])

    def _step(self, look: int) -> int:
        return LOOKS * len(self._scores) + look

    def _is_new(self, look: int) -> bool:
        """Or else it was reported before the study was last stopped."""
        return self._step(look) not in self._study.trials()[self._trial.number].intermediate_values

    def _bar(self, look: int) -> float:
        study, step = self._study, self._step(look)
        if self._trial.number == BASELINE or step == LOOKS * study.plan.seeds:
            return -math.inf
        peers = [peer.intermediate_values[step] for peer in study.ranking() if step in peer.intermediate_values]
        return pruning_bar(peers, seeds=len(self._scores) + 1)

    def _report(self, look: int, mean: float, pruned: bool) -> bool:
        """Record the mean over the seeds so far, and return ``pruned``."""
        trial, step, seeds = self._trial, self._step(look), self._study.plan.seeds
        if self._is_new(look):
            trial.report(mean, step)
        if pruned:
            self._study.end(trial, TrialState.PRUNED)
            log.info(f"Trial {trial.number} was pruned at {mean:.5g}, after {step / LOOKS:g} of {seeds} runs.")
        return pruned
