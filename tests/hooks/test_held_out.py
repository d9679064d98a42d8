import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError
from rltrain.envs.held_out import lay_over
from rltrain.runs.evaluate import evaluate_run
from tests.hooks import markets
from tests.support import final_weights, series, tiny, train

HERE = markets.__name__
QUICK = [f"env.id={HERE}:Market", *tiny("ppo", 20), "collector.frames_per_batch=10", "trainer.epochs=1"]
QUICK += ["runtime=eager", "recorder.interval=10", "recorder.episodes=1", "hydra.run.dir=run"]
HELD_OUT = "recorder.env.kwargs.prices=test.csv"


@pytest.fixture(autouse=True)
def prices():
    for name, numbers in {"train": "1 2", "test": "10 20 30", "third": "5 5 5 5"}.items():
        Path(f"{name}.csv").write_text(numbers)


@pytest.fixture
def evaluated(capsys):
    def evaluate(*arguments, run="run"):
        capsys.readouterr()
        assert run_command(["eval", run, "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return evaluate


@pytest.fixture
def refusal(capsys):
    def refuse(*arguments):
        assert run_command(["eval", "run", *arguments]) == 2
        return capsys.readouterr().err

    return refuse


def contents(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.mark.slow
def test_the_recorder_plays_another_env_and_training_learns_the_same_bits():
    train(*QUICK, "transforms=vecnorm", "env.kwargs.wage=2", HELD_OUT, "recorder.stochastic=true")
    assert (series("run", "train/return"), series("run", "eval/return_mean")) == ([4, 4], [6, 6])
    train(*QUICK, "transforms=vecnorm", "env.kwargs.wage=2", "hydra.run.dir=plain")
    np.testing.assert_equal(final_weights("run"), final_weights("plain"))
    policies = [Path(run, "checkpoints/last-20/policy.safetensors").read_bytes() for run in ("run", "plain")]
    assert policies[0] == policies[1]  # with the statistics


@pytest.mark.slow
def test_eval_plays_the_recorders_env_and_its_overrides_win_over_both(evaluated):
    train(*QUICK, "env.kwargs.wage=2", HELD_OUT)
    before = contents("run")
    assert evaluated()["return_mean"] == 3 * 2
    for key in ("env", "+env", "recorder.env"):
        assert evaluated(f"{key}.kwargs.prices=third.csv")["return_mean"] == 4 * 2
    assert evaluated("env.kwargs.prices=train.csv", "recorder.env.kwargs.prices=third.csv")["return_mean"] == 2 * 2
    assert evaluated("env.kwargs.wage=5")["return_mean"] == 3 * 5
    assert evaluated("recorder.env=null")["return_mean"] == 2 * 2
    assert evaluated("env.kwargs={}")["return_mean"] == 2 * 1
    assert evaluated("env.max_episode_steps=1")["return_mean"] == 1 * 2
    assert evaluated("recorder.metric=eval/info/profit_max")["info/profit_max"] == 30
    assert contents("run") == before


@pytest.mark.slow
def test_another_id_keeps_the_arguments_that_it_takes(evaluated, refusal):
    train(*QUICK, "env.kwargs={wage:2,prices:third.csv}", f"recorder.env.id={HERE}:Volunteer")
    assert (series("run", "eval/return_mean"), series("run", "eval/length_mean")) == ([0, 0], [4, 4])
    assert evaluated(f"env.id={HERE}:Market")["return_mean"] == 4 * 2
    assert "env.kwargs.wage is not an argument" in refusal("env.kwargs.wage=3")


@pytest.mark.slow
def test_a_path_starts_where_it_is_typed(evaluated):
    train(*QUICK, HELD_OUT)
    Path("elsewhere").mkdir()
    with chdir("elsewhere"):
        Path("test.csv").write_text("1")
        assert evaluated(run="../run")["length_mean"] == 3
        assert evaluated("env.kwargs.prices=test.csv", run="../run")["length_mean"] == 1
        assert evaluated("env.kwargs.prices=../third.csv", run="../run")["length_mean"] == 4
        assert evaluate_run(Path("../run"), {"env.id": lambda: markets.Market("test.csv")})["length_mean"] == 1
        assert evaluate_run(Path("../run"), {"env.id": markets.Volunteer})["length_mean"] == 3


@pytest.mark.slow
def test_a_run_without_its_files_says_what_to_pass(evaluated, refusal):
    Path("shop.py").write_text(f"from {HERE} import Market\nfrom rltrain.models import MLP\n")
    shutil.copy("shop.py", "nets.py")
    train(*QUICK, "env.id=shop.py:Market", "model._target_=nets.py:MLP")
    Path("moved").mkdir()
    for file in ("shop.py", "nets.py"):
        shutil.move(file, "moved")
    assert "model._target_=FILE.py:Name" in refusal()
    assert "env.id=FILE.py:Name" in refusal("model._target_=moved/nets.py:MLP")
    assert evaluated("model._target_=moved/nets.py:MLP", "env.id=moved/shop.py:Market")["return_mean"] == 2
    Path("moved/train.csv").write_text("1")
    assert evaluated("launch_dir=moved")["return_mean"] == 1


def test_eval_refuses_what_it_cannot_honour(refusal):
    train(*QUICK)
    for key in ("loss.lr", "trainer.total_frames", "recorder.interval", "model.activation"):
        assert f"{key} has no effect on an evaluation" in refusal(f"{key}=1")
    assert "Did you mean 'env.kwargs'?" in refusal("env.kwarg.wage=1")
    assert "recorder.env.kwargs.wag is not an argument" in refusal("recorder.env.kwargs.wag=1")
    assert "other spaces than the policy's: its observations" in refusal(f"env.id={HERE}:WideMarket")
    assert "runtime must be" in refusal("runtime=fast")
    assert "must give one value" in refusal("env.kwargs.wage=1,2")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("recorder.env.kwargs.price=1", "recorder.env.kwargs.price is not an argument"),
        ("recorder.env.prices=1", "write recorder.env.kwargs.prices"),
        ("recorder.env.frame_skip=0", "recorder.env.frame_skip must be at least 1"),
        ("recorder.env.id=Pendulum-v1", "With recorder.env.id, Pendulum-v1 has other spaces"),
        ("recorder.env=Pendulm-v1", "recorder.env.id=Pendulm-v1: there is no env"),
    ],
)
def test_a_mistake_in_the_recorders_env_names_its_key_before_training(override, message):
    with pytest.raises(InputError, match=message) as raised:
        train(*QUICK, override)
    assert "env." not in str(raised.value).replace("recorder.env.", "").replace("an env.", "")
    assert not Path("run/config.yaml").exists()


def test_changes_reach_tasks_that_have_their_own_and_places_in_lists():
    tasks = {"a": {"kwargs": {"size": 1, "wind": 2}}, "b": None}
    settings = {"id": "X", "kwargs": {"size": 0}, "tasks": tasks, "wrappers": ["A", {"_target_": "B", "scale": 1}]}
    assert lay_over(settings, {"kwargs": {"size": 9}}, {"wrappers": {"1": {"scale": 2}}}) == {
        "id": "X",
        "kwargs": {"size": 9},
        "tasks": {"a": {"kwargs": {"size": 9, "wind": 2}}, "b": None},
        "wrappers": ["A", {"_target_": "B", "scale": 2}],
    }


@pytest.mark.parametrize(
    "held_out",
    [
        lambda: {"kwargs": {"prices": "test.csv"}},
        lambda: markets.Market("test.csv"),
        lambda: lambda: markets.Market("test.csv"),
    ],
    ids=["settings", "instance", "factory"],
)
def test_a_recorder_from_python_takes_settings_or_an_env(held_out):
    envs = rltrain.make_env(f"{HERE}:Market", kwargs={"prices": "train.csv"}, num_envs=2)
    loss = rltrain.make_ppo_loss(envs.specs)
    recorder = rltrain.Recorder(interval=10, episodes=2, env=held_out(), metric="eval/info/profit_sum")
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=10)
    trainer = rltrain.make_trainer(collector, loss, total_frames=20, epochs=1, recorder=recorder, progress=False)
    assert trainer.train()["eval_return_mean"] == 3
    assert recorder.best["score"] == 60


