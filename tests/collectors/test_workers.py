"""Worker processes: their faults, their signals, and what they leave behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import rltrain
from rltrain.core.errors import InputError, RunError
from rltrain.distributed.process import should_fork
from tests import warm
from tests.collectors.worlds import WITH_WORKERS, collecting, eventually, is_running, linux_only, workers_of, world
from tests.support import command, tiny

pytestmark = linux_only
both_kinds = pytest.mark.parametrize("kind", WITH_WORKERS)


@both_kinds
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("overheat", r'ValueError: the reactor is too hot\nTraceback(.|\n)*worlds.py", line \d+, in overheat'),
        ("exit", "its process exited with code 7"),
        ("abandon_a_fork", "its process exited with code 7"),
        ("kill", "its process was ended by SIGKILL"),
        ("spoil", "Env 1 .* observation holds nan"),
        pytest.param("block", "it is stuck, with no answer for 3 s.*collector.timeout", marks=pytest.mark.slow),
    ],
)
def test_a_fault_names_the_worker_and_the_cause_and_leaves_no_process(kind, fault, cause):
    with collecting(kind, world("Faulty", fault=fault), timeout=3 if fault == "block" else 60) as collector:
        with pytest.raises(RunError, match=rf"^Worker 1 \(env 1\) failed: {cause}"):
            collector.collect()
        assert not any(Path(f"/proc/{pid}").exists() for pid in workers_of(collector))
        with pytest.raises(RunError, match="closed"):
            collector.collect()


@both_kinds
def test_a_check_notices_a_killed_worker_between_rollouts_and_disturbs_no_live_one(kind):
    with collecting(kind, world("Counter"), steps=3) as collector:
        for _ in range(3):
            assert collector.collect()["obs"][:, 0, 0].tolist() == [0, 1, 2]
            time.sleep(0.25)  # so that the check is due, and finds any rollout that was ordered ahead
            collector.check()
        os.kill(workers_of(collector)[1], signal.SIGKILL)
        with pytest.raises(RunError, match=r"Worker 1 .* SIGKILL"):
            eventually(collector.check)


def test_a_long_run_of_updates_stops_for_a_dead_worker():
    class Killer(rltrain.Hook):
        def on_batch(self, trainer, batch):
            os.kill(workers_of(trainer.collector)[1], signal.SIGKILL)

    envs = world("Counter")
    loss = rltrain.make_ppo_loss(envs.specs)
    with collecting("parallel", envs, loss.actor) as collector:
        trainer = rltrain.make_trainer(collector, loss, total_frames=16, epochs=100_000, hooks=[Killer()])
        with pytest.raises(RunError, match=r"Worker 1 .* SIGKILL"):
            trainer.train()
    assert trainer.updates < 100_000


def test_a_check_reports_the_error_of_an_env_that_runs_ahead():
    with collecting("async", world("Faulty", fault="overheat_when_told"), steps=5) as collector:
        collector.collect()
        Path("overheat").touch()
        with pytest.raises(RunError, match=r"Worker 1 .* the reactor is too hot"):
            eventually(collector.check)


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["dm_control/cartpole-swingup-v0"])
def test_a_spawned_worker_prints_no_notice_of_legacy_gym(env_id, capfd):
    with collecting("parallel", rltrain.make_env(env_id), start_method="spawn") as collector:
        collector.collect()
    assert "Gym" not in capfd.readouterr().err


@both_kinds
def test_an_env_that_cannot_be_made_in_a_worker_is_reported(kind):
    envs = world("Counter")
    envs.open = lambda *arguments: Path("licence.key").read_text()
    with pytest.raises(RunError, match=r"failed: FileNotFoundError.*licence.key"):
        collecting(kind, envs)


@pytest.mark.slow
@both_kinds
def test_the_time_out_is_for_one_step_not_for_a_rollout(kind):
    with collecting(kind, world("Logged", seconds=0.1), steps=25, timeout=2, runtime="eager") as collector:
        assert collector.collect().shape == (25, 2)


@both_kinds
def test_workers_outlive_the_signals_that_ask_a_run_to_stop(kind):
    with collecting(kind, world("Counter"), steps=3) as collector:
        for pid, number in zip(workers_of(collector), [signal.SIGINT, signal.SIGTERM], strict=True):
            os.kill(pid, number)
        for _ in range(3):
            assert collector.collect()["obs"][:, 0, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("kind", "start_method", "count"),
    [("parallel", "fork", 4), ("async", "fork", 4), pytest.param("async", "spawn", 1, marks=pytest.mark.slow)],
)
def test_each_worker_has_one_thread_and_the_learner_keeps_its_own(kind, start_method, count):
    torch.set_num_threads(2)
    torch.randn(300, 300).square().matmul(torch.randn(300, 300))  # starts the learner's pool
    with collecting(
        kind, world("Threads", num_envs=4), steps=1, num_workers=count, start_method=start_method
    ) as collector:
        assert (collector.collect()["obs"] == 1).all()
    assert torch.get_num_threads() == 2


@pytest.mark.slow
@both_kinds
def test_no_file_stays_open_and_none_is_named_in_shared_memory(kind):
    def open_files():
        return len(list(Path("/proc/self/fd").iterdir()))

    def named(process):
        return set(re.findall(r"/dev/shm/(?!sem\.)\S+", Path(f"/proc/{process}/maps").read_text()))

    before, inherited = open_files(), named("self")  # an earlier test's AsyncVectorEnv leaves its heap mapped
    with collecting(kind, world("Nested"), steps=1) as collector:
        during = open_files()
        kept = [collector.collect() for _ in range(300)]
        assert open_files() <= during <= before + 4
        assert named(workers_of(collector)[0]) <= inherited
    assert open_files() <= before
    assert len(kept) == 300


def test_a_system_without_memory_files_shares_through_the_disk_if_it_has_room(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with collecting("parallel", world("Counter"), steps=3) as collector:
        assert collector.collect()["obs"][:, 1, 0].tolist() == [0, 1, 2]
    usage = shutil.disk_usage(".")._replace(free=1_000_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    # Two slots of 20,000 frames of 536 bytes.
    with pytest.raises(InputError, match=r"need 21 MB of shared memory, and .* has 1 MB free"):
        collecting("async", world("Nested"), steps=10_000)


def test_a_process_with_other_threads_is_not_forked():
    stop = threading.Event()
    threading.Thread(target=stop.wait).start()
    try:
        assert not should_fork("auto")
    finally:
        stop.set()


def test_what_cannot_be_sent_to_a_new_interpreter_is_refused():
    envs = world("Counter")
    envs.transforms.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be sent to a worker.*lock"):
        collecting("parallel", envs, start_method="spawn")


@contextmanager
def running(script, *arguments):
    Path("script.py").write_text(script)
    with warm.Popen([sys.executable, "script.py", *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


STUCK = """
import sys
from tests.collectors.worlds import collecting, workers_of, world

