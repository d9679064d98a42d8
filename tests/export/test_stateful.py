"""A policy with a state acts alike wherever it is played, and its exported file is checked over whole episodes."""

import json
import re
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import RunError
from rltrain.export.comparing import StatefulComparison
from rltrain.export.module import StatefulExport
from rltrain.export.samples import real_episodes, sampled_episodes
from rltrain.models import Actor, Policy
from rltrain.transforms import Transforms
from tests.export.recurrent import HERE, PLAYED, ByHand, trained
from tests.export.test_export import EXAMPLES, pendulum_returns
from tests.support import tiny

pytestmark = pytest.mark.slow


def assert_acts_as_by_hand(loss, episodes, actions=None):
    expected = np.concatenate([ByHand(loss).actions(episode) for episode in episodes])
    np.testing.assert_allclose(actions or [step.action for each in episodes for step in each], expected, atol=2e-5)
    assert len(np.unique(expected, axis=0)) > 2


def mask_of(loss, step):
    return step.mask if loss in ("ppo", "dqn") else None


@pytest.mark.parametrize("loss", ["ppo", "sac", "td3", "dqn"])
def test_evaluations_videos_and_a_loaded_policy_act_as_the_saved_weights_say(loss):
    run, episodes = trained(loss)
    assert len(episodes) == 4 + 1  # the last was filmed
    assert_acts_as_by_hand(loss, episodes)

    PLAYED.clear()
    assert run_command(["eval", str(run), "--episodes", "6", "--seed", "5", "--video", "film.gif"]) == 0
    assert len(PLAYED) == 1 + 6
    assert_acts_as_by_hand(loss, PLAYED)

    policy, actions = rltrain.load_policy(run), []
    for episode in episodes:
        policy.reset()
        actions += [policy(step.obs, mask_of(loss, step), reward=step.reward) for step in episode]
    assert_acts_as_by_hand(loss, episodes, actions)


def opened(file):
    """The file as a function from numpy arrays by name to its action and next state, and its metadata."""
    if file.suffix == ".onnx":
        session = onnxruntime.InferenceSession(file)
        assert {port.shape[0] for port in session.get_inputs() + session.get_outputs()} == {"batch"}
        metadata = session.get_modelmeta().custom_metadata_map["rltrain"]
        return partial(session.run, ["action", "next_state"]), json.loads(metadata)
    module = torch.export.load(file, extra_files=(extra := {"rltrain": ""})).module()
    metadata = json.loads(extra["rltrain"])

    def act(inputs):
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        others = [tensors.pop(name) for role in ("input", "reward") if (name := metadata["state"][role])]
        return [tensor.numpy() for tensor in module(tensors.get("observation", tensors), *others)]

    return act, metadata


# A GRU's 8 numbers or an LSTM's 16, the last action, and the flag. TD3's noise is not among them.
@pytest.mark.parametrize(
    ("loss", "kind", "width"), [("ppo", "onnx", 10), ("ppo", "pt2", 10), ("sac", "pt2", 19), ("td3", "onnx", 9)]
)
def test_an_exported_file_acts_as_the_saved_weights_say(loss, kind, width, capsys):
    run, episodes = trained(loss)
    act, metadata = opened(rltrain.export_policy(run, f"policy.{kind}"))
    name, reward = ("state_", "reward_") if loss == "ppo" else ("state", None)
    assert metadata["state"] == {"input": name, "output": "next_state", "reward": reward}
    out = capsys.readouterr().out
    assert f"Input  {name}: float32 [batch, {width}]\n" in out
    assert f"Give zeros as '{name}' at an episode's start" in out
    assert ("previous step as 'reward_'" in out) == (loss == "ppo")
    assert int(re.search(r"played as (\d+) episodes", out)[1]) >= 256 / 8

    actions = []
    for episode in episodes:
        state = np.zeros((1, width), np.float32)
        for step in episode:
            inputs = {"observation": step.obs}
            if loss == "ppo":  # the reward is ignored at the start
                inputs = {**step.obs, "action_mask": step.mask, reward: np.float32(step.reward or 99)}
            action, state = act({key: array[None] for key, array in inputs.items()} | {name: state})
            actions.append(action[0])
    assert_acts_as_by_hand(loss, episodes, actions)


