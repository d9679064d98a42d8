"""Evaluation of simulators that step many envs at once."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import rltrain
from rltrain.core.errors import InputError
from rltrain.envs import TensorEnv
from rltrain.export.samples import real_observations
from rltrain.hooks.evaluation import evaluate
from rltrain.models import Policy
from tests.support import shipped_loss, tiny, train
from tests.video.stage import steps_shown, watch


class Fuse(TensorEnv):
    """Burns for one step or for ``longest``, as a coin decides. Each step pays 1, and a little for the action."""

    observation_space, action_space = Box(0, 99, (1,)), Box(-1, 1, (1,))

    def __init__(self, longest=9, tip=0.0):
        self.longest, self.tip = longest, tip

    def reset(self, count):
        length = torch.where(torch.rand(count, device=self.device) < 0.5, 1.0, float(self.longest))
        return {"left": length, "burnt": torch.zeros_like(length)}

    def observe(self, state):
        return state["left"][:, None]

    def step(self, state, action):
        return {"left": state["left"] - 1, "burnt": state["burnt"] + 1}, 1 + self.tip * action[:, 0], state["left"] < 2


class LitFuse(Fuse):
    def render(self, state):
        return torch.full((16, 16, 3), 10 * int(state["burnt"]), dtype=torch.uint8)


FUSE = [f"env.id={__name__}:Fuse", "env.num_envs=8", "runtime=eager", "hydra.run.dir=run"]


def played(episodes, seed=0, max_steps=100, exploring_at=None, **settings):
    envs = rltrain.make_env(Fuse, **settings)
    torch.manual_seed(0)
    policy = Policy(envs.transforms, shipped_loss("ppo", envs.specs).actor)
    torch.seed()
    return evaluate(policy, envs, episodes, max_steps, seed, eager=True, exploring_at=exploring_at)


@pytest.mark.parametrize("episodes", [1000, 3000])
def test_short_episodes_are_not_favoured(episodes):
    result = played(episodes, log_info={"burnt": "last"})
    assert (len(result["returns"]), set(result["returns"])) == (episodes, {1, 9})
    assert result["return_mean"] == pytest.approx(5, abs=4 * 4 / episodes**0.5)
    assert result["return_mean"] == result["length_mean"] == result["info/burnt_last"]


def test_the_episodes_depend_on_the_seed_and_not_on_the_number_of_training_envs():
    tipped = {"kwargs": {"tip": 0.1}}
    first = played(20, exploring_at=0, **tipped)["returns"]
    assert first == played(20, exploring_at=0, num_envs=4096, **tipped)["returns"]
    assert first != played(20, exploring_at=0, seed=1, **tipped)["returns"]
    assert len(set(first)) > len(set(played(20, **tipped)["returns"])) == 2


def test_an_episode_is_cut_at_max_steps_and_its_env_goes_on_to_its_next():
    result = played(1500, max_steps=4)
    assert (len(result["returns"]), set(result["returns"])) == (1500, {1, 4})
    assert result["cut_episodes"] == result["returns"].count(4)


@pytest.mark.slow
def test_a_held_out_env_is_scored_by_its_state_and_filmed_and_eval_repeats_it():
    held_out = [f"recorder.env.id={__name__}:LitFuse", "recorder.env.kwargs.longest=6", "recorder.video=true"]
    metric = ["recorder.metric=eval/info/burnt_max", "recorder.episodes=30"]
    summary = train(*tiny("ppo", 64), *FUSE, *held_out, *metric).summary
    firsts = set()
    for seed in range(4):
        returns = rltrain.evaluate("run", seed=seed, video="film.mp4")["returns"]
        assert steps_shown(watch("film.mp4")[0]) == list(range(int(returns[0]) + 1))
        firsts.add(returns[0])
        if seed == 0:
            assert summary["score"] == np.mean(returns)
            assert len(watch(next(Path("run/videos").iterdir()))[0]) == returns[0] + 1
    assert firsts == {1, 6}


def test_an_env_that_cannot_render_is_refused_before_training():
    with pytest.raises(InputError, match="Fuse gives no image"):
        train(*tiny("ppo"), *FUSE, "recorder.video=true", "recorder.episodes=1")
    assert not Path("run").exists()


def test_export_checks_its_file_on_observations_from_all_through_the_episodes():
    envs = rltrain.make_env(Fuse, num_envs=4096)
    obs = real_observations(Policy(envs.transforms, shipped_loss("ppo", envs.specs).actor), envs, seed=0)
    assert (obs.shape, obs.unique().tolist()) == ((256, 1), list(range(1, 10)))
