import pickle

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import SyncVectorEnv

from rltrain import make_env
from rltrain.core.errors import InputError
from rltrain.transforms import FixedNorm, FrameStack
from tests.envs.samples import HERE, Counter, play
from tests.support import series, tiny, train

COUNTER = f"{HERE}:Counter"


class Starts(Counter):
    """Notes the first random number of each episode."""

    seen = []  # noqa: RUF012

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        if seed is not None:
            Starts.seen.append(self.np_random.random())
        return result


@pytest.mark.slow
def test_two_seeds_give_eight_training_streams_and_others_for_evaluation_and_a_seed_repeats():
    def starts(seed):
        Starts.seen.clear()
        train(*tiny("ppo", 64), f"env.id={__name__}:Starts", "env.num_envs=4", "recorder.episodes=2", f"seed={seed}")
        return list(Starts.seen)

    first, second = starts(0), starts(1)
    assert len(set(first + second)) == len(first + second) == 2 * (4 + 2)
    assert starts(0) == first


def test_a_pickled_factory_opens_the_same_slice_of_the_batch():
    tasks = {"low": None, "high": {"kwargs": {"g": 20.0}}}
    envs = make_env("Pendulum-v1", tasks=tasks, num_envs=4, transforms=[FrameStack(2), FixedNorm(8)])
    seeds = envs.seeds(0)
    whole = play(envs.open(), 3, seeds=seeds)
    part = play(pickle.loads(pickle.dumps(envs)).open(range(1, 3)), 3, seeds=seeds[1:3])
    np.testing.assert_array_equal(part["next_obs"], whole["next_obs"][:, 1:3])


def test_tasks_take_turns_in_the_batch_and_each_has_one_evaluation_env():
    tasks = {"poor": None, "so rich": {"kwargs": {"pay": 100}}}
    envs = make_env(COUNTER, kwargs={"pay": 2, "length": 1}, tasks=tasks, num_envs=3)
    assert (envs.tasks, envs.evaluation_tasks) == (["poor", "so_rich", "poor"], ["poor", "so_rich"])
    assert play(envs.open(), 2)["reward"].tolist() == [[2, 100, 2]] * 2
    assert play(envs.open_for_evaluation(), 1)["reward"].tolist() == [[2, 100]]


def test_a_list_of_ids_makes_one_env_of_each():
    assert make_env([COUNTER, f"{HERE}:MaskInInfo"]).tasks == ["Counter", "MaskInInfo"]


def three_counters():
    return SyncVectorEnv([Counter] * 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", [[f"env.id={COUNTER}", "env.tasks={a:null,b:null,c:null}"], [f"env.id={__name__}:three_counters"]]
)
def test_ppos_default_rollout_grows_to_whole_steps_of_a_batch_that_sets_its_own_size(env):
    summary, _ = train("loss=ppo", *env, "trainer.total_frames=1", "trainer.epochs=1")
    assert summary["frames"] == 2049


@pytest.mark.slow
def test_returns_are_logged_by_task_and_evaluation_weighs_tasks_equally():
    tasks = "env.tasks={short:{kwargs:{length:1}},long:{kwargs:{length:4}}}"
    summary, folder = train(*tiny("ppo", 64), f"env.id={COUNTER}", tasks, "recorder.episodes=3")
    for tag in ("train/return", "eval/return_mean"):
        assert (series(folder, f"{tag}/short"), series(folder, f"{tag}/long")) == ([1], [10])
    assert summary["eval_return_mean"] == 5.5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"id": ["CartPole-v1", "Acrobot-v1"]}, "CartPole-v1 and Acrobot-v1 .* action spaces"),
        ({"id": COUNTER, "tasks": {"a": None, "b": {"kwargs": {"width": 2}}}}, "a and b .* observation is 1 numbers"),
        ({"id": COUNTER, "tasks": {"a": {"kwarg": {}}}}, "Did you mean 'env.tasks.a.kwargs'"),
        ({"id": COUNTER, "tasks": dict.fromkeys("abc"), "num_envs": 2}, "too few for 3 tasks"),
        ({"id": [COUNTER, COUNTER]}, "Two tasks are called 'Counter'"),
        ({"id": COUNTER, "action_mask": True, "from_pixels": True}, "render.. returns a uint8 image"),
        ({"id": "Pendulum-v1", "action_mask": True}, "needs discrete actions"),
    ],
)
def test_settings_that_cannot_work_are_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        make_env(**settings)


@pytest.mark.parametrize("env", ["MaskInInfo", "MaskByMethod"])
def test_a_mask_moves_into_the_observation_and_is_not_stacked(env):
    envs = make_env(f"{HERE}:{env}", action_mask=True, transforms=[FrameStack(2), FixedNorm(20)])
    frames = play(envs.open(), 1)
    assert envs.specs.action.mask == ("action_mask",)
    assert frames["obs"]["action_mask"].tolist() == [[[1, 0]]]
    assert frames["next_obs"]["action_mask"].tolist() == [[[0, 1]]]
    assert frames["next_obs"]["observation"].tolist() == [[[[0], [1]]]]


class MaskInParts(Counter):
    def __init__(self, actions, mask):
        super().__init__()
        self.action_space, self.mask = actions, mask

    def info(self):
        return {"action_mask": self.mask}


@pytest.mark.parametrize(
    ("actions", "mask"),
    [
        (MultiDiscrete([2, 3]), [0, 1, 1, 0, 0]),
        (MultiDiscrete([2, 3]), (np.int8([0, 1]), np.int8([1, 0, 0]))),
        (MultiDiscrete([[2], [3]]), (([0, 1],), ([1, 0, 0],))),
        (Dict(a=Discrete(2), b=Discrete(3)), {"b": [1, 0, 0], "a": [0, 1]}),
        (Tuple([Box(0, 1), Dict(a=Discrete(2), b=Discrete(3))]), (None, {"b": [1, 0, 0], "a": [0, 1]})),
    ],
)
def test_a_mask_in_parts_is_joined_in_the_order_of_the_action_space(actions, mask):
    envs = make_env(f"{__name__}:MaskInParts", kwargs={"actions": actions, "mask": mask}, action_mask=True)
    assert play(envs.open(), 1)["obs"]["action_mask"].tolist() == [[[0, 1, 1, 0, 0]]]


def test_a_mask_in_parts_in_the_observation_is_refused_rather_than_ignored():
    space = Dict(action_mask=Tuple([MultiBinary(2)]))
    with pytest.raises(InputError, match=r"^observation\.action_mask must be one Box or MultiBinary"):
        make_env(f"{HERE}:Still", kwargs={"space": space, "obs": None})


def test_an_env_that_gives_no_mask_is_refused():
    with pytest.raises(InputError, match="gives no info"):
        play(make_env(COUNTER, action_mask=True).open(), 1)
