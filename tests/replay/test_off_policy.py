import numpy as np
import pytest
import torch

import rltrain
from rltrain.core.errors import InputError, RunError
from rltrain.losses import Loss, Objective
from rltrain.replay import make_replay_buffer
from rltrain.replay.make import make_sampler
from rltrain.runtime import Runtime
from rltrain.trainer.learner import Learner
from rltrain.transforms import RewardClip, VecNorm
from tests.replay.parts import blank_envs, rollout_of
from tests.support import series, tiny, train

FIELDS = ("obs", "next_obs", "reward", "discount", "weight")
ROWS = 64
runtimes = pytest.mark.parametrize("runtime", ["eager", "native"])


class Spy(Loss):
    """Keeps the batch that it saw. ``errors`` makes the priorities from a batch."""

    def __init__(self, errors=None, interval=1, **settings):
        super().__init__(**settings)
        self.errors, self.interval = errors, interval
        self.value = torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("seen", torch.zeros(ROWS, len(FIELDS)))

    def objectives(self):
        return [Objective("spy", self.look, self.value, self.interval)]

    def look(self, batch):
        self.seen.copy_(torch.stack([getattr(batch, name).flatten() for name in FIELDS], 1))
        if self.errors is not None:
            batch.priority = self.errors(batch)
        return self.value.square()

    def by_obs(self):
        """For each observation seen: its successor, reward and discount."""
        return {obs: rest for obs, *rest, _ in self.seen.tolist()}


def replay_for(envs, loss, runtime, **settings):
    sampler = make_sampler(loss, make_replay_buffer(envs, size=16, **settings), ROWS, None, 1, seed=0)
    return Learner(loss, envs.transforms, sampler, envs.schema, Runtime(runtime))


def learn(learner, rollout, progress=0):
    learner.sampler.add(rollout)
    learner.learn(rollout.numel(), progress)


@runtimes
@pytest.mark.parametrize("n_step", [1, 3])
def test_stored_observations_are_normalised_by_the_statistics_of_the_moment(runtime, n_step):
    envs, loss = blank_envs(transforms=[VecNorm(rewards=False)]), Spy()
    replay, tens = replay_for(envs, loss, runtime, n_step=n_step), rollout_of(envs, [0], obs=[10], next_obs=[10])
    learn(replay, tens)
    envs.transforms.update(rollout_of(envs, [0, 0], obs=[15, 25]), torch.device("cpu"))  # mean 20, spread 5
    learn(replay, tens)
    assert loss.seen[:, :2].flatten().tolist() == pytest.approx([-2] * 2 * ROWS)


@runtimes
@pytest.mark.parametrize(("flag", "goes_on"), [("truncated", 1), ("terminated", 0)])
def test_a_sum_of_three_steps_stops_at_an_episodes_end_and_at_the_newest_frame(runtime, flag, goes_on):
    envs, loss = blank_envs(), Spy(gamma=0.5)
    frames = {"obs": [0, 1, 10, 11, 12, 13], "next_obs": [1, 2, 11, 12, 13, 14], flag: [0, 1, 0, 0, 0, 0]}
    learn(replay_for(envs, loss, runtime, n_step=3), rollout_of(envs, [1, 2, 100, 8, 4, 16], **frames))
    assert loss.by_obs() == {
        0: [2, 2, 0.25 * goes_on],
        1: [2, 2, 0.5 * goes_on],
        10: [13, 105, 0.125],
        11: [14, 14, 0.125],
        12: [14, 12, 0.25],
        13: [14, 16, 0.5],
    }


@runtimes
def test_each_reward_is_transformed_before_the_sum_which_uses_the_current_gamma(runtime):
    envs, loss = blank_envs(transforms=[RewardClip(low=0.5, high=1)]), Spy(gamma=0.5)
    replay = replay_for(envs, loss, runtime, n_step=3)
    learn(replay, rollout_of(envs, [10, 10]))
    assert loss.by_obs() == {0: [2, 1.5, 0.25], 1: [2, 1, 0.5]}  # the steps that were not taken are not clipped up
    loss.gamma = 0.25
    learn(replay, rollout_of(envs, [-10], obs=[2], next_obs=[3]))
    assert loss.by_obs()[0] == [3, 1 + 0.25 + 0.5 / 16, 1 / 64]


def test_a_sum_of_steps_leaves_nothing_to_torch():
    envs = blank_envs()
    replay = replay_for(envs, Spy(), "native", n_step=3)
    learn(replay, rollout_of(envs, [1, 2]))
    assert replay.runtime.left_to_torch() == {"the update": []}


