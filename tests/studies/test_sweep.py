import json
import os
import re
import shutil
import signal
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.hparams_plugin import HParamsPlugin
from werkzeug.test import Client

from rltrain.cli.main import run_command
from rltrain.config.compose import compose_run
from rltrain.core import devices
from rltrain.runs.build import build_trainer
from rltrain.runs.check import check_config
from rltrain.studies.local import jobs_at_once, keep_within
from tests.loggers.test_loggers import wandb_records
from tests.support import assert_same_run, command, read_metrics, read_summary, series, tiny, train
from tests.warm import run_warm, started

pytestmark = pytest.mark.slow

SHORT = [*tiny("ppo", 64), "env.id=CartPole-v1", "logger=none", "recorder.episodes=0", "runtime=eager"]
SWEEP = [*SHORT, "hydra.sweep.dir=sweep"]
ACT = "trainer.hooks.act={_target_:own.py:Act}"
ALL_ROWS = {"sliceSize": 9, "allowedStatuses": ["STATUS_UNKNOWN"]}
OWN_CODE = """
import os, signal, sys, time
from pathlib import Path
import rltrain
from rltrain.core.devices import allowed_cpus

batches = 0

class Act(rltrain.Hook):
    def __init__(self, how="pass"):
        self.how = how

    def on_batch(self, trainer, batch):
        global batches
        batches += 1
        print(f"doing {self.how}", file=sys.stderr)
        if self.how == "count":
            trainer.log("own/batches", batches)
        if Path("mended").exists():
            return
        if self.how == "wait" and trainer.frames == 128:
            (trainer.folder / "waiting").write_text(f"{allowed_cpus()}")
            while not (trainer.signals.received or Path("mended").exists()):
                time.sleep(0.02)
        if self.how == "quit":
            os._exit(0)
        if self.how.startswith("SIG"):
            os.kill(os.getpid(), getattr(signal, self.how))
        if self.how == "raise":
            raise ValueError("the hook broke")
        if self.how == "exit":
            sys.exit(0)
"""


@pytest.fixture(autouse=True)
def _own_code(_isolated):
    Path("own.py").write_text(OWN_CODE)


def saved(job):
    return yaml.safe_load(Path(f"sweep/{job}/config.yaml").read_text())


def statuses():
    return [json.loads(file.read_text())["status"] for file in sorted(Path("sweep").glob("*/summary.json"))]


def learning(folder):
    rows = read_metrics(folder)
    return [{tag: row[tag] for tag in row if not tag.startswith(("time/", "seconds"))} for row in rows]


def test_a_job_is_the_same_run_as_alone_with_floats_in_its_config():
    assert run_warm(*SWEEP, "loss.lr=3e-4,1e-5", "-m", "seed=${hydra:job.num}") == 0
    assert repr([saved(job)["loss"]["lr"] for job in (0, 1)]) == "[0.0003, 1e-05]"
    alone = train(*SHORT, "loss.lr=1e-5", "seed=1").folder
    assert learning("sweep/1") == learning(alone) != learning("sweep/0")


def test_hparams_has_a_numeric_column_for_a_key_whose_values_are_all_numbers():
    assert run_warm("-m", *SWEEP, "logger=tensorboard", "threads=1,auto", "loss.lr=choice(1e-3)") == 0
    columns = hparams_page("sweep", "/experiment", {})[0]["hparamInfos"]
    assert [column["name"] for column in columns if column["type"] == "DATA_TYPE_FLOAT64"] == ["loss.lr"]
    rows = hparams_page("sweep", "/session_groups", ALL_ROWS)[0]["sessionGroups"]
    assert [(row["name"][:2], row["hparams"]["threads"]) for row in rows] == [("#0", "1"), ("#1", "auto")]


def test_every_job_runs_and_each_failure_shows_at_once(capfd):
    ways = "trainer.hooks.act.how=raise,pass,exit,last"
    assert run_warm("-m", *SWEEP, ACT, ways, "hydra.sweeper.max_batch_size=2") == 1
    assert statuses() == ["failed", "finished", "failed", "finished"]
    table, shown = capfd.readouterr()
    assert [line.split() for line in table[table.index("\njob ") :].splitlines()[1:6]] == [
        ["job", "trainer.hooks.act.how", "status", "frames", "score", "folder"],
        ["#0", "raise", "failed", "64", "-", "sweep/0"],
        ["#1", "pass", "finished", "64", "-", "sweep/1"],
        ["#2", "exit", "failed", "64", "-", "sweep/2"],
        ["#3", "last", "finished", "64", "-", "sweep/3"],
    ]
    assert "rltrain report sweep" in table
    assert shown.index("ValueError: the hook broke") < shown.index("doing pass") < shown.index("sys.exit(0)")
    assert shown.index("Job #2 trainer.hooks.act.how=exit failed") < shown.index("doing last")
    assert shown.endswith("#0, #2.\n")
    assert "the hook broke" in Path("sweep/0/train.log").read_text()
    assert "the hook broke" not in Path("sweep/1/train.log").read_text()


