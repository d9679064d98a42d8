"""Run by test_jax.py, or by naming this file to pytest."""

import os
import sys
from collections import Counter
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rltrain
from rltrain.core.errors import InputError
from rltrain.envs.adapters.jax_startup import modest_jax
from tests.support import collected_by, final_weights, series, tiny, train

with modest_jax():
    import gymnax
    import jumanji
    from gymnax.wrappers.purerl import LogWrapper
    from jumanji.wrappers import AutoResetWrapper, Wrapper

    from rltrain.envs.adapters.gymnax import GymnaxSimulator
    from rltrain.envs.adapters.jumanji import JumanjiSimulator
    from rltrain.envs.adapters.physics import BraxSimulator, PlaygroundSimulator
    from tests.adapters.jax_envs import Corridor, Echo, Slider


def play(simulator, actions, steps):
    """The last of that many steps, in which each env repeats its action."""
    simulator.reset(range(len(actions)))
    return [simulator.step(torch.tensor(actions)) for _ in range(steps)][-1]


def endings(step):
    return step.terminated.tolist(), step.truncated.tolist()


def test_gymnax_tells_its_time_limit_from_a_termination_in_the_same_step():
    simulator = GymnaxSimulator(Corridor(), 2)
    step = play(simulator, [1, 0], 3)
    assert endings(step) == ([True, False], [False, True])
    assert (step.next_obs["cell"].tolist(), step.next_obs["time"].tolist()) == ([3, 0], [[3], [3]])
    assert (step.obs["cell"].tolist(), step.obs["time"].tolist()) == ([0, 0], [[0], [0]])
    assert {name: value.tolist() for name, value in step.info.items()} == {"moved": [1, 0]}
    assert simulator.observation_space["cell"] == spaces.Discrete(4)


def test_max_episode_steps_can_lengthen_a_gymnax_episode():
    assert endings(play(GymnaxSimulator(Corridor(), 1, max_episode_steps=5), [0], 5)) == ([False], [True])


def test_a_horizon_that_is_part_of_the_task_terminates():
    simulator = GymnaxSimulator(gymnax.make("BernoulliBandit-misc"), 1, max_episode_steps=4)
    assert endings(play(simulator, [0], 4)) == ([True], [False])


def test_gymnax_cartpole_follows_gymnasiums_to_its_final_observation():
    simulator = GymnaxSimulator(GymnaxSimulator.make("CartPole-v1", {"force_mag": 5}), 1)
    reference, ended = gym.make("CartPole-v1").unwrapped, False
    reference.reset()
    reference.force_mag, reference.state = 5, simulator.reset([7])[0].numpy()
    while not ended:
        step, (expected, _, ended, _, _) = simulator.step(torch.tensor([1])), reference.step(1)
        np.testing.assert_allclose(step.next_obs[0], expected, atol=1e-5)
        assert endings(step) == ([ended], [False])
    assert step.obs.abs().max() <= 0.05


def test_an_envs_episodes_depend_on_its_own_seed_alone():
    def starts(seeds):
        simulator = GymnaxSimulator(gymnax.make("CartPole-v1"), len(seeds), max_episode_steps=1)
        first = simulator.reset(seeds)
        return torch.stack([first, *(simulator.step(torch.zeros(len(seeds), dtype=int)).obs for _ in range(2))])

    together = starts([5, 5 + 2**32])
    assert torch.equal(together[:, 1:], starts([5 + 2**32]))
    assert len(together[..., 0].unique()) == 6


@pytest.mark.parametrize("wrap", [lambda env: env, Wrapper])
def test_jumanji_tells_its_time_limit_from_a_termination_in_the_same_step(wrap):
    step = play(JumanjiSimulator(wrap(Echo()), 2), [5, 1], 3)
    assert endings(step) == ([True, False], [False, True])
    assert step.reward.tolist() == [2, 2]


def test_a_mask_over_combinations_makes_one_choice_of_them():
    simulator = JumanjiSimulator(Echo(), 2)
    step = play(simulator, [1, 5], 1)
    assert simulator.action_space == spaces.Discrete(6)
    assert step.obs["action_mask"][0].nonzero().ravel().tolist() == [1, 5]
    assert step.obs["action"].tolist() == [[0, 1], [1, 2]]


def test_a_part_with_no_legal_option_may_take_any():
    simulator = JumanjiSimulator(Echo(mask=[[0, 1, 0], [0, 0, 0]], counts=(3, 3)), 1)
    assert simulator.action_space == spaces.MultiDiscrete([3, 3])
    assert simulator.reset([0])["action_mask"].tolist() == [[0, 1, 0, 1, 1, 1]]


