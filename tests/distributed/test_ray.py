"""collector=ray on a real Ray, which only ever starts inside a network namespace."""

import os
import shutil
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.core.imports import code_from, locate
from rltrain.distributed.shipping import UserFiles
from tests.collectors.worlds import eventually
from tests.distributed.nodes import TwoNodes
from tests.support import COMMAND, ROOT, read_metrics, read_summary, series, tiny

pytest.importorskip("ray")
slow = pytest.mark.slow
ON_RAY = ["collector=ray", "logger=none", "hydra.run.dir=run"]

ENV_FILE = """
import os, time
from pathlib import Path
from gymnasium.envs.classic_control import PendulumEnv

class Mine(PendulumEnv):
    def step(self, action):
        import neighbour  # only now
        time.sleep(0.001)
        obs, _, *rest = super().step(action)
        is_on_second_node = "SECOND_NODE" in os.environ
        return obs, float(Path("data/reward.txt").read_text()) + neighbour.BONUS * is_on_second_node, *rest
"""


def frames_so_far():
    with suppress(OSError, IndexError, ValueError):
        return read_metrics("run")[-1]["frames"]
    return 0


@slow
def test_the_collector_in_one_private_ray(namespace):
    inside = Path(__file__).with_name("inside_ray.py")
    said = namespace.run(sys.executable, "-m", "pytest", inside, "-q", "-p", "no:cacheprovider", cwd=ROOT)
    assert "6 passed" in said


@slow
def test_a_private_ray_listens_on_loopback_alone_and_the_run_saves_though_a_scheduler_signals_every_process(namespace):
    Path("statistics.py").write_text("raise SystemExit('a file of the launch folder has replaced a library')")
    settings = *tiny("ppo", 10**8), "env.id=Pendulum-v1", "trainer.log_interval=64", "recorder.episodes=0"
    process = namespace.start(sys.executable, "-P", "-m", "rltrain", *settings, *ON_RAY)
    eventually(lambda: frames_so_far() or process.poll() is not None, seconds=300)
    listeners = Path(f"/proc/{process.pid}/net/tcp").read_text() + Path(f"/proc/{process.pid}/net/tcp6").read_text()
    for pid in namespace.pids():
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    said = process.communicate()[0]
    assert process.returncode == 143, said
    assert Path(f"run/checkpoints/last-{read_summary('run')['frames']}").exists()
    addresses = {row[1].partition(":")[0] for row in map(str.split, listeners.splitlines()) if row[3] == "0A"}
    assert {address[-8:] for address in addresses} == {"0100007F"}  # 127.0.0.1, as the kernel writes it
    assert set(series("run", "collector/policy_lag")) == {0}
    eventually(lambda: not namespace.pids())


@slow
def test_a_run_survives_the_loss_of_a_node_that_never_had_its_files(namespace):
    Path("mine.py").write_text(ENV_FILE)
    Path("neighbour.py").write_text("BONUS = 100")
    Path("data").mkdir()
    Path("data/reward.txt").write_text("1")
    with TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home, closing(namespace):
        nodes = TwoNodes(namespace, home, hidden=Path.cwd())
        env = f"env.id={Path.cwd()}/mine.py:Mine", "env.num_envs=2", "env.max_episode_steps=8", "collector.files=[data]"
        settings = "recorder.episodes=0", "trainer.log_interval=64", "collector.num_workers=2"
        settings += (f"collector.address={nodes.address}",)
        process = namespace.start(*COMMAND, *tiny("ppo", 6400), *env, *settings, *ON_RAY, env=nodes.environment)
        eventually(lambda: frames_so_far() or process.poll() is not None, seconds=300)
        nodes.lose_the_second()
        said = process.communicate()[0]
    assert process.returncode == 0, said
    assert "Replacement 1 of 3" in said
    assert "so it shares one" in said
    returns = series("run", "train/return")
    assert (returns[0], returns[-1]) == ((8 + 808) / 2, 8)
    assert read_summary("run")["frames"] == 6400


@slow
def test_a_run_saves_when_the_head_is_lost_together_with_a_worker(namespace):
    run = [*tiny("ppo", 10**9), "env.id=CartPole-v1", "trainer.log_interval=64", "trainer.checkpoint_interval=0"]
    process = namespace.start(*COMMAND, *run, "recorder.episodes=0", "collector=ray", "hydra.run.dir=run")
    eventually(lambda: frames_so_far() or process.poll() is not None, seconds=300)
    names = {pid: Path(f"/proc/{pid}/comm").read_text() for pid in namespace.pids()}
    lost = [pid for pid, name in names.items() if name.startswith(("gcs_server", "ray::_Host"))]
    assert len(lost) == 2
    for pid in lost:
        os.kill(pid, signal.SIGKILL)
    said = process.communicate(timeout=300)[0]
    assert process.returncode == 143, said
    assert "head node at 127.0.0.1" in said
    assert Path(f"run/checkpoints/last-{read_summary('run')['frames']}").exists()


@slow
@pytest.mark.parametrize(("address", "message"), [("127.0.0.1:6379", "does not answer"), ("head", "neither HOST:PORT")])
def test_a_wrong_address_is_refused_at_once(namespace, address, message):
    assert message in namespace.rltrain("env.id=Pendulum-v1", "collector=ray", f"collector.address={address}", code=2)
    assert not Path("outputs").exists()


def test_settings_of_ray_are_refused_elsewhere(capsys):
    assert run_command(["env.id=Pendulum-v1", "collector=async", "+collector.address=auto"]) == 2
    assert "collector.address has no effect with collector=async" in capsys.readouterr().err


def test_a_node_keeps_its_data_when_a_sent_file_has_been_edited():
    Path("data.txt").write_text("kept")
    Path("plot.py").write_text("edited")
    launch = Path.cwd()
    moved = UserFiles(launch, {launch / "plot.py": b"as it was"}).settle()
    assert (Path("plot.py").read_text(), Path("data.txt").read_text()) == ("as it was", "kept")
    os.chdir(launch)
    shutil.rmtree(moved[Path("/")])
    assert (Path("plot.py").read_text(), Path("data.txt").read_text()) == ("edited", "kept")


def test_only_the_user_s_own_files_are_sent():
    names = ["sent_env.py", "beside.py", "sent_package/__init__.py", "sent_package/deep/late.py", "maps/a/b.txt"]
    for name in [*names, "notes.txt", "outputs/old.py"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("import sent_package\nthing = 1" if name == "sent_env.py" else "")
    with code_from(Path.cwd()):
        locate("sent_env.py:thing")
        sent = UserFiles.gather(["maps"]).contents
        with pytest.raises(InputError, match=r"nothing matches \*.csv"):
            UserFiles.gather(["*.csv"])
    assert {path for path in sent if path.is_relative_to(Path.cwd())} == {Path(name).absolute() for name in names}
    assert not any(path.is_relative_to(ROOT / "rltrain") or "site-packages" in path.parts for path in sent)
