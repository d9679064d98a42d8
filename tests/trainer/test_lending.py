"""A rollout's memory is reused only where none of the user's code could keep it."""

import pytest
import torch

import rltrain
from rltrain.replay import Sampler


def trainer_with(transforms=(), n_step=1, **settings):
    torch.manual_seed(0)
    envs = rltrain.make_env("Pendulum-v1", transforms=[rltrain.VecNorm(), *transforms])
    loss = rltrain.make_sac_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=1, init_random_frames=10)
    replay = rltrain.make_replay_buffer(envs, size=20, n_step=n_step)
    return rltrain.make_trainer(collector, loss, total_frames=6, replay_buffer=replay, **settings)


@pytest.mark.parametrize("keeper", ["hook", "late hook", "transform", "sampler"])
def test_what_the_users_code_keeps_is_never_overwritten(keeper):
    kept = []

    class KeepingHook(rltrain.Hook):
        def on_batch(self, trainer, batch):
            kept.append(batch["obs"])

    class KeepingTransform(rltrain.Transform):
        def update(self, obs, reward, done):
            kept.append(reward)

    class KeepingSampler(Sampler):
        def add(self, rollout):
            kept.append(rollout["obs"])
            super().add(rollout)

    settings = {
        "hook": {"hooks": [KeepingHook()]},
        "transform": {"transforms": [KeepingTransform()]},
        "sampler": {"sampler": KeepingSampler},
    }
    trainer = trainer_with(**settings.get(keeper, {}))
    with trainer.running():
        trainer.hooks += [KeepingHook()] * (keeper == "late hook")
        while not trainer.done:
            trainer.step()
    assert len({each.sum().item() for each in kept}) == 6


def test_a_sampler_with_a_plan_of_its_own_can_feed_n_step_replay():
    class Planning(Sampler):
        def plan(self, frames, progress):
            return []

    assert trainer_with(n_step=3, sampler=Planning).train()["frames"] == 6


@pytest.mark.slow
def test_lent_frames_reach_replay_and_the_statistics_as_kept_ones_do():
    class Looking(rltrain.Hook):
        def on_batch(self, trainer, batch):
            pass

    def outcome(hooks):
        (trainer := trainer_with(hooks=hooks)).train()
        assert (trainer._lend is None) == bool(hooks)
        statistics = list(trainer.policy.transforms.buffers())
        return statistics, trainer.learning.buffer.sample(32).to_dict()

    torch.testing.assert_close(outcome([]), outcome([Looking()]), rtol=0, atol=0)


def test_episodes_that_end_in_lent_frames_are_logged():
    envs = rltrain.make_env("Pendulum-v1", max_episode_steps=3)
    loss = rltrain.make_sac_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=1, init_random_frames=10)
    replay = rltrain.make_replay_buffer(envs, size=20)
    trainer = rltrain.make_trainer(collector, loss, total_frames=9, replay_buffer=replay)
    with trainer.running():
        for _ in range(7):
            trainer.step()
        assert trainer._lend is not None
        assert trainer.metrics.state_dict()["sums"]["train/length"] == (6, 2)
        assert replay.storage["truncated"][:7].tolist() == [False, False, True] * 2 + [False]