@pytest.mark.parametrize(("fresh_envs", "expected"), [([0], [2, 2, 0.25]), ([], [11, 27, 0.125])])
def test_no_sum_crosses_from_a_saved_episode_into_a_fresh_one(fresh_envs, expected):
    envs, loss = blank_envs(), Spy(gamma=0.5)
    saved, resumed = (replay_for(envs, loss, "eager", n_step=3) for _ in range(2))
    learn(saved, rollout_of(envs, [1, 2]))
    resumed.sampler.load_state_dict(saved.sampler.state_dict())
    resumed.sampler.end_episodes(fresh_envs)
    learn(resumed, rollout_of(envs, [100], obs=[10], next_obs=[11]))
    assert loss.by_obs()[0] == expected


@runtimes
@pytest.mark.parametrize("interval", [1, 3])
def test_errors_become_priorities_and_priorities_weights_annealed_by_progress(runtime, interval):
    envs, loss = blank_envs(), Spy(errors=lambda batch: batch.reward, interval=interval)
    replay = replay_for(envs, loss, runtime, kind="prioritized", alpha=1, beta=0, eps=1e-12)
    learn(replay, rollout_of(envs, [1, 4, -4, 1, 4, 4]), progress=0.5)
    assert replay.sampler.inner.buffer.priorities == pytest.approx([1, 4, 4, 1, 4, 4])
    assert {(abs(row[2]), row[4]) for row in loss.seen.tolist()} == {(1, 1), (4, 0.5)}


@runtimes
@pytest.mark.parametrize(
    ("errors", "error", "message"),
    [
        (None, InputError, "Spy gives none"),
        (lambda batch: batch.reward.mean(), InputError, "one error for each of 64 rows"),
        (lambda batch: batch.reward.log(), RunError, "became nan"),
    ],
)
def test_a_loss_without_usable_errors_is_told_so(runtime, errors, error, message):
    envs = blank_envs()
    replay = replay_for(envs, Spy(errors), runtime, kind="prioritized")
    with pytest.raises(error, match=message):
        learn(replay, rollout_of(envs, [-1, 5]))
    assert replay.sampler.inner.buffer.priorities.tolist() == [1, 1]


def actions_of(run):
    policy = rltrain.load_policy(run.folder)
    return [policy(obs).tolist() for obs in np.eye(3, dtype=np.float32)]


def test_importance_weights_reach_the_loss():
    def first_losses(beta):
        """The runs draw the same rows until their weights make them differ."""
        common = [*tiny("sac", frames=80), "env.id=Pendulum-v1", "runtime=eager", "replay_buffer=prioritized"]
        run = train(*common, f"replay_buffer.beta={beta}", f"replay_buffer.final_beta={beta}")
        return series(run.folder, "loss/critic")[0]

    assert first_losses(beta=1) < 0.8 * first_losses(beta=0)  # no weight is above 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["uniform", "prioritized"])
def test_all_options_together_run_natively_and_repeat_in_either_storage(kind):
    common = [*tiny("sac"), "env.id=Pendulum-v1", "env.num_envs=2", "runtime=native", "transforms=vecnorm"]
    common += [f"replay_buffer={kind}", "replay_buffer.size=75", "replay_buffer.n_step=3", "replay_buffer.prefetch=2"]
    runs = [train(*common, f"replay_buffer.storage={storage}") for storage in ("memmap", "memmap", "memory")]
    assert runs[0].summary["runtime"] == "native"
    assert actions_of(runs[0]) == actions_of(runs[1]) == actions_of(runs[2])


@pytest.mark.slow
def test_images_train_natively_through_every_option():
    options = ["replay_buffer.size=75", "replay_buffer.n_step=2", "replay_buffer.prefetch=1"]
    common = [*tiny("ddpg", 96), "env.id=ReplayFilm-v0", "runtime=native", "replay_buffer=prioritized", *options]
    first, second = (train(*common, f"replay_buffer.storage={storage}") for storage in ("memory", "memmap"))
    assert series(first.folder, "loss/critic") == series(second.folder, "loss/critic") != []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "terminates", "value"),
    # Of an episode's five frames, two sum three rewards and bootstrap, and three sum what is left:
    # 5 V = 2 (2.71 + 0.729 V) + 2.71 + 1.9 + 1.
    [("uniform", False, 10), ("prioritized", False, 10), ("uniform", True, 3.114)],
)
def test_three_step_values_tend_to_the_true_ones(kind, terminates, value):
    env = ["env.id=ReplaySteady-v0", f"+env.kwargs.terminates={terminates}"]
    loss = ["loss.gamma=0.9", "loss.tau=0.05", "loss.lr=3e-3", "trainer.updates_per_frame=1", "trainer.batch_size=128"]
    run = train(*tiny("ddpg", 3000), *env, *loss, f"replay_buffer={kind}", "replay_buffer.n_step=3")
    assert series(run.folder, "value/mean")[-1] == pytest.approx(value, rel=0.05)