def test_a_job_that_does_not_fit_its_env_gives_exit_2_and_has_that_in_its_own_log():
    assert run_warm("-m", *SWEEP, "env.id=Nope-v0,CartPole-v1") == 2
    assert statuses() == ["failed", "finished"]
    assert "Nope" in Path("sweep/0/train.log").read_text()
    assert "Nope" in read_summary("sweep/0")["cause"]


def test_a_job_that_kills_its_process_costs_only_itself_and_resume_tries_it_again():
    assert run_warm("-m", *SWEEP, ACT, "trainer.hooks.act.how=quit,SIGKILL,pass") == 1
    assert statuses() == ["failed", "failed", "finished"]
    assert "exited with code 0" in read_summary("sweep/0")["cause"]
    assert "SIGKILL, as happens when memory runs out" in Path("sweep/1/train.log").read_text()
    Path("mended").touch()
    untouched = Path("sweep/2/train.log").read_text()
    assert run_warm("resume", "sweep") == 0
    assert statuses() == ["finished"] * 3
    assert Path("sweep/2/train.log").read_text() == untouched


def test_the_users_modules_are_new_in_each_job():
    assert run_warm("-m", *SWEEP, ACT, "trainer.hooks.act.how=count", "seed=0,1") == 0
    assert [series(f"sweep/{job}", "own/batches") for job in range(2)] == [[1]] * 2


def test_a_job_ends_as_python_does_with_its_own_environment_and_working_folder():
    ending = """
import atexit
left_open = open("left-open", "w")
atexit.register(lambda: left_open.write(os.environ.get("JOB", "")))
"""
    Path("own.py").write_text(OWN_CODE + ending)
    own = ["hydra.job.chdir=true", "+hydra.job.env_set.JOB=job${hydra:job.num}"]
    assert run_warm("-m", *SWEEP, ACT, "seed=0,1", *own) == 0
    assert [Path(f"sweep/{job}/left-open").read_text() for job in (0, 1)] == ["job0", "job1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loss.gamma=0.9,2", "loss.gamma must be from 0 to 1"),
        ("loss.gama=0.9,0.8", "Did you mean 'loss.gamma'?"),
        ("experiment=ppo_cartpole,nope", "There is no experiment 'nope'"),
        ("env.id=Nope-v0 seed=0,1 hydra.sweep.subdir=a/${seed}", "#0, #1"),
        ("experiment=glob(zzz*)", "no jobs"),
        ("seed=0,1 hydra.sweep.subdir=same", "needs a folder of its own"),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=0", "n_jobs must be a count"),
        ("loss.lr=interval(0,1)", "does not support"),
        ("seed=range(1000) loss.lr=range(1000)", "more than 10,000 jobs"),
    ],
)
def test_a_wrong_sweep_trains_nothing_and_leaves_no_folder(arguments, message, capfd):
    assert run_warm("-m", *SHORT, *arguments.split()) == 2
    shown = capfd.readouterr().err
    assert message in shown
    assert "Traceback" not in shown
    assert list(Path().iterdir()) == [Path("own.py")]


def test_a_refused_sweep_leaves_a_folder_that_was_there_as_it_was(capfd):
    Path("sweep/0").mkdir(parents=True)
    files = {Path("sweep/0/config.yaml"): "a run", Path("sweep/multirun.yaml"): "of another program"}
    for file, text in files.items():
        file.write_text(text)
    assert run_warm("-m", *SWEEP, "seed=0,1") == 2
    assert "needs a folder of its own" in capfd.readouterr().err
    assert {file: file.read_text() for file in Path("sweep").rglob("*") if file.is_file()} == files


def test_a_runs_folder_given_to_a_sweep_is_pointed_out(capfd):
    assert run_warm("-m", *SHORT, "hydra.run.dir=here") == 0
    assert "hydra.run.dir has no effect on a sweep. Set hydra.sweep.dir." in capfd.readouterr().err


