from pathlib import Path

import pytest
import safetensors.numpy

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import InputError, Interrupted
from rltrain.runtime import Runtime
from tests.hooks.test_held_out import HELD_OUT, HERE, QUICK, prices  # noqa: F401
from tests.support import assert_same_run, read_summary, series, train

PROFIT = "eval/info/profit_sum"


def by_profit(profits, *overrides):
    quotes = f"trainer.hooks.quotes={{_target_:{HERE}:Quotes,profits:[{profits}]}}"
    frames = f"trainer.total_frames={10 * len(profits.split(','))}"
    return train(*QUICK, HELD_OUT, f"recorder.metric={PROFIT}", quotes, frames, *overrides).summary


def best(run="run"):
    (checkpoint,) = Path(run).glob("checkpoints/best-*")
    return int(checkpoint.name.removeprefix("best-"))


def resume(*overrides):
    assert run_command(["resume", "run", *overrides]) == 0
    return read_summary("run")["frames"], read_summary("run")["stopped_by"]


@pytest.mark.slow
@pytest.mark.parametrize(("goal", "frames", "score"), [("max", 30, 9), ("min", 40, -2)])
def test_the_metric_chooses_the_best_checkpoint_and_an_evaluation_without_it_never_does(goal, frames, score, capsys):
    summary = by_profit("3,4,9,-2,5", f"recorder.goal={goal}", "recorder.env.log_info.profit=max")
    assert series("run", PROFIT) == series("run", "eval/info/profit_max") == [3, 4, 9, -2, 5]
    assert (best(), summary["best_frames"], summary["best_score"]) == (frames, frames, score)
    assert (summary["metric"], summary["score"], summary["eval_return_mean"]) == (PROFIT, 5, 1)
    assert f"{PROFIT}: 5" in capsys.readouterr().out

    gaps = ["recorder.metric=eval/info/profit_last", f"recorder.goal={goal}", "hydra.run.dir=gaps"]
    assert (by_profit("nan,-2,nan", *gaps)["score"], best("gaps")) == (None, 20)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("profits", "settings", "frames"),
    [
        ("1,2,5,7", "trainer.target_return=5", 30),
        ("9,6,5,1", "trainer.target_return=5 recorder.goal=min", 30),
        ("1,2,3,3,1,9", "trainer.patience=2", 50),
        ("9,7,6.5,6.2,1", "trainer.patience=2 trainer.min_improvement=1 recorder.goal=min", 40),
        ("1,nan,nan,9", "trainer.patience=2 recorder.metric=eval/info/profit_last", 30),
    ],
)
def test_the_metric_stops_the_run(profits, settings, frames):
    summary = by_profit(profits, *settings.split())
    assert summary["frames"] == frames
    assert settings.startswith(f"trainer.{summary['stopped_by']}=")


@pytest.mark.slow
def test_a_native_run_resumes_exactly():
    settings = ["runtime=native", "transforms=vecnorm", "recorder.stochastic=true", "trainer.patience=3"]
    Path("signal").write_text("SIGTERM")
    with pytest.raises(Interrupted):
        by_profit("1,8,2,3,4,5", *settings, "trainer.hooks.stop={_target_:tests.toy_envs:SignalAt,frames:30}")
    assert resume() == (50, "patience")
    assert by_profit("1,8,2,3,4,5", *settings, "hydra.run.dir=undisturbed")["runtime"] == "native"
    assert_same_run("run", "undisturbed")
    assert best() == best("undisturbed") == 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["recorder.metric=eval/length_mean", "recorder.env.kwargs.prices=third.csv", "recorder.stochastic=true"]
)
def test_a_resume_that_scores_in_another_way_compares_no_old_score(change):
    assert by_profit("99,1,1,1,1,1,1", "trainer.patience=2")["frames"] == 30
    assert resume(change, "trainer.target_return=50") == (60, "patience")
    assert best() == 60  # the latest of equals, since the old best has been scored again


@pytest.mark.slow
def test_a_hook_may_log_the_metric_and_the_weights_that_were_evaluated_are_kept():
    hooked = [f"trainer.hooks.risk._target_={HERE}:Risk", "recorder.metric=eval/risk", "recorder.goal=min"]
    summary = train(*QUICK, *hooked, "recorder.interval=20", "trainer.total_frames=50").summary
    assert (series("run", "eval/risk"), summary["score"], best()) == ([0, 20, 30], 30, 20)
    assert any(
        each.any() for each in safetensors.numpy.load_file("run/checkpoints/best-20/policy.safetensors").values()
    )


@pytest.mark.parametrize("tag", ["train/return", "value/mean"])
def test_a_metric_of_training_has_its_value_in_the_log(tag):
    assert train(*QUICK, f"recorder.metric={tag}").summary["score"] == series("run", tag)[-1]


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("eval/return", "Choose from .*eval/length_mean"),
        ("return_mean", "Did you mean 'eval/return_mean'"),
        ("info/profit_sum", f"Did you mean '{PROFIT}'"),
        ("eval/info/profit", "as eval/info/KEY_sum"),
        ("eval/info/proft_sum", "Did you mean 'profit'"),
        ("time/fps", "does not measure the policy"),
        ("train/retrun", "Did you mean 'train/return'"),
    ],
)
def test_a_metric_that_is_never_logged_is_refused_before_training(tag, message):
    with pytest.raises(InputError, match=message):
        train(*QUICK, f"recorder.metric={tag}")
    assert not Path("run/config.yaml").exists()


def test_one_that_a_loss_might_have_logged_is_refused_at_the_first_evaluation():
    with pytest.raises(InputError, match="Did you mean 'value/mean'"):
        train(*QUICK, "recorder.metric=value/maen")
    assert read_summary("run")["frames"] == 10
    late = train(*QUICK, "recorder.metric=value/maen", "recorder.interval=0", "hydra.run.dir=late").summary
    assert (late["status"], late["score"]) == ("finished", None)


@pytest.mark.slow
def test_the_best_keeps_a_score_that_cannot_be_measured_again_while_the_metric_stays():
    hooked = [f"trainer.hooks.risk._target_={HERE}:Risk", "recorder.metric=eval/risk", "recorder.goal=min"]
    train(*QUICK, *hooked, "trainer.total_frames=30")
    resume("recorder.episodes=3", "trainer.total_frames=50")
    assert (best(), read_summary("run")["best_score"]) == (20, 0)


def test_the_metric_may_be_set_after_the_recorder_is_made_and_a_subclass_may_have_its_own_check():
    class Checked(rltrain.Recorder):
        def check(self, envs, has_folder):
            super().check(envs, has_folder)

    envs, recorder = rltrain.make_env("Pendulum-v1", max_episode_steps=4), Checked(episodes=1, metric="value/mean")
    recorder.metric, loss = "eval/length_mean", rltrain.make_ppo_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=8, runtime=Runtime("eager"))
    assert rltrain.make_trainer(collector, loss, total_frames=8, epochs=1, recorder=recorder).train()["score"] == 4
