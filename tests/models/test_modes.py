from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import rltrain
from rltrain.cli.main import run_command
from rltrain.losses import SACLoss, frozen_copy, make_redq_loss
from rltrain.models import MLP, in_mode
from rltrain.models.shapes import output_width
from rltrain.runtime import Runtime
from tests.models import layered
from tests.models.layered import HERE, NORMS, Witness
from tests.runs.test_resume import assert_resumes_exactly
from tests.support import QUICK_START, env_for, final_weights, series, tiny, train


def settings(loss, network, frames=96):
    kept = [setting for setting in tiny(loss, frames) if not setting.startswith("model.")]
    return [*kept, f"env.id={env_for(loss)}", f"model._target_={HERE}:{network}", "trainer.log_interval=1"]


def trainer_of(name, network, runtime="eager", kind="sync", **options):
    envs = rltrain.make_env(env_for(name))
    loss = getattr(rltrain, f"make_{name}_loss")(envs.specs, network)
    workers = {} if kind == "sync" else {"start_method": QUICK_START}
    collector = rltrain.make_collector(
        envs, loss.actor, kind=kind, frames_per_batch=8, runtime=Runtime(runtime), **workers
    )
    if name == "ppo":
        options = {"epochs": 1} | options
    else:
        options |= {"replay_buffer": rltrain.make_replay_buffer(envs, size=100), "updates_per_frame": 0.25}
    return rltrain.make_trainer(collector, loss, progress=False, **{"total_frames": 8, "batch_size": 8} | options)


@pytest.mark.parametrize("kind", ["sync", "parallel", "async"])
def test_acting_uses_the_running_statistics_and_moves_none(kind):
    def network(inputs, outputs):
        norm = nn.BatchNorm1d(inputs)
        norm.running_mean.fill_(-1000)
        head = nn.Linear(inputs, outputs, bias=False)
        nn.init.constant_(head.weight, 1 / 3000)
        return nn.Sequential(norm, nn.Dropout(0.5), head)

    envs = rltrain.make_env("Pendulum-v1")
    actor = rltrain.make_ddpg_loss(envs.specs, network, noise_std=0).actor
    workers = {} if kind == "sync" else {"start_method": QUICK_START}
    collector = rltrain.make_collector(envs, actor, kind=kind, frames_per_batch=8, runtime=Runtime("native"), **workers)
    rollout = collector.collect()
    collector.close()

    np.testing.assert_allclose(rollout["action"][..., 0], (1 + rollout["obs"].sum(-1) / 3000).tanh(), atol=1e-5)
    assert actor.network[0].running_mean.tolist() == [-1000] * 3
    assert all(layer.training for layer in actor.modules())


# Whether a call has grad, whether it has dropout, and whether it uses and moves the batch's statistics.
EVAL, TRAIN = (False, False, False), (True, True, True)
TARGET, CLIMBED = (False, True, False), (True, True, False)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sac", {"actor": {EVAL, TRAIN}, "critic": {TRAIN, CLIMBED}, "target_critic": {TARGET}}),
        (
            "td3",
            {"actor": {EVAL, TRAIN}, "target_actor": {EVAL}, "critic": {TRAIN, CLIMBED}, "target_critic": {TARGET}},
        ),
        ("dqn", {"actor": {EVAL, TRAIN}, "target_actor": {EVAL}}),
        ("ppo", {"actor": {EVAL, (True, False, False), (False, True, True)}, "critic": {EVAL, TRAIN}}),
    ],
)
def test_each_call_has_the_mode_that_the_manual_states(name, expected):
    trainer = trainer_of(name, Witness)
    witnesses = {
        key: next(layer for layer in getattr(trainer.loss, key).modules() if isinstance(layer, Witness))
        for key in expected
    }
    for witness in witnesses.values():
        witness.calls.clear()
    trainer.train()

    assert {key: set(witness.calls) for key, witness in witnesses.items()} == expected
    assert all(layer.training for layer in trainer.loss.modules())


@pytest.mark.slow
@pytest.mark.parametrize("network", ["dropout", "batch_norm"])
def test_ppos_ratio_starts_at_1(network):
    run = train(*settings("ppo", network, 128), "loss.lr=1e-12", "runtime=native").folder
    assert series(run, "policy/clip_fraction") == [0, 0]
    assert max(series(run, "policy/kl")) < 1e-7


def test_ppos_actor_takes_its_statistics_from_the_rollout():
    class Keep(rltrain.Hook):
        def on_batch(self, trainer, batch):
            self.obs = batch["obs"][:, 0]

    trainer = trainer_of("ppo", lambda ins, outs: nn.Sequential(nn.BatchNorm1d(ins), MLP(ins, outs)), hooks=[Keep()])
    trainer.train()
    torch.testing.assert_close(trainer.loss.actor.network[0].running_mean, 0.1 * trainer.hooks[0].obs.mean(0))


