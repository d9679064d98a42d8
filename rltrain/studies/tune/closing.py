"""The end of a study: its table, the check of its winner, and the winner's experiment file."""

import logging
from collections import Counter

from optuna.trial import FrozenTrial, TrialState

from rltrain.core.console import table
from rltrain.core.errors import RunError
from rltrain.core.tree import ABSENT, value_at
from rltrain.runs.folder import as_typed
from rltrain.studies.tune.experiment import Experiment
from rltrain.studies.tune.pool import Order, Pool, Work
from rltrain.studies.tune.space import spell
from rltrain.studies.tune.study import BASELINE, Study
from rltrain.studies.tune.verdict import describe, verdict

log = logging.getLogger("rltrain")

_SHOWN_TRIALS = 4


def conclude(study: Study, pool: Pool) -> None:
    if len(study.trials()) < study.plan.trials:
        log.info("Every setting of the space has been tried.")
    if not (ranking := study.ranking()):
        raise RunError(f"No trial finished. The causes are above, and in the logs under {study.shown}/trials.")
    winner = ranking[0]
    experiment = Experiment(study.folder / "conf", study.plan.base, study.point(winner))
    origin = f"Trial {winner.number} of {len(study.trials())}, the best that rltrain tune found."
    if winner.number == BASELINE:
        findings = ["No trial beat the baseline, so the experiment is the starting setting."]
    else:
        findings = _check(study, pool, winner.number, experiment)
    tuned = [f"{key}={value}" for key, value in _setting(study, winner).items()]
    experiment.write([origin, *findings, f"Searched: {' '.join(tuned)}", "Continuing the study rewrites this file."])
    log.info("\n".join(["", *_overview(study), "", *findings, ""]))
    log.info(f"Experiment: {as_typed(experiment.file)}")
    log.info(f"Next: rltrain --config-dir {study.shown}/conf +experiment={experiment.name}")
    log.info(f"      rltrain report {study.shown}/{'trials' if winner.number == BASELINE else 'check'}")
    if len(study.trials()) >= study.plan.trials:
        log.info(f"      rltrain tune {study.shown} --trials {2 * len(study.trials())}")


def _check(study: Study, pool: Pool, winner: int, experiment: Experiment) -> list[str]:
    """The winner is composed from its file, so what is checked is what the user will run."""
    seeds = study.plan.fresh_seeds()
    log.info(f"Checking trial {winner} and the baseline on seeds {seeds[0]} to {seeds[-1]}.")
    settings = {winner: experiment.as_read, BASELINE: study.plan.base}
    scores: dict[tuple[int, int], float | None] = {}

    def play(number: int, seed: int) -> Work:
        folder = study.folder / "check" / str(number) / f"seed-{seed}"
        outcome = yield Order(settings[number].config_at({"seed": seed}), folder)
        scores[number, seed] = outcome.score
        if outcome.score is None:
            log.warning(f"Trial {number} failed on seed {seed}. {outcome.cause}")

    pool.do(play(number, seed) for seed in seeds for number in settings)
    ours, theirs = ([scores[number, seed] for seed in seeds] for number in settings)
    return [
        f"On fresh seeds, the winner scores {describe(ours)}",
        f"and the baseline {describe(theirs)}.",
        verdict(ours, theirs),
    ]


def _overview(study: Study) -> list[str]:
    """The best trials and the baseline side by side, since a space has more keys than a screen has columns."""
    trials = study.trials()
    shown = [trial for trial in study.ranking()[:_SHOWN_TRIALS] if trial.number != BASELINE] + [trials[BASELINE]]
    columns = [["", "mean score", "worst seed", *study.plan.space]]
    for trial in shown:
        scores = trial.user_attrs.get("scores")
        figures = [f"{trial.value:.5g}", f"{min(scores):.5g}"] if scores else ["failed", ""]
        name = "baseline" if trial.number == BASELINE else f"trial {trial.number}"
        columns.append([name, *figures, *_setting(study, trial).values()])
    states = Counter(trial.state for trial in trials)
    counts = (
        f"{states[TrialState.COMPLETE]} finished, {states[TrialState.PRUNED]} pruned, {states[TrialState.FAIL]} failed"
    )
    return [f"{len(trials)} trials: {counts}", "", table(list(zip(*columns, strict=True)))]


def _setting(study: Study, trial: FrozenTrial) -> dict[str, str]:
    config = study.plan.base.config_at(study.point(trial))
    values = {key: value_at(config, key) for key in study.plan.space}
    return {key: "not set" if value is ABSENT else spell(value) for key, value in values.items()}
