import itertools
import math

import numpy as np
import pytest
from scipy import stats

from rltrain.reports.statistics import Sample, compare, iqm_interval, probability_interval, probability_of_beating

FIRST = np.array([3120.0, 2875, 3410, 1020, 3300, 2990, 3555, 2760, 3205, 3080, 450, 3340])
SECOND = np.array([2500.0, 2990, 2210, 3100, 1800, 2650, 2400, 2875, 900, 2720])


def judge(first, second, failures=(0, 0)):
    return compare([Sample.of(first, failures[0]), Sample.of(second, failures[1])])[0, 1]


@pytest.mark.parametrize(
    ("scores", "expected"),
    [([7], 7), ([1, 2, 9], 4), ([100, 2, 4, -50], 3), ([1, 2, 3, 7, 1000], 4), ([8, 1, 7, 2, 6, 3, 5, 400], 5.25)],
)
def test_iqm_drops_the_lowest_and_highest_quarter(scores, expected):
    assert Sample.of(scores).iqm == pytest.approx(expected)


def test_figures_agree_with_rliable():
    """From rliable 1.2.0: aggregate_iqm, probability_of_improvement, and get_interval_estimates with 20,000 reps."""
    first, second = Sample.of(FIRST), Sample.of(SECOND)
    assert (first.iqm, second.iqm) == pytest.approx((3095, 2559.166667))
    assert probability_of_beating(FIRST, SECOND) == pytest.approx(0.775)
    assert first.interval == pytest.approx((2367.5, 3290.8), rel=0.02)
    assert second.interval == pytest.approx((2053.3, 2843.3), rel=0.02)


def test_the_interval_is_that_of_all_possible_resamples():
    scores = [1.0, 4.0, 6.0, 13.0, 30.0]
    every = sorted(sum(sorted(draw)[1:4]) / 3 for draw in itertools.product(scores, repeat=5))
    low, high = Sample.of(scores).interval
    assert every[int(0.02 * 5**5)] - 1e-9 <= low <= every[int(0.03 * 5**5)] + 1e-9
    assert every[int(0.97 * 5**5)] - 1e-9 <= high <= every[int(0.98 * 5**5)] + 1e-9


def test_a_curves_interval_is_scipys_bootstrap_at_each_point():
    returns = np.random.default_rng(0).normal([0, 10, -5], [1, 2, 0.5], size=(20, 3))
    expected = stats.bootstrap(
        [returns], lambda sample, axis: stats.trim_mean(sample, 0.25, axis), method="percentile", rng=0
    ).confidence_interval
    np.testing.assert_allclose(iqm_interval(returns), expected, atol=0.05)


def test_the_interval_depends_on_neither_order_nor_chance():
    assert Sample.of(FIRST).interval == Sample.of(FIRST[::-1]).interval
    assert Sample.of([0.1] * 7).interval == (0.1, 0.1)
    assert Sample.of([1, 2]).interval is None


def test_a_tie_counts_half():
    assert probability_of_beating(np.array([1, 2, 3]), np.array([2, 2])) == 0.5
    assert probability_of_beating(np.array([2, 5]), np.array([1, 2, 6])) == pytest.approx(3.5 / 6)


def test_one_pair_of_runs_has_wilsons_interval():
    wilson = stats.binomtest(1, 1).proportion_ci(method="wilson")
    assert probability_interval(1.0, 1, 1) == pytest.approx(wilson)
    assert probability_interval(0.0, 1, 1) == pytest.approx((0, 1 - wilson.low))


def test_the_probabilitys_interval_touches_one_half_at_the_rank_tests_limit():
    m, n = 7, 12
    limit = 0.5 + 1.959964 * math.sqrt((m + n + 1) / (12 * m * n))
    assert probability_interval(limit, m, n)[0] == pytest.approx(0.5)


@pytest.mark.parametrize("gap", [0, 1, 2])
def test_the_probabilitys_interval_covers_the_truth(gap):
    true, covered = stats.norm.cdf(gap / math.sqrt(2)), []
    for first, second in np.random.default_rng(0).normal(size=(1000, 2, 8)):
        low, high = probability_interval(probability_of_beating(first + gap, second), 8, 8)
        covered.append(low <= true <= high)
    assert 0.93 < np.mean(covered) < 0.995


def test_four_seeds_wholly_apart_give_a_verdict():
    result = judge([11, 12, 13, 14], [1, 2, 3, 4])
    assert (result.doubt, result.probability) == (None, 1)
    assert result.p_value == pytest.approx(2 / math.comb(8, 4))
    assert 0.5 < result.interval[0] < 0.7


@pytest.mark.parametrize("seeds", [1, 2, 3])
def test_fewer_than_four_seeds_are_too_few_however_large_the_gap(seeds):
    assert judge(1e6 + np.arange(seeds), range(30)).doubt == "too few seeds"


@pytest.mark.parametrize(
    ("first", "second"),
    [([2, 4, 6, 8, 10], [1, 3, 5, 7, 9]), ([500] * 9, [500] * 9), (np.arange(40) + 7, np.arange(40))],
    ids=["interleaved", "equal", "only the rank test passes"],
)
def test_overlapping_evidence_is_inconclusive(first, second):
    assert judge(first, second).doubt == "overlapping evidence"


@pytest.mark.parametrize(("m", "n"), [(5, 9), (12, 4), (70, 60)])
def test_the_p_value_is_that_of_the_scores_themselves(m, n):
    random = np.random.default_rng(0)
    first, second = random.normal(1, size=m), random.normal(size=n)
    expected = stats.mannwhitneyu(first, second, alternative="greater").pvalue
    assert judge(first, second).p_value == pytest.approx(min(1, 2 * expected))


def test_a_group_cannot_win_by_losing_its_bad_seeds():
    first, second = [11, 12, 13, 14, 15], [1, 2, 3, 4, 5]
    assert judge(first, second, failures=(2, 0)).doubt == "failed runs"
    assert judge(first, second, failures=(0, 2)).doubt is None


def test_more_groups_ask_for_more_evidence():
    samples = [Sample.of([50, 51, 52, 53]), *[Sample.of([0, 1, 2, 3])] * 3]
    result = compare(samples)[0, 1]
    assert result.p_value == pytest.approx(2 / 70 * 6 / 3)  # Benjamini and Hochberg: 6 pairs, of which 3 are apart
    assert result.doubt == "too few seeds"


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "seeds", "repeats"), [(2, 5, 1000), (6, 8, 1000)])
def test_equal_groups_seldom_get_a_verdict(groups, seeds, repeats):
    false_verdicts = 0
    for scores in np.random.default_rng(0).normal(size=(repeats, groups, seeds)):
        samples = sorted(map(Sample.of, scores), key=lambda sample: -sample.iqm)
        false_verdicts += any(result.doubt is None for result in compare(samples).values())
    assert false_verdicts / repeats <= 0.05
