"""Rollouts that lie on the simulated device, in all that takes one."""

from typing import ClassVar

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import rltrain
from rltrain.core.transfers import to_host
from rltrain.core.tree import leaves, map_leaves
from rltrain.replay import make_replay_buffer
from rltrain.trainer.metrics import EpisodeMetrics, Metrics
from rltrain.transforms import VecNorm
from tests.devices.simulated import DEVICE, Accelerator, traffic
from tests.devices.test_placement import WRAPPING, on_device, trainer_without_collector
from tests.hooks.test_batched import Fuse
from tests.replay.parts import NUMBER, NaiveReplay, blank_envs, random_rollout
from tests.support import final_weights, series, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")


def moved(rollout):
    there = map_leaves(lambda tensor: (tensor.float() if tensor.dtype == torch.float64 else tensor).to(DEVICE), rollout)
    return TensorDict(there, batch_size=rollout.batch_size)


def test_tensors_of_any_type_and_layout_come_in_one_transfer():
    given = {"flags": torch.rand(3) > 0.5, "turned": torch.rand(2, 5).T, "one": torch.tensor(7), "none": torch.ones(0)}
    with Accelerator():
        there = {key: tensor.to(DEVICE) for key, tensor in given.items()}
        traffic.clear()
        torch.testing.assert_close(to_host(there), given, rtol=0, atol=0)
    assert traffic["read"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "size", "n_step"), [("uniform", 7, 1), ("prioritized", 20, 3)])
def test_replay_holds_the_same_frames_whichever_side_each_rollout_came_from(kind, size, n_step):
    envs = blank_envs(spaces.Dict(a=NUMBER, b=spaces.Discrete(2)), num_envs=3)
    buffer = make_replay_buffer(envs, kind=kind, size=size, n_step=n_step)
    naive, random = NaiveReplay(size, 3, n_step), np.random.default_rng(0)
    with on_device():
        sampler = trainer_without_collector(envs, buffer).learning
        for turn in range(14):
            naive.add(rollout := random_rollout(envs, 1 + turn % 3, random))
            rollout = rollout if turn % 5 == 3 else moved(rollout)
            traffic.clear()
            sampler.add(rollout)
            assert turn % 5 >= 3 or traffic["read"] == traffic["up"] == 0
            if turn % 2:
                naive.end_episode(turn % 3)
                sampler.end_episodes([turn % 3])
            sampler.plan(1, 0.0)
            sampler.refill()
            sample = map_leaves(torch.Tensor.cpu, buffer.ring.resident.read())
            naive.check(sample | {"index": sampler.sample["index"]})
            if turn % 4 == 1:
                naive.check(buffer.sample(30))
        restored = make_replay_buffer(envs, kind=kind, size=size, n_step=n_step)
        sampler.add(moved(rollout := random_rollout(envs, 2, random)))
        restored.load_state_dict(buffer.state_dict())
    naive.add(rollout)
    naive.check(restored.sample(100))


def test_replay_on_the_host_takes_a_rollout_in_one_transfer_and_says_so_once(caplog):
    caplog.set_level("INFO", "rltrain")
    envs, naive = blank_envs(num_envs=3), NaiveReplay(50, 3)
    buffer = make_replay_buffer(envs, size=50)
    with on_device(free=0):
        sampler = trainer_without_collector(envs, buffer).sampler
        for seed in range(2):
            naive.add(rollout := random_rollout(envs, 2, np.random.default_rng(seed)))
            traffic.clear()
            sampler.add(moved(rollout))
            assert traffic["read"] == 1
    naive.check(buffer.sample(50))
    assert caplog.text.count("each rollout is copied to the host") == 1