def test_options_are_swept_together_with_keys_that_only_they_have():
    arguments = [*tiny("sac", 80), "env.id=Pendulum-v1", "logger=none", "recorder.episodes=0", "runtime=eager"]
    assert run_warm(*arguments, "loss=sac,ddpg", "hydra.sweep.dir=sweep", "--multirun") == 0
    assert [saved(job)["loss"]["_target_"] for job in (0, 1)] == ["rltrain.make_sac_loss", "rltrain.make_ddpg_loss"]


def test_an_experiment_file_can_define_the_sweep():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/both.yaml").write_text("hydra:\n mode: MULTIRUN\n sweeper:\n  params:\n   seed: 4,5\n")
    assert run_warm(*SWEEP, "--config-dir", "conf", "experiment=both") == 0
    assert [saved(job)["seed"] for job in (0, 1)] == [4, 5]


def test_a_signal_ends_the_whole_sweep():
    assert run_warm("-m", *SWEEP, "trainer.total_frames=128", ACT, "trainer.hooks.act.how=SIGTERM,pass") == 143
    assert statuses() == ["interrupted"]


def test_a_moved_sweep_resumes_with_the_jobs_of_later_batches_and_takes_overrides(capfd):
    arguments = [*SWEEP, "trainer.total_frames=128", "loss.lr_schedule=constant", ACT]
    ways = "trainer.hooks.act.how=pass,SIGINT,last"
    assert run_warm("-m", *arguments, ways, "hydra.sweeper.max_batch_size=1") == 130
    table, shown = capfd.readouterr()
    assert re.search(r"#1 +SIGINT +interrupted +64 .*\n#2 +last +not started +0", table)
    assert shown.endswith("Continue with: rltrain resume sweep\n")
    assert run_warm("-m", *arguments, ways) == 2
    assert "holds a sweep already" in capfd.readouterr().err

    shutil.move("sweep", "moved")
    Path("mended").touch()
    written = {file: file.read_bytes() for file in Path().glob("*/*/*.*") if file.is_file()}
    for wrong in ("loss.gamma=0.5", "trainer.total_frames=64", "recorder.episodes=-1", "hydra.launcher.n_jobs=2"):
        assert run_warm("resume", "moved", "trainer.total_frames=192", wrong) == 2
        assert wrong.partition("=")[0] in capfd.readouterr().err
    assert written == {file: file.read_bytes() for file in written}
    assert run_warm("resume", "moved", "trainer.total_frames=192") == 0
    assert [read_summary(f"moved/{job}")["frames"] for job in range(3)] == [192] * 3
    assert_same_run("moved/2", train(*SHORT, "trainer.total_frames=192", "loss.lr_schedule=constant").folder)
    assert run_warm("resume", "moved") == 0
    assert "Every job has finished" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("stop", "lifted"),
    [
        ("target_return=1", "target_return=null"),
        ("max_time=1e-9", "max_time=1h"),
        ("patience=1", "patience=null"),
    ],
)
def test_a_job_that_stopped_early_is_finished_until_its_stop_is_lifted(stop, lifted, capfd):
    key = stop.partition("=")[0]
    evaluated = ["trainer.total_frames=192", "recorder.episodes=1", "recorder.interval=64"]
    plateau = ["trainer.min_improvement=1e9"] * (key == "patience")
    assert run_warm("-m", *SWEEP, *evaluated, *plateau, f"trainer.{stop}") == 0
    assert f"finished ({key})" in capfd.readouterr().out
    assert run_warm("resume", "sweep", "trainer.total_frames=256") == 0
    assert f"To go on, raise trainer.{key}." in capfd.readouterr().out
    assert read_summary("sweep/0")["frames"] == (128 if plateau else 64)
    assert run_warm("resume", "sweep", f"trainer.{lifted}") == 0
    assert read_summary("sweep/0")["frames"] == 256  # the budget that its fellows got meanwhile