with collecting(sys.argv[1], world("Faulty", fault="block_with_the_gil_and_a_child"), start_method=sys.argv[2]) as one:
    print(*workers_of(one), flush=True)
    one.collect()
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "start_method"), [("async", "fork"), ("parallel", "spawn")])
def test_stuck_workers_and_their_children_die_with_a_killed_learner(kind, start_method):
    with running(STUCK, kind, start_method) as learner:
        pids = learner.stdout.readline().split()
        eventually(Path("child.pid").exists)
        pids.append(Path("child.pid").read_text())
        assert [is_running(pid) for pid in pids] == [True] * 3
        learner.kill()
        eventually(lambda: not any(map(is_running, pids)), seconds=10)


READER = """
from pathlib import Path
import gymnasium as gym
import numpy as np

class Reader(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self):
        self.reward = float(Path("./data.txt").read_text())

    def reset(self, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.reward, True, False, {}

gym.register("Reader-v0", Reader)
"""

UNGUARDED = """
import resource, sys
import rltrain
from rltrain.distributed.process import should_fork
from tests.support import series, tiny, train

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
print("result", should_fork("auto") or __import__("torch").cuda.is_available())
for kind, env in [("parallel", "Reader-v0"), ("async", "my-envs.py:Reader"), ("parallel", "envs:Reader-v0")]:
    settings = [f"collector={kind}", f"collector.num_workers={sys.argv[2]}", f"collector.start_method={sys.argv[1]}"]
    _, folder = train(*tiny("ppo", 64), *settings, f"env.id={env}", "env.num_envs=4")
    print("result", *series(folder, "train/return"))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("start_method", "workers"), [("fork", 2), ("spawn", 1)])
def test_local_envs_work_from_a_script_without_a_main_guard(start_method, workers):
    Path("data.txt").write_text("42")
    Path("envs.py").write_text(READER)
    Path("my-envs.py").write_text(READER)
    with running(READER + UNGUARDED, start_method, workers) as script:
        results = [line.split()[1] for line in script.stdout if line.startswith("result")]
        assert script.wait() == 0
    assert results == ["True", "42.0", "42.0", "42.0"]


@pytest.mark.slow
def test_a_sweep_runs_each_collector_and_survives_a_workers_fault():
    env = [f"env.id={Path(__file__).with_name('worlds.py')}:Faulty", "+env.kwargs.fault=overheat,observe"]
    settings = [*tiny("ppo", 64), "env.num_envs=2", "collector.num_workers=2", "recorder.episodes=0"]
    result = command("-m", "collector=parallel,async", *env, *settings)
    assert result.returncode == 1
    assert "Worker 1 (env 1) failed: ValueError: the reactor is too hot" in result.stderr
    assert result.stdout.count("Finished 64 frames") == 2


@pytest.mark.parametrize(
    ("kind", "cpus", "count"), [("parallel", 3, 3), ("parallel", 64, 4), ("async", 3, 2), ("async", 1, 1)]
)
def test_workers_and_learner_share_the_allowed_cpus_by_default(kind, cpus, count, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cpus)))
    with collecting(kind, world("Counter", num_envs=4), num_workers=None) as collector:
        assert len(workers_of(collector)) == count
