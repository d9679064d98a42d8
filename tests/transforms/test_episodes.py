from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rltrain import make_env
from rltrain.config.compose import compose_run
from rltrain.core.errors import InputError, RunError
from rltrain.runs.build import build_envs
from rltrain.transforms import FrameSkip, LifeLoss, NoopStart, StepLimit
from tests.envs.samples import HERE, Counter, Still, play

COUNTER = f"{HERE}:Counter"


@pytest.mark.parametrize("settings", [{"frame_skip": 3}, {"transforms": [FrameSkip(3)]}])
def test_frame_skip_sums_rewards_and_stops_at_the_episodes_end(settings):
    frames = play(make_env(COUNTER, kwargs={"length": 5}, **settings).open(), 3)
    assert frames["next_obs"].ravel().tolist() == [3, 5, 3]
    assert frames["reward"].ravel().tolist() == [1 + 2 + 3, 4 + 5, 1 + 2 + 3]
    assert frames["terminated"].ravel().tolist() == [False, True, False]


class Flicker(Counter):
    """Step n lights pixel n alone."""

    def step(self, action):
        self.count[:] = np.roll(self.count, 1) if self.count.any() else np.eye(4)[0]
        return self.count, 0.0, False, False, {}


def test_max_pool_shows_the_last_two_frames():
    env = FrameSkip(4, max_pool=True).wrap(Flicker(width=4), training=True)
    env.reset()
    assert env.step(0)[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("order", "last"), [([FrameSkip(2), StepLimit(3)], [2, 4, 6]), ([StepLimit(3), FrameSkip(2)], [2, 3])]
)
def test_step_limit_counts_the_steps_at_its_place_in_the_order(order, last):
    frames = play(make_env(COUNTER, transforms=order).open(), len(last))
    assert frames["next_obs"].ravel().tolist() == last
    assert np.flatnonzero(frames["truncated"]).tolist() == [len(last) - 1]
    assert not frames["terminated"].any()


def test_noop_starts_cover_their_range_follow_the_seed_and_never_start_an_ended_episode():
    def starts(seed, length):
        env = NoopStart(4).wrap(Counter(length), training=True)
        return [int(env.reset(seed=None if episode else seed)[0][0]) for episode in range(60)]

    assert set(starts(0, length=100)) == {1, 2, 3, 4}
    assert starts(0, length=100) == starts(0, length=100) != starts(1, length=100)
    assert set(starts(0, length=3)) == {1, 2}
    with pytest.raises(RunError, match="ended during noop_start"):
        starts(0, length=1)


def test_noop_start_needs_an_action_zero():
    env = Still(spaces.Discrete(2), 0)
    env.action_space = spaces.Box(10, 12, (1,))
    with pytest.raises(InputError, match="noop_start plays the action zero"):
        NoopStart().wrap(env, training=True)


def test_life_loss_needs_lives():
    with pytest.raises(InputError, match=r"info\['lives'\]"):
        play(make_env(COUNTER, transforms=[LifeLoss()]).open(), 1)


def atari(*overrides):
    return build_envs(compose_run(["transforms=atari", *overrides])[0])


@pytest.mark.parametrize("env_id", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_atari_takes_four_emulator_frames_a_step_and_shows_four_small_grey_ones(env_id):
    with closing(atari(f"env.id={env_id}").open()) as batch:
        batch.reset([0])
        emulator = batch.envs[0].unwrapped.ale
        idle = emulator.getEpisodeFrameNumber()
        batch.step()
        assert 1 <= idle <= 30
        assert emulator.getEpisodeFrameNumber() == idle + 4
        assert (batch.frames["obs"].shape, batch.frames["obs"].dtype) == ((1, 4, 84, 84), torch.uint8)


@pytest.mark.slow
def test_atari_learns_from_lives_and_clipped_rewards_but_reports_the_whole_games_score():
    envs = atari("env.id=SpaceInvadersNoFrameskip-v4", "transforms.noop_start.max_steps=0")
    with gym.make("SpaceInvadersNoFrameskip-v4") as game:
        game.reset(seed=0)
        score, steps, over = 0.0, 0, False
        while not over:
            _, reward, over, _, _ = game.step(1)  # fire
            score, steps = score + reward, steps + 1
    length = -(-steps // 4)
    for batch, ends in [(envs.open(), 3), (envs.open_for_evaluation(), 1)]:
        frames = play(batch, length, action=1)
        assert frames["terminated"].sum() == ends
        assert np.flatnonzero(frames["episode_length"]).tolist() == [length - 1]
        assert frames["episode_return"][-1, 0] == score
    assert frames["reward"].max() > 1
    assert envs.transforms.reward(torch.tensor(frames["reward"])).max() == 1


@pytest.mark.parametrize("second", ["env.frame_skip=4", "+env.kwargs.frameskip=2"])
def test_two_frame_skips_are_refused(second):
    with pytest.raises(InputError, match="frame_skip would"):
        atari("env.id=ALE/Pong-v5", second)
