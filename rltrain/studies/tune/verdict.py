"""Whether the winner really beats the baseline, on seeds that had no part in choosing it."""

import math
from collections.abc import Sequence
from statistics import fmean

Scores = Sequence[float | None]  # by seed; None for a run that failed

_CHANCE = 0.05


def verdict(winner: Scores, baseline: Scores) -> str:
    """By a one-sided sign test, which assumes nothing about how returns are spread and counts a failure as a loss."""
    pairs = [[-math.inf if score is None else score for score in pair] for pair in zip(winner, baseline, strict=True)]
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


def describe(scores: Scores) -> str:
    finished = [score for score in scores if score is not None]
    parts = [f"{fmean(finished):.5g} (from {min(finished):.5g} to {max(finished):.5g})"] if finished else []
    return ", ".join(parts + [f"{scores.count(None)} failed"] * (None in scores))
