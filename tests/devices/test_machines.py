"""Which device a run takes, and what MPS lacks, on the simulated device."""

import hashlib
import json
from contextlib import closing
from pathlib import Path
from unittest import mock

import gymnasium as gym
import pytest
import torch

from rltrain.cli.main import run_command
from rltrain.core.devices import take_turn_of_gpus
from rltrain.core.transfers import Mirror, upload
from rltrain.studies.executor import Order, StopRequest, drive
from rltrain.studies.local import LocalExecutor
from rltrain.studies.on_ray import RayExecutor
from rltrain.studies.on_submitit import LocalSubmititExecutor, SlurmExecutor
from tests.devices.simulated import DEVICE, Accelerator, gpus, mps_generator
from tests.devices.test_placement import FEW, SHORT, on_device
from tests.support import final_weights, tiny, train

pytestmark = pytest.mark.filterwarnings("ignore:.*copying from a non-meta parameter")

BRIEF = [*tiny("ppo", 4), "env.id=Pendulum-v1", "collector.frames_per_batch=4", "trainer.epochs=1"]


@pytest.mark.parametrize(
    ("overrides", "gpu", "said"),
    [
        (["model.hidden_sizes=[64,64]"], None, True),
        (["model.hidden_sizes=[256,256]"], 0, False),
        (["model.hidden_sizes=[256,256]", "runtime=native"], None, False),
        (["env.id=ReplayFilm-v0"], 0, False),
        (["device=cuda"], 0, False),
    ],
)
def test_auto_takes_a_gpu_only_for_networks_that_need_one(overrides, gpu, said):
    with gpus(1) as cuda:
        folder = train(*BRIEF, *overrides).folder
    assert cuda.taken == gpu
    assert ("device=auto takes the CPU" in (folder / "train.log").read_text()) == said


def forget_device(checkpoint):
    """As in a checkpoint of the first release."""
    text, manifest = checkpoint / "training.json", checkpoint / "checkpoint.json"
    kept = [pair for pair in json.loads(text.read_text())["dict"] if pair[0] != "device"]
    text.write_text(json.dumps({"dict": kept}))
    content = json.loads(manifest.read_text())
    content["sha256"][text.name] = hashlib.sha256(text.read_bytes()).hexdigest()
    manifest.write_text(json.dumps(content))


@pytest.mark.parametrize(("released", "gpu"), [(False, None), (True, 0)])
def test_a_resumed_run_gets_the_device_that_auto_gave_it(released, gpu):
    folder = train(*BRIEF, "runtime=eager").folder
    if released:
        forget_device(folder / "checkpoints/last-4")
    with gpus(1) as cuda:
        assert run_command(["resume", str(folder), "trainer.total_frames=8"]) == 0
    assert cuda.taken == gpu


def notes_its_gpu():
    with Path("gpus").open("a") as file:
        file.write(str(torch.cuda.current_device()))
    return gym.make("Pendulum-v1")


def test_a_plain_cuda_in_an_env_is_the_runs_gpu():
    with gpus(2) as cuda:
        train(*BRIEF, f"env.id={__file__}:notes_its_gpu", "device=cuda:1")
    assert (cuda.taken, set(Path("gpus").read_text())) == (1, {"1"})


def gpu_of(allotment):
    with gpus(2) as cuda:
        take_turn_of_gpus(allotment.seat)
    return cuda.current


def test_local_jobs_take_the_gpus_in_turn():
    taken = {}

    def work(name):
        taken[name] = yield Order(Path(name), gpu_of)

    with mock.patch("rltrain.studies.local.should_fork"), closing(LocalExecutor(at_once=3)) as executor:
        drive(executor, map(work, "abc"), StopRequest(Path.cwd()))
    assert taken == {"a": 0, "b": 1, "c": 0}


@pytest.mark.parametrize(
    ("kind", "settings", "device", "hidden"),
    [
        (SlurmExecutor, {}, "auto", True),
        (SlurmExecutor, {"gpus_per_node": 0}, "auto", True),
        (SlurmExecutor, {}, "cuda", False),
        (SlurmExecutor, {"additional_parameters": {"gres": "gpu:1"}}, "auto", False),
        (RayExecutor, {"ray": {"remote": {"num_gpus": None}}}, "auto", True),
        (RayExecutor, {"ray": {"remote": {"num_gpus": None}}}, "cuda", False),
        (RayExecutor, {"ray": {"remote": {"num_gpus": 0.5}}}, "auto", False),
    ],
)
def test_a_scheduled_job_that_asks_for_no_gpu_sees_none(kind, settings, device, hidden):
    config = {"device": device, "threads": 1, "collector": {}}
    with mock.patch("shutil.which"), mock.patch.object(kind, "enqueue") as enqueue:
        kind(settings, [config], StopRequest(Path.cwd())).submit([Order(Path("job"), print, {"OWN": "kept"})])
    (order,) = enqueue.call_args.args[0]
    assert order.environment == {"OWN": "kept"} | ({"CUDA_VISIBLE_DEVICES": ""} if hidden else {})


def test_submitits_local_jobs_see_all_gpus_so_that_they_can_take_them_in_turn(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    config = {"device": "cuda", "threads": 1, "collector": {}}
    with gpus(3), mock.patch.object(LocalSubmititExecutor, "_submit") as submit:
        LocalSubmititExecutor({}, [config], StopRequest(Path.cwd())).submit([Order(Path("job"), print)])
    assert submit.call_args.args[0][0].environment == {"CUDA_VISIBLE_DEVICES": "0,1,2"}


def test_a_float64_field_reaches_a_device_without_that_type_as_float32():
    host = torch.tensor([1.5], dtype=torch.float64)
    with Accelerator():
        mirror = Mirror(host, DEVICE)
        host += 1
        mirror.upload()
        mirror.tensors.mul_(2)
        mirror.download()
        assert (host.tolist(), upload(host, DEVICE).tolist()) == ([5], [5])


def test_evaluations_and_a_resume_leave_the_draws_of_mps_as_they_were():
    run = [*tiny("sac", 24), "env.id=Pendulum-v1", *FEW, *SHORT, "loss.lr_schedule=constant"]
    with on_device(), mps_generator():
        alone = train(*run, "recorder.episodes=0").folder
        disturbed = train(*run, "recorder.interval=4", "trainer.total_frames=20").folder
        assert run_command(["resume", str(disturbed), "trainer.total_frames=24"]) == 0
    torch.testing.assert_close(final_weights(disturbed), final_weights(alone), rtol=0, atol=0)
