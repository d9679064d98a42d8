"""Whole studies."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import optuna
import pytest
import yaml

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.devices import allowed_cpus
from rltrain.studies.tune.plan import Plan, make_plan
from tests.support import curve, read_summary, tiny
from tests.warm import run_warm

pytestmark = pytest.mark.slow

ENVS = "tests.studies.tune_envs"
QUICK = ["recorder.episodes=1", "recorder.interval=64", "logger=none", "env.num_envs=8", "runtime=eager"]
SMALL = [*QUICK, "name=toy", "--space", "space.yaml"]
HILL = [*tiny("ppo"), "trainer.epochs=1", f"env.id={ENVS}:Hill", *SMALL]


def tune(*arguments):
    return run_warm("tune", *arguments)


def trials_of(folder):
    return optuna.load_study(study_name=None, storage=f"sqlite:///{Path(folder).resolve()}/study.db").trials


def config_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def test_a_study_finds_the_top_prunes_the_hopeless_and_writes_the_experiment_that_it_checked(capsys):
    Path("space.yaml").write_text("env.kwargs.x: {low: -10.0, high: 10.0}")
    assert tune(*HILL, "--trials", 12, "--seeds", 2, "--check-seeds", 5, "--output", "study") == 0
    assert "better than the baseline: it won on 5 of 5 fresh seeds" in capsys.readouterr().out

    baseline, *others = trials_of("study")
    assert (baseline.value, len(others)) == (-9, 11)
    finished = [trial for trial in others if trial.state.name == "COMPLETE"]
    assert [trial.value for trial in finished] == pytest.approx(
        [-((one.params["env.kwargs.x"] - 3) ** 2) for one in finished]
    )
    winner = max(finished, key=lambda trial: trial.value)
    assert winner.params["env.kwargs.x"] == pytest.approx(3, abs=1.5)

    pruned = [trial for trial in others if trial.state.name == "PRUNED"]
    assert pruned
    for trial in pruned:
        runs = sorted(Path(f"study/trials/{trial.number}").iterdir())
        assert [read_summary(run)["frames"] for run in runs] in ([128], [256, 128])
        assert read_summary(runs[-1])["stopped_by"] == "pruning"
        assert -((trial.params["env.kwargs.x"] - 3) ** 2) < winner.value

    checked = Path(f"study/check/{winner.number}")
    assert sorted(run.name for run in checked.iterdir()) == [f"seed-{seed}" for seed in range(2, 7)]
    run = rltrain.train(["--config-dir", "study/conf", "+experiment=toy_tuned", "seed=2"]).folder
    assert config_of(run) == config_of(checked / "seed-2")
    assert curve(run) == curve(checked / "seed-2")
    assert not config_of(f"study/trials/{pruned[0].number}/seed-0")["trainer"]["hooks"]
    assert run_command(["report", "study/trials"]) == 0
    assert "pruned" in capsys.readouterr().out
    assert not list(Path("study").rglob("training.*"))
    assert run_command(["eval", str(checked / "seed-2")]) == 0
    for folder in ("study", "study/trials", "study/trials/0/seed-0"):
        assert run_command(["resume", folder]) == 2
        assert "rltrain tune study" in capsys.readouterr().err


def test_a_winner_by_luck_is_called_no_better_and_a_different_study_is_refused(capsys):
    Path("space.yaml").write_text("env.kwargs.luck: [5]")
    arguments = [*HILL, "env.kwargs.run_seed=${seed}", "--output", "a b?%41"]
    assert tune(*arguments, "--seeds", 1, "--check-seeds", 2) == 0
    shown = capsys.readouterr().out
    assert "Every setting of the space has been tried" in shown
    assert "the winner scores -14 " in shown
    assert "no better than the baseline" in shown
    assert "no better than the baseline" in Path("a b?%41/conf/experiment/toy_tuned.yaml").read_text()

    for change, message in [
        (["loss.gamma=0.5"], "gamma was 0.99, and is now 0.5"),
        (["--seeds", 2], "--seeds was 1, and is now 2"),
        ([], "the space of env.kwargs.luck was one of 5, and is now one of 5, 6"),
    ]:
        Path("space.yaml").write_text("env.kwargs.luck: [5]" if change else "env.kwargs.luck: [5, 6]")
        assert tune(*arguments, *change) == 2
        assert message in capsys.readouterr().err
    assert tune("a b?%41", "loss.gamma=0.5") == 2
    assert "takes no loss.gamma=0.5" in capsys.readouterr().err


def test_trials_run_side_by_side_within_the_cores_and_a_fault_costs_only_its_own(capsys):
    Path("space.yaml").write_text("env.kwargs.fault: [none, raise, nan, die]")
    witness = f"trainer.hooks.witness={{_target_:{ENVS}:Witness,at_once:{min(2, allowed_cpus())}}}"
    assert tune(*HILL, witness, "--seeds", 1, "--jobs", 2, "--output", "study") == 0
    result = capsys.readouterr()
    assert "5 trials: 2 finished, 0 pruned, 3 failed" in result.out
    assert "No trial beat the baseline" in result.out
    for cause in ("ZeroDivisionError: the user's own mistake", "reward", "ended by SIGKILL", "seed-0/train.log"):
        assert cause in result.err
    assert "chatter" not in result.out
    assert "chatter" in Path("study/trials/0/seed-0/output.log").read_text()
    assert sorted(read_summary(run)["status"] for run in Path("study/trials").glob("*/*"))[:3] == ["failed"] * 3
    assert result.err.count("Warning: a word of advice") == 1
    seen = {file.read_text() for file in Path("study/trials").glob("*/seed-0/witness")}
    assert seen == {f"run 1 of its process, on {max(1, allowed_cpus() // 2)} CPUs"}


def test_a_study_that_is_stopped_killed_and_extended_ends_as_an_undisturbed_one(capsys):
    Path("space.yaml").write_text("loss.lr: {low: 1e-4, high: 1e-1, log: true}")
    hook = f"trainer.hooks.stop._target_={ENVS}:StopTheStudy"
    setting = [*tiny("sac", 160), "trainer.updates_per_frame=0.125", "env.id=tests.toy_envs:Wander", hook, *SMALL]
    setting += ["--seeds", 1, "--check-seeds", 1]
    assert tune(*setting, "--trials", 5, "--output", "undisturbed") == 0

    for number, name in enumerate(["SIGINT", "SIGTERM", "SIGKILL"], 1):
        Path(f"stop-{number}").write_text(name)
    arguments = [*setting, "--trials", 4, "--output", "study"]
    for number, code in [(1, 130), (2, 143)]:
        assert tune(*arguments) == code
        assert "Continue with: rltrain tune study" in capsys.readouterr().err
        assert trials_of("study")[number].state.name == "WAITING"
        assert list(Path(f"study/trials/{number}/seed-0").glob("checkpoints/last-128/training.*"))
    assert tune("study") == -9
    assert trials_of("study")[3].state.name == "RUNNING"

    assert tune("study", "--trials", 5) == 0
    for ours, theirs in zip(trials_of("study"), trials_of("undisturbed"), strict=True):
        assert (ours.state, ours.params, ours.value) == (theirs.state, theirs.params, theirs.value)
        assert curve(f"study/trials/{ours.number}/seed-0") == curve(f"undisturbed/trials/{ours.number}/seed-0")
    assert "Resuming at frame 128" in Path("study/trials/1/seed-0/train.log").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["env.id=Pendulm-v1"], "Pendulum-v1"),
        (["--space", "typo.yaml"], "env.kwargs.y is not an argument"),
        (["recorder.episodes=0"], "recorder.episodes must be at least 1"),
        (["loss.lr=1e-3,1e-4"], "list them in a --space file"),
        (["--trials", "0"], "--trials must be at least 1"),
        (["--output", "."], "holds no study"),
    ],
)
def test_wrong_input_is_refused_and_leaves_no_folder(arguments, message, capsys):
    Path("space.yaml").write_text("loss.clip: [0.1, 0.2]")
    Path("typo.yaml").write_text("env.kwargs.y: [1, 2]")
    assert tune(*HILL, *arguments) == 2
    assert message in capsys.readouterr().err
    assert {path.name for path in Path().iterdir()} == {"space.yaml", "typo.yaml"}


def test_help_does_not_wait_for_torch_or_optuna():
    code = "import sys, rltrain.cli.tune; sys.exit(bool({'torch', 'optuna'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_tuning_rescues_a_bad_ppo_pendulum_setting():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/bad.yaml").write_text("defaults: [loss: ppo]\nloss: {lr: 1e-5, gamma: 0.999}")
    Path("space.yaml").write_text("loss.lr: {low: 3e-4, high: 1e-2, log: true}\nloss.gamma: [0.9, 0.95, 0.999]")
    setting = "env.id=Pendulum-v1 env.num_envs=8 collector.frames_per_batch=1024 trainer.batch_size=128"
    budget = "trainer.total_frames=30_000 recorder.interval=0 recorder.episodes=5 logger=none"
    flags = "--config-dir conf +experiment=bad --space space.yaml --trials 5 --seeds 1 --check-seeds 2 --output study"
    assert tune(*setting.split(), *budget.split(), *flags.split()) == 0
    bad, tuned = (
        fmean(read_summary(run)["eval_return_mean"] for run in trial.iterdir())
        for trial in sorted(Path("study/check").iterdir())
    )
    assert bad < -1000  # about what random actions score
    assert tuned > bad + 400


def test_a_study_prunes_chooses_and_checks_by_the_metric_and_its_goal(capsys):
    Path("space.yaml").write_text("env.kwargs.x: [-5, -3.5, -2, 3, 4, 5, 6]")
    by_cost = [f"env.id={ENVS}:Valley", "recorder.metric=eval/info/cost_sum", "recorder.goal=min"]
    assert tune(*HILL[:-2], *by_cost, *HILL[-2:], "--seeds", 1, "--check-seeds", 5, "--output", "study") == 0
    said = capsys.readouterr().out
    assert "the winner scores 0.25 " in said
    assert "and the baseline 16 " in said
    assert "better than the baseline: it won on 5 of 5" in said
    pruned = [float(trial.params["env.kwargs.x"]) for trial in trials_of("study") if trial.state.name == "PRUNED"]
    assert pruned
    assert min(pruned) >= 3


def test_the_first_command_continues_a_study_from_before_newer_settings():
    plan = make_plan(["env.id=CartPole-v1"], None, None)
    older = Plan.from_text(plan.to_text())
    del older.base.settings["optimizer"], older.base.settings["recorder"]["metric"]
    assert plan.difference_from(older) is None
    other = make_plan(["env.id=CartPole-v1", "recorder.metric=eval/length_mean"], None, None)
    assert other.difference_from(older) == "recorder.metric was eval/return_mean, and is now eval/length_mean"
