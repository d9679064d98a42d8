import json
import shutil
import signal
import sys
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import Interrupted
from tests.support import assert_same_run, collected_by, curve, read_summary, series, tiny, train, undisturbed

pytestmark = pytest.mark.slow

HOOK = "+trainer.hooks.stop._target_=tests.toy_envs:SignalAt"
FULL = ["env.num_envs=2", "loss.lr_schedule=linear", "trainer.log_interval=100", "recorder.interval=128"]
FULL += ["recorder.episodes=1", "recorder.max_steps=20"]


def stopped(*overrides, at=144, how="SIGTERM", folder="run"):
    Path("signal").write_text(how)
    with pytest.raises(RuntimeError if how == "crash" else Interrupted):
        train(*overrides, HOOK, f"+trainer.hooks.stop.frames={at}", f"hydra.run.dir={folder}")
    return Path(folder).resolve()


def resume(folder, *overrides):
    return run_command(["resume", str(folder), *overrides])


def assert_resumes_exactly(*overrides, **how):
    whole, run = undisturbed(*overrides), stopped(*overrides, **how)
    assert read_summary(run)["frames"] < read_summary(whole)["frames"]
    assert resume(run) == 0
    assert read_summary(run)["status"] == "finished"
    assert_same_run(run, whole)


@pytest.mark.parametrize("loss", ["ppo", "sac"])
@pytest.mark.parametrize(
    ("runtime", "collector"),
    [
        ("native", "sync"),
        ("eager", "sync"),
        ("native", "parallel"),
    ],
)
def test_every_runtime_and_collector_resumes_exactly(loss, runtime, collector):
    settings = [f"runtime={runtime}", *collected_by(collector), "transforms=vecnorm", "env.max_episode_steps=25"]
    assert_resumes_exactly("env.id=Pendulum-v1", *tiny(loss, 320), *FULL, *settings)


@pytest.mark.parametrize(
    "env",
    [
        "CartPole-v1",
        "Blackjack-v1",
        "tests.toy_envs:OwnGenerator",
        "tests.toy_envs:AgeingWithState",
        "tests.toy_envs:NewGeneratorEachEpisode",
        "Hopper-v5",
        "HalfCheetah-v5",
        "LunarLander-v3",
        "BipedalWalker-v3",
    ],
)
def test_envs_continue_in_mid_episode(env, capsys):
    assert_resumes_exactly(f"env.id={env}", *tiny("ppo", 320), "env.num_envs=2", "env.max_episode_steps=41")
    assert "Restored 2 of 2 envs in mid-episode" in capsys.readouterr().out


def test_an_env_that_cannot_be_rebuilt_starts_afresh_and_says_so(capsys):
    run = stopped("env.id=tests.toy_envs:Ageing", *tiny("sac"))
    assert resume(run) == 0
    assert "Env 0 starts a fresh episode" in capsys.readouterr().err
    assert read_summary(run)["frames"] == 256


def test_an_env_that_draws_from_a_global_generator_is_not_said_to_be_restored(capsys):
    assert resume(stopped("env.id=tests.toy_envs:HiddenGoal", "env.num_envs=2", *tiny("ppo"))) == 0
    said = capsys.readouterr()
    assert "Envs 0, 1 start a fresh episode" in said.err
    assert "self.np_random" in said.err
    assert "Restored" not in said.out


@pytest.mark.parametrize(
    ("loss", "settings"),
    [
        ("ddpg", "loss.noise=ou loss.final_noise_std=0.01 loss.noise_anneal_frames=200"),
        ("sac", "loss.noise=gsde loss.gsde_interval=7"),
        ("ppo", "loss.noise=gsde loss.gsde_interval=7 transforms=fixed_norm transforms.fixed_norm.frames=50"),
        ("sac", "env.tasks={light:{kwargs:{g:5}},heavy:{kwargs:{g:15}}} transforms=frame_stack env.frame_skip=2"),
        ("ppo", "env.from_pixels=true"),
        ("ddpg", "env.from_pixels=true replay_buffer.size=100"),
    ],
)
def test_noise_tasks_and_preprocessing_resume_exactly(loss, settings):
    if "pixels" in settings:
        settings += " transforms=pixels transforms.resize.height=16 transforms.resize.width=16"
    common = ["env.id=Pendulum-v1", "env.num_envs=2", "env.max_episode_steps=50", "trainer.log_interval=64"]
    assert_resumes_exactly(*common, *tiny(loss), *settings.split())


