import json
import re
import weakref

import gymnasium as gym
import numpy as np
import pytest
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.replay import Sampler
from tests.support import assert_same_run, curve, read_metrics, series, tiny, train


def test_a_run_stops_at_the_first_batch_that_reaches_the_budget():
    summary = train("env.id=Pendulum-v1", *tiny("ppo", 130)).summary
    assert (summary["frames"], summary["updates"]) == (192, 3 * 2 * 2)


@pytest.mark.parametrize(("ratio", "updates"), [(0.1, 15), (1, 150), (2.5, 375)])
def test_updates_follow_the_ratio_after_the_warm_up(ratio, updates):
    batches = ["collector.frames_per_batch=20", "collector.init_random_frames=50"]
    summary = train("env.id=Pendulum-v1", *tiny("ddpg", 200), *batches, f"trainer.updates_per_frame={ratio}").summary
    assert summary["updates"] == updates


@pytest.mark.parametrize(("transforms", "is_kept"), [([], False), ([rltrain.VecNorm], True)])
def test_a_rollout_is_freed_before_its_epochs_unless_statistics_need_it(transforms, is_kept):
    class Watching(Sampler):
        def add(self, rollout):
            self.obs, self.alive = weakref.ref(rollout["obs"]), set()
            super().add(rollout)

        def settle(self):
            self.alive.add(self.obs() is not None)

    envs = rltrain.make_env("Pendulum-v1", transforms=[kind() for kind in transforms])
    loss = rltrain.make_ppo_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=8)
    trainer = rltrain.make_trainer(collector, loss, total_frames=16, epochs=1, sampler=Watching)
    trainer.train()
    assert trainer.sampler.alive == {is_kept}


def test_ppo_leaves_a_rollout_at_the_target_kl():
    overrides = ["env.id=Pendulum-v1", *tiny("ppo", 64), "trainer.epochs=5", "loss.lr=0.05"]
    assert train(*overrides, "loss.target_kl=1e-6").summary["updates"] == 2
    assert train(*overrides, "loss.target_kl=1e6").summary["updates"] == 10


def test_hooks_are_called_in_order_keep_their_batches_and_can_stop_the_run():
    calls, kept = [], []

    class Watch(rltrain.Hook):
        def on_start(self, trainer):
            calls.append("start")

        def on_batch(self, trainer, batch):
            calls.append(f"batch {trainer.frames} {trainer.updates}")
            kept.append((batch, batch.clone()))

        def on_iteration_end(self, trainer):
            calls.append(f"iteration {trainer.updates}")
            if trainer.frames == 16:
                trainer.stop()

        def on_end(self, trainer):
            calls.append(f"end {trainer.evaluation['frames']}")

        def close(self, trainer):
            calls.append("close")

    envs = rltrain.make_env("CartPole-v1", num_envs=2)
    loss = rltrain.make_ppo_loss(envs.specs)
    collector, recorder = rltrain.make_collector(envs, loss.actor, frames_per_batch=8), rltrain.Recorder(episodes=1)
    rltrain.make_trainer(collector, loss, total_frames=1e6, epochs=1, hooks=[Watch()], recorder=recorder).train()
    assert calls == ["start", "batch 8 0", "iteration 1", "batch 16 1", "iteration 2", "end 16", "close"]
    assert all(batch.shape == (4, 2) and (batch == copy).all() for batch, copy in kept)


def test_the_collector_must_act_with_the_actor_that_is_trained():
    envs = rltrain.make_env("CartPole-v1")
    collector = rltrain.make_collector(envs, rltrain.make_ppo_loss(envs.specs).actor)
    with pytest.raises(InputError, match=r"loss\.actor"):
        rltrain.make_trainer(collector, rltrain.make_ppo_loss(envs.specs), total_frames=1)