def test_physics_envs_are_limited_and_repeat_actions_as_their_config_says():
    step = play(PlaygroundSimulator(Slider(episode_length=4, action_repeat=2), 2), [[1.0], [0.5]], 2)
    assert endings(step) == ([True, False], [False, True])
    assert step.reward.tolist() == [3, 1.5 + 2]  # nothing is earned after the fall
    assert step.next_obs["privileged_state"][1].tolist() == [-2]
    assert (step.obs["state"].tolist(), step.info["at_x"][1]) == ([[0], [0]], 2)


def test_the_actor_of_a_playground_env_does_not_read_its_privileged_state():
    simulator = PlaygroundSimulator(Slider(), 1)
    assert (simulator.actor_keys, simulator.critic_keys) == (("state",), ("privileged_state",))


def test_a_brax_episode_has_a_thousand_steps():
    assert endings(play(BraxSimulator(Slider(), 1), [[0.0]], 1000)) == ([False], [True])


def test_wrappers_that_hide_final_observations_are_refused():
    with pytest.raises(InputError, match="without AutoResetWrapper"):
        JumanjiSimulator(Wrapper(AutoResetWrapper(Echo())), 1)
    with pytest.raises(InputError, match=r"a step\(\) of its own"):
        GymnaxSimulator(LogWrapper(Corridor()), 1)


def test_jax_computes_on_one_thread_and_the_environment_is_left_alone():
    names = Counter(path.read_text().strip() for path in Path("/proc/self/task").glob("*/comm"))
    assert names["tf_XLAEigen"] <= 1
    assert "PJRT_NPROC" not in os.environ


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymnaxSimulator(gymnax.make("Catch-bsuite"), 1),
        lambda: JumanjiSimulator(jumanji.make("Snake-v1"), 1),
    ],
)
def test_the_first_env_is_drawn(make):
    simulator = make()
    simulator.reset([0])
    image = simulator.render()
    assert (image.dtype, image.shape[0], image.shape[2]) == (np.uint8, 400, 3)
    assert image.std() > 10


def test_ppo_learns_gymnaxs_catch():
    settings = ["env.num_envs=32", "trainer.total_frames=30000", "trainer.batch_size=256", "loss.lr=3e-3"]
    run = train("loss=ppo", "env.backend=gymnax", "env.id=Catch-bsuite", *settings, "recorder.episodes=32")
    assert run.summary["eval_return_mean"] > 0.8  # random play catches one ball in five, for -0.6


def test_the_snake_recipe_keeps_to_its_mask():
    small = [
        "env.num_envs=8",
        "+env.kwargs={num_rows:3,num_cols:3}",
        "env.max_episode_steps=3",
        "model.hidden_sizes=[8]",
    ]
    folder = train("+experiment=ppo_snake", *small, "trainer.total_frames=4096").folder
    assert series(folder, "train/length") == [3]  # it is too short to be trapped, and only a wrong move would end it


def test_a_run_resumes_bit_for_bit():
    env = "env.id=tests.adapters.jax_envs:NoisyCorridor"
    whole, half = (train(*tiny("ppo", frames), env).folder for frames in (128, 64))
    rltrain.resume(half, {"trainer.total_frames": 128})
    np.testing.assert_equal(final_weights(half), final_weights(whole))


def test_a_users_own_class_is_recognised_and_its_info_logged():
    folder = train(*tiny("dqn"), "env.id=tests.adapters.jax_envs:Corridor", "+env.log_info.moved=sum").folder
    assert series(folder, "train/info/moved_sum") == pytest.approx(series(folder, "train/return"))
    assert series(folder, "train/return")


def test_a_factory_may_return_an_env_or_what_gymnax_makes():
    assert rltrain.make_env(lambda: gymnax.make("Catch-bsuite", rows=4)).spaces.observation.shape == (4, 5)
    assert rltrain.make_env(lambda: Corridor()).spaces.action == spaces.Discrete(2)


@pytest.mark.filterwarnings("ignore:os.fork")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.backend=gymnax", "env.id=Cartpole-v2"], "Did you mean 'CartPole-v1'"),
        (["env.backend=gymnax", "env.id=CartPole-v1", "+env.kwargs.gravit=1"], "Did you mean 'gravity'"),
        (["env.backend=jumanji", "env.id=Snake-v1", "+env.kwargs.num_row=1"], "Did you mean 'num_rows'"),
        (["env.backend=gymnax", "env.id=CartPole-v1", *collected_by("async")], "would hang in a forked worker"),
    ],
)
def test_mistakes_are_explained(overrides, message):
    with pytest.raises(InputError, match=message):
        train(*tiny("ppo"), *overrides)


@pytest.mark.parametrize("backend", ["brax", "playground"])
def test_a_missing_library_is_named_with_its_extra(backend, monkeypatch):
    for name in ("brax", "mujoco_playground"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(InputError, match=rf"pip install '.\[{backend}\]'"):
        rltrain.make_env("ant", backend=backend)
