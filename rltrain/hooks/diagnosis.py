"""Names, at the end of a run, the usual signs of failed learning that its metrics show."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from torch import nn

from rltrain.core.console import log
from rltrain.core.scoring import MEAN_RETURN, Metric, is_measured_on_data
from rltrain.hooks.logbook import Logbook
from rltrain.hooks.recorder import Recorder
from rltrain.models.critics import StackedLayerNorm
from rltrain.models.noise import EpsilonGreedy, NoisyLayers
from rltrain.trainer.hook import Hook
from rltrain.trainer.trainer import Trainer
from rltrain.transforms import VecNorm

Lines = Sequence[Mapping[str, Any]]

_FEWEST_LINES = 3  # with a return, to say that it never varied or did not improve
_VALUE_MARGIN = 5  # how many times the largest possible return is "far beyond" it
_LOST_SHARE = 0.3  # of the best score or of its gain, that makes a last policy "far below" the best
_LEAST_ENTROPY_SHARE, _LEAST_ENTROPY = 0.05, -2.0  # of a uniform choice's; of a normal with a deviation of 0.03
_STUCK_SHARE, _CUT_SHARE = 0.9, 0.25


class Diagnosis(Hook):
    """Warns of each sign in a line, with the setting to try, and keeps these lines as the trainer's ``signs``."""

    def __init__(self, logbook: Logbook, recorder: Recorder | None) -> None:
        self._logbook, self._recorder = logbook, recorder

    def on_end(self, trainer: Trainer) -> None:
        if trainer.ranks.is_first and trainer.updates:
            trainer.signs = list(signs_of_failure(self._logbook.history(), trainer, self._recorder))
            for sign in trainer.signs:
                log.warning(sign)


def signs_of_failure(lines: Lines, trainer: Trainer, recorder: Recorder | None) -> Iterator[str]:
    """From all lines of a run's log."""
    loss, returns = trainer.loss, _telling_returns(lines, trainer)
    if returns and _never_varied(lines):
        yield (
            f"The return never varied from {returns[0]:.4g}, so nothing told good actions from bad. Check the reward, "
            f"or explore more: {_to_explore(trainer)}, or a higher trainer.total_frames."
        )
    largest = _largest_return(lines, loss.gamma)
    # Below 1 it may be the noise of an untrained network.
    if abs(value := max(_latest(lines, "value/mean"), key=abs, default=0)) > max(1, _VALUE_MARGIN * largest):
        yield (
            f"The values reached {value:.3g}, and the rewards allow no return beyond ±{largest:.3g}: the critics "
            f"diverged. Try {_norms_to_add(trainer)}a lower loss.lr or loss.gamma."
        )
    if (cut := max(_latest(lines, "value/outside_support"), default=0)) > _CUT_SHARE:
        yield (
            f"{cut:.0%} of the target returns lay outside loss.v_min and loss.v_max, and were cut off there. "
            "Widen that range."
        )
    was_evaluated = trainer.evaluation.get("frames") == trainer.frames  # or else a resume has switched that off
    if recorder and was_evaluated and fell_from_best(lines, recorder.scoring, recorder.episodes, trainer.evaluation):
        scores, is_scheduled = trainer.evaluation, loss.lr_schedule != "constant" or "lr" in loss.schedules
        steadier = "a lower loss.lr" if is_scheduled else "loss.lr_schedule=linear"
        if not (loss.on_policy or trainer.average.share):  # a few long rollouts leave little to average
            steadier = f"trainer.average_last=0.05 or {steadier}"
        yield (
            f"The last policy scores {scores['score']:.4g}, far from the {scores['best_score']:.4g} of {trainer.unit} "
            f"{scores['best_frames']:,}. Use --checkpoint best, or try {steadier}."
        )
    if returns and not _improved(returns, _series(lines, MEAN_RETURN)):
        yield from _signs_of_a_stuck_policy(lines, trainer)


def fell_from_best(lines: Lines, metric: Metric, episodes: int, evaluation: Mapping[str, Any]) -> bool:
    """Whether the last score has lost much of what the best had gained, and more than its episodes' spread explains."""
    if None in (evaluation.get("score"), evaluation.get("best_score")) or is_measured_on_data(metric.tag):
        return False
    best = metric.merit(evaluation["best_score"])
    untrained = _series(lines, "train/return")[:1] if metric.tag == MEAN_RETURN else []
    earlier = _series([line for line in lines if line["frames"] < evaluation["best_frames"]], metric.tag)
    gained = best - min(map(metric.merit, [*untrained, *earlier]), default=best)
    compared = [line for line in lines if line["frames"] in (evaluation["frames"], evaluation["best_frames"])]
    spreads = _series(compared, "eval/return_std") if metric.tag == MEAN_RETURN else []
    lost, chance = best - metric.merit(evaluation["score"]), 3 * math.hypot(*spreads) / math.sqrt(max(1, episodes))
    return lost > max(chance, _LOST_SHARE * max(gained, abs(best)))


