import numpy as np
import pytest

from rltrain.reports.statistics import combine
from tests.reports.folders import evaluations, report_of, write_run


def line(points):
    return np.array(list(points), dtype=float), np.array(list(points.values()), dtype=float)


def test_a_curve_spans_only_what_every_run_covers_and_longer_runs_go_on_alone():
    curve = combine([line({0: 0, 40: 40}), line({10: 10, 20: 10, 30: 10}), line({5: 1, 25: 1})])
    assert curve.n == 3
    assert curve.x.tolist() == [10, 20, 25]
    assert curve.iqm == pytest.approx([7, 31 / 3, 12])
    assert curve.interval.tolist() == [[1, 1, 1], [10, 20, 25]]
    assert [(x.tolist(), y.tolist()) for x, y in curve.rest] == [([25, 40], [25, 40]), ([25, 30], [10, 10])]


def test_runs_with_nothing_in_common_are_drawn_one_by_one():
    curve = combine([line({1: 5}), line({2: 6}), line({3: 7})])
    assert (len(curve.x), len(curve.rest)) == (0, 3)


def test_two_runs_have_no_band_and_show_themselves():
    curve = combine([line({1: 0, 2: 2}), line({1: 2, 2: 4})])
    assert (curve.iqm.tolist(), curve.interval, len(curve.rest)) == ([1, 3], None, 2)


def test_a_dense_log_is_averaged_rather_than_sampled():
    frames = np.arange(15_000.0)
    curve = combine([(frames, frames + 1000 * (-1) ** frames)])
    assert len(curve.x) == 150
    assert curve.iqm == pytest.approx(curve.x)


def test_curves_follow_frames_and_the_clock_and_leave_out_unfinished_runs():
    write_run("out/fast", 4, lines=evaluations({100: 0, 200: 2, 300: 4}, fps=100))
    write_run("out/slow", 4, seed=1, lines=evaluations({100: 0, 200: 2, 300: 4}, fps=50))
    write_run("out/going", seed=2, status=None, lines=evaluations({100: 1000, 200: 1000}))
    curves = report_of("out").sections[0].groups[0].curves
    assert (curves["frames"].x.tolist(), curves["frames"].iqm.tolist()) == ([100, 200, 300], [0, 2, 4])
    assert (curves["seconds"].x.tolist(), curves["seconds"].iqm.tolist()) == ([2, 3], [1, 2.5])


def test_a_run_evaluated_only_at_its_end_shows_its_training_returns_and_says_so():
    lines = evaluations({100: 1, 200: 2}, tag="train/return") + evaluations({300: 9})
    (section,) = report_of(write_run("run", 9, lines=lines)).sections
    assert (section.groups[0].sample.iqm, section.groups[0].curves["frames"].iqm.tolist()) == (9, [1, 2])
    assert "training returns" in section.notes[0]


def test_a_run_with_no_log_counts_in_the_score_and_is_said_to_be_missing_from_the_curve():
    write_run("out/a")
    write_run("out/b", seed=1, lines=[])
    (section,) = report_of("out").sections
    assert (len(section.groups[0].scored), section.groups[0].curves["frames"].n) == (2, 1)
    assert "lacks 1 run" in section.notes[0]
