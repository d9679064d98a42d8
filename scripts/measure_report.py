"""Measures the figures in docs/reports.md: how often a report errs, and how long 200 runs take."""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy import stats

from rltrain.reports.statistics import Sample, compare, iqm_interval, probability_interval, probability_of_beating

REPEATS = 2000
MEANS = {  # of each group's scores, in standard deviations
    "2 equal groups": [0] * 2,
    "10 equal groups": [0] * 10,
    "5 equally good and 5 equally bad groups": [10] * 5 + [0] * 5,
    "2 groups, 1 standard deviation apart": [1, 0],
    "2 groups, 2 standard deviations apart": [2, 0],
}


def verdicts(means: list[int], seeds: int) -> str:
    """The share of reports with a winner, of those with a false verdict, and of all verdicts that are false."""
    winners = mistaken = false = given = 0
    for noise in np.random.default_rng(0).normal(size=(REPEATS, len(means), seeds)):
        samples = [Sample.of(mean + each) for mean, each in zip(means, noise, strict=True)]
        order = sorted(range(len(means)), key=lambda group: -samples[group].iqm)
        wins = [pair for pair, result in compare([samples[group] for group in order]).items() if not result.doubt]
        wrong = sum(means[order[first]] <= means[order[second]] for first, second in wins)
        winners += sum(first == 0 for first, _ in wins) == len(means) - 1
        mistaken, false, given = mistaken + bool(wrong), false + wrong, given + len(wins)
    return f"a winner {winners / REPEATS:.1%}, a false verdict {mistaken / REPEATS:.1%} ({false:,} of {given:,})"


def coverage(seeds: int) -> str:
    """How often the intervals hold the truth."""
    first, second = np.random.default_rng(0).normal(size=(2, REPEATS, seeds))
    ends = iqm_interval(first.T)
    assert ends is not None
    shares = []
    for gap in (0, 1, 2):
        seen = [probability_of_beating(one + gap, other) for one, other in zip(first, second, strict=True)]
        low, high = np.array([probability_interval(each, seeds, seeds) for each in seen]).T
        truth = stats.norm.cdf(gap / math.sqrt(2))
        shares.append(np.mean((low <= truth) & (truth <= high)))
    return f"IQM {np.mean((ends[0] <= 0) & (ends[1] >= 0)):.0%}, probability {min(shares):.0%} to {max(shares):.0%}"


def cost(folder: Path) -> str:
    """Of 40 groups of 5 runs, each with 1,000 lines of 22 values."""
    random = np.random.default_rng(0)
    others = {f"loss/{number}": random.random() for number in range(18)}
    for number in range(200):
        (run := folder / str(number)).mkdir()
        returns = random.normal(size=1000).cumsum()
        lines = [
            {"frames": 1000 * step, "seconds": step / 3, "train/return": value, "eval/return_mean": value, **others}
            for step, value in enumerate(returns, 1)
        ]
        config = {"seed": number % 5, "env": {"id": "Toy-v0"}, "loss": {"lr": number // 5}}
        (run / "config.yaml").write_text(json.dumps(config))
        (run / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (run / "summary.json").write_text(json.dumps({"status": "finished", "eval_return_mean": returns[-1]}))
    logs = sum(file.stat().st_size for file in folder.glob("*/metrics.jsonl"))
    subprocess.run([sys.executable, "-m", "rltrain", "report", "."], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    usage, page = resource.getrusage(resource.RUSAGE_CHILDREN), (folder / "report.html").stat().st_size
    return f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU, {logs / 1e6:.0f} MB of logs, a page of {page / 1e6:.1f} MB"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(f"200 runs: {cost(Path(folder))}")
    for seeds in (3, 5, 10, 20):
        print(f"Coverage with {seeds} seeds: {coverage(seeds)}")
    for case, means in MEANS.items():
        for seeds in (5, 10):
            print(f"{case}, {seeds} seeds: {verdicts(means, seeds)}")


if __name__ == "__main__":
    main()