@pytest.mark.parametrize(("name", "batch_size", "tracked"), [("ppo", 7, 1), ("sac", 1, 0)])
def test_a_minibatch_of_one_row_uses_the_running_statistics(name, batch_size, tracked):
    trainer = trainer_of(name, layered.batch_norm, batch_size=batch_size)
    assert trainer.train()["updates"] == 2
    norm = next(layer for layer in trainer.loss.critic.modules() if isinstance(layer, nn.BatchNorm1d))
    assert norm.num_batches_tracked == tracked


def test_batch_norm_in_a_shared_image_encoder_moves_once_an_update():
    envs = rltrain.make_env(f"{HERE}:Blink")
    loss = rltrain.make_sac_loss(envs.specs, nn.Linear, image_encoder=layered.eye)
    collector = rltrain.make_collector(envs, loss.actor, runtime=Runtime("eager"))
    replay = rltrain.make_replay_buffer(envs, size=10)
    rltrain.make_trainer(collector, loss, total_frames=3, batch_size=4, replay_buffer=replay, progress=False).train()
    assert loss.actor.encoder.parts[0].network[1].num_batches_tracked == 3


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_a_layer_that_a_hook_has_put_into_eval_mode_stays_there(name):
    class Freeze(rltrain.Hook):
        def on_iteration_end(self, trainer):
            if trainer.frames == 8:
                self.tracked = trainer.loss.actor.network[1].eval().num_batches_tracked.item()

    trainer = trainer_of(name, layered.batch_norm, "native", hooks=[hook := Freeze()], total_frames=24)
    trainer.train()
    norm = trainer.loss.actor.network[1]
    assert (norm.training, norm.num_batches_tracked) == (False, hook.tracked)
    assert hook.tracked > 0


def test_a_loss_chooses_the_mode_of_a_call_and_stays_native():
    class BatchStatisticsInTargets(SACLoss):
        def target_value(self, batch, next_action):
            with in_mode(self.target_critic, training=True):
                return super().target_value(batch, next_action)

    trainer = trainer_of("sac", layered.batch_norm, "native")
    trainer.loss.__class__, trainer.loss.target_interval = BatchStatisticsInTargets, 100
    assert trainer.train()["runtime"] == "native"
    assert trainer.loss.target_critic.networks[0][1].num_batches_tracked == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_is_switched_too():
    scripted = torch.jit.script(nn.Sequential(nn.Dropout(0.5)))
    with in_mode(scripted, training=False):
        assert scripted(torch.ones(100)).min() == 1
    assert scripted(torch.ones(100)).min() == 0


def test_a_batch_norm_without_running_statistics_gets_a_warning(caplog):
    output_width(nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), nn.Flatten()), (1, 8, 8))
    assert "track_running_stats=False" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_run_with_batch_norm_resumes_exactly(loss):
    assert_resumes_exactly(*settings(loss, "batch_norm", 192), "runtime=native", at=96)


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
def test_a_computed_weight_trains_natively_evaluates_resumes_and_exports(norm):
    run = [*settings("sac", "normed"), f"+model.norm={norm}", "runtime=native", "recorder.episodes=1"]
    run += ["env.max_episode_steps=10", "hydra.run.dir=run"]
    if norm == "old_spectral":  # it has the most state
        assert_resumes_exactly(*run[:-1], at=80)
    else:
        train(*run)
    assert run_command(["export", "run", "--format", "pt2"]) == 0
    own = "weight_orig", "weight_g", "parametrizations"
    assert any(part in name for name in final_weights("run") if "/critic." in name for part in own)


@pytest.mark.parametrize("norm", NORMS)
def test_a_computed_weight_is_torchs_and_survives_a_workers_pickling(norm):
    theirs, ours, inputs = layered.normed(3, 2, norm), frozen_copy(layered.normed(3, 2, norm)), torch.randn(4, 3)
    ours.load_state_dict(dict(theirs.state_dict()))  # without its metadata, as in a checkpoint
    ours = cloudpickle.loads(cloudpickle.dumps(ours))
    for training in (False, True, False):
        assert torch.equal(ours.train(training)(inputs), theirs.train(training)(inputs))


def test_the_old_spectral_norm_holds_from_the_first_action():
    actor = rltrain.make_sac_loss(
        rltrain.make_env("Pendulum-v1").specs, partial(layered.normed, norm="old_spectral")
    ).actor
    assert torch.linalg.matrix_norm(actor.eval().network[0].weight, 2).item() == pytest.approx(1, abs=0.02)


def test_reset_parameters_reaches_stacked_critics():
    specs = rltrain.make_env("Pendulum-v1").specs
    loss = make_redq_loss(specs, partial(MLP, hidden_sizes=[100], layer_norm=True))
    for parameter in loss.critic.parameters():
        nn.init.constant_(parameter, 5)
    loss.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())

    first, norm, _, last = loss.critic.networks.layers
    for weights, bound in [(first.weight, 4**-0.5), (first.bias, 4**-0.5), (last.weight, 100**-0.5)]:
        assert [weights.min().item(), weights.max().item()] == pytest.approx([-bound, bound], rel=0.03)
    assert (norm.weight == 1).all()
    assert (norm.bias == 0).all()
