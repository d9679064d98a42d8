import copy

import pytest
import torch

import rltrain
from rltrain.collectors import Collector
from rltrain.core.errors import InputError
from rltrain.runtime import Runtime
from tests.collectors.worlds import KINDS, Constant, collecting, world


def reopened(collector):
    state = copy.deepcopy(collector.state_dict())
    collector.close()
    collector.reopen()
    return collector.load_state_dict(state)


@pytest.mark.parametrize("kind", ["sync", "parallel"])
def test_a_reopened_collector_goes_on_in_mid_episode(kind):
    with collecting(kind, world("Noisy"), steps=4) as collector:
        expected = [collector.collect() for _ in range(3)]
    with collecting(kind, world("Noisy"), steps=4) as collector:
        for rollout in expected:
            assert (collector.collect() == rollout).all()
            assert reopened(collector) == {}


@pytest.mark.parametrize("kind", KINDS)
def test_a_reopened_collector_acts_with_the_latest_policy_also_in_the_warm_up(kind):
    actor = Constant()
    with collecting(kind, world("Counter"), actor, init_random_frames=1000) as collector:
        collector.warm_up_with_policy()
        collector.collect()
        actor.weight.data += 0.25
        actor.offset = 0.5
        reopened(collector)
        assert collector.collect()["action"].unique().tolist() == [0.75]
        assert collector.state_dict()["frames"] == 32


class Zeros(Collector):
    warm_up_with_policy = state_dict = load_state_dict = close = lambda *_: None

    def collect(self):
        return self.envs.zero_frames(*self.shape)


def test_a_collector_of_ones_own_says_what_it_lacks():
    collector = Zeros(
        world("Counter"), rltrain.models.Policy(rltrain.transforms.Transforms(), Constant()), Runtime(), 4, 0
    )
    assert torch.equal(collector.collect()["reward"], torch.zeros(2, 2))
    with pytest.raises(InputError, match=r"Zeros cannot train again.*reopen\(\)"):
        collector.reopen()
