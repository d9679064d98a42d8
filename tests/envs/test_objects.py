"""make_env with classes, factories and instances."""

import threading
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import rltrain
from rltrain.core.errors import InputError
from rltrain.envs.rendering import Offscreen
from rltrain.envs.sources import InUseError
from tests.envs.samples import play


class Meter(gym.Env):
    """Observes its step count and earns ``pay``, through a closure. It refuses to work once it is closed."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, pay=1.0):
        self.pay, self.count, self.steps, self.is_closed = pay, 0, 0, False
        self.observe = lambda: np.array([self.count], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 0
        return self.observe(), {}

    def step(self, action):
        assert not self.is_closed
        self.count, self.steps = self.count + 1, self.steps + 1
        return self.observe(), self.pay, self.count == 3, False, {}

    def close(self):
        self.is_closed = True


class Locked(Meter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


def rewards(batch, steps=1):
    with closing(batch):
        return play(batch, steps)["reward"][-1].tolist()


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        (lambda: Meter, {"num_envs": 2, "kwargs": {"pay": 3}}, [3, 3]),
        (lambda: lambda: Meter(2), {"num_envs": 2}, [2, 2]),
        (lambda: lambda pay: Meter(pay), {"kwargs": {"pay": 4}}, [4]),
        (lambda: partial(Meter, pay=5), {}, [5]),
        (lambda: gym.wrappers.TimeLimit(Meter(6), 9), {}, [6]),
        (lambda: [lambda pay=pay: Meter(pay) for pay in (1, 2, 3)], {}, [1, 2, 3]),
        (lambda: (Meter(7), Meter(8)), {"num_envs": 2}, [7, 8]),
        (lambda: SyncVectorEnv([Meter, partial(Meter, 2)]), {}, [1, 2]),
        (lambda: Meter, {"wrappers": [partial(gym.wrappers.ClipReward, max_reward=0.5)]}, [0.5]),
        (lambda: Meter, {"wrappers": [{"_target_": gym.wrappers.ClipReward, "max_reward": 0.25}]}, [0.25]),
        (lambda: Meter, {"wrappers": [gym.Wrapper, lambda env: gym.wrappers.TransformReward(env, np.negative)]}, [-1]),
    ],
)
def test_each_kind_of_object_is_one_task_for_training_and_evaluation(given, settings, expected):
    envs = rltrain.make_env(given(), **settings)
    assert (envs.id, set(envs.tasks)) == ("Meter", {"Meter"})
    assert rewards(envs.open()) == expected
    assert set(rewards(envs.open_for_evaluation())) == set(expected)


def test_named_tasks_take_objects():
    envs = rltrain.make_env(Meter, tasks={"poor": None, "rich": {"id": Meter(9)}})
    assert (envs.tasks, rewards(envs.open())) == (["poor", "rich"], [1, 9])


ONE = Meter()


def the_one():
    return ONE


@pytest.mark.parametrize(
    ("given", "settings", "message"),
    [
        (ONE, {"num_envs": 4}, "One Meter instance stands for several envs"),
        (the_one, {"num_envs": 4}, "One Meter instance"),
        (lambda: gym.Wrapper(ONE), {"num_envs": 4}, "One Meter instance"),
        ([ONE, gym.Wrapper(ONE)], {}, "One Meter instance"),
        ([the_one] * 4, {}, "One Meter instance"),
        (SyncVectorEnv([the_one] * 4), {}, "One Meter instance"),
        (ONE, {"tasks": {"a": None, "b": None}}, "One Meter instance"),
        (ONE, {"kwargs": {"pay": 2}}, "env.kwargs.pay is not an argument of the Meter instance"),
        (Meter, {"kwargs": {"pai": 2}}, "Did you mean 'pay'"),
        ([Meter] * 2, {"num_envs": 4}, "The list gives 2 envs"),
        ([Meter, lambda: gym.make("CartPole-v1")], {}, "envs Meter and CartPole-v1 of the list cannot share"),
        (lambda: None, {}, "made a NoneType"),
        ({"id": "CartPole-v1"}, {}, "an env's class, factory or instance"),
        (Meter, {"backend": "envpool"}, "not an object"),
        (Meter, {"wrappers": [gym.Wrapper(ONE)]}, "a class or a function"),
        (Meter, {"wrappers": [gym.wrappers.NormalizeObservation]}, "transforms=vecnorm"),
    ],
)
def test_what_cannot_work_is_refused_and_the_instance_stays_open(given, settings, message):
    with pytest.raises(InputError, match=message):
        rltrain.make_env(given, **settings)
    assert not ONE.is_closed


def test_a_named_function_that_returns_one_env_is_refused_for_several(monkeypatch):
    monkeypatch.setitem(globals(), "ONE", Meter())
    with pytest.raises(InputError, match="stands for several envs"):
        rltrain.make_env(f"{__name__}:the_one", num_envs=2).open()


@pytest.mark.parametrize("give", [lambda env: env, lambda env: [lambda: env], lambda env: lambda: gym.Wrapper(env)])
def test_training_steps_the_instance_and_evaluation_a_copy_of_how_it_was_given(give):
    env = Meter()
    for run in (1, 2):
        env.pay = run
        envs = rltrain.make_env(give(env))
        with closing(envs.open()) as batch:
            play(batch, 2)
            env.pay = 100
            with closing(envs.open_for_evaluation()) as other:
                frames = play(other, 3)
            assert (frames["next_obs"].flatten().tolist(), frames["reward"].max()) == ([1, 2, 3], run)
            assert (env.count, env.steps) == (2, 2 * run)
        assert not env.is_closed


def test_in_a_copy_a_slice_still_writes_to_its_array():
    env = Meter()
    env.state = np.zeros((3, 4))
    env.speeds = env.state[1:, ::2].T
    with closing(rltrain.make_env(env).open_for_evaluation()) as batch:
        batch.envs[0].speeds[1, 0] = 5
        assert (batch.envs[0].state[1].tolist(), env.state.any()) == ([0, 0, 5, 0], False)


def test_an_instance_that_cannot_be_copied_is_evaluated_on_only_while_it_is_free():
    env = Locked()
    envs = rltrain.make_env(env)
    with closing(envs.open()), pytest.raises(InUseError, match=r"cannot be copied \(.*lock.*lambda: MyEnv"):
        envs.open_for_evaluation()
    assert rewards(envs.open_for_evaluation()) == [1]
    assert (env.steps, env.is_closed) == (1, False)


def test_a_copy_of_a_mujoco_env_keeps_a_change_to_its_model():
    pytest.importorskip("mujoco")
    env = gym.make("InvertedPendulum-v5")
    env.unwrapped.model.opt.gravity[2] = -1
    envs = rltrain.make_env(env)
    with closing(envs.open()) as given, closing(envs.open_for_evaluation()) as copied:
        assert copied.envs[0].unwrapped.model is not env.unwrapped.model
        assert (play(given, 9, seeds=[0])["next_obs"] == play(copied, 9, seeds=[0])["next_obs"]).all()
    assert envs.id == "InvertedPendulum-v5"


def test_a_copy_that_its_constructor_makes_is_warned_of(caplog):
    pytest.importorskip("Box2D")
    assert len(rewards(rltrain.make_env(gym.make("LunarLander-v3")).open_for_evaluation())) == 1
    assert "by calling its constructor again" in caplog.text


@pytest.mark.parametrize("kind", [SyncVectorEnv, pytest.param(AsyncVectorEnv, marks=pytest.mark.slow)])
def test_a_vector_env_is_given_back_as_it_was(kind):
    with closing(kind([Meter, partial(Meter, 2)])) as vector:
        envs = rltrain.make_env(vector)
        with closing(envs.open()) as batch:
            play(batch, 4)
            assert rewards(envs.open_for_evaluation(), 4) == [1, 2]
        assert (vector.get_attr("steps"), vector.autoreset_mode) == ((4, 4), AutoresetMode.NEXT_STEP)
        vector.reset()
        assert [vector.step(np.zeros((2, 1)))[0][0, 0] for _ in range(5)] == [1, 2, 3, 0, 1]


def test_an_instances_checkpoint_suits_a_factory():
    make = partial(gym.make, "Pendulum-v1", max_episode_steps=5)
    first, second = (
        rltrain.make_env(make(), max_episode_steps=4).open(),
        rltrain.make_env(make, max_episode_steps=4).open(),
    )
    play(first, 3)
    second.reset([0])
    assert second.load_state_dict(first.state_dict(), [0]) == {}
    second.step()
    assert second.frames["episode_length"].tolist() == [4]


@pytest.mark.parametrize("give", [lambda: gym.make("CartPole-v1"), lambda: lambda: gym.make("CartPole-v1")])
def test_an_object_made_without_a_render_mode_can_be_filmed(give):
    pytest.importorskip("pygame")
    given = give()
    with closing(rltrain.make_env(given).open_for_filming(0, Offscreen)) as batch:
        batch.reset([0])
        assert batch.envs[0].render().shape == (400, 600, 3)
    assert getattr(given, "render_mode", None) is None
