"""Who gets which part of a checkpoint."""

import pytest

import rltrain
from rltrain.cli.main import run_command
from rltrain.hooks.stopping import Stopping
from rltrain.losses import PPOLoss
from rltrain.runs.checkpoints import find_checkpoint
from rltrain.runs.storage import read_checkpoint
from tests.support import series, tiny, train


class Counting(rltrain.Hook):
    count = 0

    def on_iteration_end(self, trainer):
        self.count += 1
        trainer.log("count", self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def rename_counting(monkeypatch, name, **attributes):
    monkeypatch.setitem(globals(), "Counting", type(name, (Counting,), attributes))


def counting_run(*overrides):
    hook = f"+trainer.hooks.own._target_={__name__}:Counting"
    return train("env.id=Pendulum-v1", *tiny("ppo", 64), "trainer.log_interval=1", hook, *overrides).folder


def test_a_built_in_hook_keeps_its_key_whatever_its_class_is_called(request):
    request.addfinalizer(lambda: setattr(Stopping, "__name__", "Stopping"))
    Stopping.__name__ = "Renamed"
    saved = read_checkpoint(find_checkpoint(counting_run(), "last"), "training")["hooks"]
    assert {name for name in saved if saved[name]} == {"Recorder-0", "Counting-0", "Stopping-0", "Logbook-0"}


@pytest.mark.parametrize(("state_key", "counts"), [(None, [1, 1]), ("Counting", [1, 2])])
def test_the_state_of_a_renamed_hook_is_reported_unless_it_claims_it(state_key, counts, monkeypatch, capsys):
    run = counting_run()
    rename_counting(monkeypatch, "Renamed", state_key=state_key)
    assert run_command(["resume", str(run), "trainer.total_frames=128"]) == 0
    assert series(run, "count") == counts
    assert ("left out: the hook Counting-0" in capsys.readouterr().err) == (state_key is None)


def test_the_optimiser_of_a_renamed_objective_is_reported(monkeypatch, capsys):
    run = counting_run()
    monkeypatch.setattr(PPOLoss, "objectives", lambda loss: [rltrain.losses.Objective("all", loss.total_loss, loss)])
    assert run_command(["resume", str(run), "trainer.total_frames=128"]) == 0
    assert "left out: the optimiser of 'total'" in capsys.readouterr().err


def test_a_users_hook_that_is_named_like_a_built_in_one_is_not_taken_for_it(monkeypatch, capsys):
    rename_counting(monkeypatch, "Stopping")
    run = counting_run("trainer.total_frames=640", "trainer.max_time=1e-9")
    assert run_command(["resume", str(run)]) == 0
    assert "raise trainer.max_time" in capsys.readouterr().out
