"""The collector's tests that share one private Ray. test_ray.py runs them inside a network namespace."""

import os
import re
import signal
import socket
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import ray
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import Interrupted, RunError
from rltrain.distributed.cluster import connected
from tests.collectors.worlds import Constant, world
from tests.distributed import programs
from tests.envs.levels import Levels
from tests.support import collected_by, final_weights, read_summary, series, tiny, train


@pytest.fixture(scope="module", autouse=True)
def _private_ray():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "run it through test_ray.py"
    with connected(None, cpus=3, setting="address"):
        yield


def tagged(fault, *more):
    Path(fault).touch()
    env = f"env.id={programs.__file__}:Tagged", f"+env.kwargs.faults={Path.cwd()}"
    return *tiny("ddpg", 96), *env, "env.num_envs=1", "collector=ray", "collector.frames_per_batch=8", *more


def test_frames_are_the_envs_own_and_each_version_is_stored_once(monkeypatch):
    actor, stored, put = Constant(), [], ray.put
    settings = {"kind": "ray", "num_workers": 2, "frames_per_batch": 3 * 4, "max_lag": 2}
    with closing(rltrain.make_collector(world("Nested", num_envs=3), actor, **settings)) as collector:
        monkeypatch.setattr(ray, "put", lambda value: stored.append(value) or put(value))
        rollouts, lags = [], []
        for version in range(1, 6):
            rollouts.append(collector.collect())
            lags.append(collector.metrics()["collector/policy_lag"])
            with torch.no_grad():
                actor.weight.fill_(version / 16)
            actor.offset = version / 16
            collector.publish_policy()
    assert len(stored) == 5
    assert lags == [0, 1, 2, 2, 2]
    assert [rollout["action"].unique().tolist() for rollout in rollouts] == [[0], [0], [0], [0.125], [0.25]]
    frames = torch.cat(rollouts)
    counts = np.arange(20)[:, None] % [3, 5, 3]
    np.testing.assert_equal(frames["obs", "count"][..., 0].numpy(), counts)
    np.testing.assert_equal(frames["next_obs", "more", "1"][..., 0, 0, 0].numpy(), counts + 1)
    np.testing.assert_equal(frames["terminated"].numpy(), counts + 1 == [3, 5, 3])


class Keep(rltrain.Hook):
    """Looks at what the learner holds in the end."""

    seen = {}  # noqa: RUF012

    def on_end(self, trainer):
        self.seen["sample"] = trainer.learning.buffer.sample(4096)
        self.seen["vecnorm"] = trainer.policy.transforms.members[0]


def test_a_lost_worker_is_replaced_and_its_half_episode_ends_there():
    settings = "env.num_envs=2", "collector.num_workers=2", "collector.frames_per_batch=16", "replay_buffer.n_step=3"
    vecnorm = "transforms=vecnorm", "transforms.vecnorm.gamma=1"
    run = train(*tagged("crash", *settings, *vecnorm), f"+trainer.hooks.keep._target_={__name__}:Keep")
    assert (run.summary["status"], run.summary["frames"]) == ("finished", 96)
    assert series(run.folder, "collector/restarts")[-1] > 0
    assert "Replacement 1 of 3" in (run.folder / "train.log").read_text()
    sample = Keep.seen["sample"]
    (process, count), (next_process, next_count) = sample["obs"].T, sample["next_obs"].T
    assert len(process.unique()) == 3
    assert torch.equal(process, next_process)
    assert torch.equal(next_count - count, sample["steps"].float())
    # With rewards of 1, a return is its episode's length so far. The lost worker had delivered 8 of its 48 steps.
    returns = np.concatenate([np.arange(1, length + 1) for length in (48, 8, 40)])
    assert Keep.seen["vecnorm"].return_statistics.moments.mean == pytest.approx(returns.mean())


def test_changes_to_the_envs_survive_a_lost_worker_and_a_reopening():
    class Mortal(Levels):  # it can only be sent by value
        @property
        def pid(self):
            return os.getpid()

    def earned():
        return collector.collect()["reward"][-1].tolist(), collector.restarted_envs

    envs = rltrain.make_env([Mortal, Mortal(2.0)])
    with closing(rltrain.make_collector(envs, Constant(), kind="ray", num_workers=2)) as collector:
        envs.set("level", per_env=[3.0, 4.0])
        assert earned() == ([3, 4], [])
        os.kill(envs.get("pid")[1], signal.SIGKILL)
        assert envs.call("level_up") == [4, 5]
        assert [earned() for _ in range(3)] == [([3, 4], []), ([4, 5], [1]), ([4, 5], [])]
        state = collector.state_dict()
        collector.reopen()
        collector.load_state_dict(state)
        assert earned() == ([4, 5], [])


def test_a_stuck_worker_is_replaced_until_replacements_run_out():
    Path("always").touch()
    with pytest.raises(RunError, match=r"Worker 0 \(env 0\) failed: its process ended, and collector.max_restarts=1"):
        train(*tagged("hang", "collector.timeout=8", "collector.max_restarts=1", "hydra.run.dir=run"))
    assert re.search(r"lost at frame 8.*Replacement 1 of 1", Path("run/train.log").read_text())
    assert read_summary("run")["frames"] == 16  # a rollout from each of the two


def test_a_signal_does_not_wait_for_a_worker_and_in_the_resumed_run_an_env_s_own_error_keeps_its_traceback(capsys):
    with pytest.raises(Interrupted, match="Stopped by SIGTERM at frame 8"):
        train(*tagged(f"terminate-{os.getpid()}", "collector.max_lag=0", "hydra.run.dir=run"))
    assert Path("run/checkpoints/last-8").exists()

    Path(f"terminate-{os.getpid()}").rename("raise")
    assert run_command(["resume", "run"]) == 1
    said = capsys.readouterr().err
    assert "collector=ray steps its envs ahead of the checkpoint" in said
    assert re.search(r"(?s)Worker 0 \(env 0\) failed: .*the gearbox broke.*programs.py", said)
    assert read_summary("run")["frames"] == 16


def test_it_trains_exactly_as_local_workers_do():
    settings = *tiny("sac"), "env.id=Pendulum-v1", "env.num_envs=2", "env.max_episode_steps=20", "transforms=vecnorm"
    settings += "memory=gru", "memory.size=8", "memory.burn_in=2", "memory.last_reward=true"
    on_ray, local = (
        train(*settings, *kind, "collector.num_workers=1").folder for kind in (["collector=ray"], collected_by("async"))
    )
    np.testing.assert_equal(final_weights(on_ray), final_weights(local))
    assert series(on_ray, "collector/policy_lag") == series(local, "collector/policy_lag") != [0]
