"""``trainer.average_last``. The weights to expect are those of the same run without it."""

import copy
import math
import shutil

import numpy as np
import pytest
import torch
from torch import nn

import rltrain
from rltrain.core.errors import InputError
from rltrain.trainer.averaging import WeightAverage
from tests.runs.test_resume import assert_resumes_exactly
from tests.support import ROOT, collected_by, env_for, final_weights, slow_but, tiny

QUIET = ["logger=none", "recorder.interval=0", "recorder.episodes=2", "recorder.max_steps=20"]


def weights_by_frame(*overrides, then=lambda trainer: None):
    """The actor's after each iteration, and the run."""
    seen = {}

    def keep(trainer):
        seen[trainer.frames] = copy.deepcopy(trainer.loss.actor.state_dict())
        then(trainer)

    return seen, rltrain.train([*QUIET, *overrides], hooks=[keep])


def advance_a_frame(average, network, frames, total_frames):
    average.advance(network, frames, total_frames, every=lambda interval: frames % interval == 0)


def assert_is_mean(found, states):
    for name, tensor in found.items():
        values = torch.stack([state[name] for state in states])
        torch.testing.assert_close(tensor, values.mean(0) if tensor.is_floating_point() else values[-1])
    assert any(not torch.equal(tensor, states[-1][name]) for name, tensor in found.items())


@pytest.mark.parametrize("loss", slow_but(["ppo"], ["ppo", "crossq", "td7", "dqn"]))
def test_the_final_policy_is_the_mean_over_the_last_share_and_is_the_one_scored_and_saved(loss):
    settings = [*tiny(loss, 256), f"env.id={env_for(loss)}"]
    plain, _ = weights_by_frame(*settings, "trainer.average_last=0")
    averaged, run = weights_by_frame(*settings, "trainer.average_last=0.5")
    assert_is_mean(averaged.pop(256), [state for frames, state in plain.items() if frames > 128])
    for frames, state in averaged.items():
        torch.testing.assert_close(state, plain[frames], rtol=0, atol=0)
    assert rltrain.evaluate(run.folder)["return_mean"] == pytest.approx(run.summary["eval_return_mean"])


@pytest.mark.slow
@pytest.mark.parametrize(("network", "first"), [("actor", 224), ("critic", 80)])
def test_weights_from_before_the_first_update_or_a_reset_of_the_actor_are_left_out(network, first):
    def reset(trainer):
        if trainer.frames == 208:
            trainer.reset_networks(getattr(trainer.loss, network))

    settings = [*tiny("sac", 256), "env.id=Pendulum-v1"]
    plain, averaged = (weights_by_frame(*settings, f"trainer.average_last={share}", then=reset)[0] for share in (0, 1))
    assert_is_mean(averaged[256], [plain[frames] for frames in range(first, 257, 16)])


@pytest.mark.slow
def test_a_run_of_the_first_release_can_be_resumed_with_it(capsys):
    shutil.copytree(ROOT / "tests/fixtures/format-1/sac", "sac")
    rltrain.resume("sac", {"trainer.average_last": 0.25})
    assert "late weights (samples: 2)" in capsys.readouterr().out  # those that end at frames 160 and 192


@pytest.mark.slow
def test_a_run_that_is_stopped_among_those_iterations_resumes_exactly():
    assert_resumes_exactly(*tiny("crossq", 256), "env.id=Pendulum-v1", "trainer.average_last=0.5", at=192)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sync", "parallel"])
def test_a_finished_run_that_is_extended_ends_as_one_that_had_those_frames_from_the_start(kind):
    settings = [*QUIET, "env.id=Pendulum-v1", "env.num_envs=2", "trainer.average_last=0.25", *collected_by(kind)]
    whole, half = (rltrain.train([*tiny("crossq", frames), *settings]).folder for frames in (512, 256))
    resumed = rltrain.resume(half, {"trainer.total_frames": 512}).folder
    np.testing.assert_equal(final_weights(resumed), final_weights(whole))


def test_weights_that_are_set_after_the_end_are_not_taken_back():
    network, average = nn.Linear(1, 1), WeightAverage(1)
    for frames in (1, 2):
        network.weight.data[0] = network.bias.data[0] = frames
        advance_a_frame(average, network, frames, 2)
    network.bias.data[0] = 7
    assert network.weight.item() == 1.5
    average.take_back(network)
    assert (network.weight.item(), network.bias.item()) == (2, 7)


def test_a_budget_that_grows_moves_the_iterations_that_count_and_a_mask_of_minus_infinity_stays():
    network, average = nn.Module(), WeightAverage(0.5)
    network.register_buffer("weights", torch.tensor([0.0, -math.inf]))
    for frames in range(1, 11):
        network.weights[0] = frames
        advance_a_frame(average, network, frames, 5 if frames < 5 else 10)
    assert network.weights.tolist() == [8, -math.inf]


@pytest.mark.parametrize(("first", "samples", "mean"), [(1, 1000, 15_005), (16_001, 400, 18_005)])
def test_a_long_share_is_sampled_evenly_also_if_a_resume_or_a_reset_begins_it_late(first, samples, mean):
    network, average = nn.Linear(1, 1), WeightAverage(0.5)
    for frames in range(first, 20_001):
        network.bias.data[0], count = frames, average.state_dict()["count"]
        advance_a_frame(average, network, frames, 20_000)
    assert (count + 1, network.bias.item()) == (samples, pytest.approx(mean, abs=0.1))  # of every tenth frame


def test_a_count_of_frames_is_refused():
    with pytest.raises(InputError, match=r"trainer\.average_last.*from 0 to 1"):
        rltrain.train(["env.id=Pendulum-v1", "trainer.average_last=5000"])
