"""What every collector must give."""

import weakref
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError
from rltrain.core.seeding import global_random_state, seed_globals, set_global_random_state
from rltrain.models import MLP
from tests.collectors.worlds import KINDS, Constant, collecting, workers_of, world

every_kind = pytest.mark.parametrize("kind", KINDS)


def gather(collector, rollouts):
    return torch.cat([collector.collect() for _ in range(rollouts)])


@every_kind
@pytest.mark.parametrize("name", ["Counter", "InPlace"])
def test_each_column_holds_its_envs_true_transitions_across_rollouts(kind, name):
    with collecting(kind, world(name), steps=2) as collector:
        frames = gather(collector, 4)
    assert frames["obs"][..., 0].T.tolist() == [[0, 1, 2, 0, 1, 2, 0, 1], [0, 1, 2, 3, 4, 0, 1, 2]]
    assert frames["next_obs"][..., 0].T.tolist() == [[1, 2, 3, 1, 2, 3, 1, 2], [1, 2, 3, 4, 5, 1, 2, 3]]
    assert frames["terminated"].nonzero().tolist() == [[2, 0], [4, 1], [5, 0]]
    assert frames["episode_return"][frames["terminated"]].tolist() == [3, 5, 3]
    assert frames["episode_length"][frames["terminated"]].tolist() == [3, 5, 3]


@every_kind
def test_a_kept_rollout_of_nested_observations_never_changes(kind):
    with collecting(kind, world("Nested", num_envs=3), steps=4) as collector:
        kept = collector.collect()
        copy = kept.clone()
        later = gather(collector, 3)
    assert (kept == copy).all()
    for frames in (kept, later):
        for key in ["count", ("more", "0"), ("more", "1")]:
            assert (frames["next_obs"][key] - frames["obs"][key] == 1).all()


def test_a_lent_rollout_is_reused_and_a_collected_one_is_not_held():
    with collecting("sync", world("Counter", num_envs=1), steps=1) as collector:
        lent, kept = collector.lend(), collector.collect()
        assert (lent["obs"].item(), kept["obs"].item()) == (0, 1)
        assert collector.lend() is lent
        assert (lent["obs"].item(), kept["obs"].item()) == (2, 1)
        dropped = weakref.ref(collector.collect()["obs"])
        assert dropped() is None


@every_kind
def test_warm_up_counts_the_frames_of_all_envs(kind):
    with collecting(kind, world("Counter", num_envs=4), steps=100, init_random_frames=600) as collector:
        actions = gather(collector, 2)["action"][..., 0]
    random = actions[:150]
    assert (actions[150:] == 0).all()
    assert (random != 0).all()
    assert random.abs().max() <= 1
    assert random.std().item() == pytest.approx(3**-0.5, abs=0.05)
    assert len(random[0].unique()) == 4


class Annealing(Constant):
    def exploration_state(self, num_envs):
        return {"frames": torch.zeros(())}

    def explore(self, obs, first, state):
        return state["frames"].expand(len(first), 1)


@every_kind
def test_annealing_counts_the_frames_of_all_envs(kind):
    with collecting(kind, world("Counter", num_envs=3), Annealing(), steps=2, init_random_frames=3) as collector:
        assert gather(collector, 2)["action"][1:, :, 0].T.tolist() == [[3, 6, 9]] * 3


@pytest.mark.slow
@every_kind
def test_seeds_repeat_and_give_each_env_streams_of_its_own(kind):
    def play(seed):
        seed_globals(seed)
        with collecting(kind, world("Noisy", num_envs=4), Constant(noise=0.1), seed=seed) as collector:
            return gather(collector, 3)

    first, again, other = play(0), play(0), play(1)
    assert (first == again).all()
    for key in ("obs", "action"):
        assert len(torch.cat([first[key][0], other[key][0]]).unique()) == 8