def test_the_log_has_every_figure_once_for_each_frame_count(capsys):
    evaluation = ["recorder.interval=100", "recorder.episodes=2", "trainer.log_interval=192"]
    run = train("env.id=tests.toy_envs:Wander", *tiny("ppo", 384), *evaluation).folder
    assert series(run, "frames") == [128, 192, 256, 320, 384]
    assert [row["frames"] for row in read_metrics(run) if "eval/return_mean" in row] == [128, 256, 320, 384]
    tags = "seconds train/return train/length loss/actor loss/critic value/mean value/explained_variance policy/entropy"
    tags += " policy/kl lr/total time/fps time/collect time/update time/evaluate eval/return_std"
    assert set(tags.split()) <= read_metrics(run)[-1].keys()
    said = capsys.readouterr().out
    assert all(part in said for part in ["384/384 frames", "frames/s", "left", "Score:", "rltrain eval outputs/"])
    assert "Observations: Box" in (run / "train.log").read_text()


def test_the_best_policy_is_kept_with_the_statistics_of_its_moment(capsys):
    evaluation = ["recorder.interval=64", "recorder.episodes=4", "loss.lr=0.3"]
    run = train("env.id=tests.toy_envs:Wander", *tiny("ppo", 640), *evaluation).folder
    scores = series(run, "eval/return_mean")
    assert max(scores) > scores[-1]
    for checkpoint, score in (("best", max(scores)), ("last", scores[-1])):
        capsys.readouterr()
        assert run_command(["eval", str(run), "--checkpoint", checkpoint, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["return_mean"] == score


def test_eval_takes_episodes_and_a_seed_and_explains_mistakes(capsys):
    run = str(train("env.id=tests.toy_envs:Wander", *tiny("ppo")).folder)
    results = []
    for seed in ("1", "1", "2"):
        capsys.readouterr()
        assert run_command(["eval", run, "--episodes", "1e1", "--seed", seed, "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    assert results[0] == results[1] != results[2]
    assert len(set(results[0]["returns"])) == 10
    assert results[0]["return_std"] == pytest.approx(np.std(results[0]["returns"]))
    for arguments, message in [
        ([run, "--episodes", "0"], "--episodes must be at least 1"),
        ([run, "--checkpoint", "best"], "never evaluated"),
        (["outputs"], "not a run's folder"),
    ]:
        assert run_command(["eval", *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("loss", "name"), [("sac", "Pendulum-v1"), ("ppo", "Pendulum-v1"), ("ppo", "CartPole-v1")])
def test_a_loaded_policy_gives_actions_that_the_env_takes(loss, name):
    run, env = train(f"env.id={name}", *tiny(loss)).folder, gym.make(name)
    before = torch.get_rng_state()
    policy, obs = rltrain.load_policy(run), env.reset(seed=0)[0]
    assert env.action_space.contains(policy(obs))
    assert np.array_equal(policy(obs), policy(obs.tolist()))
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(InputError, match="shape"):
        policy(np.zeros(7))


def test_an_env_that_never_ends_is_cut_in_evaluation_and_has_no_training_return(capsys):
    endless = ["env.id=tests.toy_envs:Toy", "+env.kwargs.length=-1", "recorder.episodes=2", "recorder.max_steps=30"]
    (row,) = curve(train(*endless, *tiny("ppo")).folder)
    assert "train/return" not in row
    assert (row["eval/return_mean"], row["eval/cut_episodes"]) == (30, 2)
    assert "2 of 2 evaluation episodes had not ended at recorder.max_steps=30" in capsys.readouterr().err


def test_a_profile_accounts_for_all_the_time_and_changes_no_result(capsys):
    overrides = ["env.id=Pendulum-v1", *tiny("sac"), "recorder.episodes=1"]
    plain, profiled = train(*overrides).folder, train(*overrides, "trainer.profile=true").folder
    assert_same_run(plain, profiled)
    said = capsys.readouterr().out
    shares = {name.strip(): float(share) for name, share in re.findall(r"  ([a-z: ]+) [\d.]+ s +([\d.]+)%", said)}
    assert list(shares) == ["envs", "acting", "sampling", "updating", "hooks: evaluation", "hooks: other"]
    assert sum(shares.values()) == pytest.approx(100, abs=0.5)
    assert "Left to torch in the update: nothing" in said
