"""Runs a study's trials: each plays the same seeds in turn, until it has played all or falls behind."""

import logging
from collections.abc import Iterator
from statistics import fmean

import numpy as np
import optuna
from optuna.trial import TrialState

from rltrain.studies.tune.pool import Order, Work
from rltrain.studies.tune.space import spell
from rltrain.studies.tune.study import BASELINE, Study

log = logging.getLogger("rltrain")

_LOOKS = 4  # a run is looked at in quarters, from its second on: some good settings start slowly
_FEWEST_PEERS = 4


def search(study: Study) -> Iterator[Work]:
    while (trial := study.next_trial()) is not None:
        yield _Attempt(study, trial).work()


def falls_behind(score: float, peers: list[float], seeds: int) -> bool:
    """``score`` is a mean over ``seeds``, and ``peers`` are what the finished trials had at the very same point.

    One seed may just be unlucky, so on that evidence a trial must be behind three quarters of them, not half.
    """
    return len(peers) >= _FEWEST_PEERS and score < float(np.quantile(peers, 0.25 if seeds == 1 else 0.5))


class _Attempt:
    def __init__(self, study: Study, trial: optuna.Trial) -> None:
        self._study, self._trial = study, trial
        self._scores: list[float] = []  # of the seeds that have finished
        self._pruned = False

    def work(self) -> Work:
        plan, number, point = self._study.plan, self._trial.number, self._study.point(self._trial)
        setting = " ".join(f"{key}={spell(value)}" for key, value in point.items())
        log.info(f"Trial {number}: {setting or 'the starting setting, as the baseline'}")
        for seed in plan.trial_seeds():
            folder = self._study.folder / "trials" / str(number) / f"seed-{seed}"
            config = plan.base.config_at({**point, "seed": seed})
            outcome = yield Order(config, folder, self._on_evaluation)
            if self._pruned:
                return
            if outcome.score is None:
                self._trial.set_user_attr("failure", outcome.cause)
                self._study.end(self._trial, TrialState.FAIL)
                log.warning(f"Trial {number} failed on seed {seed}. {outcome.cause}")
                return
            if self._look(_LOOKS, outcome.score):
                return
            self._scores.append(outcome.score)
        self._trial.set_user_attr("scores", self._scores)
        self._study.end(self._trial, TrialState.COMPLETE, fmean(self._scores))
        best = self._study.ranking()[0]
        log.info(f"Trial {number} scored {fmean(self._scores):.5g}. The best is trial {best.number}, {best.value:.5g}.")

    def _on_evaluation(self, frames: int, score: float) -> bool:
        config = self._study.plan.base.checked
        due = frames - frames % config["recorder"]["interval"]  # the same for all, whatever the size of a batch
        look = _LOOKS * due // config["trainer"]["total_frames"]
        return 2 <= look < _LOOKS and self._look(look, score)

    def _look(self, look: int, score: float) -> bool:
        """Record the mean over the seeds so far, and prune the trial if that is due. Return whether it was."""
        study, trial = self._study, self._trial
        step, seeds, mean = _LOOKS * len(self._scores) + look, len(self._scores) + 1, fmean([*self._scores, score])
        if step in study.trials()[trial.number].intermediate_values:  # earlier in this quarter, or before a stop
            return False
        trial.report(mean, step)
        peers = [peer.intermediate_values[step] for peer in study.ranking() if step in peer.intermediate_values]
        is_last = step == _LOOKS * study.plan.seeds
        if trial.number != BASELINE and not is_last and falls_behind(mean, peers, seeds):
            self._pruned = True
            study.end(trial, TrialState.PRUNED)  # now, so that no stop can pass the shortened run off as a whole one
            log.info(
                f"Trial {trial.number} was pruned at {mean:.5g}, after {step / _LOOKS:g} of {study.plan.seeds} runs."
            )
        return self._pruned
