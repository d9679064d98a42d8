import numpy as np
import pytest
from gymnasium import spaces

from rltrain.core.errors import RunError
from rltrain.core.frames import TERMINATED_WITHOUT_RESET, frame_schema, zero_frames
from rltrain.envs import Spaces
from rltrain.envs import batch as batch_module
from rltrain.envs.batch import EnvLoop
from tests.toy_envs import Toy, Wander


def loop_over(env):
    read = Spaces(env.observation_space, env.action_space)
    loop = EnvLoop([env], ["The env"], read, zero_frames(frame_schema(read.specs), 1), frames_per_step=1)
    loop.reset([0])
    return loop


class Scripted(Toy):
    def __init__(self, space, obs, reward=0.0, info=None):
        super().__init__()
        self.observation_space, self.result = space, (obs, reward, False, False, info or {})

    def observe(self):
        return self.observation_space.sample()

    def step(self, action):
        return self.result


def one_step(*script):
    loop = loop_over(Scripted(*script))
    loop.step()
    return loop.frames[0]


VECTOR = spaces.Box(-9, 9, (3,))


@pytest.mark.parametrize(
    "obs",
    [np.array([3, 2, 1], np.float32)[::-1], np.frombuffer(np.float32([1, 2, 3]).tobytes(), np.float32), [1, 2, 3.0]],
    ids=["reversed", "read-only", "list"],
)
def test_observations_of_any_form_are_read(obs):
    assert one_step(VECTOR, obs)["next_obs"].tolist() == [1, 2, 3]


def test_a_python_number_is_an_observation_of_one_element():
    assert one_step(spaces.Box(0, 9, (1,)), 4)["next_obs"].tolist() == [4]


@pytest.mark.parametrize("reward", [np.array([2.5]), np.float32(2.5), [[2.5]]])
def test_a_reward_of_one_element_is_that_number(reward):
    assert one_step(VECTOR, np.zeros(3), reward)["reward"] == 2.5


@pytest.mark.parametrize(
    ("space", "obs", "reward", "message"),
    [
        (VECTOR, np.zeros(3), np.array([1.0, 2.0]), "where one number is needed"),
        (VECTOR, np.zeros(3), None, "the reward is None"),
        (VECTOR, np.zeros(3), float("nan"), "the reward is nan"),
        (VECTOR, np.zeros(1), 0, r"shape \(1,\) where its space has \(3,\)"),
        (VECTOR, None, 0, "NoneType"),
        (VECTOR, [0, np.inf, 0], 0, "holds inf"),
        (spaces.Discrete(3), 3, 0, "holds 3, which is outside its space"),
        (spaces.Dict(a=VECTOR), {"b": np.zeros(3)}, 0, r"observation\.a is in the space but not"),
        (spaces.Box(0, 255, (8, 8), np.uint8), np.full((8, 8), 0.5), 0, "fractions"),
    ],
)
def test_bad_output_is_named_at_the_first_step(space, obs, reward, message):
    with pytest.raises(RunError, match=f"The env at frame 1: .*{message}"):
        one_step(space, obs, reward)


def test_large_finite_observations_are_no_error():
    assert one_step(VECTOR, np.full(3, 1e30))["next_obs"].isfinite().all()


def test_an_action_that_is_not_finite_never_reaches_the_env():
    loop = loop_over(Toy())
    loop.frames["action"].fill_(np.nan)
    with pytest.raises(RunError, match="policy's action"):
        loop.step()


def test_a_lost_life_terminates_for_learning_while_the_episode_goes_on():
    frame = one_step(VECTOR, np.ones(3), 1, {TERMINATED_WITHOUT_RESET: True})
    assert (frame["terminated"], frame["episode_length"], frame["obs"].tolist()) == (True, 0, [1, 1, 1])


def test_a_mask_with_no_legal_action_is_an_error():
    class Stuck(Scripted):
        action_space = spaces.Discrete(2)

        def observe(self):
            return {"action_mask": [1, 0]}

    loop = loop_over(Stuck(spaces.Dict(action_mask=spaces.MultiBinary(2)), {"action_mask": [0, 0]}))
    with pytest.raises(RunError, match="no legal action"):
        loop.step()


def test_the_action_log_is_capped_and_a_longer_episode_starts_afresh(monkeypatch):
    monkeypatch.setattr(batch_module, "LONGEST_LOG", 10)
    loop = loop_over(Wander(length=-1))
    for _ in range(30):
        loop.step()
    (state,) = loop.state_dict()
    assert len(state["log"]["actions"]) == 10
    assert "longer than the 10 steps" in loop_over(Wander(length=-1)).load_state_dict([state], [1])[0]


def test_an_env_that_does_not_pass_the_seed_on_is_seeded_all_the_same():
    class Forgetful(Wander):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    assert loop_over(Forgetful()).frames["obs"].item() == np.float32(np.random.default_rng(0).normal())