def processes_in(folder):
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        with suppress(OSError):
            found += [int(link.parent.name)] * (link.readlink() == folder)
    return set(found) - {os.getpid()}


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def two_jobs_waiting(*arguments):
    for file in Path("sweep").glob("*/waiting"):
        file.unlink()
    before = processes_in(Path.cwd())
    with started(*arguments) as sweep:
        wait_until(lambda: sweep.has_ended() or len(list(Path("sweep").glob("*/waiting"))) == 2)
        assert not sweep.has_ended()
        yield sweep
    wait_until(lambda: processes_in(Path.cwd()) <= before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_jobs_side_by_side_survive_a_kill_and_a_ctrl_c_and_end_as_they_would_alone(capfd):
    run = [*SHORT, "runtime=native", "trainer.total_frames=192", "trainer.checkpoint_interval=64"]
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "hydra.sweep.dir=sweep"]
    with two_jobs_waiting("-m", *run, *launcher, ACT, "trainer.hooks.act.how=wait", "seed=0,1,2"):
        assert run_command(["resume", "sweep"]) == 2  # it is still running
    assert statuses() == []
    with two_jobs_waiting("resume", "sweep") as sweep:
        os.killpg(sweep.pid, signal.SIGINT)
        assert sweep.wait() == 130
    shown = capfd.readouterr().err
    assert shown.endswith("Stopped by SIGINT. Continue with: rltrain resume sweep\n")
    assert "Traceback" not in shown
    assert "#1 doing wait" in shown
    assert statuses() == ["interrupted"] * 2
    for job in (0, 1):
        assert Path(f"sweep/{job}/checkpoints/last-128").exists()
        assert int(Path(f"sweep/{job}/waiting").read_text()) <= max(1, len(os.sched_getaffinity(0)) // 2)
    Path("mended").touch()
    assert run_warm("resume", "sweep", "hydra.launcher.n_jobs=1") == 0
    for job in (1, 2):
        assert_same_run(f"sweep/{job}", train(*run, f"seed={job}").folder)


def test_a_signal_to_the_sweep_alone_lets_its_job_save():
    Path("own.py").write_text(
        OWN_CODE.replace("            while not", "            os.kill(os.getppid(), 15)\n            while not")
    )
    assert run_warm("-m", *SWEEP, "trainer.total_frames=192", ACT, "trainer.hooks.act.how=wait,pass") == 143
    assert statuses() == ["interrupted"]
    assert Path("sweep/0/checkpoints/last-128").exists()


def test_a_second_signal_stops_a_job_that_hangs_at_once(capfd):
    Path("own.py").write_text(OWN_CODE.replace("trainer.signals.received or ", ""))
    with started("-m", *SWEEP, "trainer.total_frames=192", ACT, "trainer.hooks.act.how=wait,pass") as sweep:
        wait_until(lambda: sweep.has_ended() or Path("sweep/0/waiting").exists())
        os.kill(sweep.pid, signal.SIGTERM)
        wait_until(Path("sweep/.stop").exists)
        time.sleep(0.1)  # or it would count as an echo of the first
        os.kill(sweep.pid, signal.SIGTERM)
        assert sweep.wait() == 143
    assert "Stopped at once by a second signal" in capfd.readouterr().err
    assert not Path("sweep/1/train.log").exists()
    wait_until(lambda: not processes_in(Path.cwd()))


def needing(threads="auto", num_envs=16, **collector):
    return {"threads": threads, "env": {"num_envs": num_envs}, "collector": collector}


@pytest.mark.parametrize(
    ("asked", "config", "at_once"),
    [
        (-1, needing(), 8),
        (-2, needing(), 7),
        (-1, needing(threads=4), 2),
        (-1, needing(threads=16), 1),
        (-1, needing(kind="async"), 4),
        (-1, needing(kind="parallel", num_workers=3), 2),
        (-1, needing(kind="parallel", num_workers=3, num_envs=1), 4),
        (12, needing(), 10),
    ],
)
def test_as_many_jobs_run_at_once_as_fit_into_eight_cpus(asked, config, at_once, caplog):
    assert jobs_at_once(asked, [*[needing()] * 9, config], cpus=8) == at_once
    assert ("slow each other" in caplog.text) == (asked == 12)


@pytest.mark.parametrize(
    ("collector", "workers", "threads"),
    [(["collector=sync"], 0, 4), (["collector=parallel"], 3, 1), (["collector=async"], 3, 1)],
)
def test_workers_and_threads_divide_a_jobs_share(collector, workers, threads, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(devices, "_cpu_limit", None)
    config = check_config(
        compose_run([*tiny("sac"), "env.id=Pendulum-v1", "env.num_envs=8", "threads=1", *collector])[0]
    )
    before = processes_in(Path.cwd())
    with keep_within(4, config):
        trainer = build_trainer(config, Path("run"))
    with closing(trainer):
        assert (len(processes_in(Path.cwd()) - before), devices.allowed_cpus()) == (workers, threads)


def test_without_the_joblib_launcher_one_line_says_how_to_install_it(monkeypatch, capfd):
    Plugins.instance()
    monkeypatch.delitem(ConfigStore.instance().repo["hydra"]["launcher"], "joblib.yaml")
    assert run_command(["-m", *SWEEP, "hydra/launcher=joblib"]) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert "pip install '.[joblib]'" in line


def hparams_page(logdir, route, query):
    events = EventMultiplexer().AddRunsFromDirectory(logdir).Reload()
    plugin = HParamsPlugin(TBContext(data_provider=MultiplexerDataProvider(events, logdir)))
    return json.loads(Client(plugin.get_plugin_apps()[route]).post(data=json.dumps(query)).data), events


def test_tensorboard_and_wandb_get_a_closed_run_for_each_job_and_hparams_shows_the_swept_values():
    loggers = ["logger=[tensorboard,wandb]", "logger.wandb.mode=offline", "recorder.episodes=2"]
    ways = "trainer.hooks.act.how=first,raise,last"
    assert run_warm("-m", *SWEEP, *loggers, ACT, ways, "seed=${hydra:job.num}") == 1

    columns, events = hparams_page("sweep", "/experiment", {})
    assert [column["name"] for column in columns["hparamInfos"]] == ["trainer.hooks.act.how"]
    rows, _ = hparams_page("sweep", "/session_groups", ALL_ROWS)
    scores = {
        row["hparams"]["trainer.hooks.act.how"]: [
            metric["value"] for metric in row["metricValues"] if metric["name"]["tag"] == "eval/return_mean"
        ]
        for row in rows["sessionGroups"]
    }
    first, last = (read_summary(f"sweep/{job}")["eval_return_mean"] for job in (0, 2))
    assert scores == {"first": [first], "raise": [], "last": [last]}
    assert sorted(events.Runs()) == [f"{job}/tensorboard" for job in range(3)]

    ids = set()
    for job in range(3):
        (file,) = Path(f"sweep/{job}").glob("wandb/offline-run-*/*.wandb")
        records = list(wandb_records(file))
        ids |= {record.run.run_id for record in records if record.HasField("run")}
        assert [record.exit.exit_code for record in records if record.HasField("exit")] == [job == 1]
        logged = [item for record in records for item in record.history.item]
        losses = [json.loads(item.value_json) for item in logged if "value/mean" in (item.key, *item.nested_key)]
        assert losses == ([] if job == 1 else series(f"sweep/{job}", "value/mean"))
    assert len(ids) == 3


SWEEPER = """
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper

class Two(Sweeper):
    def setup(self, **parts):
        self.launcher = Plugins.instance().instantiate_launcher(**parts)

    def sweep(self, arguments):
        jobs = [[*arguments, "seed=8"], [*arguments, "trainer.hooks.act.how=raise"]]
        print("scores", *(job.return_value for job in self.launcher.launch(jobs, initial_job_idx=0)))
        self.launcher.launch([[*arguments, "seed=9"]], initial_job_idx=2)

ConfigStore.instance().store(group="hydra/sweeper", name="two", node={"_target_": "hydra_plugins.two.Two"})
"""


def test_a_sweeper_plugin_gets_each_jobs_score():
    Path("hydra_plugins").mkdir()
    Path("hydra_plugins/two.py").write_text(SWEEPER)
    arguments = ["-m", *SWEEP, ACT, "recorder.episodes=1", "hydra/sweeper=two"]
    done = command(*arguments, env=os.environ | {"PYTHONPATH": str(Path.cwd())})
    assert done.returncode == 1, done.stderr
    assert f"scores {json.loads(Path('sweep/0/summary.json').read_text())['eval_return_mean']} nan" in done.stdout
    assert re.search(r"#2 +9 +- +finished", done.stdout)


def test_a_sweep_says_that_its_seeds_are_too_few_for_a_verdict_and_shows_the_metric(capsys):
    by_cuts = ["env.max_episode_steps=3", "recorder.episodes=1", "recorder.metric=eval/cut_episodes"]
    assert run_warm("-m", *SWEEP, *by_cuts, "loss.lr=1e-3,1e-4") == 0
    said = capsys.readouterr().out
    assert said.index("a verdict of rltrain report takes four seeds") < said.index("Job #0")
    assert re.search(r"finished +64 +0 +sweep/0", said)
    assert run_warm("resume", "sweep", "loss.lr=1e-2") == 2
    assert run_warm("-m", *SHORT, "seed=0,1") == 0
    assert "verdict" not in capsys.readouterr().out
