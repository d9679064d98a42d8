import gymnasium as gym
import numpy as np
import pytest
import torch

from rltrain.envs.observations import ObservationReader
from rltrain.transforms import FixedNorm, VecNorm
from tests.transforms.test_vecnorm import Field, set_up, show

SIGNS = torch.tensor([[1.0], [-1.0]])


def fitted(kind, obs):
    transforms = set_up(transform := kind(), obs=Field("numbers", obs.shape[1:]))
    if kind is FixedNorm:
        transform.calibrate(obs)
    else:
        transform.update(obs[:, None], torch.zeros(len(obs), 1), torch.zeros(len(obs), 1, dtype=torch.bool))
    return transforms


@pytest.mark.parametrize("kind", [VecNorm, FixedNorm])
class TestBothNormalisers:
    @pytest.mark.parametrize(("offset", "size"), [(0, 1e-6), (0, 1e-7), (0, 1e-20), (1e-4, 1e-7)])
    def test_small_values_reach_size_1(self, kind, offset, size):
        obs = offset + size * SIGNS
        np.testing.assert_allclose(fitted(kind, obs).observation(obs), SIGNS, rtol=1e-3)

    def test_also_beside_large_ones(self, kind):
        obs = SIGNS * torch.tensor([1e-7, 100])
        np.testing.assert_allclose(fitted(kind, obs).observation(obs), SIGNS.expand(2, 2), rtol=1e-3)

    def test_constants_and_rounding_stay_near_0(self, kind):
        obs = torch.tensor([[0, 0.1, 1e-7, 1, 1e-17], [0, 0.1, 1e-7, 1 + 2**-23, -1e-17]] * 50)
        assert fitted(kind, obs).observation(obs).abs().max() < 2e-3

    @pytest.mark.parametrize("size", [2e-4, 1, 1e6])
    def test_ordinary_sizes_keep_their_bits(self, kind, size):
        obs = size * SIGNS
        assert torch.equal(fitted(kind, obs).observation(obs), obs / np.sqrt(obs[0].item() ** 2 + 1e-8))


def test_what_random_play_barely_moved_does_not_explode_later():
    assert fitted(FixedNorm, 1e-9 * SIGNS).observation(3 * SIGNS).flatten().tolist() == pytest.approx([13, -13])


def test_small_rewards_reach_size_1():
    show(transforms := set_up(VecNorm(gamma=0)), reward=[1e-7, -1e-7])
    assert transforms.reward(torch.tensor(1e-7)) == pytest.approx(1, rel=1e-3)


def test_statistics_of_the_first_release_go_on_as_they_began():
    state = set_up(VecNorm()).state_dict()
    for value in state.values():
        if isinstance(value, dict):
            value.pop("scales_small", None)
    (resumed := set_up(VecNorm())).load_state_dict(state)
    (again := set_up(VecNorm())).load_state_dict(resumed.state_dict())
    show(again, obs=[1e-7, -1e-7])
    assert again.observation(torch.tensor([1e-7])) == pytest.approx(1e-3, rel=1e-3)


@pytest.mark.parametrize(
    ("value", "warns"),
    [
        (lambda step, noise: 1.7e9 + 30 * noise, True),
        (lambda step, noise: 1_700_000_000 + step, True),
        (lambda step, noise: 1.7e9 + 30 * (step // 200 % 2), True),
        (lambda step, noise: 1.7e9 + 1e6 * noise, False),
        (lambda step, noise: 1.7e9, False),
        (lambda step, noise: 0.1 + 1e-16 * noise, False),
        (lambda step, noise: 1e-7 * noise, False),
    ],
)
def test_changes_that_float32_loses_get_one_warning(value, warns, caplog):
    writer = ObservationReader(gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)).writer(np.zeros((1, 2), np.float32))
    for step, noise in enumerate(np.random.default_rng(0).uniform(-1, 1, 2000)):
        writer.write(0, np.array([0, value(step, noise)]))
    assert caplog.text.count("float32 cannot resolve element 1 of observation") == warns
