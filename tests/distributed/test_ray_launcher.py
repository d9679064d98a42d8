"""Sweeps and studies on real Ray, in networks of their own."""

import os
import signal
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from tests.distributed.namespace import Namespace
from tests.distributed.sweeps import assert_continued_as_if_undisturbed, fates, study, table_of, wait_until
from tests.studies.test_tune import trials_of
from tests.support import COMMAND
from tests.warm import run_warm

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 14), reason="its plugin cannot be installed"),
]

RAY = "hydra/launcher=ray"
CLUSTER = """
import os, ray, sys
from rltrain.distributed.cluster import connected
with connected(None, 1, "address"):
    print(ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"], flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Of one CPU. Gives its namespace, and a function that starts a command which joins it."""
    with closing(Namespace()) as namespace:
        pipes = {"stdin": subprocess.PIPE, "stderr": None, "cwd": tmp_path_factory.mktemp("head")}
        head = namespace.start(sys.executable, "-c", CLUSTER, **pipes)
        address, token = head.stdout.readline().split()
        joining = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        launcher = [RAY, f"hydra.launcher.ray.init.address={address}"]
        yield namespace, lambda *arguments: namespace.start(*COMMAND, *arguments, *launcher, env=os.environ | joining)
        head.communicate()


def raylets_environment(namespace):
    for process in (Path(f"/proc/{pid}") for pid in namespace.pids()):
        with suppress(FileNotFoundError, ProcessLookupError):
            if (process / "comm").read_text() == "raylet\n":
                return dict(entry.partition("=")[::2] for entry in (process / "environ").read_text().split("\0"))
    return None


def test_jobs_on_a_private_ray_get_through_a_lost_worker_a_failure_and_a_sigterm(namespace):
    Path("conf/hydra/launcher").mkdir(parents=True)  # under another name, it is still Ray
    Path("conf/hydra/launcher/ours.yaml").write_text("defaults: [ray]\nray: {init: {num_cpus: 2}}\n")
    arguments = [*fates("lose", "wait", "raise"), "trainer.checkpoint_interval=64", "hydra/launcher=ours"]
    sweep, said = namespace.start(*COMMAND, "--config-dir", "conf", *arguments), ""
    due = [Path(f"sweep/{name}") for name in ("0/summary.json", "1/struck", "2/summary.json")]
    wait_until(lambda: sweep.poll() is not None or all(file.exists() for file in due))
    while "the hook broke" not in said and (line := sweep.stdout.readline()):
        said += line
    environment = raylets_environment(namespace)
    assert environment, said
    assert environment["RAY_USAGE_STATS_ENABLED"] == environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert Path(environment["HOME"], "ray_bootstrap_config.yaml").exists()
    os.killpg(sweep.pid, signal.SIGTERM)
    wait_until(lambda: sweep.poll() is not None)
    said += sweep.stdout.read()
    assert sweep.returncode == 143, said
    assert table_of(said) == ["finished", "interrupted", "failed"]
    wait_until(lambda: not namespace.pids())
    assert run_warm("resume", "sweep", "hydra/launcher=basic") == 0
    assert_continued_as_if_undisturbed(0, frame=64)
    assert_continued_as_if_undisturbed(1)


def test_a_sweep_joins_a_cluster_and_on_ctrl_c_saves_and_leaves_it_running(cluster):
    namespace, start = cluster
    sweep = start(*fates("wait", "wait_too"))
    wait_until(lambda: sweep.poll() is not None or any(Path("sweep").glob("*/struck")))
    os.killpg(sweep.pid, signal.SIGINT)
    said = sweep.communicate(timeout=300)[0]
    assert sweep.returncode == 130, said
    assert "on a Ray cluster of 1 CPUs" in said
    assert sorted(table_of(said)) == ["interrupted", "not started"]
    assert len(list(Path("sweep").glob("*/checkpoints/last-128"))) == 1
    assert "Traceback" not in said
    assert raylets_environment(namespace)


def test_a_study_on_a_cluster_shows_a_warning_once_saves_on_sigterm_and_goes_on_elsewhere(cluster):
    witness = "trainer.hooks.witness={_target_:tests.studies.tune_envs:Witness,at_once:1}"
    Path("fate-1").write_text("wait")
    command = cluster[1](*study(witness, "--trials", 2))
    wait_until(lambda: command.poll() is not None or Path("study/trials/1/seed-0/struck").exists())
    os.kill(command.pid, signal.SIGTERM)
    said = command.communicate()[0]
    assert command.returncode == 143, said
    assert "on a Ray cluster of 1 CPUs" in said
    assert said.count("Warning: a word of advice") == 1
    assert said.endswith("Continue with: rltrain tune study\n")
    assert [trial.state.name for trial in trials_of("study")] == ["COMPLETE", "WAITING"]
    assert run_warm("tune", "study", "hydra/launcher=basic") == 0
    assert "Resuming at frame 128" in Path("study/trials/1/seed-0/train.log").read_text()
    baseline, trial = trials_of("study")
    assert (baseline.value, trial.value) == (0, pytest.approx(-((trial.params["env.kwargs.x"] - 3) ** 2)))


def test_the_launcher_that_would_rent_machines_is_refused(namespace):
    (line,) = namespace.rltrain(*fates("pass"), "hydra/launcher=ray_aws", code=2).splitlines()
    assert "ray_aws is not supported" in line
    assert not Path("sweep").exists()
