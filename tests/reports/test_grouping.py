import math
import shutil
from pathlib import Path

import pytest
import yaml

from tests.reports.folders import evaluations, report_of, write_group, write_run
from tests.support import ROOT


def labels(*changes):
    for number, change in enumerate(changes):
        write_run(f"out/{number}", -number, changes=change)
    (section,) = report_of("out").sections
    return [group.label for group in section.groups]


def test_seeds_join_whatever_has_no_bearing_on_learning():
    incidental = {
        "name": "other",
        "launch_dir": "/elsewhere",
        "threads": 4,
        "device": "auto",
        "logger": {"wandb": {"project": "p"}},
        "trainer.log_interval": 5,
        "recorder.interval": 7,
        "recorder.video": True,
        "env.log_info": {"cost": "sum"},
        "trainer.total_frames": 192.0,
        "trainer.a_later_key": None,
    }
    assert labels({}, {"seed": 1, **incidental}) == ["loss=ppo"]
    assert not report_of("out").left_out


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ([{"loss.lr": 3e-4}, {"loss.lr": 1e-5}], ["loss.lr=0.0003", "loss.lr=1e-05"]),
        ([{"loss.lr": 0.123456789}, {"loss.lr": 0.123451}], ["loss.lr=0.12346", "loss.lr=0.12345"]),
        ([{}, {"model.hidden_sizes": [4, 4]}], ["model.hidden_sizes=[8]", "model.hidden_sizes=[4,4]"]),
        ([{}, {"loss.target_kl": math.inf}], ["loss.target_kl=null", "loss.target_kl=inf"]),
        ([{}, {"transforms": {}}], ["transforms=[vecnorm]", "transforms=none"]),
        ([{"transforms": dict.fromkeys(order, 1)} for order in ("ab", "ba")], ["transforms=[a,b]", "transforms=[b,a]"]),
        ([{}, {"collector.kind": "async", "collector.max_lag": 1}], ["collector=sync", "collector=async"]),
        ([{}, {"loss._target_": "mine.py:make"}], ["loss=ppo", "loss=mine.py:make"]),
        ([{"runtime": "eager"}, {"runtime": "native"}], ["runtime=eager", "runtime=native"]),
        (
            [{"trainer.patience": 3, "recorder.interval": frames} for frames in (10, 20)],
            ["recorder.interval=10", "recorder.interval=20"],
        ),
        ([{"name": "before"}, {"name": "after"}], ["name=before", "name=after"]),
        ([{"threads": 1}, {"threads": 2}], ["threads=1", "threads=2"]),
        ([{"name": "a"}, {"name": "b"}, {"name": "c", "seed": 1}], ["name=a", "name=b", "name=c"]),
        ([{}, {"trainer.min_improvement": 5}], ["trainer.min_improvement=0", "trainer.min_improvement=5"]),
    ],
)
def test_a_label_holds_what_differs(changes, expected):
    assert labels(*changes) == expected


def test_a_run_from_before_a_key_joins_those_that_have_its_default():
    newer = {"trainer.min_improvement": 0.0, "trainer.init_checkpoint": "last", "trainer.max_time": None}
    write_run("out/new", changes=newer)
    file = write_run("out/old", seed=1) / "config.yaml"
    config = yaml.safe_load(file.read_text())
    del config["precision"], config["loss"]["adam_eps"], config["env"]["frame_skip"], config["model"]["layer_norm"]
    file.write_text(yaml.safe_dump(config))
    assert [len(group.scored) for group in report_of("out").sections[0].groups] == [2]
    del config["model"]["activation"]  # the MLP then takes relu, although PPO's file asks for tanh
    file.write_text(yaml.safe_dump(config))
    assert {group.settings["model.activation"] for group in report_of("out").sections[0].groups} == {"relu", "tanh"}


def test_options_that_share_their_maker_go_by_the_file_that_they_came_from():
    redq, droq = (yaml.safe_load((ROOT / f"configs/loss/{name}.yaml").read_text())["loss"] for name in ("redq", "droq"))
    losses = redq, redq | {"critic_model": {"dropout": 0.01}}, droq | {"num_critics": 10}
    assert labels(*({"loss": loss} for loss in losses)) == [
        "loss=redq loss.critic_model.dropout=null",
        "loss=redq loss.critic_model.dropout=0.01",
        "loss=droq",
    ]


def test_an_algorithm_stands_for_the_keys_that_come_with_it():
    write_run("out/a", 3, loss="sac")
    write_run("out/b", 2, changes={"loss.clip": 0.1})
    write_run("out/c", 1)
    (section,) = report_of("out").sections
    assert [group.label for group in section.groups] == ["loss=sac", "loss=ppo loss.clip=0.1", "loss=ppo loss.clip=0.2"]
    assert section.groups[0].settings["replay_buffer"] == "prioritized"


MANY = [{f"loss.{key}": value for key in "abcde"} for value in (1, 2)]


def test_many_differences_are_cut_to_those_that_tell_the_groups_apart():
    assert labels(*MANY) == ["loss.a=1 (+4)", "loss.a=2 (+4)"]


def test_whole_recipes_go_by_their_names():
    assert labels(MANY[0] | {"name": "default"}, MANY[1] | {"name": "tuned"}) == ["default", "tuned"]


