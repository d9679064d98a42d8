"""Scores by group, and matches between two players."""

import json
from pathlib import Path

import av
import numpy as np
import pytest

import rltrain
from rltrain.cli.evaluate import main
from rltrain.core.errors import InputError
from tests.agents.test_training import MEMORY, overrides
from tests.support import read_metrics, tiny, train, undisturbed

pytestmark = pytest.mark.slow
DUELS, TIC_TAC_TOE = Path(__file__).with_name("duels.py"), "pettingzoo.classic.tictactoe_v3"


def run_of(game, loss="ppo", *more):
    return undisturbed(*overrides(game, loss, 256, *more))


def test_each_group_has_its_return_and_can_be_the_metric():
    groups = "agents.groups={early:[worker_0],late:[worker_1,worker_2],never:[worker_3]}"
    metric = "recorder.metric=eval/return_mean/late"
    summary, folder = train(*overrides("Shifts", "ppo", 256, groups, metric, "recorder.episodes=2"))
    result = rltrain.evaluate(folder)
    scores = {name: value for name, value in result.items() if "return_mean" in name or "rate" in name}
    assert scores == {"return_mean": 6, "return_mean/early": 2, "return_mean/late": (10 + 6) / 2}
    assert read_metrics(folder)[-1]["eval/return_mean/late"] == summary["best_score"] == 8
    with pytest.raises(InputError, match="Did you mean 'train/return/worker'"):
        train(*overrides("Shifts", "ppo", 256, "recorder.episodes=2", "recorder.metric=train/return/workers"))


def test_in_self_play_the_score_is_that_of_the_own_seat_which_alternates():
    more = "recorder.episodes=3", "recorder.metric=eval/win_rate", "agents.snapshot_interval=256"
    summary, folder = train(*overrides("Gifts", "ppo", 768, *more))
    result, last = rltrain.evaluate(folder), read_metrics(folder)[-1]
    assert [value // 10 for value in result["returns"]] == [2 + 4 + 6, 1 + 3 + 5, 2 + 4 + 6]
    assert [result[f"{name}_rate"] for name in ("win", "draw", "loss")] == [2 / 3, 0, 1 / 3]
    assert last["eval/return_mean"] == result["return_mean"] == result["return_mean/players"]
    assert (summary["best_score"], last["eval/snapshots/win_rate"]) == (2 / 3, 0.5)


def test_the_random_opponent_is_uniform_over_legal_moves():
    result = rltrain.evaluate(run_of(f"{DUELS}:Bids", "ppo", "agents.self_play=true"), episodes=300)
    own, theirs = np.divmod(np.array(result["returns"], int), 10)
    assert len(set(own[0::2])) == len(set(own[1::2])) == 1
    assert np.bincount(theirs) / 300 == pytest.approx([1 / 3, 0, 1 / 3, 1 / 3], abs=0.1)


def test_two_runs_of_other_kinds_play_each_other(capsys):
    game = f"{DUELS}:Bids"
    high = undisturbed(*overrides(game, "mappo", 512, *MEMORY, "transforms=vecnorm", "env.kwargs.pays_for=3"))
    low = undisturbed(*overrides(game, "dqn", 200, "agents.share=false", "env.kwargs.pays_for=2", "loss.lr=0.01"))
    main([str(high), "env.kwargs.pays_for=null", "--opponent", str(low), "--episodes", "4", "--json"])
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (result["returns"], result["win_rate"]) == ([32] * 4, 1)
    result = rltrain.evaluate(low, {"env.kwargs.pays_for": None}, opponent=high, episodes=2)
    assert (result["returns"], result["loss_rate"], result["return_mean/east"]) == ([23] * 2, 1, 23)
    assert rltrain.evaluate(low, opponent=low)["draw_rate"] == 1


def test_an_opponent_is_refused_outside_its_game():
    single = undisturbed(*tiny("ppo"), "env.id=CartPole-v1")
    for run, opponent, words in [
        (single, "random", "two players, and this run's env has 1"),
        (run_of("Gifts"), single, "it plays alone, and this run white and black"),
        (run_of("TwoStep", "qmix"), run_of("Meeting"), "agent_0 has other spaces"),
    ]:
        with pytest.raises(InputError, match=words):
            rltrain.evaluate(run, opponent=opponent)


def test_a_video_shows_the_game_that_was_scored(tmp_path):
    _, folder = train(*overrides(TIC_TAC_TOE, "ppo", 256, "recorder.episodes=1", "recorder.video=true"))
    videos = {next((folder / "videos").iterdir()): read_metrics(folder)[-1]["eval/length_mean"]}
    videos[tmp_path / "1.mp4"] = rltrain.evaluate(folder, seed=1, video=tmp_path / "1.mp4")["length_mean"]
    for file, moves in videos.items():
        with av.open(file) as video:
            assert video.streams.video[0].frames == moves + 1