@pytest.mark.parametrize("decay", [1.0, 0.99])
def test_vecnorm_measures_on_the_device_what_it_does_on_the_host(decay):
    space = spaces.Box(-np.inf, np.inf, (2,))
    there, here = (blank_envs(space, 40, transforms=[VecNorm(gamma=0.9, decay=decay)]) for _ in range(2))
    with Accelerator():
        there.transforms.to(DEVICE)
        for seed in range(3):
            rollout = random_rollout(here, 5, np.random.default_rng(seed))
            rollout["obs"][..., 1] = 1234.567  # float32 sums would give it a variance
            here.transforms.update(rollout, torch.device("cpu"))
            traffic.clear()
            there.transforms.update(moved(rollout), DEVICE)
            assert traffic["down"] < 50
            for envs in (there, here):
                envs.transforms.end_episodes([3, 7])
            if seed == 1:
                there.transforms.load_state_dict(there.transforms.state_dict())
        found = dict(leaves(there.transforms.state_dict()))
        for path, expected in leaves(here.transforms.state_dict()):
            value = found[path].cpu() if isinstance(expected, torch.Tensor) else found[path]
            np.testing.assert_allclose(value, expected, rtol=1e-4, atol=1e-6, err_msg=str(path))


@pytest.mark.parametrize("place", [lambda rollout: rollout, moved], ids=["host", "device"])
def test_only_the_episodes_that_end_are_logged(place):
    fields = {"episode_length": [[0, 4, 0], [2, 1, 0]], "episode_return": [[9.0, 1.0, 9.0], [2.0, 4.5, 9.0]]}
    metrics = Metrics()
    with Accelerator():
        rollout = place(TensorDict(fields, batch_size=[2, 3]))
        traffic.clear()
        EpisodeMetrics(metrics, ["one"] * 3).add(rollout)
    assert metrics.state_dict()["sums"] == {"train/return": (7.5, 3), "train/length": (7, 3)}
    assert traffic["read"] <= 1


class Meter(rltrain.Hook):
    """Notes the traffic of each iteration."""

    seen: ClassVar = []

    def on_batch(self, trainer, batch):
        assert batch["obs"].device == DEVICE

    def on_iteration_end(self, trainer):
        self.seen.append(traffic.copy())
        traffic.clear()


ON_POLICY = [*tiny("ppo"), "trainer.batch_size=4096"]
OFF_POLICY = [*tiny("sac"), *WRAPPING, "replay_buffer.size=5000", "collector.init_random_frames=0"]


def fuses(loss, num_envs, iterations):
    frames = 2 * num_envs
    sizes = [f"env.num_envs={num_envs}", f"collector.frames_per_batch={frames}"]
    rate = [f"trainer.updates_per_frame={1 / frames}"] * (loss is OFF_POLICY)
    env = [f"env.id={Fuse.__module__}:Fuse", "env.log_info.burnt=[sum,max]", "transforms=vecnorm", "runtime=eager"]
    return [*loss, *sizes, *rate, *env, f"trainer.total_frames={iterations * frames}", "trainer.log_interval=1"]


@pytest.mark.slow
@pytest.mark.parametrize("loss", [ON_POLICY, OFF_POLICY], ids=["ppo", "sac"])
def test_what_the_host_reads_of_a_tensor_env_does_not_grow_with_its_envs(loss):
    read = []
    for num_envs in (16, 256):
        with on_device():
            run = train(*fuses(loss, num_envs, 3), f"+trainer.hooks.meter._target_={__name__}:Meter")
        read.append((Meter.seen[-1]["read"], Meter.seen[-1]["down"]))
    assert read[0] == read[1]
    expected = train(*fuses(loss, 256, 3))
    for tag in ("train/return", "train/length", "train/info/burnt_sum", "train/info/burnt_max", "value/mean"):
        assert series(run.folder, tag) == pytest.approx(series(expected.folder, tag), rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_a_run_whose_replay_is_filled_on_the_device_is_evaluated_there_and_resumes_exactly():
    settings = ["recorder.episodes=5", "replay_buffer.size=21", "replay_buffer.final_beta=0.4"]
    with on_device():
        whole, halves = (train(*fuses(OFF_POLICY, 4, count), *settings) for count in (6, 3))
        rltrain.resume(halves.folder, {"trainer.total_frames": 48})
    np.testing.assert_equal(final_weights(whole.folder), final_weights(halves.folder))
    assert series(whole.folder, "eval/return_mean")[-1] == series(halves.folder, "eval/return_mean")[-1]
