"""What the tests of the launchers share: a short run, a small study, and a hook that plays the scheduler's part."""

import os
import time
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback

from tests.support import assert_same_run, tiny, undisturbed

RUN = [*tiny("ppo", 256), "env.id=CartPole-v1", "logger=none", "recorder.episodes=0", "trainer.checkpoint_interval=0"]
_HOOK = "trainer.hooks.fate={_target_:fate.py:Fate}"
SWEEP = ["-m", *RUN, "hydra.sweep.dir=sweep", "seed=${hydra:job.num}", _HOOK]

_FATE = """
import os, time
from pathlib import Path
from signal import SIGKILL, SIGTERM, SIGUSR2
import rltrain

class Fate(rltrain.Hook):
    '''Strikes once, at frame 128. The job's parent is the process that the launcher started.'''

    def __init__(self, how="pass"):
        self.how = how

    def on_batch(self, trainer, batch):
        struck = trainer.folder / "struck"
        if (of_trial := Path(f"fate-{trainer.folder.parent.name}")).exists():
            self.how = of_trial.read_text()
        if trainer.frames != 128 or struck.exists():
            return
        struck.write_text(str(os.getpid()))
        print("printed by the hook")
        if self.how == "raise":
            raise ValueError("the hook broke")
        if self.how == "die":
            os._exit(3)
        if self.how == "lose":
            os.kill(os.getppid(), SIGKILL)
        if self.how == "time_out":
            self.send(SIGUSR2)
        if self.how == "preempt":
            self.send(SIGTERM)
        while self.how == "hang" or (self.how != "pass" and not trainer.signals.received):
            time.sleep(0.02)
        if self.how == "preempt":  # while a slow save is yet to come
            self.send(SIGTERM)
            self.send(SIGUSR2)

    def send(self, number):
        for pid in (os.getppid(), os.getpid()):
            os.kill(pid, number)
        time.sleep(0.2)
"""


def fates(*ways):
    """The arguments of a sweep with one job for each."""
    Path("fate.py").write_text(_FATE)
    return [*SWEEP, f"trainer.hooks.fate.how={','.join(ways)}"]


def study(*arguments):
    """The arguments of a study whose baseline scores 0, and no trial above -1. A file ``fate-TRIAL`` gives a fate."""
    Path("fate.py").write_text(_FATE)
    Path("space.yaml").write_text("env.kwargs.x: {low: 4.0, high: 5.0}")
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/top.yaml").write_text("env: {kwargs: {x: 3.0}}")
    setting = [*tiny("ppo"), "env.id=tests.studies.tune_envs:Hill", "recorder.episodes=1", "recorder.interval=64"]
    flags = ["--config-dir", "conf", "--space", "space.yaml", "--seeds", "1", "--output", "study"]
    return ["tune", "experiment=top", *setting, "logger=none", "runtime=eager", _HOOK, *flags, *arguments]


def recorded_by_callback():
    """Overrides for a Hydra callback that adds a line to a job's file ``calls`` at its start and at its end."""
    callback = "+hydra.callbacks.own._target_=tests.distributed.sweeps.Recording"
    return [callback, "+hydra.job.env_set.JOB=job${hydra:job.num}"]


class Recording(Callback):
    def on_job_start(self, config, **_):
        self._add(config, f"start {HydraConfig.get().job.num} {os.environ['JOB']} seed {config.seed}")

    def on_job_end(self, config, job_return, **_):
        self._add(config, f"end {job_return.return_value} seed {job_return.cfg.seed}")

    def _add(self, config, line):
        with Path(config.hydra.runtime.output_dir, "calls").open("a") as file:
            print(line, file=file)


def table_of(said):
    """The status of each job."""
    return [line.split("  ")[0] for line in _from_column(said[said.rindex("\njob ") + 1 :].split("\n\n")[0], "status")]


def _from_column(table, name):
    heading, *rows = table.splitlines()
    return [row[heading.index(name) :] for row in rows if row.startswith("#")]


def assert_continued_as_if_undisturbed(job, frame=128):
    assert f"Resuming at frame {frame}," in Path(f"sweep/{job}/train.log").read_text()
    assert_same_run(f"sweep/{job}", undisturbed(*RUN, f"seed={job}"))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