def test_the_manuals_loop_plays_an_lstm_whose_run_could_not_save_its_env(capsys):
    settings = [*tiny("ppo", 64), "memory=lstm", "memory.size=8", "logger=none", "recorder.episodes=0", "runtime=eager"]
    run = rltrain.train(settings, env=lambda: gym.make("Pendulum-v1")).folder
    rltrain.export_policy(run, "policy.onnx")
    assert "could not save its env), played as 5 episodes" in capsys.readouterr().out
    Path("loop.py").write_text(EXAMPLES["memory"])
    runpy.run_path("loop.py")
    expected = pendulum_returns(rltrain.load_policy(run))
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx(expected, rel=1e-5)


class Chaotic(Actor):
    """Any rounding doubles at each step. Its state starts away from 0, and counts the envs along its second axis."""

    def initial_state(self, count):
        x = torch.linspace(0.1, 0.7, 6).view(2, 1, 3).repeat(1, count, 1)
        return {"x": x, "steps": torch.zeros(count, dtype=torch.int64), "rate": torch.tensor(3.99)}

    def act(self, obs, first, state, explore):
        x = torch.where(first[:, None], state["x"].new_tensor([0.2, 0.3, 0.4]) + obs / 10, state["x"])
        state["x"] = state["rate"] * x * (1 - x)
        state["steps"].mul_(~first).add_(1)
        return state["x"][0, :, :2]


class Hoarding(Chaotic):
    def act(self, obs, first, state, explore):
        return super().act(obs, torch.zeros_like(first), state, explore)


def compare(actor, change=lambda inputs, outputs: outputs, env="Plain"):
    """Check the policy's module itself, with ``change`` as a fault of its file."""
    spaces = rltrain.make_env(f"{HERE}:{env}").spaces
    module = StatefulExport(Policy(Transforms(), actor), spaces)

    def run(inputs):
        returned = module(*module.arguments([torch.tensor(array) for array in inputs]))
        return change(inputs, [tensor.numpy() for tensor in module.results(returned)])

    return StatefulComparison(run, module, spaces, sampled_episodes(spaces, seed=0)).agreement()


def test_rounding_that_builds_up_is_no_disagreement():
    def rounded_otherwise(inputs, outputs):
        outputs[1][:, 1:7] *= 1 + 2e-7
        return outputs

    assert compare(Chaotic(), rounded_otherwise) == (pytest.approx(0, abs=1e-5), 0)


def test_a_tie_in_an_action_that_is_fed_back_is_no_disagreement():
    specs = rltrain.make_env(f"{HERE}:Named").specs
    actor = rltrain.make_ppo_loss(rltrain.with_memory(specs, size=4), nn.Linear).actor
    actor.network.weight.data[1] = actor.network.weight[0]
    actor.network.bias.data[1] = actor.network.bias[0]
    actor.network.bias.data[2:] = -0.5

    def second_of_the_tied(inputs, outputs):
        action, state = outputs
        state[action == 1, -1] = 1
        return np.maximum(action, 2), state

    largest_difference, close_calls = compare(actor, second_of_the_tied, env="Named")
    assert (largest_difference, close_calls > 20) == (1, True)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda state, after: state + (state[:, :1] == 0) * after, "'(x|steps)' in 'next_state'"),  # it stands still
        (lambda state, after: after.astype(np.float16).astype(np.float32), "'x' in 'next_state'"),
        (lambda state, after: after * (np.arange(8) > 0).astype(np.float32), ""),  # it never counts as started
        (lambda state, after: after[::-1].copy(), "at batch size (2|17|256)"),
        (lambda state, after: after + np.float32(after[:, 7:] > 100) * (np.arange(8) == 7), "'steps' in"),  # only late
    ],
)
def test_a_file_whose_state_is_wrong_is_caught(fault, named):
    with pytest.raises(RunError, match=f"disagrees with the policy.*{named}"):
        compare(Chaotic(), lambda inputs, outputs: [outputs[0], fault(inputs[1], outputs[1])])


def test_an_actor_that_keeps_its_state_across_episodes_is_refused():
    with pytest.raises(RunError, match="must start anew with each episode"):
        compare(Hoarding())


def test_an_episode_that_never_ends_is_cut():
    envs = rltrain.make_env("tests.toy_envs:Toy", kwargs={"length": -1})
    steps = real_episodes(Policy(Transforms(), Constant()), envs, seed=0)
    assert (len(steps.first), steps.first.nonzero().flatten().tolist()) == (2000, [0, 1000])


class Constant(Actor):
    def act(self, obs, first, state, explore):
        return obs