def test_a_studys_trials_go_by_their_folders_and_apart_from_its_check():
    write_group("study/trials/0", [1, 1])
    write_group("study/trials/1", [3, 3], changes={"loss.lr": 1})
    Path("study/study.db").touch()
    write_run("study/check/1/seed-9", 2, seed=9, changes={"loss.lr": 1})
    (section,) = report_of("study").sections
    assert [group.label for group in section.groups] == ["trials/1", "check/1", "trials/0"]
    assert "partly lucky" in section.notes[0]


def test_shortened_labels_stay_distinct():
    first, second = labels(*({"trainer.init_from": f"{'a' * 99}{middle}{'z' * 99}"} for middle in "12"))
    assert first != second
    assert len(first) < 70


@pytest.mark.parametrize(
    ("change", "label"),
    [
        ({"env.id": "Other-v0"}, "Other-v0"),
        ({"env.kwargs.g": 1.6, "loss.lr": 1}, "Toy-v0 env.kwargs.g=1.6"),
        ({"env.max_episode_steps": 9}, "Toy-v0 env.max_episode_steps=9"),
        ({"env.wrappers": ["Bonus"], "loss.lr": 1}, "Toy-v0 env.wrappers.0=Bonus"),
        ({"transforms.step_limit.max_steps": 9}, "Toy-v0 transforms.step_limit.max_steps=9"),
        ({"recorder.max_steps": 9}, "Toy-v0 recorder.max_steps=9"),
        ({"recorder.episodes": 0}, "Toy-v0 (training returns)"),
    ],
)
def test_returns_that_mean_different_things_are_never_compared(change, label):
    write_run("out/a")
    write_run("out/b", seed=1, changes=change, lines=evaluations({100: 1}, tag="train/return"))
    sections = report_of("out").sections
    assert label in [section.label for section in sections]
    assert [(len(section.ranked), section.comparisons) for section in sections] == [(1, {}), (1, {})]


@pytest.mark.parametrize(
    ("key", "change"),
    [
        ("env.kwargs.size", lambda size: {"env.kwargs.size": size}),
        ("env.wrappers.1.size", lambda size: {"env.wrappers": ["Flat", {"_target_": "mine.py:Stack", "size": size}]}),
    ],
)
def test_a_sweep_over_an_envs_argument_alone_is_compared_with_a_warning(key, change):
    assert labels(change(2), change(4)) == [f"{key}=2", f"{key}=4"]
    (section,) = report_of("out").sections
    assert (section.label, key in section.settings) == ("Toy-v0", False)
    assert f"only if {key} leaves returns comparable" in section.notes[0]


def test_a_grid_over_an_envs_argument_is_ranked_within_each_value_and_says_why():
    for size, rate in [(2, 1), (2, 2), (4, 1), (4, 2)]:
        write_run(f"out/{size}-{rate}", size * rate, changes={"env.kwargs.size": size, "loss.lr": rate})
    sections = report_of("out").sections
    assert [section.label for section in sections] == ["Toy-v0 env.kwargs.size=2", "Toy-v0 env.kwargs.size=4"]
    assert [[group.label for group in section.groups] for section in sections] == [["loss.lr=2", "loss.lr=1"]] * 2
    assert "another env.kwargs.size stand apart" in sections[0].notes[0]


@pytest.mark.parametrize(
    ("frames", "notes"), [(205, []), (5000, ["The groups trained unequally long: 200 to 5k frames."])]
)
def test_a_ranking_across_unequal_budgets_says_so(frames, notes):
    write_run("out/a")
    write_run("out/b", changes={"loss.lr": 1}, lines=evaluations({100: 0, frames: 1}))
    assert report_of("out").sections[0].notes == notes


def test_copies_of_runs_are_no_further_evidence():
    write_group("out/a", [10, 11], changes={"loss.lr": 1})
    write_group("out/b", [0, 1])
    shutil.copytree("out", "copy")
    report = report_of("out", "copy")
    assert [len(group.scored) for group in report.sections[0].groups] == [2, 2]
    assert [run.status for run in report.left_out] == ["repeated"] * 4
    assert report.sections[0].winner is None


def test_of_a_repeated_seed_the_newest_finished_run_counts_and_not_the_best():
    write_run("out/2026-01", 99)
    write_run("out/2026-02", 5)
    write_run("out/2026-03", status="failed", cause="The disk is full.")
    report = report_of("out")
    sample = report.sections[0].groups[0].sample
    assert (sample.scores.tolist(), sample.failures) == ([5], 0)
    assert [run.status for run in report.left_out] == ["repeated", "failed"]
    assert "out/2026-02. It scored 99, and that one 5." in report.left_out[0].cause


def test_failed_seeds_stand_in_the_way_of_a_win():
    write_group("out/a", [11, 12, 13, 14], changes={"loss.lr": 1})
    write_group("out/b", [1, 2, 3, 4])
    assert report_of("out").sections[0].conclusion == "loss.lr=1 beats loss.lr=0.01."
    write_run("out/a/4", 1000, seed=4, changes={"loss.lr": 1}, status="failed", cause="NaN")
    (section,) = report_of("out").sections
    assert section.groups[0].sample.iqm == 12.5
    assert "inconclusive (failed runs)" in section.conclusion


def test_a_winner_must_beat_every_other_group():
    for rate, scores in {1: [20, 22, 24, 26, 28], 2: [21, 22, 23, 24, 25], 3: [1, 2, 3, 4, 5]}.items():
        write_group(f"out/{rate}", scores, changes={"loss.lr": rate})
    (section,) = report_of("out").sections
    assert section.winner is None
    assert "inconclusive (overlapping evidence): loss.lr=1 is on top, but beats only 1 of the 2" in section.conclusion