def _signs_of_a_stuck_policy(lines: Lines, trainer: Trainer) -> Iterator[str]:
    specs = trainer.envs.specs
    actions = [group.specs.action for group in specs.team.groups] if specs.team else [specs.action]
    least = min(
        _LEAST_ENTROPY_SHARE * sum(map(math.log, each.choices)) + _LEAST_ENTROPY * each.continuous for each in actions
    )
    if (entropy := min(_latest(lines, "policy/entropy"), default=math.inf)) < least:
        yield (
            f"The return did not improve, and the policy's entropy collapsed to {entropy:.2g}, so it no longer "
            f"explores. Try {_to_explore(trainer)}, or a lower loss.lr."
        )
    if (stuck := max(_latest(lines, "policy/at_bounds"), default=0)) > _STUCK_SHARE:
        yield (
            f"The return did not improve, and {stuck:.0%} of the actions are stuck at their bounds. Try "
            f"{_norms_to_add(trainer)}a lower loss.lr."
        )


def _telling_returns(lines: Lines, trainer: Trainer) -> list[float]:
    """The training returns, unless they are too few to judge by, or opposed agents' rewards cancel in them."""
    returns, team = _series(lines, "train/return"), trainer.envs.specs.team
    cancel = max(map(abs, returns), default=0) < 1e-6 < max(_series(lines, "train/reward_max"), default=0)
    return [] if len(returns) < _FEWEST_LINES or (team and (team.takes_turns or cancel)) else returns


def _never_varied(lines: Lines) -> bool:
    returns = [value for line in lines for value in _values(line, "train/return")] + _series(lines, MEAN_RETURN)
    return math.isclose(min(returns), max(returns), rel_tol=1e-6)


def _largest_return(lines: Lines, gamma: float) -> float:
    """In the units that the critics learn, with the bonus for entropy at its first weight."""
    horizon = 1 / (1 - gamma) if gamma < 1 else max(_series(lines, "train/length"), default=math.inf)
    entropies = [abs(each) for line in lines for each in _values(line, "policy/entropy")]
    bonus = max(entropies, default=0) * max(_latest(lines[::-1], "policy/alpha"), default=0)
    return (max(_series(lines, "train/reward_max"), default=math.inf) + bonus) * horizon


def _improved(returns: list[float], evaluations: list[float]) -> bool:
    """Whether the last quarter of either lies above the first returns, by twice the error that their steps suggest."""
    early, noise = returns[: 1 + len(returns) // 50], median(abs(b - a) for a, b in pairwise(returns))
    lates = [series[-1 - len(series) // 4 :] for series in (returns, evaluations) if series]
    return any(fmean(late) - fmean(early) > 2 * noise * math.sqrt(1 / len(early) + 1 / len(late)) for late in lates)


def _norms_to_add(trainer: Trainer) -> str:
    """Those that the run lacks, as the start of a list."""
    parts = [*trainer.loss.modules(), *trainer.envs.transforms]
    norms = {"transforms=vecnorm": VecNorm, "model.layer_norm=true": nn.LayerNorm | StackedLayerNorm}
    lacking = [setting for setting, kind in norms.items() if not any(isinstance(part, kind) for part in parts)]
    return f"{', '.join(lacking)} or " if lacking else ""


def _to_explore(trainer: Trainer) -> str:
    loss, noises = trainer.loss, {type(each) for each in trainer.loss.actor.modules()}
    applies = {
        "epsilon_anneal_frames": EpsilonGreedy in noises,
        "init_noise_std": NoisyLayers in noises,
        "target_entropy": getattr(loss, "learn_alpha", False),
        "alpha": hasattr(loss, "learn_alpha"),
    } | {key: hasattr(loss, key) for key in ("entropy_coef", "noise_std")}
    return next((f"a higher loss.{key}" for key in applies if applies[key]), "more noise")


def _series(lines: Lines, tag: str) -> list[float]:
    return [line[tag] for line in lines if line.get(tag) is not None]


def _values(line: Mapping[str, Any], tag: str) -> list[float]:
    """With those of each group of agents."""
    return [value for name, value in line.items() if f"{name}/".startswith(f"{tag}/") and value is not None]


def _latest(lines: Lines, tag: str) -> list[float]:
    return next((values for line in reversed(lines) if (values := _values(line, tag))), [])