def test_a_signal_during_an_evaluation_leaves_it_to_the_resumed_run():
    overrides = ["env.id=Pendulum-v1", *tiny("sac", 320), *FULL]
    run = stopped(*overrides, at=128)
    assert series(run, "eval/return_mean") == []
    assert resume(run) == 0
    assert_same_run(run, train(*overrides).folder)


class Meddler(rltrain.Hook):
    def on_start(self, trainer):
        self.batches = 0

    def on_batch(self, trainer, batch):
        self.batches += 1
        trainer.log("batches", self.batches)
        if self.batches == 2:
            trainer.loss.clip, trainer.loss.lr = 0.01, 0.02
            trainer.loss.actor.log_std.requires_grad_(False)

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def test_hooks_keep_their_state_and_their_changes():
    assert_resumes_exactly("env.id=Pendulum-v1", *tiny("ppo", 384), f"+trainer.hooks.own._target_={__file__}:Meddler")


class WarmUp(rltrain.Hook):
    """Freezes the actor at the start and thaws it later. It uses up the list that it is given."""

    def __init__(self, milestones):
        self.milestones = milestones

    def on_start(self, trainer):
        trainer.loss.actor.requires_grad_(False)

    def on_iteration_end(self, trainer):
        if self.milestones and trainer.frames == self.milestones[0]:
            self.milestones.pop(0)
            trainer.loss.actor.requires_grad_(True)


def test_what_a_hook_set_at_the_start_and_undid_later_stays_undone():
    hook = [f"+trainer.hooks.own._target_={__file__}:WarmUp", "+trainer.hooks.own.milestones=[64]"]
    assert_resumes_exactly("env.id=Pendulum-v1", *tiny("ppo", 384), *hook)


class Export(rltrain.Hook):
    def on_end(self, trainer):
        Path("exports/frames").write_text(str(trainer.frames))


def test_a_fault_after_the_last_update_loses_no_training(capsys):
    overrides = ["env.id=Pendulum-v1", *tiny("ppo"), *FULL, f"+trainer.hooks.own._target_={__file__}:Export"]
    with pytest.raises(FileNotFoundError):
        train(*overrides, "hydra.run.dir=run")
    assert read_summary("run")["status"] == "failed"
    Path("exports").mkdir()
    assert resume("run") == 0
    assert "Resuming at frame 256" in capsys.readouterr().out
    assert Path("exports/frames").read_text() == "256"
    assert_same_run("run", train(*overrides).folder)


class StopAtOnce(rltrain.Hook):
    def on_start(self, trainer):
        if Path("stop").exists():
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_run_that_is_stopped_again_and_again_before_its_first_frame_resumes_exactly(loss):
    overrides = ["env.id=Pendulum-v1", *tiny(loss, 128), f"+trainer.hooks.own._target_={__file__}:StopAtOnce"]
    Path("stop").touch()
    with pytest.raises(Interrupted):
        train(*overrides, "hydra.run.dir=run")
    assert [resume("run"), resume("run")] == [143, 143]
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["last-0"]
    Path("stop").unlink()
    assert resume("run") == 0
    assert_same_run("run", train(*overrides).folder)


