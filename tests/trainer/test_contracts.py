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
from rltrain.models import Actor
from rltrain.replay import Sampler
from tests.support import ROOT, final_weights, series, train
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


@pytest.mark.slow
def test_a_stateful_actor_is_resumed_in_mid_episode_evaluated_loaded_and_exported(capsys):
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
    assert run_command(["export", str(run), "--format", "pt2"]) == 0
    exported, state = torch.export.load(run / "policy.pt2").module(), torch.zeros(2, 2)
    for obs in ([[1.0], [-1.0]], [[0.0], [0.0]]):
        actions, state = exported(torch.tensor(obs), state)
        assert actions[:, 0].tolist() == pytest.approx([1, -1], abs=0.01)


@pytest.mark.slow
def test_a_sampler_that_a_config_names_is_resumed():
    Path("conf/loss").mkdir(parents=True)
    Path("conf/loss/mine.yaml").write_text(f"_target_: {OUTSIDE}:Imitation\n")
    setting = ["--config-dir=conf", "loss=mine", f"env.id={OUTSIDE}:Cue", f"trainer.sampler._target_={OUTSIDE}:Aging"]
    with pytest.raises(InputError, match=r"trainer\.sampler\.decay must be"):
        train(*setting, "trainer.sampler.decay=slowly")
    calm, run = (train(*setting, "trainer.sampler.decay=0.9", f"trainer.total_frames={n}").folder for n in (30, 6))
    assert run_command(["resume", str(run), "trainer.total_frames=30"]) == 0
    np.testing.assert_equal(final_weights(run), final_weights(calm))


class Doubling(Halved):
    def add(self, rollout):
        super().add(torch.cat([rollout, rollout], 1))

    def read(self):
        batch = super().read()
        batch.log("rows", torch.zeros(()) + len(batch.target))
        return batch


def test_an_on_policy_loss_learns_from_all_that_its_sampler_passes_on(tmp_path):
    _, loss, collector = parts(loss=OnPolicyImitation, init_random_frames=8)
    settings = {"total_frames": 18, "batch_size": 5, "epochs": 2, "sampler": Doubling, "folder": tmp_path}
    assert rltrain.make_trainer(collector, loss, **settings).train()["updates"] == 2 * 3  # only the third rollout
    assert series(tmp_path, "rows") == [(5 + 5 + 2) / 3]


def test_an_n_step_transition_never_runs_on_into_a_copy():
    class Twice(Halved):
        def add(self, rollout):
            super().add(rollout)
            super().add(rollout)

    envs, loss, collector = parts()
    buffer = rltrain.make_replay_buffer(envs, size=100, n_step=2)
    with pytest.raises(InputError, match="Call end_episodes before another add"):
        rltrain.make_trainer(collector, loss, total_frames=6, replay_buffer=buffer, sampler=Twice).train()


def test_an_actors_memory_may_be_named_frames():
    class Counting(Actor):
        def initial_state(self, count):
            return {"frames": torch.zeros(count, 1)}

        def act(self, obs, first, state, explore):
            return state["frames"].add_(0.25).clone()

    collector = rltrain.make_collector(rltrain.make_env("Pendulum-v1"), Counting(), frames_per_batch=3)
    assert collector.collect()["action"].flatten().tolist() == [0.25, 0.5, 0.75]


def effort_of(env_id, **settings):
    envs = rltrain.make_env(env_id, **settings)
    return rltrain.make_collector(envs, rltrain.make_ddpg_loss(envs.specs).actor).collect()["effort"].item()


def test_a_wrappers_field_is_kept_and_summed_over_a_frame_skip_inside_which_it_lies():
    assert effort_of(f"{OUTSIDE}:effortful_pendulum", frame_skip=4) == 4
    assert effort_of("Pendulum-v1", frame_skip=4, wrappers=[f"{OUTSIDE}:Effort"]) == 1


@pytest.mark.parametrize(("value", "dtype"), [(0.9, "int64"), (1e300, "float32"), (2, "bool"), (256, "uint8")])
def test_a_value_that_its_field_cannot_hold_is_refused(value, dtype):
    with pytest.raises(RunError, match=f"that {dtype} can hold"):
        effort_of("Pendulum-v1", wrappers=[{"_target_": f"{OUTSIDE}:Effort", "value": value, "dtype": dtype}])


def test_a_sampler_without_a_buffer_serves_a_shipped_loss_at_the_rate_that_is_set():
    class Latest(Sampler):
        def setup(self, context):
            super().setup(context)
            self.frames = {name: torch.ones(4, 3) for name in ("obs", "next_obs")} | {"action": torch.zeros(4, 1)}
            self.frames |= {"reward": torch.ones(4), "terminated": torch.ones(4, dtype=torch.bool)}

        def read(self):
            return self.context.batch(self.frames)

    envs = rltrain.make_env("Pendulum-v1")
    settings = {"envs": envs, "total_frames": 5, "updates_per_frame": 4, "sampler": Latest}
    assert rltrain.make_trainer(None, rltrain.make_ddpg_loss(envs.specs), **settings).train()["updates"] == 20


def test_a_trainer_without_a_collector_stores_the_actors_fields():
    envs, loss, collector = parts()
    settings = {"envs": envs, "total_frames": 200, "replay_buffer": rltrain.make_replay_buffer(envs, size=8)}
    trainer = rltrain.make_trainer(None, loss, sampler=Halved, **settings)
    trainer.sampler.add(collector.collect())
    trainer.train()
    assert loss.actor.weight.item() == pytest.approx(0.5, abs=0.01)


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


def test_the_manuals_actor_forgets_at_the_start_of_an_episode():
    (example,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "contracts.md").read_text(), re.DOTALL)
    exec(example, names := {"rltrain": rltrain, "torch": torch})
    actor = names["Smoothing"](torch.nn.Identity(), 1)
    rollout = rltrain.make_collector(rltrain.make_env(f"{OUTSIDE}:Cue"), actor, frames_per_batch=8).collect()
    np.testing.assert_allclose(rollout["action"].abs().flatten(), np.tanh([1, 0.9, 0.81, 0.729] * 2), rtol=1e-5)


def test_the_manuals_example_runs_natively():
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "contracts.md").read_text(), re.DOTALL)
    exec(example, names := {})
    assert (names["summary"]["updates"], names["summary"]["runtime"]) == (10, "native")


def test_an_update_follows_its_samplers_python_attributes():
    stale = []

    class Switching(Halved):
        scale, seen = 0.0, torch.zeros(())

        def plan(this, frames, progress):
            if progress > 0.5:
                this.scale = 1.0
            return super().plan(frames, progress)

        def read(this):
            this.seen.fill_(this.scale)
            return super().read()

        def settle(self):
            stale.append(self.seen.item() != self.scale)

    envs, loss, collector = parts()
    buffer = rltrain.make_replay_buffer(envs, size=100)
    summary = rltrain.make_trainer(collector, loss, total_frames=300, replay_buffer=buffer, sampler=Switching).train()
    assert (summary["runtime"], len(stale), sum(stale)) == ("native", 300, 0)
