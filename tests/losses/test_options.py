"""The models' options in whole runs."""

from pathlib import Path

import numpy as np
import pytest

import rltrain
from tests.support import final_weights, series, tiny, train

TASKS = Path(__file__).with_name("tasks.py")

USER_CODE = """
import torch
from torch import nn

import rltrain


class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.hidden, self.output = nn.Linear(inputs, 9), nn.Linear(9 + inputs, outputs)

    def forward(self, inputs):
        return self.output(torch.cat([self.hidden(inputs).relu(), inputs], dim=-1))


def eye(channels, height, width):
    return nn.Sequential(nn.Flatten(), nn.Linear(channels * height * width, 7))


class Noise(rltrain.Hook):
    '''Logs the size of the noise, and may silence it.'''

    def __init__(self, silence_at=None):
        self.silence_at = silence_at

    def on_batch(self, trainer, batch):
        noise = batch["action"].flatten() - trainer.policy(batch["obs"].flatten(0, 1)).detach().flatten()
        trainer.log("noise", noise.square().mean().sqrt())
        if trainer.frames == self.silence_at:
            trainer.loss.noise_std = 0.0
"""


@pytest.fixture(autouse=True)
def _user_code(_isolated):
    Path("mine.py").write_text(USER_CODE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "task", "options"),
    [
        ("ppo", "AimWithEveryPart", "loss.noise=gsde loss.shared_trunk=true model.layer_norm=true"),
        ("ppo", "HighestLegal", "loss.entropy_coef=0.1"),
        ("ppo", "AimByThreeClues", ""),
        ("ddpg", "Aim", "loss.noise=ou loss.final_noise_std=0.01 loss.noise_anneal_frames=100"),
        ("ddpg", "Aim", "loss.noise=gsde"),
        ("sac", "AimByImage", "loss.noise=gsde"),
        ("redq", "Aim", "model.layer_norm=true"),
        ("dqn", "HighestLegal", "loss.noise=noisy_layers"),
        ("dqn", "PickAPair", "loss.double_q=false loss.dueling=false loss.epsilon_anneal_frames=100"),
    ],
)
def test_the_native_runtime_learns_what_eager_does(loss, task, options):
    settings = [*tiny(loss, frames=128), f"env.id={TASKS}:{task}", "env.num_envs=2", "threads=1", *options.split()]
    native, eager = (train(*settings, f"runtime={runtime}") for runtime in ("native", "eager"))
    found, expected = final_weights(native.folder), final_weights(eager.folder)

    assert native.summary["updates"] >= 8
    for name in expected:  # far less than a single step of Adam
        assert np.abs(found[name].astype(float) - expected[name]).sum() <= 2e-5 * expected[name].size, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "options"),
    [("ppo", "loss.shared_trunk=true"), ("sac", "loss.noise=gsde")],
)
def test_a_users_own_network_and_image_encoder_train_and_are_saved(loss, options):
    own = ["model._target_=mine.py:Net", "loss.image_encoder=mine.py:eye", options]
    run = train(*tiny(loss, frames=128), f"env.id={TASKS}:AimByImage", "runtime=native", "threads=1", *own)
    policy, shapes = rltrain.load_policy(run.folder), {array.shape for array in final_weights(run.folder).values()}

    assert {(7, 3 * 12 * 12), (9, 7)} <= shapes
    assert policy(np.zeros((12, 12, 3), np.uint8)) != policy(np.full((12, 12, 3), 255, np.uint8))


def noise_by_rollout(*overrides):
    """Of four rollouts of 400 frames, by an actor that does not learn."""
    still = ["loss.lr=0", "collector.init_random_frames=0", "trainer.updates_per_frame=0.01"]
    batches = ["env.num_envs=4", "collector.frames_per_batch=400", "trainer.log_interval=400", "runtime=native"]
    hook = "+trainer.hooks.noise._target_=mine.py:Noise"
    run = train(*tiny("ddpg", frames=1600), f"env.id={TASKS}:Aim", *still, *batches, hook, *overrides)
    return series(run.folder, "noise")


@pytest.mark.slow
def test_noise_anneals_over_the_frames_of_all_envs():
    sizes = noise_by_rollout("loss.final_noise_std=0.02", "loss.noise_anneal_frames=800")

    assert sizes == pytest.approx([0.08, 0.04, 0.02, 0.02], rel=0.15)


@pytest.mark.slow
def test_a_hook_changes_the_noise_in_mid_run():
    assert noise_by_rollout("+trainer.hooks.noise.silence_at=800") == pytest.approx(
        [0.1, 0.1, 0, 0], rel=0.15, abs=1e-6
    )
