from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError, RunError
from rltrain.models import MLP, Actor
from tests.collectors.worlds import Constant, collecting, eventually, world
from tests.support import collected_by, series, tiny, train

ASYNC = [*collected_by("async"), "collector.num_workers=2", "env.num_envs=4"]


@pytest.mark.parametrize(
    ("max_lag", "versions", "lags"),
    [(0, [0, 1, 2, 3, 4], [0] * 5), (1, [0, 0, 1, 2, 3], [0, 1, 1, 1, 1]), (3, [0, 0, 0, 0, 1], [0, 1, 2, 3, 3])],
)
def test_workers_act_with_the_version_that_the_logged_lag_names(max_lag, versions, lags):
    actor = Constant()
    with collecting("async", world("Counter"), actor, max_lag=max_lag) as collector:
        for version, lag in zip(versions, lags, strict=True):
            assert (collector.collect()["action"] == version / 8).all()
            assert collector.metrics() == {"collector/policy_lag": lag}
            actor.weight.data += 1 / 8
            collector.publish_policy()


def test_workers_collect_the_next_rollouts_and_no_more_while_the_learner_is_away():
    with collecting("async", world("Logged"), steps=5, max_lag=2) as collector:
        collector.collect()
        eventually(lambda: Path("env0.log").stat().st_size == Path("env1.log").stat().st_size == 15)
    assert Path("env1.log").read_text() == "s" * 15 + "c"


class Wide(Actor):
    """Acts the smallest and the largest of a million weights."""

    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.zeros(1_000_000))

    def explore(self, obs, first, state):
        return torch.stack(self.weights.aminmax()).view(2, 1)


@pytest.mark.slow
def test_weights_are_never_read_half_written():
    actor = Wide()
    with collecting("async", world("Counter", num_envs=4), actor, steps=1, runtime="eager", max_lag=2) as collector:
        for iteration in range(60):
            assert (collector.collect()["action"] == max(0, iteration - 2)).all()
            actor.weights.data += 1


def test_a_changed_plain_attribute_reaches_the_workers():
    actor = Constant()
    with collecting("async", world("Counter"), actor) as collector:
        collector.collect()
        actor.offset = np.float64(0.25)
        assert [collector.collect()["action"].unique().tolist() for _ in range(3)] == [[0], [0.25], [0.25]]


def test_a_policy_that_changes_shape_is_an_error():
    actor = Constant()
    with collecting("async", world("Counter"), actor) as collector:
        actor.extra = torch.nn.Linear(1, 1)
        with pytest.raises(RunError, match="changed in name or shape"):
            collector.collect()


class Echo(Constant):
    def explore(self, obs, first, state):
        return obs


def test_workers_normalise_with_the_learners_statistics():
    envs = world("Noisy", transforms=[rltrain.VecNorm(clip=None)])
    with collecting("async", envs, Echo(), steps=50) as collector:
        first = collector.collect()
        envs.transforms.update(first, torch.device("cpu"))
        lagging, normalised = collector.collect(), collector.collect()
    assert torch.equal(lagging["action"], lagging["obs"])
    expected = (normalised["obs"] - first["obs"].mean()) / first["obs"].std(correction=0)
    torch.testing.assert_close(normalised["action"], expected, atol=1e-4, rtol=0)


class Keep(rltrain.Hook):
    def on_start(self, trainer):
        self.rollouts = []

    def on_batch(self, trainer, batch):
        self.rollouts.append(batch)


@pytest.mark.slow
def test_statistics_from_workers_equal_those_of_one_process():
    def moments(kind):
        norm, keep = rltrain.VecNorm(gamma=0.5), Keep()
        envs = world("Noisy", num_envs=5, transforms=[norm])
        loss = rltrain.make_sac_loss(envs.specs, MLP)
        with collecting(kind, envs, loss.actor, init_random_frames=200) as collector:
            replay = rltrain.make_replay_buffer(envs, size=1000)
            rltrain.make_trainer(
                collector, loss, total_frames=200, replay_buffer=replay, hooks=[keep], progress=False
            ).train()
        return norm.obs_statistics[0].moments, norm.return_statistics.moments, torch.cat(keep.rollouts)

    (obs, returns, frames), (_, returns_alone, _) = moments("async"), moments("sync")
    seen = frames["obs"].double().numpy()
    assert (obs.count, obs.mean, obs.variance) == (200, pytest.approx(seen.mean()), pytest.approx(seen.var()))
    assert (returns.count, returns.mean, returns.variance) == (200, returns_alone.mean, returns_alone.variance)


class Clock(Constant):
    """Acts the number of steps that it has taken."""

    def exploration_state(self, num_envs):
        return {"steps": torch.zeros(num_envs, 1)}

    def explore(self, obs, first, state):
        return state["steps"].add_(1)


def test_a_restored_collector_starts_fresh_episodes_and_keeps_its_counts():
    envs = world("Counter", lengths=[100])
    with collecting("async", envs, Clock(), steps=4, init_random_frames=4) as collector:
        collector.collect()
        state = collector.state_dict()
        collector.collect()
        fresh = collector.load_state_dict(state)
        rollout = collector.collect()
    assert list(fresh) == [0, 1]
    assert "async" in fresh[0]
    assert rollout["obs"][..., 0].T.tolist() == [[0, 1, 2, 3]] * 2
    assert rollout["action"][..., 0].T.tolist() == [[3, 4, 5, 6]] * 2


class Peeking(Constant):
    def explore(self, obs, first, state):
        return obs * obs.max().item()


@pytest.mark.slow
def test_workers_run_on_the_runtime_that_was_asked_for(caplog):
    with collecting("async", world("Counter"), Peeking(), runtime="auto") as collector:
        collector.collect()
    assert caplog.text.count("Running the policy's action eagerly") == 1
    with (
        collecting("async", world("Counter"), Peeking()) as collector,
        pytest.raises(InputError, match="cannot replay"),
    ):
        collector.collect()


@pytest.mark.slow
def test_training_keeps_its_updates_per_frame_and_logs_the_lag():
    summary, folder = train(
        *tiny("sac"), "env.id=Pendulum-v1", *ASYNC, "collector.max_lag=2", "trainer.log_interval=64"
    )
    assert (summary["frames"], summary["updates"]) == (256, (256 - 64) // 2)
    assert series(folder, "collector/policy_lag") == [1.25, 2, 2, 2]


@pytest.mark.slow
def test_an_on_policy_loss_collects_in_step_and_says_so(capsys):
    _, folder = train(*tiny("ppo"), "env.id=Pendulum-v1", *ASYNC, "trainer.log_interval=64")
    assert series(folder, "collector/policy_lag") == [0] * 4
    assert "max_lag=0" in capsys.readouterr().out
