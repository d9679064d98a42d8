"""Sweeps, studies and exports of runs that have a dataset and no env."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.studies.tune.plan import make_plan
from tests.support import read_summary
from tests.warm import run_warm

pytestmark = pytest.mark.slow

OFFLINE = [
    *("loss=td3_bc", "dataset=d4rl", "dataset.path=log.hdf5", "model.hidden_sizes=[4]", "runtime=eager"),
    *("trainer.total_updates=4", "trainer.batch_size=4", "logger=none"),
]


@pytest.fixture(autouse=True)
def _log():
    """With Pendulum's shapes, and actions that stay short of its bounds."""
    random, ends = np.random.default_rng(0), np.arange(40) % 10 == 9
    with h5py.File("log.hdf5", "w") as file:
        file.update(observations=random.random((40, 3)), actions=random.random((40, 1)), rewards=random.random(40))
        file.update(terminals=ends, timeouts=np.zeros(40, bool))


def test_a_sweep_goes_on_by_its_updates_from_any_folder_and_its_policy_is_exported(capfd, monkeypatch):
    assert run_warm("-m", *OFFLINE, "seed=0,1", "hydra/launcher=joblib", "hydra.sweep.dir=sweep") == 0
    assert "status    updates" in capfd.readouterr().out
    monkeypatch.chdir("sweep")
    assert run_warm("resume", ".") == 0
    assert "To go on, raise trainer.total_updates." in capfd.readouterr().out
    assert run_warm("resume", ".", "trainer.total_frames=6") == 2
    assert run_warm("resume", ".", "trainer.total_updates=6") == 0
    assert [read_summary(Path(job))["updates"] for job in "01"] == [6, 6]

    for env, source in (([], "(the run has no env)"), (["env.id=Pendulum-v1"], "observations of Pendulum-v1")):
        assert run_command(["export", "0", *env, "--output", "policy.pt2"]) == 0
        assert source in capfd.readouterr().out


def test_a_study_by_validation_loss_leaves_the_formula_alone_and_its_winner_runs(capfd):
    assert run_warm("tune", *OFFLINE, "--trials", 2, "--seeds", 1, "--check-seeds", 1, "--output", "study") == 0
    shown = capfd.readouterr().out
    assert "of 4 updates, by eval/validation_loss (lower is better)" in shown
    assert "2 finished" in shown
    assert run_warm("--config-dir", "study/conf", "+experiment=td3_bc_d4rl_tuned", "hydra.run.dir=winner") == 0
    scores = [read_summary(Path(f"study/trials/{trial}/seed-0"))["score"] for trial in (0, 1)]
    assert read_summary(Path("winner"))["score"] == min(scores)

    assert list(make_plan(OFFLINE, None, None).space) == ["loss.lr"]
    assert "loss.gamma" in make_plan([*OFFLINE, "env.id=Pendulum-v1"], None, None).space
    Path("space.yaml").write_text("trainer.total_updates: [4, 8]")
    with pytest.raises(InputError, match="cannot be searched"):
        make_plan(OFFLINE, None, Path("space.yaml"))