class Mapped(rltrain.Hook):
    def on_end(self, trainer):
        trainer.log("mapped", Path("/proc/self/maps").read_text().count(f"{trainer.folder}/checkpoints"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_resumed_run_lets_go_of_its_checkpoints_files(loss):
    hook = f"+trainer.hooks.own._target_={__file__}:Mapped"
    run = stopped("env.id=tests.toy_envs:AgeingWithState", *tiny(loss), *FULL, "transforms=vecnorm", hook)
    assert resume(run) == 0
    assert series(run, "mapped") == [0]


def test_a_falling_rate_continues_where_it_was_with_no_burst_of_updates():
    schedule = ["loss.lr=1e-3", "loss.lr_schedule=linear", "trainer.updates_per_frame=0.01", "trainer.log_interval=1"]
    batches = ["collector.frames_per_batch=1000", "collector.init_random_frames=0"]
    run = stopped("env.id=tests.toy_envs:Wander", *tiny("ddpg", 10_000), *schedule, *batches, at=5000)
    assert resume(run) == 0
    assert series(run, "lr/critic") == pytest.approx([1e-3 - step * 1e-4 for step in range(10)])
    assert series(run, "train/updates") == list(range(10, 101, 10))


def test_each_frame_count_is_logged_once_after_a_crash():
    overrides = ["env.id=tests.toy_envs:Wander", *tiny("ppo", 2000), "collector.frames_per_batch=250"]
    overrides += ["trainer.log_interval=250", "trainer.checkpoint_interval=1000", "logger=tensorboard"]
    run = stopped(*overrides, at=1750, how="crash")
    assert series(run, "frames")[-1] == 1500
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"frames": 17')
    assert resume(run) == 0
    assert_same_run(run, train(*overrides).folder)
    events = [event for file in sorted(run.glob("tensorboard/*")) for event in LegacyEventFileLoader(str(file)).Load()]
    steps = [event.step for event in events for value in event.summary.value if value.tag == "train/return"]
    assert steps == series(run, "frames") == list(range(250, 2001, 250))


def test_a_run_with_no_checkpoint_starts_again_and_says_so(capsys):
    overrides = ["env.id=Pendulum-v1", *tiny("ppo"), "trainer.log_interval=64"]
    run = stopped(*overrides, how="crash")
    assert resume(run) == 0
    assert "starts again from frame 0" in capsys.readouterr().err
    assert_same_run(run, train(*overrides).folder)


def test_a_longer_budget_says_what_becomes_of_the_schedule(capsys):
    settings = ["collector.frames_per_batch=250", "loss.lr=1e-3", "loss.lr_schedule=linear"]
    run = train("env.id=Pendulum-v1", *tiny("ppo", 1000), *settings).folder
    assert resume(run) == 0
    assert "finished at frame 1,000" in capsys.readouterr().out
    assert resume(run, "trainer.total_frames=2e3") == 0
    assert "linear schedule of loss.lr stretches to it: from 0 to 0.0005" in capsys.readouterr().out
    assert read_summary(run)["frames"] == 2000
    assert yaml.safe_load((run / "config.yaml").read_text())["trainer"]["total_frames"] == 2000


def test_logging_and_evaluation_may_change():
    run = stopped("env.id=Pendulum-v1", *tiny("ppo"))
    assert (
        resume(run, "logger=tensorboard", "recorder.episodes=1", "trainer.log_interval=1", "device=cpu", "seed=0") == 0
    )
    assert read_summary(run)["eval_return_mean"] < 0
    assert list(run.glob("tensorboard/events*"))


def test_the_suggested_budget_lies_beyond_the_last_batch(capsys):
    train("env.id=Pendulum-v1", *tiny("ppo", 10))
    assert "trainer.total_frames=128\n" in capsys.readouterr().out


def test_a_longer_budget_may_be_written_into_the_saved_config():
    run = train("env.id=Pendulum-v1", *tiny("ppo", 64)).folder
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("total_frames: 64", "total_frames: 2e2"))
    assert resume(run) == 0
    assert read_summary(run)["frames"] == 256


def test_a_logger_may_be_added_to_those_that_the_run_has():
    own = "+logger.own._target_=rltrain.loggers.JsonLinesLogger"
    run = stopped("env.id=Pendulum-v1", *tiny("ppo"), "logger=tensorboard", own, "logger.tensorboard=null")
    assert resume(run, "+logger=tensorboard") == 0
    assert list(yaml.safe_load((run / "config.yaml").read_text())["logger"]) == ["own", "tensorboard"]
    assert b"_hparams_" in next(run.glob("tensorboard/events*")).read_bytes()


def test_the_best_policy_is_scored_again_when_the_evaluation_changes():
    # Each step pays 1, so the old score of 20 would outdo every later one of 5.
    evaluation = ["recorder.interval=64", "recorder.episodes=1", "recorder.max_steps=20"]
    run = stopped("env.id=tests.toy_envs:Toy", "+env.kwargs.length=-1", *tiny("ppo"), *evaluation)
    assert resume(run, "recorder.max_steps=5") == 0
    assert series(run, "eval/return_mean") == [20, 20, 5, 5]
    assert [path.name for path in run.glob("checkpoints/best-*")] == ["best-256"]


def test_a_project_that_has_moved_is_found_by_launch_dir():
    Path("moving.py").write_text("from tests.toy_envs import Wander\n")
    run = stopped("env.id=moving.py:Wander", *tiny("ppo"))
    Path("project").mkdir()
    Path("moving.py").rename("project/moving.py")
    assert resume(run, "launch_dir=nowhere") == 2
    assert resume(run, "launch_dir=project") == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["launch_dir"] == str(Path("project").resolve())


def test_a_path_inside_a_run_is_answered_with_the_run(capsys):
    run = train("env.id=Pendulum-v1", *tiny("ppo", 64)).folder
    assert resume(run / "checkpoints" / "last-64") == 2
    assert f"Did you mean {run}?" in capsys.readouterr().err


def test_other_changes_are_refused_by_name(capsys):
    run = stopped("env.id=Pendulum-v1", *tiny("ppo"))
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    changes = ["model.hidden_sizes=[8]", "loss.lr_schedule=linear", "optimizer.weight_decay=0.1", "optimizer=sgd"]
    for change in [*changes, "seed=1", "loss=sac", "trainer.total_frames=200", "a.b=1"]:
        assert resume(run, change) == 2
        assert change.partition("=")[0] in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("gamma: 0.99", "gamma: 0.5"))
    assert resume(run) == 2
    assert "loss.gamma cannot change from 0.99 to 0.5" in capsys.readouterr().err


