import gymnasium as gym
import numpy as np
import pytest

from rltrain import make_env
from rltrain.core.errors import InputError, RunError
from rltrain.transforms import FrameStack, StepLimit
from tests.envs.samples import HERE, OwnCounters, play
from tests.support import assert_same_run, tiny, train

MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("env", ["counters", "OwnCounters", pytest.param("async_counters", marks=pytest.mark.slow)])
def test_every_frame_is_a_real_transition_in_every_autoreset_mode(env, mode):
    frames = play(make_env(f"{HERE}:{env}", kwargs={"mode": mode}).open(), 7)
    obs = np.array([[0, 1, 2, 0, 1, 2, 0], [0, 1, 2, 3, 4, 0, 1]]).T
    np.testing.assert_array_equal(frames["obs"][..., 0], obs)
    np.testing.assert_array_equal(frames["next_obs"][..., 0], obs + 1)
    np.testing.assert_array_equal(frames["reward"], obs + 1)
    assert np.argwhere(frames["terminated"]).tolist() == [[2, 0], [5, 0]]
    assert np.argwhere(frames["truncated"]).tolist() == [[4, 1]]
    assert frames["episode_return"][frames["episode_length"] > 0].tolist() == [6, 15, 6]


@pytest.mark.parametrize("mode", MODES)
def test_each_row_has_its_own_frame_stack_and_mask(mode):
    envs = make_env(
        f"{HERE}:counters", kwargs={"mode": mode, "masked": True}, action_mask=True, transforms=[FrameStack(2)]
    )
    frames = play(envs.open(), 4)
    assert frames["next_obs"]["observation"][2, :, :, 0].tolist() == [[2, 3], [2, 3]]
    assert frames["next_obs"]["action_mask"][2].tolist() == [[0, 1], [0, 1]]
    assert frames["obs"]["observation"][3, :, :, 0].tolist() == [[0, 0], [2, 3]]
    assert frames["obs"]["action_mask"][3].tolist() == [[1, 0], [0, 1]]


def test_a_vector_env_gives_the_frames_of_the_single_envs_inside_it():
    vector, single = (play(make_env(env, num_envs=3).open(), 30) for env in (f"{HERE}:cartpoles", "CartPole-v1"))
    assert single["terminated"].any()
    np.testing.assert_equal(vector, single)


def pendulums(num_envs):
    return gym.make_vec("Pendulum-v1", num_envs, vectorization_mode="sync")


def test_an_action_that_is_not_finite_never_reaches_a_vector_env_behind_a_frame_stack():
    vector = pendulums(2)
    batch = make_env(vector, transforms=[FrameStack(2)]).open()
    batch.reset([0, 1])
    batch.frames["action"].fill_(np.nan)
    with pytest.raises(RunError, match=r"action for Env 0 .* at frame 2 is not finite"):
        batch.step()
    assert np.isfinite([env.unwrapped.state for env in vector.envs]).all()


@pytest.mark.slow
def test_a_vector_env_trains_the_very_weights_that_its_single_envs_do():
    settings = [*tiny("ppo", 512), "env.num_envs=2", "runtime=native"]
    assert_same_run(*(train(*settings, f"env.id={env}").folder for env in (f"{__name__}:pendulums", "Pendulum-v1")))


class InColumns(OwnCounters):
    def step(self, actions):
        obs, *outcomes, info = super().step(actions)
        return obs, *(values[:, None] for values in outcomes), info


@pytest.mark.parametrize("mode", MODES)
def test_rewards_and_flags_may_come_as_columns(mode):
    frames = play(make_env(f"{__name__}:InColumns", kwargs={"mode": mode}).open(), 5)
    assert np.argwhere(frames["terminated"]).tolist() == [[2, 0]]
    assert np.argwhere(frames["truncated"]).tolist() == [[4, 1]]
    assert frames["episode_return"][frames["episode_length"] > 0].tolist() == [6, 15]


@pytest.mark.slow
def test_a_vector_env_trains_and_is_evaluated():
    summary, _ = train(*tiny("ppo", 64), f"env.id={HERE}:counters", "recorder.episodes=2")
    assert summary["eval_return_mean"] == (6 + 15) / 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frame_skip": 2}, "cannot apply env.frame_skip"),
        ({"from_pixels": True}, "cannot apply env.from_pixels"),
        ({"wrappers": ["ClipReward"]}, "cannot apply ClipReward"),
        ({"transforms": [StepLimit(5)]}, "cannot apply step_limit"),
        ({"tasks": dict.fromkeys("ab")}, "cannot apply several tasks"),
        ({"max_episode_steps": 5}, "env.max_episode_steps cannot"),
        ({"num_envs": 3}, "Set env.num_envs=2"),
    ],
)
def test_what_needs_single_envs_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        make_env(f"{HERE}:counters", **settings)


def test_a_vector_env_is_not_split_over_workers():
    with pytest.raises(InputError, match="collector=sync"):
        make_env(f"{HERE}:counters").open(range(1))


@pytest.mark.parametrize(
    ("kwargs", "error", "message"),
    [
        ({}, InputError, "does not say when it resets"),
        ({"mode": "Disabled", "honours_mask": False}, RunError, "must honour that mask"),
        ({"mode": "SameStep", "gives_final": False}, RunError, "final_obs"),
    ],
)
def test_a_vector_env_whose_successors_cannot_be_known_is_stopped(kwargs, error, message):
    with pytest.raises(error, match=message):
        play(make_env(f"{HERE}:OwnCounters", kwargs=kwargs).open(), 4)


@pytest.mark.slow
@pytest.mark.parametrize("copies", [True, False])
def test_final_observations_that_a_reset_has_overwritten_are_pointed_out(copies, caplog):
    play(make_env(f"{HERE}:async_counters", kwargs={"mode": "SameStep", "copies": copies}).open(), 3)
    assert ("overwritten" in caplog.text) != copies
