"""What the networks see of the past, against torch's own cell on each episode by itself."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

import rltrain
from rltrain import InputError
from rltrain.losses import PPOLoss, maker_of
from tests.memory.cues import Noise

ENVS = 3


def read_by_hand(memory, frames, state=None):
    """The cell's output after each observation of ``[time, env]`` frames and its successor, and its last state."""
    cell = nn.GRUCell(4, 8)
    cell.load_state_dict(memory.cell.state_dict())
    states, lasts = state or ([None] * ENVS, [torch.zeros(2)] * ENVS)
    now, following = (torch.zeros(*frames.shape, 8) for _ in range(2))
    with torch.no_grad():
        for time, env in np.ndindex(*frames.shape):
            frame = frames[time, env]
            now[time, env] = states[env] = cell(torch.cat([frame["obs"], lasts[env]]), states[env])
            lasts[env] = torch.cat([frame["action"].clamp(-1, 1), frame["reward"][None]])
            following[time, env] = cell(torch.cat([frame["next_obs"], lasts[env]]), states[env])
            if frame["terminated"] or frame["truncated"]:
                states[env], lasts[env] = None, torch.zeros(2)
    return now, following, (states, lasts)


def rows_of(obs, frames):
    """Which of the frames these random observations are."""
    return (obs[:, None] == frames["obs"].flatten(0, 1)).all(-1).float().argmax(1)


def shaped(frames):
    """As a hook may leave them. The policy acted on the env's own rewards."""
    return frames.clone().set("reward", frames["reward"] + 5)


def specs_of(envs, **settings):
    return rltrain.with_memory(envs.specs, "gru", size=8, last_reward=True, skip=False, **settings)


def off_policy(steps=40, batch_size=16, burn_in=40, **replay):
    envs = rltrain.make_env(Noise, num_envs=ENVS)
    loss = rltrain.make_sac_loss(specs_of(envs, sequence_length=4, burn_in=burn_in), seed=0)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=steps * ENVS, init_random_frames=30)
    buffer = rltrain.make_replay_buffer(envs, **{"size": 200} | replay)
    sampler = rltrain.make_trainer(
        collector, loss, total_frames=999, batch_size=batch_size, replay_buffer=buffer
    ).sampler
    sampler.add(shaped(frames := collector.collect()))
    return loss, sampler, buffer, frames


def draw(sampler):
    sampler.refill()
    return sampler.read()


@pytest.mark.parametrize(
    "replay", [{}, {"n_step": 3}, {"kind": "prioritized", "n_step": 2}, {"storage": "memmap", "prefetch": 2}], ids=str
)
def test_a_sequence_gives_each_row_the_past_of_its_own_episode(replay):
    loss, sampler, _, frames = off_policy(**replay)
    now, following, _ = read_by_hand(loss.critic.encoder, frames)
    for _ in range(10):
        batch = draw(sampler)
        rows = rows_of(batch.obs, frames)
        last = rows + (getattr(batch, "steps", 1) - 1) * ENVS
        assert len(rows) == 16
        torch.testing.assert_close(loss.critic.encoder(batch.obs), now.flatten(0, 1)[rows])
        torch.testing.assert_close(loss.critic.encoder(batch.next_obs), following.flatten(0, 1)[last])
    sampler.close()


def test_the_actor_acts_on_the_past_that_it_learns_from_in_the_warm_up_too():
    loss, _, _, frames = off_policy()
    torch.testing.assert_close(frames["memory"], read_by_hand(loss.actor.encoder, frames)[0])


def test_an_episode_changes_no_output_or_gradient_of_the_next():
    def later_episodes(change):
        loss, sampler, buffer, frames = off_policy()
        ends = (frames["terminated"] | frames["truncated"]).int()
        is_first_episode = (ends.cumsum(0) - ends == 0).flatten()
        for key in ("obs", "next_obs", "action", "env_reward"):
            buffer.storage[key][: len(is_first_episode)][is_first_episode] += change
        results = []
        for _ in range(10):
            batch, later = draw(sampler), ~is_first_episode[sampler.sample["index"]]
            values = loss.critic(batch.obs, batch.action) + loss.critic(batch.next_obs, batch.action)
            results += [values[:, later], *torch.autograd.grad(values[:, later].sum(), [*loss.critic.parameters()])]
        return results

    torch.testing.assert_close(later_episodes(0.0), later_episodes(5.0), rtol=0, atol=0)


