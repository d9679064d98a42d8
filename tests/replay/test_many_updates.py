"""Updates that run together in one call are those that would run one by one."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError
from rltrain.losses import Batch
from rltrain.replay import ReplayBuffer, Sampler
from rltrain.runtime import Runtime
from rltrain.trainer.learner import Learner
from tests.support import assert_same_run, tiny, train
from tests.trainer.test_learner import Regression, flat, learner_of

PENDULUM, CARTPOLE = "env.id=Pendulum-v1", "env.id=CartPole-v1"
RUNS = {
    "ppo": [*tiny("ppo", 192), PENDULUM, "trainer.batch_size=10", "trainer.epochs=9", "loss.target_kl=1e-4"],
    "td3": [*tiny("td3", 128), PENDULUM, "loss.actor_interval=5", "loss.target_interval=3"],
    "dqn": [*tiny("dqn", 128), CARTPOLE, "trainer.updates_per_frame=2.3", "replay_buffer.n_step=3"],
}


class Adding(Sampler):
    def add(self, rollout):
        super().add(rollout)


class Settling(Sampler):
    def settle(self):
        self.context.log("settled", 1)


class Writing(Sampler):
    def write_back(self, batch):
        """It passes nothing on, so the sampler inside never learns that a batch was used."""


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNS)
def test_a_run_is_the_same_under_a_sampler_that_needs_each_update_by_itself(name, monkeypatch):
    counts, update = [], Learner.update
    monkeypatch.setattr(Learner, "update", lambda learner, count: (counts.append(count), update(learner, count)))

    def under(sampler):
        counts.clear()
        run = train(*RUNS[name], "runtime=native", f"+trainer.sampler._target_={__name__}:{sampler}")
        assert sum(counts) == run.summary["updates"] > 0
        return run.folder, max(counts)

    (together, most), (apart, one) = under("Adding"), under("Writing")
    assert (most, one) == ({"ppo": 6, "td3": 8, "dqn": 37}[name], 1)
    assert_same_run(together, apart)


def small_trainer(loss, runtime, change_buffer=lambda buffer: None, **settings):
    envs = rltrain.make_env("Pendulum-v1")
    made = getattr(rltrain, f"make_{loss}_loss")(envs.specs, torch.nn.Linear)
    collector = rltrain.make_collector(envs, made.actor, frames_per_batch=8, init_random_frames=0, runtime=runtime)
    if made.on_policy:
        settings["epochs"] = 2
    else:
        change_buffer(settings.setdefault("replay_buffer", rltrain.make_replay_buffer(envs, size=50)))
    return rltrain.make_trainer(collector, made, total_frames=16, batch_size=4, **settings)


class Repeating(Sampler):
    """Uses each batch for two updates."""

    def __init__(self, inner):
        super().__init__(inner)
        self.obs, self.seen = torch.zeros(4, 3), []

    def refill(self):
        if len(self.seen) % 2 == 0:
            super().refill()

    def read(self):
        self.obs.copy_((batch := super().read()).obs)
        return batch

    def settle(self):
        self.seen.append(self.obs.tolist())


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["eager", "native"])
@pytest.mark.parametrize("loss", ["ppo", "ddpg"])
def test_an_update_without_a_refill_gets_the_same_batch_again(loss, runtime):
    (trainer := small_trainer(loss, Runtime(runtime), sampler=Repeating)).train()
    seen = trainer.sampler.seen
    assert seen[0] != seen[2]
    assert seen[::2] == seen[1::2]


@pytest.mark.parametrize("method", ["sample", "draw"])
def test_a_buffer_with_its_own_way_of_sampling_is_asked_for_one_batch_at_a_time(method):
    calls = []

    def own(buffer, *arguments, **keywords):
        calls.append(method)
        return getattr(ReplayBuffer, method)(buffer, *arguments, **keywords)

    def change(buffer):
        buffer.__class__ = type("Own", (ReplayBuffer,), {method: own})

    assert small_trainer("ddpg", Runtime("eager"), change).train()["updates"] == len(calls) == 16


def rename(trainer):
    trainer.loss.note = f"at {trainer.frames}"


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "ddpg"])
def test_a_change_in_every_iteration_leaves_the_steps_replayed(loss):
    envs = rltrain.make_env("Pendulum-v1")
    made = getattr(rltrain, f"make_{loss}_loss")(envs.specs, torch.nn.Linear)
    collector = rltrain.make_collector(envs, made.actor, frames_per_batch=4, init_random_frames=0)
    settings = {"epochs": 1} if made.on_policy else {"replay_buffer": rltrain.make_replay_buffer(envs, size=50)}
    trainer = rltrain.make_trainer(collector, made, total_frames=48, batch_size=2, hooks=[rename], **settings)
    assert trainer.train()["runtime"] == "native"


@pytest.mark.parametrize("runtime", ["eager", "native"])
def test_objectives_and_targets_keep_their_intervals_within_a_call(runtime):
    results = []
    for counts in ([1] * 45, [3, 42]):
        torch.manual_seed(0)
        learner = learner_of(loss := Regression(interval=4, target_interval=7, lr=0.1, tau=0.5), runtime)
        for count in counts:
            learner.update(count)
        assert (learner.updates, learner.optimiser("fit").steps) == (45, 11)
        results.append(flat(loss))
    assert torch.equal(*results)


class Counting(Sampler):
    """Its batch is the number of the update."""

    def __init__(self):
        super().__init__()
        self.number, self.calls = torch.zeros(1, 3), []

    def refill(self):
        self.refill_many(1)

    def refill_many(self, updates):
        self.number.fill_(sum(self.calls))
        self.calls.append(min(updates, 4))
        return self.calls[-1]

    def read(self):
        batch = Batch(obs=self.number)
        batch.log("number", self.number)
        return batch

    def write_back(self, batch):
        self.number.add_(1)


@pytest.mark.parametrize(("wrapper", "calls"), [(Adding, [4, 4, 2]), (Settling, [1] * 10), (Writing, [1] * 10)])
def test_a_sampler_of_ones_own_may_refill_for_many_updates(wrapper, calls):
    learner = learner_of(Regression(), sampler=wrapper(own := Counting()))
    learner.learn(10, 0.0)
    learner.report()
    assert own.calls == calls
    assert learner.metrics.pop_means(10, learner.ranks)["number"] == np.mean(range(10))


@pytest.mark.parametrize("ready", [0, 3])
def test_a_refill_for_no_updates_or_too_many_is_refused(ready):
    sampler = Counting()
    sampler.refill_many = lambda updates: ready
    with pytest.raises(InputError, match=f"must return 1 to 2, not {ready}"):
        learner_of(Regression(), sampler=sampler).learn(2, 0.0)
