"""Each twin against Gymnasium's own env."""

import inspect
from math import pi

import gymnasium as gym
import numpy as np
import pytest
import torch

from rltrain.envs.twins import TWINS

# The entries of each twin's state in Gymnasium's order, with ranges that reach every wall, limit and ending.
CAR = {"position": (-1.2, 0.6), "velocity": (-0.07, 0.07)}
RANGES = {
    "Pendulum-v1": {"angle": (-pi, pi), "spin": (-8, 8)},
    "CartPole-v1": {"position": (-2.4, 2.4), "velocity": (-4, 4), "angle": (-0.2, 0.2), "spin": (-3, 3)},
    "Acrobot-v1": {"angle1": (-pi, pi), "angle2": (-pi, pi), "spin1": (-4 * pi, 4 * pi), "spin2": (-9 * pi, 9 * pi)},
    "MountainCar-v0": CAR,
    "MountainCarContinuous-v0": CAR,
}
ARGUMENTS = [
    *[(name, {}) for name in RANGES],
    ("Pendulum-v1", {"g": 3.7}),
    ("CartPole-v1", {"sutton_barto_reward": True}),
    ("MountainCar-v0", {"goal_velocity": 0.03}),
    ("MountainCarContinuous-v0", {"goal_velocity": 0.03}),
]


def random_actions(space, count, rng):
    """Continuous ones overshoot their bounds."""
    if isinstance(space, gym.spaces.Discrete):
        return rng.integers(space.n, size=count)
    return rng.uniform(1.5 * space.low, 1.5 * space.high, (count, 1)).astype(np.float32)


def as_state(name, rows):
    return dict(zip(RANGES[name], torch.as_tensor(rows).T, strict=True))


def as_rows(name, state):
    return torch.stack([state[key] for key in RANGES[name]], dim=1).numpy()


def step_both(name, rows, actions, tolerance, **kwargs):
    """Step both envs from these states and compare. Gives the twin's next states, and which have terminated."""
    twin, original = TWINS[name](**kwargs), gym.make(name, **kwargs).unwrapped
    expected = []
    for row, action in zip(rows, actions, strict=True):
        original.state, original.steps_beyond_terminated = row.astype(np.float64), None
        expected.append(original.step(action)[:3])
    before = rows.copy()
    state, reward, terminated = twin.step(as_state(name, rows), torch.as_tensor(actions))

    np.testing.assert_array_equal(rows, before)
    for ours, theirs in zip((twin.observe(state), reward, terminated), zip(*expected, strict=True), strict=True):
        assert ours.shape == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)
    assert terminated.dtype == torch.bool
    return as_rows(name, state), terminated.numpy()


@pytest.mark.parametrize("name", TWINS)
def test_a_twin_has_the_spaces_time_limit_and_arguments_of_its_original(name):
    twin, original = TWINS[name](), gym.make(name)
    assert (twin.observation_space, twin.action_space) == (original.observation_space, original.action_space)
    assert twin.max_episode_steps == original.spec.max_episode_steps

    def defaults(env):
        parameters = inspect.signature(type(env)).parameters
        return {key: parameter.default for key, parameter in parameters.items() if key != "render_mode"}

    assert defaults(twin) == defaults(original.unwrapped)


@pytest.mark.parametrize(("name", "kwargs"), ARGUMENTS, ids=str)
def test_a_step_from_anywhere_is_that_of_the_original(name, kwargs):
    """In float64, so that only the equations can differ. Acrobot at full speed magnifies float32's rounding."""
    rng, (low, high) = np.random.default_rng(0), np.array(list(RANGES[name].values())).T
    rows = rng.uniform(low, high, (1000, len(low)))
    after, terminated = step_both(name, rows, random_actions(TWINS[name].action_space, 1000, rng), 1e-6, **kwargs)
    assert not terminated.all()
    assert terminated.any() == (name != "Pendulum-v1")
    if name != "CartPole-v1":  # which has no limit on its speeds
        assert (after[:, -1].min(), after[:, -1].max()) == (low[-1], high[-1])


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_an_episode_in_float32_follows_the_original_step_for_step(name):
    torch.manual_seed(0)
    twin, rng = TWINS[name](), np.random.default_rng(0)
    rows = as_rows(name, twin.reset(4))
    for _ in range(60):
        rows, terminated = step_both(name, rows, random_actions(twin.action_space, 4, rng), 1e-5)
        rows[terminated] = as_rows(name, twin.reset(4))[terminated]
    assert rows.dtype == np.float32


@pytest.mark.parametrize(
    ("name", "row", "action", "entry", "value", "ends"),
    [
        ("Pendulum-v1", [3.1, 8], [2], 0, 3.5 - 2 * pi, False),
        ("Pendulum-v1", [-3.1, -8], [-2], 0, 2 * pi - 3.5, False),
        ("Pendulum-v1", [0, 0], [50], 1, 0.3, False),
        ("CartPole-v1", [2.39, 1, 0, 0], 0, 0, 2.41, True),
        ("CartPole-v1", [-2.39, -1, 0, 0], 1, 0, -2.41, True),
        ("CartPole-v1", [0, 0, 0.2, 0.47], 1, 2, 0.2094, False),
        ("CartPole-v1", [0, 0, -0.2, -0.475], 1, 2, -0.2095, True),
        ("Acrobot-v1", [0, 0, 0, 0], 1, 0, 0, False),
        ("MountainCar-v0", [-1.19, -0.05], 0, 1, 0, False),
        ("MountainCar-v0", [-1.2, 0], 2, 1, 0.003242, False),
        ("MountainCar-v0", [0.59, 0.05], 2, 0, 0.6, True),
        ("MountainCar-v0", [0.55, -0.01], 1, 1, -0.009802, False),
        ("MountainCarContinuous-v0", [-1.19, -0.05], [-1], 1, 0, False),
        ("MountainCarContinuous-v0", [0.44, 0.07], [9], 1, 0.07, True),
    ],
    ids=str,
)
def test_walls_wrap_around_and_endings_in_float32(name, row, action, entry, value, ends):
    actions = np.array([action], TWINS[name].action_space.dtype)
    after, terminated = step_both(name, np.array([row], np.float32), actions, 1e-5)
    assert (after[0, entry], terminated[0]) == (pytest.approx(value, abs=1e-5), ends)


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_episodes_start_as_those_of_the_original(name):
    torch.manual_seed(0)
    original, theirs = gym.make(name).unwrapped, []
    original.reset(seed=0)
    for _ in range(4000):
        original.reset()
        theirs.append(original.state)
    ours, width = as_rows(name, TWINS[name]().reset(4000)), np.ptp(theirs, axis=0)

    quantiles = np.linspace(0, 1, 11)
    gaps = np.abs(np.quantile(ours, quantiles, axis=0) - np.quantile(theirs, quantiles, axis=0))
    assert (gaps <= 0.04 * width).all()
    assert (gaps[[0, -1]] <= 0.003 * width).all()
    drawn = ours[:, width > 0].T
    np.testing.assert_allclose(np.corrcoef(drawn), np.eye(len(drawn)), atol=0.06)
