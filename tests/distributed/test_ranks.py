"""Several learners under the real torchrun, and as ranks that no agent looks after."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml

from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.distributed.ranks import Ranks
from rltrain.distributed.torchrun import Place
from rltrain.runs.checkpoints import find_checkpoint
from rltrain.runs.ranks import choose_device
from rltrain.runs.storage import read_checkpoint
from tests.distributed import joined_update, programs
from tests.support import COMMAND, assert_same_run, read_summary, series, tiny, train

slow = pytest.mark.slow
QUIET = ["env.id=Pendulum-v1", "logger=none", "recorder.interval=0", "recorder.episodes=1", "trainer.log_interval=128"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def witness(**settings):
    entries = ",".join(f"{key}:{value}" for key, value in settings.items())
    return f"+trainer.hooks.witness={{_target_:'{programs.__file__}:Witness',{entries}}}"


def torchrun(namespace, *arguments, code=0):
    return namespace.run(*TORCHRUN, "--no-python", Path(sys.executable).with_name("rltrain"), *arguments, code=code)


def bare_ranks(namespace, *arguments, program=COMMAND):
    """As on two machines, where no torchrun ends one rank because the other has. They start far quicker, too."""
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    return [namespace.start(*program, *arguments, env=os.environ | job | {"RANK": str(rank)}) for rank in (0, 1)]


def assert_all_end_with(wanted, processes):
    for code, said in map(ends, processes):
        assert code == wanted, said


def ends(process):
    said = process.communicate()[0]
    return process.returncode, said


def assert_ranks_agree():
    first, second = programs.seen(0), programs.seen(1)
    assert [line["weights"] for line in first] == [line["weights"] for line in second]
    assert len({line["weights"] for line in first}) > 3
    assert all(mine["obs"] != theirs["obs"] for mine, theirs in zip(first, second, strict=True))


@slow
def test_an_update_of_two_ranks_is_one_process_s_on_the_joined_batch(namespace):
    runtimes = {"ppo-native": "native", "ppo-eager": "eager", "ddpg-native": "native", "ddpg-compile": "compile"}
    runtimes["peeking-auto"] = "eager"
    assert_all_end_with(0, bare_ranks(namespace, *runtimes, program=[sys.executable, joined_update.__file__]))
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in (0, 1))
    for case, runtime in runtimes.items():
        assert first[case]["together"] == second[case]["together"]
        assert first[case]["together"]["runtime"] == runtime
        assert first[case]["together"]["mean"] == pytest.approx(first["mean"], abs=1e-6)
        together, joined, own = (np.array(first[case][way]["moved"]) for way in ("together", "joined", "own"))
        assert np.linalg.norm(together - joined) < 1e-4 * np.linalg.norm(joined) < 1e-2 * np.linalg.norm(own - joined)


@slow
def test_two_ranks_of_torchrun_write_one_run(namespace):
    settings = "+experiment=ppo_pendulum", "trainer.total_frames=20_000", "trainer.epochs=2"
    said = torchrun(
        namespace, *settings, "transforms.vecnorm.observations=true", witness(act="force_a_recording", at=8192)
    )
    (folder,) = Path("outputs/ppo_pendulum").iterdir()
    assert_ranks_agree()
    assert Path("acted").exists()
    assert said.count("Training PPO on 8 x Pendulum-v1 in each of 2 ranks") == said.count("Score:") == 1
    summary, config = read_summary(folder), yaml.safe_load((folder / "config.yaml").read_text())
    assert (summary["runtime"], config["ranks"]) == ("native", 2)
    assert programs.seen(0)[0]["frames"] == 2 * config["collector"]["frames_per_batch"]
    assert set(series(folder, "rank")) == {0.5}
    assert len(list(folder.glob("tensorboard/*"))) == 1
    saved = read_checkpoint(find_checkpoint(folder, "last"), "policy")["state"]
    (moments,) = (saved[name] for name in saved if name.endswith("obs_statistics.0._extra_state"))
    everyones = np.concatenate([np.reshape(line["obs"], (-1, 3)) for rank in (0, 1) for line in programs.seen(rank)])
    assert moments["count"] == summary["frames"]
    np.testing.assert_allclose([moments["mean"], moments["variance"]], [everyones.mean(0), everyones.var(0)], atol=1e-9)


@slow
def test_a_signal_to_one_rank_saves_all_and_the_run_resumes_exactly(namespace, capsys):
    settings = [*tiny("sac", 512), *QUIET, "replay_buffer=prioritized", "transforms=vecnorm", "recorder.interval=256"]
    settings.append(witness(act="terminate", at=288))
    assert_all_end_with(143, bare_ranks(namespace, *settings, "hydra.run.dir=stopped"))
    assert (read_summary("stopped")["status"], read_summary("stopped")["frames"]) == ("interrupted", 288)

    assert run_command(["resume", "stopped"]) == 2
    assert "has 2 ranks, not 1. Continue it with 'torchrun" in capsys.readouterr().err
    assert_all_end_with(0, bare_ranks(namespace, "resume", "stopped"))
    assert_ranks_agree()
    # 64 random frames in all, then half an update for each of a rank's own frames.
    assert read_summary("stopped")["updates"] == (512 - 64) / 2 / 2

    assert_all_end_with(0, bare_ranks(namespace, *settings, "hydra.run.dir=whole"))
    assert_same_run("stopped", "whole")
    part = "checkpoints/last-512/training-1.safetensors"
    saved = [safetensors.numpy.load_file(Path(run, part)) for run in ("stopped", "whole")]
    np.testing.assert_equal(*({name: each[name] for name in each if "/learner/" in name} for each in saved))


@slow
def test_each_rank_keeps_the_memories_of_its_own_envs_through_a_stop(namespace):
    settings = [*tiny("ppo", 640), *QUIET, "memory=gru", "memory.size=8", witness(act="terminate", at=256)]
    assert_all_end_with(143, bare_ranks(namespace, *settings, "hydra.run.dir=stopped"))
    assert_all_end_with(0, bare_ranks(namespace, "resume", "stopped"))
    assert_ranks_agree()
    assert_all_end_with(0, bare_ranks(namespace, *settings, "hydra.run.dir=whole"))
    assert_same_run("stopped", "whole")


@slow
def test_a_hook_on_one_rank_stops_all_and_they_start_from_rank_0_s_weights(namespace):
    settings = *tiny("ppo", 1024), *QUIET, "trainer.epochs=10", "loss.lr=0.01", "loss.target_kl=0.002"
    ranks = bare_ranks(namespace, *settings, witness(act="stop", at=768, nudge=True), "hydra.run.dir=run")
    assert [code for code, _ in map(ends, ranks)] == [0, 0]
    assert (read_summary("run")["frames"], read_summary("run")["stopped_by"]) == (768, "hook")
    assert_ranks_agree()
    assert read_summary("run")["updates"] < 6 * 10 * 2  # they have left rollouts early, and together


@slow
def test_two_machines_continue_by_themselves_after_a_rank_dies(namespace):
    settings = *tiny("ppo", 1024), *QUIET, witness(act="stop", at=256), "hydra.run.dir=run"
    assert [code for code, _ in map(ends, bare_ranks(namespace, *settings))] == [0, 0]
    Path("die-1").touch()
    agent = [*TORCHRUN[:3], "--nnodes=2", "--max-restarts=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400"]
    resume = "--local-addr=127.0.0.1", "-m", "rltrain", "resume", "run", "trainer.total_frames=2048", "rank_timeout=120"
    assert_all_end_with(0, [namespace.start(*agent, *resume) for _ in range(2)])
    assert not Path("die-1").exists()
    assert (read_summary("run")["status"], read_summary("run")["frames"]) == ("finished", 2048)


@slow
@pytest.mark.parametrize(
    ("act", "cause"),
    [
        ("die", "Another rank has ended"),
        ("hang", "Another rank is stuck"),
        ("fail", "Rank 1 failed: ValueError: the gearbox broke"),
        ("change_the_epochs", "learning.epochs differ between rank 0 and rank 1"),
    ],
)
def test_a_fault_on_one_rank_ends_the_other(namespace, act, cause):
    settings = *tiny("ppo", 1024), *QUIET, witness(act=act, at=256), "trainer.checkpoint_interval=128"
    first, _ = bare_ranks(namespace, *settings, f"rank_timeout={8 if act == 'hang' else 300}", "hydra.run.dir=run")
    code, said = ends(first)
    assert code == 1, said
    assert cause in said
    assert "Traceback" not in said
    assert read_summary("run")["status"] == "failed"
    assert cause in read_summary("run")["cause"]
    assert list(Path("run").glob("checkpoints/last-*/training-1.safetensors"))


@slow
def test_a_signal_in_rank_0_s_evaluation_saves_all(namespace):
    env = f"env.id={programs.__file__}:Signalling", "env.max_episode_steps=20", "+env.log_info.rank=last"
    settings = *tiny("ppo", 1024), *QUIET, *env, "recorder.interval=256", "collector=async", "hydra.run.dir=run"
    assert_all_end_with(143, bare_ranks(namespace, *settings))
    assert Path("run/checkpoints/last-256/training-1.json").exists()
    assert series("run", "train/info/rank_last") == [0.5]


@slow
def test_a_dead_rank_ends_torchrun_s_job(namespace):
    torchrun(namespace, *tiny("ppo", 10**7), *QUIET, witness(act="die", at=256, rank=0), code=1)
    assert Path("acted").exists()
    assert not namespace.pids()


@pytest.mark.parametrize("arguments", [["-m", "seed=0,1"], ["tune", "+experiment=ppo_pendulum"]])
def test_sweeps_and_studies_refuse_to_run_in_every_rank(arguments, monkeypatch, capsys):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert run_command(arguments) == 2
    assert "cannot run under torchrun" in capsys.readouterr().err


@slow
def test_a_job_of_one_rank_is_an_ordinary_run(monkeypatch):
    alone = train(*tiny("ppo"), "env.id=Pendulum-v1")
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert_same_run(alone.folder, train(*tiny("ppo"), "env.id=Pendulum-v1").folder)


def test_the_number_of_ranks_is_no_setting(capsys):
    assert run_command(["+ranks=2", "env.id=Pendulum-v1"]) == 2
    assert "--nproc-per-node 2" in capsys.readouterr().err


def test_each_rank_takes_the_gpu_of_its_local_number(monkeypatch):
    taken = []
    stand_ins = {"is_available": lambda: True, "device_count": lambda: 2, "current_device": lambda: 0}
    for name, stand_in in (stand_ins | {"set_device": taken.append}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    fourth = Ranks(Place(rank=3, count=4, local_rank=1, local_count=2))
    assert [choose_device("auto", fourth)] == taken == [torch.device("cuda:1")]
    with pytest.raises(InputError, match="all ranks on one GPU"):
        choose_device("cuda:0", fourth)
    with pytest.raises(InputError, match="Lower --nproc-per-node"):
        choose_device("cuda", Ranks(Place(count=3, local_count=3)))


POLICIES = """
import os
from pathlib import Path
from rltrain.distributed.ranks import joined_ranks

with joined_ranks(60):
    threads = [task for task in Path("/proc/self/task").iterdir() if "gloo" in (task / "comm").read_text()]
    assert {os.sched_getscheduler(int(task.name)) for task in threads} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
"""


@slow
def test_gloo_s_threads_do_not_preempt_and_the_learner_s_own_is_scheduled_as_before(namespace):
    Path("policies.py").write_text(POLICIES)
    assert_all_end_with(0, bare_ranks(namespace, program=[sys.executable, "policies.py"]))
