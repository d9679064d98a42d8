"""Frame fields, samplers and stateful actors, added from outside the package."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import rltrain
from rltrain import FrameField, InputError, RunError
from rltrain.cli.main import run_command
from rltrain.losses import Batch
from rltrain.replay import Sampler
from tests.support import ROOT, final_weights, train
from tests.trainer.outside import Cue, Halved, Imitation, OnPolicyImitation, Remembering

OUTSIDE = "tests.trainer.outside"


def parts(kind="sync", env="Cue", loss=Imitation, **collector):
    envs = rltrain.make_env(f"{OUTSIDE}:{env}", num_envs=2)
    loss = loss(envs.specs)
    return envs, loss, rltrain.make_collector(envs, loss.actor, kind=kind, frames_per_batch=6, **collector)


@pytest.mark.parametrize("loss", [Imitation, OnPolicyImitation])
@pytest.mark.parametrize(
    "kind", ["sync", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("parallel", "async"))]
)
def test_a_field_a_sampler_and_a_stateful_actor_train_together(kind, loss):
    envs, loss, collector = parts(kind, loss=loss, init_random_frames=6)
    replay = {"replay_buffer": rltrain.make_replay_buffer(envs, kind="prioritized", size=50, n_step=2)}
    settings = {"epochs": 6} if loss.on_policy else replay
    recorder = rltrain.Recorder(episodes=6)
    trainer = rltrain.make_trainer(collector, loss, total_frames=300, sampler=Halved, recorder=recorder, **settings)
    summary = trainer.train()
    # Four steps that each pay 0.5. Without memory only the first would.
    assert trainer.evaluation["returns"] == pytest.approx([2] * 6, abs=0.01)
    assert summary["runtime"] == "native"


@pytest.mark.parametrize("env", ["Cue", "Cues"])
def test_added_fields_are_in_the_rollout_from_the_first_frame_of_the_warm_up(env):
    _, _, collector = parts(env=env, init_random_frames=6)
    rollout = torch.cat([collector.collect() for _ in range(8)])
    assert set(rollout["answer"].flatten().tolist()) == {-1, 1}
    assert torch.equal(rollout["memory"][..., 0], rollout["answer"])
    assert rollout["cost"][:5, 0].tolist() == [[1, 1], [1, 2], [1, 3], [1, 4], [1, 1]]
    follows_memory = (rollout["action"] == -0.5 * rollout["memory"])[..., 0].all(1)
    assert follows_memory.tolist() == [False] * 3 + [True] * 21


def test_an_n_step_transition_takes_each_field_from_the_step_that_it_names():
    envs, loss, collector = parts()
    buffer, loss.gamma = rltrain.make_replay_buffer(envs, size=50, n_step=3), 0.5
    sampler = rltrain.make_trainer(collector, loss, total_frames=1, replay_buffer=buffer, sampler=Halved).sampler
    for _ in range(4):  # three whole episodes of each env
        sampler.add(collector.collect())
    sampler.refill()
    batch = sampler.read()
    found = {(step, *cost) for step, cost in zip(batch.step.tolist(), batch.cost.tolist(), strict=True)}
    assert found == {(3, 1.75, 1 + 2 / 2 + 3 / 4), (4, 1.75, 2 + 3 / 2 + 4 / 4), (4, 1.5, 3 + 4 / 2), (4, 1, 4)}
    assert torch.equal(batch.target, batch.memory[:, 0] / 2)


def test_a_stateful_actor_is_resumed_in_mid_episode_evaluated_and_loaded(capsys):
    Path("conf/loss").mkdir(parents=True)
    Path("conf/loss/mine.yaml").write_text(f"_target_: {OUTSIDE}:Imitation\ntarget: answer\n")
    setting = ["--config-dir=conf", "loss=mine", f"env.id={OUTSIDE}:Cue", "collector.frames_per_batch=3"]
    calm, run = (train(*setting, f"trainer.total_frames={frames}").folder for frames in (300, 6))
    assert run_command(["resume", str(run), "trainer.total_frames=300"]) == 0
    np.testing.assert_equal(final_weights(run), final_weights(calm))

    capsys.readouterr()
    assert run_command(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx([4] * 10, abs=0.01)
    policy = rltrain.load_policy(run)
    for cue in (1, -1):
        assert [policy([obs])[0] for obs in (cue, 0, 0)] == pytest.approx([cue] * 3, abs=0.01)
        policy.reset()
    assert run_command(["export", str(run), "--format", "pt2"]) == 2
    assert "Remembering keeps state between steps" in capsys.readouterr().err


class Table(Sampler):
    def read(self):
        return Batch(memory=torch.ones(4, 1), target=torch.full((4,), 0.25))


def test_a_trainer_without_a_collector_learns_from_its_sampler_step_by_step(tmp_path):
    envs = rltrain.make_env(f"{OUTSIDE}:Cue")
    settings = {"sampler": Table, "recorder": rltrain.Recorder(episodes=2), "folder": tmp_path}
    trainer = rltrain.make_trainer(None, Imitation(envs.specs), envs=envs, total_frames=1000, **settings)
    with pytest.raises(InputError, match=r"with trainer\.running"):
        trainer.step()
    with trainer.running():
        for count in range(1, 201):
            trainer.step()
            assert trainer.updates == count
    assert trainer.summary()["eval_return_mean"] == pytest.approx(4 * 0.25, abs=0.01)
    assert trainer.summary()["stopped_by"] == "hook"
    assert (tmp_path / "checkpoints" / "last-200").is_dir()


def test_a_trainer_without_a_collector_learns_from_a_filled_buffer():
    envs = rltrain.make_env("Pendulum-v1")
    loss, buffer = rltrain.make_ddpg_loss(envs.specs), rltrain.make_replay_buffer(envs, size=8)
    buffer.add(rltrain.make_collector(envs, loss.actor, frames_per_batch=8).collect())
    settings = {"total_frames": 3, "batch_size": 4, "updates_per_frame": 2, "replay_buffer": buffer}
    assert rltrain.make_trainer(None, loss, envs=envs, **settings).train()["updates"] == 6
    assert len(buffer) == 8
    with pytest.raises(InputError, match="None and envs="):
        rltrain.make_trainer(None, loss, **settings)


@pytest.mark.parametrize(
    ("owner", "fields", "error", "message"),
    [
        (Cue, {"reward": FrameField()}, InputError, "'reward', and that name is taken"),
        (Cue, {"weight": FrameField()}, InputError, "'weight', and that name is taken"),
        (Cue, {"answer": (1,)}, InputError, "must be a FrameField"),
        (Cue, {"risk": FrameField()}, RunError, r"info\['risk'\] is None"),
        (Cue, {"cost": FrameField((3,))}, RunError, r"shape \[3\]"),
        (Remembering, {"answer": FrameField()}, InputError, "Remembering adds the frame field 'answer'"),
        (Remembering, {"memory": FrameField((2,))}, InputError, r"initial_state needs an entry .* \[2, 2\]"),
    ],
)
def test_a_wrong_field_is_refused_by_name(owner, fields, error, message, monkeypatch):
    monkeypatch.setattr(owner, "frame_fields", fields)
    with pytest.raises(error, match=message):
        parts()[2].collect()


def test_a_buffer_whose_frames_lack_a_field_is_refused():
    envs, loss, collector = parts()
    buffer = rltrain.make_replay_buffer(envs, size=8)
    buffer.add(collector.collect())
    with pytest.raises(InputError, match="holds frames without 'memory'"):
        rltrain.make_trainer(collector, loss, total_frames=1, replay_buffer=buffer)


def test_the_manuals_example_runs_natively():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "contracts.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert (names["summary"]["updates"], names["summary"]["runtime"]) == (10, "native")