@pytest.mark.parametrize(("kind", "settings"), [("sync", {}), ("parallel", {}), ("async", {"max_lag": 0})])
def test_new_weights_act_in_the_next_rollout(kind, settings):
    actor = Constant()
    with collecting(kind, world("Counter"), actor, **settings) as collector:
        assert (collector.collect()["action"] == 0).all()
        actor.weight.data.fill_(0.5)
        collector.publish_policy()
        assert (collector.collect()["action"] == 0.5).all()


@every_kind
def test_closing_closes_each_env_once(kind):
    with collecting(kind, world("Logged")) as collector:
        collector.collect()
        collector.close()
    assert [Path(f"env{index}.log").read_text().count("c") for index in range(2)] == [1, 1]


def pendulum(kind, **settings):
    seed_globals(0)
    envs = rltrain.make_env("Pendulum-v1", num_envs=5, max_episode_steps=13)
    actor = rltrain.make_ppo_loss(envs.specs, MLP).actor
    return collecting(kind, envs, actor, steps=10, init_random_frames=15, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("num_workers", [1, 2, 5])
def test_parallel_gives_exactly_the_data_of_sync(num_workers):
    with pendulum("sync") as collector:
        expected = gather(collector, 3)
    with pendulum("parallel", num_workers=num_workers) as collector:
        assert (gather(collector, 3) == expected).all()


def assert_continues_exactly(make, make_again):
    with make() as collector:
        gather(collector, 2)
        state = collector.state_dict()
        state["first"], generators = state["first"].clone(), global_random_state()
        expected = gather(collector, 2)
    with make_again() as collector:
        assert collector.load_state_dict(state) == {}
        set_global_random_state(generators)
        assert (gather(collector, 2) == expected).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "then"), [("sync", {}), ("parallel", {}), ("parallel", {"num_workers": 3})], ids=["sync", "same", "more"]
)
def test_a_restored_collector_continues_in_mid_episode(kind, then):
    assert_continues_exactly(lambda: pendulum(kind), lambda: pendulum(kind, **then))


@pytest.mark.slow
def test_workers_global_generators_differ_and_are_restored():
    def make():
        return collecting("parallel", world("GlobalNoise", lengths=[100]))

    with make() as collector:
        assert len(np.unique(collector.collect()["obs"][0])) == 2
    assert_continues_exactly(make, make)


@pytest.mark.slow
def test_envs_that_cannot_continue_are_named_by_their_place_in_the_whole_batch():
    with collecting("parallel", world("Counter", num_envs=4, lengths=[100])) as collector:
        collector.collect()
        state = collector.state_dict()
    with collecting("parallel", world("Counter", num_envs=4, lengths=[100, 100, 100, 2])) as collector:
        assert list(collector.load_state_dict(state)) == [3]
        assert collector.collect()["obs"][0, :, 0].tolist() == [8, 8, 8, 0]


@pytest.mark.parametrize("kind", ["parallel", "async"])
def test_spare_workers_are_left_out_with_a_warning(kind, caplog):
    with collecting(kind, world("Counter"), num_workers=5) as collector:
        assert len(workers_of(collector)) == 2
    assert "collector.num_workers=5 is more than env.num_envs=2" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"frames_per_batch": 7}, "multiple of env.num_envs=2"),
        ({"frames_per_batch": 1e15}, "GB of memory"),
        ({"num_workers": 2}, "sync has no workers"),
        ({"kind": "parallel", "max_lag": 1}, "never lags"),
        ({"kind": "async", "max_lag": 1e15}, "GB of memory"),
        ({"kind": "parallel", "timeout": 0}, "timeout must be above 0"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        rltrain.make_collector(world("Counter"), Constant(), **settings)


@pytest.mark.parametrize(
    ("make_loss", "given", "expected"),
    [(rltrain.make_ppo_loss, None, 2049), (rltrain.make_ppo_loss, 3, 3), (rltrain.make_sac_loss, None, 3)],
)
def test_an_unset_rollout_length_is_an_on_policy_losss_own_in_whole_steps(make_loss, given, expected):
    envs = world("Counter", num_envs=3)
    with closing(rltrain.make_collector(envs, make_loss(envs.specs, MLP).actor, frames_per_batch=given)) as collector:
        assert collector.collect().numel() == expected
