"""Which setting to try next."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from rltrain.core.tree import value_at
from rltrain.studies.tune.base import Point
from rltrain.studies.tune.space import Choice, Range, Space

Params = Mapping[str, Any]  # a point as Optuna holds it: each choice by its label, since a list is no category

_RANDOM_DRAWS = 1000  # that all repeat earlier trials, before a space counts as used up


def distributions(space: Space) -> dict[str, BaseDistribution]:
    return {key: _distribution(dimension) for key, dimension in space.items()}


def _distribution(dimension: Range | Choice) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(list(dimension.by_label()))
    if dimension.whole:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def point_of(params: Params, space: Space) -> Point:
    return {key: one.by_label()[params[key]] if isinstance(one, Choice) else params[key] for key, one in space.items()}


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
