import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rltrain.core.errors import RunError
from rltrain.replay.prioritized import SumTree
from tests.replay.parts import blank_envs, filled, rollout_of

SIZES = [1, 7, 500, 4097, 70_001]  # trees of one, two and three levels


def prioritized(rows, size, **settings):
    return filled(range(rows), kind="prioritized", size=size, **settings)


def shares(buffer):
    return (buffer.sample(10_000)["index"].bincount() / 10_000).tolist()


@settings(max_examples=25)
@given(st.sampled_from(SIZES), st.integers(0, 999))
def test_the_tree_finds_what_a_running_sum_over_all_leaves_finds(size, seed):
    tree, masses, random = SumTree(size), np.zeros(size), np.random.default_rng(seed)
    for _ in range(4):
        for _ in range(random.choice([1, 2, 70])):
            leaves, new = random.integers(size, size=40), 10 ** random.uniform(-3, 3, 40)
            tree.set(leaves, new)
            for leaf, mass in zip(leaves, new, strict=True):
                masses[leaf] = mass
        fractions = random.random(64)
        assert tree.find(fractions).tolist() == masses.cumsum().searchsorted(fractions * masses.sum()).tolist()


@pytest.mark.parametrize("size", SIZES[2:])
@pytest.mark.parametrize("held", [100, 499])
def test_a_draw_at_the_very_top_of_the_mass_is_a_filled_row(size, held):
    random = np.random.default_rng(0)
    for _ in range(50):
        tree = SumTree(size)
        tree.set(np.arange(held), 10 ** random.uniform(-12, 6, held))
        found = tree.find(np.array([0, 1 - 2**-53, 1]))
        assert found[0] == 0
        assert found.max() < held


def test_rows_with_no_error_are_equally_likely_and_a_nan_changes_nothing():
    buffer = prioritized(4, size=8)
    buffer.update_priorities(torch.arange(4), torch.zeros(4))
    assert shares(buffer) == [0.25] * 4
    before = buffer.priorities
    for bad in ("nan", "inf"):
        with pytest.raises(RunError, match=f"frame 2 became {bad}"):
            buffer.update_priorities(torch.arange(4), torch.tensor([5, 6, float(bad), 7]))
    assert buffer.priorities.tolist() == before.tolist()
    assert shares(buffer) == [0.25] * 4


def test_probabilities_and_weights_follow_the_errors():
    buffer = prioritized(3, size=3, alpha=0.5, beta=0.5, eps=1e-12)
    buffer.update_priorities([0, 1, 2], [1, -16, 25])  # priorities 1, 4 and 5
    assert shares(buffer) == pytest.approx([0.1, 0.4, 0.5], abs=1e-3)
    for progress, weights in [(0, [1, 0.5, 0.4472]), (0.5, [1, 0.3536, 0.2991]), (1, [1, 0.25, 0.2])]:
        buffer.anneal(progress)
        sample = buffer.sample(100)
        assert sample["weight"].tolist() == pytest.approx([weights[row] for row in sample["index"]], abs=1e-4)


def test_a_row_drawn_twice_keeps_one_priority_and_the_total_stays_right():
    buffer = prioritized(2, size=5000, alpha=1, eps=1e-12)
    buffer.update_priorities([0, 0, 0], [7, 9, 3])
    assert buffer.priorities == pytest.approx([3, 1])
    assert shares(buffer) == pytest.approx([0.75, 0.25], abs=1e-3)


def test_a_new_frame_gets_the_highest_priority_so_far():
    buffer = prioritized(3, size=3, alpha=1, eps=1e-12)
    buffer.update_priorities([0, 1, 2], [2, 6, 3])
    buffer.update_priorities([1], [0.5])
    buffer.add(rollout_of(blank_envs(), [0]))
    assert buffer.priorities == pytest.approx([6, 0.5, 3])


def test_the_error_of_an_overwritten_frame_does_not_land_on_its_successor():
    buffer = prioritized(4, size=4, alpha=1, eps=1e-12, prefetch=1)
    buffer.sample(4)
    buffer.add(rollout_of(blank_envs(), [100, 100]))
    late = buffer.sample(4)
    buffer.update_priorities(late["index"], [50, 50, 0.5, 0.25])
    buffer.close()
    assert late["reward"].tolist() == [0, 1, 2, 3]
    assert buffer.priorities == pytest.approx([1, 1, 0.5, 0.25])