def test_a_moved_run_resumes_twice_from_another_folder(monkeypatch, tmp_path_factory):
    Path("own.py").write_text(
        "from tests.toy_envs import Wander\ndef make():\n    return Wander(int(open('length.txt').read()))\n"
    )
    Path("length.txt").write_text("7")
    replay = ["replay_buffer=prioritized", "replay_buffer.storage=memmap", "replay_buffer.size=100"]
    overrides = ["env.id=own.py:make", *tiny("sac", 400), *replay, "replay_buffer.n_step=3", "replay_buffer.prefetch=2"]
    overrides += ["trainer.checkpoint_interval=160"]
    whole, run = train(*overrides).folder, stopped(*overrides, at=304, how="crash")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    shutil.copytree(run, "copied")
    shutil.move(run, "moved")
    for folder in ("copied", "moved"):
        assert resume(folder) == 0
        assert_same_run(folder, whole)


SAVED_OFTEN = ["env.id=Pendulum-v1", *tiny("ppo", 320), "trainer.checkpoint_interval=64"]


@pytest.fixture(scope="module")
def three_checkpoints(tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("three")):
        return stopped(*SAVED_OFTEN, at=192)


@pytest.mark.parametrize("name", ["training.safetensors", "training.json", "policy.safetensors", "checkpoint.json"])
def test_a_damaged_checkpoint_is_named_and_an_older_one_is_used(name, three_checkpoints, capsys):
    run = shutil.copytree(three_checkpoints, Path("run").resolve())
    file = run / "checkpoints" / "last-192" / name
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert resume(run) == 0
    said = capsys.readouterr().err
    assert f"{file} is damaged" in said
    assert "older checkpoint last-128" in said
    assert_same_run(run, undisturbed(*SAVED_OFTEN))


def test_an_only_checkpoint_that_is_damaged_or_too_new_is_refused(capsys):
    run = stopped("env.id=Pendulum-v1", *tiny("ppo"))
    (checkpoint,) = run.glob("checkpoints/last-*")
    weights = bytearray((checkpoint / "policy.safetensors").read_bytes())
    weights[-5] ^= 1
    (checkpoint / "policy.safetensors").write_bytes(weights)
    for subcommand in ("resume", "eval"):
        assert run_command([subcommand, str(run)]) == 2
        assert "policy.safetensors is damaged" in capsys.readouterr().err
    (checkpoint / "checkpoint.json").write_text(json.dumps({"format": 99}))
    assert resume(run) == 2
    assert "has format 99" in capsys.readouterr().err


def test_checkpoints_are_pruned_to_the_last_few_and_the_best():
    evaluation = ["recorder.interval=64", "recorder.episodes=2", "trainer.checkpoint_interval=64"]
    run = train("env.id=tests.toy_envs:Wander", *tiny("ppo", 384), *evaluation, "loss.lr=0.1").folder
    best = max(curve(run), key=lambda row: row["eval/return_mean"])["frames"]
    assert {path.name for path in run.glob("checkpoints/*")} == {"last-256", "last-320", "last-384", f"best-{best}"}
    assert {path.suffix for path in run.glob("checkpoints/*/*")} == {".json", ".safetensors"}