@pytest.mark.slow
def test_a_mixed_strategy_scores_as_in_training_only_when_its_actions_are_drawn(evaluated):
    train(*QUICK, f"env.id={HERE}:Counterer", "recorder.episodes=50", "recorder.stochastic=true", "runtime=native")
    drawn = evaluated()
    assert drawn["return_mean"] == series("run", "eval/return_mean")[-1]
    assert abs(drawn["return_mean"]) < 2.1  # four standard errors of uniform play
    assert evaluated("--no-stochastic")["return_mean"] == -20
    assert evaluated("recorder.stochastic=false", "--stochastic") == drawn


@pytest.mark.slow
def test_drawn_actions_have_the_noise_of_the_frame_that_is_evaluated(evaluated):
    annealed = ["loss.final_epsilon=0", "loss.epsilon_anneal_frames=100", "recorder.stochastic=true"]
    often = ["recorder.interval=16", "recorder.episodes=2", "hydra.run.dir=run"]
    train(f"env.id={HERE}:Counterer", *tiny("dqn", 112), *annealed, *often)
    first, *_, last = series("run", "eval/return_mean")
    assert first > -15
    assert last == evaluated()["return_mean"] == -20


@pytest.mark.parametrize("env", ["Printing", "SelfPrinting"])
def test_render_shows_each_step_once(env, capsys):
    train(*QUICK, f"env.id={HERE}:{env}", HELD_OUT)
    assert run_command(["eval", "run", "--render", "--episodes", "2"]) == 0
    shown = [line for line in capsys.readouterr().err.splitlines() if " at " in line]
    assert shown == ["human at 1", "human at 2", "human at 3"] * 2


@pytest.mark.slow
def test_an_env_that_only_gives_images_gets_a_window(monkeypatch, evaluated):
    pygame, shown = pytest.importorskip("pygame"), []
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setattr(pygame.display, "flip", lambda: shown.append(pygame.display.get_surface().get_at((0, 0)).r))
    train(*QUICK, f"env.id={HERE}:Drawing", HELD_OUT)
    assert evaluated("--render", "--episodes", "2")["return_mean"] == 3
    assert shown == [0, 10, 20, 30] * 2


def test_an_env_that_cannot_render_is_refused(refusal):
    train(*QUICK)
    assert "has no render()" in refusal("--render")
