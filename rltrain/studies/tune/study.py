"""The Optuna study on disk, and the setting that it tries next. Only the holder of its folder's lock opens it."""

import os
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.exceptions import StorageInternalError
from optuna.trial import FrozenTrial, TrialState, create_trial
from sqlalchemy.exc import DBAPIError

from rltrain.core.errors import InputError, RunError
from rltrain.core.tree import value_at
from rltrain.runs.folder import as_typed, locked
from rltrain.studies.tune.base import Point
from rltrain.studies.tune.plan import DATABASE, Plan
from rltrain.studies.tune.space import Choice, Range, Space

BASELINE = 0  # the number of the trial that has the starting setting

Params = Mapping[str, Any]  # a point as Optuna holds it: each choice by its label, since a list is no category

_NAME = "rltrain"
_RANDOM_DRAWS = 1000  # that all repeat earlier trials, before a space counts as used up


class Study:
    plan: Plan

    def __init__(self, folder: Path, storage: optuna.storages.RDBStorage) -> None:
        self.folder, self._storage = folder, storage
        self.shown = as_typed(folder)
        self._study = optuna.create_study(storage=storage, study_name=_NAME, direction="maximize", load_if_exists=True)

    def saved_plan(self) -> Plan | None:
        text = self._study.user_attrs.get("plan")
        return None if text is None else Plan.from_text(text)

    def adopt(self, plan: Plan) -> None:
        self.plan = plan
        self._study.set_user_attr("plan", plan.to_text())

    def trials(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states or None)

    def ranking(self) -> list[FrozenTrial]:
        """The trials that played all their seeds, best first. Of equals, the earlier wins."""
        return sorted(self.trials(TrialState.COMPLETE), key=lambda trial: -trial.values[0])

    def point(self, trial: optuna.Trial | FrozenTrial) -> Point:
        if trial.number == BASELINE:
            return {}
        space, held = self.plan.space, trial.params
        return {key: one.by_label()[held[key]] if isinstance(one, Choice) else held[key] for key, one in space.items()}

    def next_trial(self) -> optuna.Trial | None:
        """One that a stop cut off, or else a new one. None when the study has them all."""
        space, trials = self.plan.space, self.trials()
        if not self.trials(TrialState.WAITING):
            if len(trials) >= self.plan.trials:
                return None
            if not trials:
                params = params_of(self.plan.base.checked, space)
            elif (proposed := propose(trials, space, self.plan.trial_seeds().start)) is not None:
                params = proposed
            else:
                return None
            self._add(params)
        return self._study.ask()

    def _add(self, params: Point) -> None:
        """With its params in one write, so that no kill can leave half a setting."""
        used = distributions(self.plan.space) if params else {}
        self._study.add_trial(
            optuna.trial.create_trial(state=TrialState.WAITING, params=dict(params), distributions=used)
        )

    def end(self, trial: optuna.Trial, state: TrialState, score: float | None = None) -> None:
        self._study.tell(trial, score, state)

    def set_running_trials_aside(self) -> None:
        study_id = self._storage.get_study_id_from_name(_NAME)
        for trial in self.trials(TrialState.RUNNING):
            trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
            self._storage.set_trial_state_values(trial_id, TrialState.WAITING)


@contextmanager
def open_study(folder: Path) -> Iterator[Study]:
    """No trial is running before or after, however the last process ended."""
    file, verbosity = folder / DATABASE, optuna.logging.get_verbosity()
    with _alone_in(folder):
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        try:
            # The path is not in the URL, where ? and % would mean something else.
            connect = {"creator": lambda: sqlite3.connect(file, timeout=60)}
            storage = optuna.storages.RDBStorage(f"sqlite:///{DATABASE}", engine_kwargs=connect)
            study = Study(folder, storage)
            study.set_running_trials_aside()
            try:
                yield study
            finally:
                study.set_running_trials_aside()
                storage.engine.dispose()
        except (DBAPIError, StorageInternalError) as error:
            cause = getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)
            raise RunError(f"Cannot use {file}: {cause}. Make room on the disk, or restore it from a copy.") from None
        finally:
            optuna.logging.set_verbosity(verbosity)


def _alone_in(folder: Path) -> ExitStack:
    stack = ExitStack()
    try:
        stack.enter_context(locked(folder))
    except InputError:
        if not os.access(folder / DATABASE, os.W_OK):
            raise
        raise InputError(f"Another process is running the study in {folder}. For more at once, use --jobs.") from None
    return stack


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {key: _distribution(dimension) for key, dimension in space.items()}


def _distribution(dimension: Range | Choice) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(list(dimension.by_label()))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def params_of(config: Mapping[str, Any], space: Space) -> Params:
    """Empty if the config lies outside the space."""
    params = {}
    for key, dimension in space.items():
        value = value_at(config, key)
        if isinstance(dimension, Choice):
            params[key] = next((label for label, choice in dimension.by_label().items() if choice == value), None)
        else:
            params[key] = value if type(value) in (int, float) and dimension.low <= value <= dimension.high else None
    return {} if None in params.values() else params


def propose(trials: Sequence[FrozenTrial], space: Space, seed: int) -> Params | None:
    """A setting that no trial has had, or None if there is none left.

    It depends on the trials and the seed alone, so a study that was stopped goes on as it would have.
    """
    own_seed = int(np.random.SeedSequence([seed, len(trials)]).generate_state(1)[0])
    informed = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=own_seed))
    informed.add_trials(_as_evidence(trial) for trial in trials if trial.params)
    blind = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=own_seed))
    tried = [trial.params for trial in trials]
    for study in [informed, *[blind] * _RANDOM_DRAWS]:
        params = study.ask(distributions(space)).params
        params |= {key: one.rounded(params[key]) for key, one in space.items() if isinstance(one, Range)}
        if params not in tried:
            return params
    return None


def _as_evidence(trial: FrozenTrial) -> FrozenTrial:
    """The sampler overlooks a failed trial, and would return to where training diverges. It ranks this one last."""
    if trial.state != TrialState.FAIL:
        return trial
    return create_trial(state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions)