@pytest.mark.parametrize(("steps", "size"), [(1, 200), (7, 200), (20, 22)])
def test_every_stored_frame_is_learned_from_equally_often(steps, size):
    _, sampler, buffer, _ = off_policy(steps, batch_size=40_000, burn_in=1, size=size)
    sampler.refill()
    counts = Counter(sampler.sample["index"].tolist())
    assert sorted(counts) == list(range(max(0, steps * ENVS - size), steps * ENVS))
    assert list(counts.values()) == pytest.approx([40_000 / len(buffer)] * len(buffer), rel=0.1)


def test_priorities_choose_the_sequences_and_the_weights_undo_that():
    _, sampler, buffer, _ = off_policy(10, batch_size=80_000, burn_in=1, kind="prioritized", alpha=1.0, beta=1.0)
    buffer.update_priorities(np.arange(30), np.where(np.arange(30) == 15, 21.0, 1.0))
    batch, index = draw(sampler), sampler.inner.sample["index"]
    # Frame 15 is in four of the 30 sequences, and each of those has 21 + 3 of the 4 * 50 of priority.
    assert (index == 15).sum() / 20_000 == pytest.approx(4 * 24 / 200, rel=0.03)
    weighted = index.bincount(batch.weight)
    assert (weighted / weighted.mean()).tolist() == pytest.approx([1] * 30, rel=0.1)


class Keeping(PPOLoss):
    def prepare(self, rollout):
        self.seen = [self.critic.encoder(obs.reshape(-1, 2)) for obs in (rollout.obs, rollout.next_obs)]
        return super().prepare(rollout) | {"after": rollout.next_obs}


@pytest.mark.parametrize(("steps", "length"), [(8, 4), (7, 3), (3, 16)])
def test_chunks_start_from_the_state_that_the_episode_had_reached(steps, length):
    envs = rltrain.make_env(Noise, num_envs=ENVS)
    loss = maker_of(Keeping)(specs_of(envs, sequence_length=length), seed=0)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=steps * ENVS)
    sampler, carried = rltrain.make_trainer(collector, loss, total_frames=999, batch_size=8).sampler, [None, None]
    for iteration in range(5):
        sampler.add(shaped(frames := collector.collect()))
        plan = sampler.plan(frames.numel() * (iteration > 0), 0)  # the first is as a warm-up
        acted, _, carried[0] = read_by_hand(loss.actor.encoder, frames, state=carried[0])
        now, following, carried[1] = read_by_hand(loss.critic.encoder, frames, state=carried[1])
        torch.testing.assert_close(frames["memory"], acted)
        if plan:
            torch.testing.assert_close(loss.seen, [now.flatten(0, 1), following.flatten(0, 1)])
            seen = set()
            for batch in (draw(sampler) for _ in range(plan[0])):
                seen.update((rows := rows_of(batch.obs, frames)).tolist())
                torch.testing.assert_close(loss.actor.encoder(batch.obs), acted.flatten(0, 1)[rows])
                torch.testing.assert_close(loss.critic.encoder(batch.obs), now.flatten(0, 1)[rows])
                torch.testing.assert_close(loss.critic.encoder(batch.after), following.flatten(0, 1)[rows])
                torch.testing.assert_close(
                    loss.actor.distribution(batch.obs).log_prob(batch.action), batch.old_log_prob
                )
            assert len(seen) == frames.numel()
        for parameter in loss.parameters():  # as the updates would
            parameter.data.add_(0.1 * torch.randn_like(parameter))


def test_an_env_that_starts_afresh_starts_the_critics_memory_afresh():
    envs = rltrain.make_env(Noise, num_envs=ENVS)
    loss = maker_of(Keeping)(specs_of(envs), seed=0)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=2 * ENVS)
    sampler = rltrain.make_trainer(collector, loss, total_frames=999).sampler
    for _ in range(2):
        sampler.end_episodes(range(ENVS))
        sampler.add(frames := collector.collect())
        sampler.plan(frames.numel(), 0)
    torch.testing.assert_close(loss.seen[0], read_by_hand(loss.critic.encoder, frames)[0].flatten(0, 1))


def test_a_buffer_whose_own_sampling_would_be_passed_over_is_refused():
    envs = rltrain.make_env(Noise)
    loss, buffer = rltrain.make_sac_loss(specs_of(envs)), rltrain.make_replay_buffer(envs, size=10)
    buffer.sample = lambda batch_size, out=None: out
    with pytest.raises(InputError, match="Override draw"):
        rltrain.make_trainer(None, loss, envs=envs, total_frames=1, replay_buffer=buffer)


def test_observations_that_a_loss_has_changed_are_refused_by_a_memory_and_not_by_others():
    loss, sampler, _, _ = off_policy()
    batch = draw(sampler)
    assert nn.Linear(2, 5)(batch.obs).shape == (16, 5)
    with pytest.raises(InputError, match="without their past"):
        loss.actor(batch.obs + 1)
