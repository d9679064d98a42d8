"""Whole runs on a simulated device, which refuses to mix its tensors with the host's and counts what crosses."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.replay import make_replay_buffer
from rltrain.trainer.learner import Learner
from tests.devices.simulated import DEVICE, Accelerator, traffic
from tests.replay.parts import blank_envs, rollout_of
from tests.support import assert_same_run, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")

PENDULUM = ["env.id=Pendulum-v1", "env.num_envs=2", "transforms=vecnorm"]
SHORT = ["runtime=eager", "recorder.episodes=1", "recorder.max_steps=3", "trainer.progress=false", "threads=1"]
FEW = ["collector.init_random_frames=16", "collector.frames_per_batch=4", "trainer.updates_per_frame=0.5"]
WRAPPING = ["replay_buffer=prioritized", "replay_buffer.size=21", "replay_buffer.n_step=3"]
ON_HOST = ["replay_buffer.storage=memmap", "replay_buffer.prefetch=2"]
REMEMBERING = ["memory.size=8", "memory.sequence_length=4", "memory.last_reward=true"]
SCHEDULED = ["loss.schedules.tau=linear", f"+trainer.hooks.own._target_={__name__}:Reset"]


class Reset(rltrain.Hook):
    def on_iteration_end(self, trainer):
        if trainer.frames == 20:
            trainer.reset_networks(trainer.loss.critic)


RUNS = {
    "ppo": [*tiny("ppo", 32), *PENDULUM, "collector.frames_per_batch=16", "trainer.batch_size=10"],
    "ppo-choices": [*tiny("ppo", 16), "env.id=Blackjack-v1", "collector.frames_per_batch=16"],
    "sac": [*tiny("sac", 28), *PENDULUM, *FEW, *WRAPPING, "loss.noise=gsde"],
    "redq": [*tiny("redq", 24), *PENDULUM, *FEW, *WRAPPING, *ON_HOST, "loss.actor_interval=2"],
    "ddpg": [*tiny("ddpg", 24), *PENDULUM, *FEW, "loss.noise=ou", "loss.final_noise_std=0.05"],
    "adamw": [*tiny("sac", 24), *PENDULUM, *FEW, "optimizer=adamw", "optimizer.amsgrad=true", *SCHEDULED],
    "sgd": [*tiny("td3", 24), *PENDULUM, *FEW, "optimizer=sgd", "optimizer.momentum=0.5", "optimizer.dampening=0.1"],
    "ppo-memory": [*tiny("ppo", 32), *PENDULUM, "collector.frames_per_batch=16", "memory=lstm", *REMEMBERING],
    "sac-memory": [*tiny("sac", 24), *PENDULUM, *FEW, *WRAPPING, "memory=gru", *REMEMBERING, "memory.burn_in=2"],
    "ddpg-images": [*tiny("ddpg", 20), "env.id=ReplayFilm-v0", *FEW, "replay_buffer.size=50"],
}


@contextmanager
def on_device(free=10**9):
    update = Learner.update

    def update_without_traffic(learner, *count):
        before = traffic.copy()
        assert learner.device == DEVICE
        update(learner, *count)
        assert traffic == before

    with (
        Accelerator(),
        mock.patch("rltrain.runs.ranks.resolve_device", return_value=DEVICE),
        mock.patch("rltrain.replay.replay_sampler.free_memory", return_value=free),
        mock.patch.object(Learner, "update", update_without_traffic),
    ):
        yield


@pytest.mark.parametrize(
    "name", ["ppo", "sac", *(pytest.param(name, marks=pytest.mark.slow) for name in RUNS if name not in ("ppo", "sac"))]
)
def test_a_run_on_a_device_is_the_run_on_the_cpu_and_its_updates_move_nothing(name):
    expected = train(*RUNS[name], *SHORT)
    with on_device():
        found = train(*RUNS[name], *SHORT)
    assert found.summary["updates"] > 0
    assert_same_run(found.folder, expected.folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_checkpoint_moves_to_a_device_and_back(name):
    def resume(run, frames):
        assert run_command(["resume", str(run.folder), f"trainer.total_frames={frames}"]) == 0

    moved, stayed = (train(*RUNS[name], *SHORT) for _ in range(2))
    with on_device():
        resume(moved, 48)
    resume(moved, 64)
    resume(stayed, 48)
    resume(stayed, 64)
    assert_same_run(moved.folder, stayed.folder)


@pytest.mark.parametrize(
    ("settings", "free", "why_not"),
    [
        ({}, 10**9, None),
        ({}, 1000, "more than half"),
        ({"storage": "memmap"}, 10**9, "memmap"),
        ({"prefetch": 1}, 10**9, "prefetch"),
    ],
)
def test_only_row_numbers_cross_for_a_sample_unless_replay_has_to_stay_on_the_host(settings, free, why_not, caplog):
    caplog.set_level("INFO", "rltrain")
    envs = blank_envs()
    buffer = make_replay_buffer(envs, size=100, **settings)
    buffer.add(rollout_of(envs, [5, 6, 7]))
    with on_device(free):
        sampler = trainer_without_collector(envs, buffer).sampler
        sampler.refill()
        traffic.clear()
        sampler.refill()
        assert sampler.read().next_obs.flatten().tolist() == (sampler.sample["index"] + 1).tolist()
    buffer.close()
    # For each row a weight, and either a row number or two observations, an action, a reward and two flags.
    assert traffic["up"] == 10 * (4 + (18 if why_not else 8))
    assert (why_not in caplog.text) if why_not else not caplog.text


def trainer_without_collector(envs, buffer):
    loss = rltrain.make_ddpg_loss(envs.specs, lambda *sizes: torch.nn.Linear(*sizes)).to(DEVICE)
    return rltrain.make_trainer(None, loss, envs=envs, total_frames=1, batch_size=10, replay_buffer=buffer)


def test_the_devices_frames_follow_a_saved_state_that_replaces_them():
    envs = blank_envs()
    buffer, other = (make_replay_buffer(envs, size=8) for _ in range(2))
    buffer.add(rollout_of(envs, [0, 0]))
    other.add(rollout_of(envs, [0, 0], obs=[10, 11]))
    with on_device():
        sampler = trainer_without_collector(envs, buffer).sampler
        sampler.refill()
        sampler.load_state_dict({"owed": 0, "buffer": other.state_dict()})
        sampler.refill()
        assert sampler.read().obs.flatten().tolist() == (sampler.sample["index"] + 10).tolist()
