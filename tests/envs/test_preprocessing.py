"""A saved policy goes from raw observations to actions just as training and evaluation did."""

import json

import gymnasium as gym
import numpy as np
import pytest

from rltrain import load_policy
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.core.seeding import derive_seed
from tests.envs.samples import HERE, Camera, Counter
from tests.support import tiny, train

SHORT = [*tiny("ppo", 64), "threads=1", "recorder.episodes=2"]


def returns_of(policy, env, steps, ask=lambda policy, env, obs, info: policy(obs)):
    totals = []
    for episode in range(2):
        obs, info = env.reset(seed=derive_seed(0, "evaluation", episode))
        policy.reset()
        totals.append(0.0)
        for _ in range(steps):
            obs, reward, _, _, info = env.step(ask(policy, env, obs, info))
            totals[-1] += reward
    return totals


def assert_as_recorded(totals, summary):
    recorded = summary["eval_return_mean"], summary["eval_return_std"]
    assert (np.mean(totals), np.std(totals)) == pytest.approx(recorded, rel=1e-4, abs=1e-7)


@pytest.mark.slow
def test_a_saved_policy_plays_the_recorders_episodes_from_raw_observations(monkeypatch):
    summary, folder = train(
        *SHORT,
        f"env.id={HERE}:Camera",
        "transforms=[select_keys,crop,pixels,step_limit,fixed_norm]",
        "transforms.select_keys.keys=[eyes,speed]",
        "transforms.crop={height:16,width:16}",
        "transforms.resize={height:8,width:8}",
        "transforms.step_limit.max_steps=6",
        "transforms.fixed_norm.frames=50",
    )
    env = Camera()
    monkeypatch.setattr(Camera, "__init__", lambda self: pytest.fail("load_policy made an env"))
    policy = load_policy(folder)
    assert_as_recorded(returns_of(policy, env, 6), summary)
    assert policy.preprocessing == ["select_keys", "crop", "grayscale", "resize", "frame_stack"]
    assert policy.env_changes == ["step_limit"]
    with pytest.raises(InputError, match=r"observation.eyes.left has shape \(8, 8\)"):
        policy({"eyes": {"left": np.zeros((8, 8), np.uint8)}, "speed": np.zeros(2)})


@pytest.mark.slow
def test_a_policy_trained_from_pixels_takes_rendered_frames():
    summary, folder = train(*SHORT, "env.id=Pendulum-v1", "env.from_pixels=true", "env.max_episode_steps=5")
    with gym.make("Pendulum-v1", render_mode="rgb_array") as env:
        totals = returns_of(load_policy(folder), env, 5, lambda policy, env, obs, info: policy(env.render()))
    assert_as_recorded(totals, summary)


@pytest.mark.slow
def test_a_masked_policy_is_given_the_mask_and_keeps_to_it():
    taxi = next(name for name in gym.registry if name.startswith("Taxi-"))
    summary, folder = train(*SHORT, f"env.id={taxi}", "env.action_mask=true", "env.max_episode_steps=9")
    policy = load_policy(folder)
    totals = returns_of(policy, gym.make(taxi), 9, lambda policy, env, obs, info: policy(obs, info["action_mask"]))
    assert_as_recorded(totals, summary)
    assert [policy(0, action_mask=mask) for mask in np.eye(6)] == list(range(6))
    with pytest.raises(InputError, match="action_mask=mask"):
        policy(0)
    with pytest.raises(InputError, match="no legal action"):
        policy(0, np.zeros(6))


@pytest.mark.slow
def test_evaluating_a_run_takes_no_random_frames_again(monkeypatch, capsys):
    _, folder = train(*SHORT, f"env.id={HERE}:Counter", "+env.kwargs.length=3", "transforms=fixed_norm")
    steps, step = [], Counter.step
    monkeypatch.setattr(Counter, "step", lambda self, action: steps.append(action) or step(self, action))
    capsys.readouterr()
    assert run_command(["eval", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [6, 6]
    assert len(steps) == 2 * 3
