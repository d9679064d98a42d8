"""The CUDA path on a real GPU."""

import numpy as np
import pytest
import torch

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.devices import resolve_device
from rltrain.core.errors import InputError
from rltrain.core.transfers import Mirror
from rltrain.runtime import Runtime
from rltrain.trainer.learner import Learner
from tests.devices.test_placement import RUNS
from tests.support import LOSSES, assert_same_run, env_for, final_weights, read_summary, tiny, train

pytestmark = [pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"), pytest.mark.slow]

PENDULUM = ["env.id=Pendulum-v1", "device=cuda", "transforms=vecnorm", "loss.lr=1e-3", "loss.lr_schedule=cosine"]
ON_DEVICE = ["env.num_envs=4", "device=cuda", "transforms=vecnorm", "loss.lr=1e-3"]
WORLDS, TASKS = "env.id=tests.collectors.tensor_worlds", "env.id=tests.losses.tasks"


def assert_like_eager(runtime, *overrides):
    runs = [train(*overrides, *rest) for rest in (["runtime=eager"], [f"runtime={runtime}"], ["loss.lr=0"])]
    assert runs[1].summary["runtime"] == {"auto": "cudagraph"}.get(runtime, runtime)
    eager, found, untrained = (final_weights(run.folder) for run in runs)
    learned = [name for name in eager if "/loss/" in name]
    error, change = (sum(np.square(each[name] - eager[name]).sum() for name in learned) for each in (found, untrained))
    assert error < 1e-4 * change


def test_cuda_is_the_device_of_its_tensors():
    assert resolve_device("cuda") == resolve_device("cuda:0") == torch.zeros(1, device="cuda").device


@pytest.mark.parametrize("runtime", ["auto", "compile"])
@pytest.mark.parametrize("loss", LOSSES)
def test_a_run_follows_the_eager_one(loss, runtime):
    assert_like_eager(runtime, *tiny(loss, 128), *PENDULUM, f"env.id={env_for(loss)}")


@pytest.mark.parametrize(
    "option",
    ["replay_buffer=prioritized", "replay_buffer.n_step=3", "replay_buffer.storage=memmap", "replay_buffer.prefetch=2"],
)
def test_replay_options_are_captured(option):
    assert_like_eager("cudagraph", *tiny("sac", 128), *PENDULUM, "replay_buffer.size=75", option)


@pytest.mark.parametrize("option", ["collector=parallel", "collector=async", "precision=bfloat16"])
def test_other_options_are_captured(option):
    run = train(*tiny("sac", 128), *PENDULUM, "env.num_envs=2", "model.hidden_sizes=[32,32]", option)
    assert run.summary["runtime"] == "cudagraph"


@pytest.mark.parametrize("name", RUNS)
def test_noise_optimisers_schedules_and_resets_are_captured(name):
    assert_like_eager("cudagraph", *RUNS[name], "device=cuda", "recorder.episodes=1", "recorder.max_steps=5")


@pytest.mark.parametrize(
    ("loss", "env"),
    [
        ("ppo", f"{WORLDS}:Drift"),
        ("ppo", f"{WORLDS}:Everything"),
        ("sac", f"{WORLDS}:Drift"),
        ("dqn", f"{WORLDS}:Switched"),
        ("ppo", f"{TASKS}:AimWithEveryPart"),
        ("sac", f"{TASKS}:AimByThreeClues"),
        ("dqn", f"{TASKS}:HighestLegal"),
    ],
)
def test_tensor_envs_and_all_kinds_of_spaces_are_captured(loss, env):
    assert_like_eager("cudagraph", *tiny(loss, 128), *ON_DEVICE, env, "recorder.episodes=2")


@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_simulator_on_the_gpu_is_trained_on(loss):
    env = ["env.id=tests.envs.simulators:InTorch", "+env.kwargs.device=cuda"]
    run = train(*tiny(loss), *ON_DEVICE, *env, "runtime=cudagraph", "recorder.episodes=4")
    assert run.summary["eval_return_mean"] == (6 + 15) / 2  # half pay 1 + 2 + 3, and half go on to 5


@pytest.mark.parametrize("env", ["env.id=Pendulum-v1", f"{WORLDS}:Drift"])
@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_resumed_run_without_convolutions_equals_an_unbroken_one(loss, env):
    whole, half = (train(*tiny(loss, frames), *ON_DEVICE, env, "trainer.log_interval=64") for frames in (256, 128))
    rltrain.resume(half.folder, {"trainer.total_frames": 256})
    assert_same_run(half.folder, whole.folder)


@pytest.mark.parametrize(
    ("recipe", "solved"),
    [("ppo_pendulum_tensor", -200), ("ppo_cartpole_tensor", 475), ("sac_pendulum", -200), ("dqn_cartpole", 475)],
)
def test_recipes_learn(recipe, solved):
    summary = train(f"+experiment={recipe}", "device=cuda", "recorder.episodes=100").summary
    assert summary["eval_return_mean"] >= solved
    assert summary["runtime"] == "cudagraph"


@pytest.mark.parametrize("loss", LOSSES)
def test_an_update_never_waits(loss, monkeypatch):
    update = Learner.update

    def update_without_waiting(learner, *arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            update(learner, *arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Learner, "update", update_without_waiting)
    assert train(*tiny(loss, 128), *PENDULUM, f"env.id={env_for(loss)}", "runtime=eager").summary["updates"] > 0


def test_a_batch_may_be_refilled_while_the_device_is_behind():
    host, seen = torch.zeros(1000), torch.zeros(50, device="cuda")
    mirror = Mirror(host, seen.device)
    torch.cuda._sleep(10**9)
    for number in range(50):
        host.fill_(number)
        mirror.upload()
        seen[number] = mirror.tensors.mean()
    assert seen.tolist() == pytest.approx(range(50))


def test_each_call_has_its_effect_once_and_follows_a_change():
    def run(runtime):
        torch.manual_seed(0)
        total, settings = torch.zeros(3, device="cuda"), {"scale": 1.0}

        def add():
            total.add_(torch.distributions.Normal(total, torch.ones_like(total)).rsample() * settings["scale"])

        step = Runtime(runtime, "cuda").step(add, name="it", watch=[settings])
        for call in range(12):
            settings["scale"] = 0.5 if call < 6 else 0.1
            step()
        return total, torch.cuda.get_rng_state()

    torch.testing.assert_close(run("cudagraph"), run("eager"))


@pytest.mark.parametrize("wait", [torch.Tensor.item, torch.linalg.inv], ids=["seen", "inside-an-operation"])
def test_a_step_that_waits_runs_eagerly_or_is_refused(wait, caplog):
    x, runtime = torch.zeros(1, 1, device="cuda"), Runtime("auto", "cuda")
    with pytest.raises(InputError, match="runtime=cudagraph cannot replay it"):
        Runtime("cudagraph", "cuda").step(lambda: wait(x.add_(1)), name="it")()
    runtime.step(lambda: wait(x.add_(1)), name="it")()
    assert (x.item(), runtime.name) == (1, "eager")
    assert "Running it eagerly" in caplog.text


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_checkpoint_moves_between_devices(first, then):
    run = train(*tiny("sac", 128), *PENDULUM, f"device={first}", "recorder.episodes=1")
    assert run_command(["resume", str(run.folder), f"device={then}", "trainer.total_frames=192"]) == 0
    assert read_summary(run.folder)["frames"] == 192
    assert np.isfinite(rltrain.load_policy(run.folder)(np.ones(3, np.float32))).all()
