"""Several agents in other processes."""

from contextlib import closing

import pytest
import torch

import rltrain
from tests.agents.games import Gifts
from tests.agents.scenarios import Countdown
from tests.support import QUICK_START

pytestmark = pytest.mark.slow


def collecting(envs, kind, **settings):
    actor = rltrain.make_ppo_loss(envs.specs).actor
    settings |= {} if kind == "ray" else {"start_method": QUICK_START}
    return actor, closing(rltrain.make_collector(envs, actor, kind=kind, num_workers=2, **settings))


def always_choose(actors, action):
    *_, bias = (each for each in actors.parameters() if each.shape == (2,))
    bias.data.copy_(100 * torch.eye(2)[action])


def check_opponents(kind, **settings):
    envs = rltrain.make_env(Gifts, num_envs=2, agents={"latest_share": 0})
    actor, opened = collecting(envs, kind, frames_per_batch=24, **settings)
    with opened as collector:
        for theirs in 0, 1:
            always_choose(actor.opponents, theirs)
            always_choose(actor.members, 1 - theirs)
            collector.publish_policy()
            frames = collector.collect()
            moved, learns = frames["obs", "present"] != 0, frames["agent_learns"]
            assert set(frames["action"][moved & ~learns].tolist()) == {theirs}
            assert set(frames["action"][moved & learns].tolist()) == {1 - theirs}


def test_a_new_opponent_reaches_asynchronous_workers():
    check_opponents("async", max_lag=0)


@pytest.mark.parametrize("kind", ["parallel", "async"])
def test_workers_share_out_the_envs_of_a_scenario(kind):
    envs = rltrain.make_env(Countdown, num_envs=4, kwargs={"pay": 7})
    with collecting(envs, kind, frames_per_batch=12)[1] as collector:
        frames = collector.collect()
    assert frames["episode_return"][frames["terminated"]].tolist() == [10, 10, 15, 15]
    assert len(frames["obs", "groups", "scout"][0, :, 0, 1].unique()) == 4
