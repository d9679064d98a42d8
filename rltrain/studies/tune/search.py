"""Runs a study's trials: each plays the same seeds in turn, until it has played all or falls behind."""

import math
import signal
from collections.abc import Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import optuna
from optuna.trial import TrialState

from rltrain.core.console import log
from rltrain.core.errors import RunError
from rltrain.core.scoring import score_of_run
from rltrain.runs.folder import OUTPUT, as_typed, locked, summary_so_far, write_config
from rltrain.studies.executor import Executor, Order, StopRequest, Work, drive
from rltrain.studies.local import ProcessDiedError
from rltrain.studies.scheduled import JobLostError
from rltrain.studies.tune.space import spell
from rltrain.studies.tune.study import BASELINE, Study
from rltrain.studies.tune.training import LOOKED_AT, LOOKS, WARNINGS, TrialPruning, read_notes, train
from rltrain.studies.unattended import record_failure

_FEWEST_PEERS = 4


class RunScore(NamedTuple):
    score: float | None
    cause: str = ""  # of a failure


class StudyRuns:
    def __init__(self, executor: Executor, stop: StopRequest, launch_dir: str) -> None:
        self._executor, self._stop, self._launch_dir = executor, stop, launch_dir
        self._warned: set[str] = set()
        self._fault: RunError | None = None

    def do(self, works: Iterable[Work]) -> None:
        """On a signal or a fault, the runs under way save before it is raised."""
        drive(self._executor, works, self._stop)
        if self._fault:
            raise self._fault
        self._stop.raise_if_made()

    def run(
        self, config: dict[str, Any], folder: Path, pruning: TrialPruning | None = None
    ) -> Generator[Order, Any, RunScore]:
        """A step of a work. It orders nothing if the run ended before the study was last stopped."""
        if not (folder / "config.yaml").exists():
            with locked(folder):
                write_config(folder, config | {"launch_dir": self._launch_dir})
        self._pass_on_warnings(folder)  # of a run that outlived the last command
        while (result := _collect(folder)) is None:  # after a stop, the order is not taken again
            before = _last_output(folder)
            end = yield Order(folder, partial(train, folder, pruning), watch=partial(self._pass_on_warnings, folder))
            if not self._stop.signal_number():  # a scheduler kills what is slow to save, which is no fault of a setting
                self._settle(folder, end, has_begun=_last_output(folder) != before)
        return result

    def _settle(self, folder: Path, end: Any, has_begun: bool) -> None:
        if isinstance(end, ProcessDiedError):
            record_failure(folder, end)
        elif isinstance(end, JobLostError):
            if has_begun and not _is_over(folder):
                (folder / "summary.json").unlink(missing_ok=True)  # of its last save
                record_failure(folder, RunError(end.cause))
            end = f"{end.cause} Continue with: rltrain tune {as_typed(self._stop.folder)}"
        if not _is_over(folder):  # as on a full disk or a node without the folder, where every trial would fail
            self._fault = RunError(f"The run in {folder} left no result. {end}")
            self._stop.make(signal.SIGTERM)

    def _pass_on_warnings(self, folder: Path) -> None:
        """Once for each kind. Every run's ``train.log`` has its own."""
        for kind, message in read_notes(folder / WARNINGS).items():
            if kind not in self._warned:
                self._warned.add(kind)
                log.warning(message)


def _last_output(folder: Path) -> int | None:
    return output.stat().st_mtime_ns if (output := folder / OUTPUT).exists() else None


def _is_over(folder: Path) -> bool:
    return summary_so_far(folder)["status"] in ("finished", "failed")


def _collect(folder: Path) -> RunScore | None:
    """None unless the run is over. Then only its policies stay: the replay of hundreds of runs would fill the disk."""
    if not _is_over(folder):
        return None
    for file in (*folder.glob("checkpoints/*/training.*"), *folder.glob(WARNINGS)):
        file.unlink()
    if (output := folder / OUTPUT).exists() and not output.stat().st_size:
        output.unlink()
    if (summary := summary_so_far(folder))["status"] == "failed":
        return RunScore(None, f"{summary['cause'].splitlines()[0]} (see {as_typed(folder / 'train.log')})")
    if (score := score_of_run(summary)) is None:
        return RunScore(None, f"Its last evaluation had no finite value for {summary.get('metric')}.")
    return RunScore(score) if math.isfinite(score) else RunScore(None, f"Its score is {score}.")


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
        self._sign = study.plan.base.metric.sign  # Optuna gets the scores times this, so higher is always better
        self._scores: list[float] = []  # of the seeds that have finished, also times the sign

    def work(self, runs: StudyRuns) -> Work:
        plan, number, point = self._study.plan, self._trial.number, self._study.point(self._trial)
        setting = " ".join(f"{key}={spell(value)}" for key, value in point.items())
        log.info(f"Trial {number}: {setting or 'the starting setting, as the baseline'}")
        for seed in plan.trial_seeds():
            folder = self._study.folder / "trials" / str(number) / f"seed-{seed}"
            result = yield from runs.run(plan.base.to_run_at({**point, "seed": seed}), folder, self._pruning())
            pruned = any(self._report(int(look), *seen) for look, seen in read_notes(folder / LOOKED_AT).items())
            (folder / LOOKED_AT).unlink(missing_ok=True)
            if pruned:
                return
            if result.score is None:
                self._trial.set_user_attr("failure", result.cause)
                self._study.end(self._trial, TrialState.FAIL)
                log.warning(f"Trial {number} failed on seed {seed}. {result.cause}")
                return
            mean = fmean([*self._scores, self._sign * result.score])
            if self._report(LOOKS, mean, self._is_new(LOOKS) and mean < self._bar(LOOKS)):
                return
            self._scores.append(self._sign * result.score)
        self._trial.set_user_attr("scores", self._scores)
        self._study.end(self._trial, TrialState.COMPLETE, fmean(self._scores))
        best = self._study.ranking()[0]
        own, top = self._sign * fmean(self._scores), self._sign * best.values[0]
        log.info(f"Trial {number} scored {own:.5g}. The best is trial {best.number}, {top:.5g}.")

    def _pruning(self) -> TrialPruning:
        """For the next run. It judges itself, by the trials that have finished when it is ordered."""
        config = self._study.plan.base.checked
        bars = {look: self._bar(look) for look in range(2, LOOKS) if self._is_new(look)}
        schedule = config["recorder"]["interval"], config["trainer"]["total_frames"]
        return TrialPruning(bars, list(self._scores), *schedule, self._sign)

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
            score = self._sign * mean
            log.info(f"Trial {trial.number} was pruned at {score:.5g}, after {step / LOOKS:g} of {seeds} runs.")
        return pruned
