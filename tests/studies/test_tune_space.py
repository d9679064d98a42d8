"""Search spaces, and the choices and judgements of a study that need no training."""

from functools import cache
from pathlib import Path

import pytest
from optuna.trial import TrialState, create_trial

from rltrain.cli.main import run_command
from rltrain.config.compose import compose_run
from rltrain.core.errors import InputError
from rltrain.runs.check import check_config
from rltrain.studies.tune.base import compose_base, fixed_keys
from rltrain.studies.tune.closing import TunedExperiment, verdict
from rltrain.studies.tune.search import pruning_bar
from rltrain.studies.tune.space import Choice, Range, default_file, read_space
from rltrain.studies.tune.study import distributions, params_of, propose
from tests.support import ALL_LOSSES, TEAM_LOSSES


@cache
def base_of(*overrides):
    return compose_base(["env.id=Pendulum-v1", *overrides], None)


def read(text, fixed=(), encoding="utf-8"):
    Path("space.yaml").write_text(text, encoding=encoding)
    return read_space(Path("space.yaml"), base_of(), fixed_keys(fixed))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [*ALL_LOSSES, *TEAM_LOSSES])
def test_every_loss_has_a_space_that_holds_its_defaults_and_whose_corners_are_valid(loss):
    base, file = base_of(f"loss={loss}"), default_file(loss, None)
    space = read_space(file, base, [])
    assert len(space) == sum(not line.startswith("#") for line in file.read_text().splitlines())
    assert params_of(base.checked, space).keys() == space.keys()
    for end in (0, -1):
        check_config(base.config_at({key: dimension.probes()[end] for key, dimension in space.items()}))


def test_a_space_is_read_however_it_was_saved_and_a_range_takes_the_type_of_its_setting():
    text = (
        "loss:\r\n  lr: {low: 1e-5, high: '1e-2', log: yes}\r\n  gae_lambda: {low: 0, high: 1}\r\n"
        "  target_kl: [null, 0.02]\r\ncollector:\r\n  # kind: [sync]\r\n"
        "trainer.epochs:\r\n  low: 1.0\r\n  high: 1e1\r\nmodel.hidden_sizes: [[64], [64, 64]]\r\n"
    )
    assert read(text, encoding="utf-16") == {
        "loss.lr": Range(1e-5, 1e-2, log=True),
        "loss.gae_lambda": Range(0.0, 1.0),
        "loss.target_kl": Choice([None, 0.02]),
        "trainer.epochs": Range(1, 10, whole=True),
        "model.hidden_sizes": Choice([[64], [64, 64]]),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("loss.gama: [0.9, 0.99]", "Did you mean 'loss.gamma'"),
        ("lr: [1e-3, 1e-4]", "Did you mean 'loss.lr'"),
        ("loss.tau: [0.1, 0.2]", "loss.tau would have no effect"),
        ("loss.lr: 3e-4", "loss.lr must be a list of choices"),
        ("loss: {lr: 3e-4}", "loss.lr must be a list of choices"),
        ("loss.lr: []", "loss.lr must be a list of choices"),
        ("loss.lr: {min: 1e-4, max: 1e-3}", "such as {low: 1e-5"),
        ("loss.lr: {low: 1e-4, hihg: 1e-3}", "Did you mean 'high'"),
        ("loss.lr: {low: 1e-2, high: 1e-3}", "must be below its high"),
        ("loss.lr: {low: small, high: 1e-3}", "low of loss.lr must be"),
        ("loss.entropy_coef: {low: 0, high: 1, log: true}", "above 0 on a log scale"),
        ("loss.gamma: {low: 0.9, high: 1.1}", "loss.gamma must be from 0 to 1"),
        ("trainer.epochs: {low: 1.5, high: 4}", "trainer.epochs must be a whole number"),
        ("model.hidden_sizes: [64, 64]", "brackets of its own"),
        ("model.activation: [relu, tahn]", "Did you mean 'tanh'"),
        ("loss: [ppo, sac]", "chooses from a group"),
        ("seed: [0, 1]", "seed cannot be searched"),
        ("trainer.total_frames: [1e4, 1e5]", "cannot be searched"),
        ("loss.lr: [1e-3]\nloss: {lr: [1e-4]}", "search the same setting"),
        ("# nothing", "leaves nothing to search"),
    ],
)
def test_a_wrong_space_is_refused_with_its_file_and_the_fix(text, message):
    with pytest.raises(InputError, match=r"^space\.yaml") as refusal:
        read(text)
    assert message in str(refusal.value)


def test_keys_on_the_command_line_are_not_searched():
    text = "loss.lr: [1e-3]\nloss.clip: [0.1]\nmodel.hidden_sizes: [[8]]\nmodel.activation: [relu]\nloss.gamma: [0.9]"
    fixed = ["loss=ppo", "loss.lr=1e-2", "~loss.clip", "model={hidden_sizes:[4]}"]
    assert list(read(text, fixed)) == ["model.activation", "loss.gamma"]


def test_values_follow_the_searched_ones_and_a_batch_is_whole_steps_of_every_env():
    config = base_of("env.num_envs=6").config_at({"loss.gamma": 0.9, "collector.frames_per_batch": 512})
    assert (config["transforms"]["vecnorm"]["gamma"], config["collector"]["frames_per_batch"]) == (0.9, 516)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["loss=redq", "replay_buffer=prioritized", "collector=async", "transforms=[reward_scale,vecnorm]"],
        ["loss=mine", "+env.kwargs={code:'1e3',run:'${seed}',home:'${oc.env:HOME}'}", "~model.layer_norm"],
    ],
    ids=["shipped options", "the user's own"],
)
def test_the_experiment_file_gives_the_very_config_without_the_users_files(overrides, monkeypatch):
    Path("own/loss").mkdir(parents=True)
    Path("own/loss/mine.yaml").write_text("_target_: rltrain.make_sac_loss\ngamma: 0.5\n")
    overrides = ["env.id=Pendulum-v1", "name=swing", *overrides]
    wanted = compose_run([*overrides, "--config-dir=own", "loss.gamma=0.9", "seed=7", "name=swing_tuned"])[0]
    TunedExperiment(Path("conf").resolve(), compose_base(overrides, Path("own").resolve()), {"loss.gamma": 0.9})
    monkeypatch.setenv("HOME", "/elsewhere")
    written = compose_run(["--config-dir=conf", "+experiment=swing_tuned", "seed=7"])[0]
    assert written == wanted
    assert list(written["transforms"]) == list(wanted["transforms"])


def test_search_spaces_are_not_a_config_group(capsys):
    assert run_command(["env.id=Pendulum-v1", "search=ppo", "--cfg", "job"]) == 2
    assert "There is no setting 'search'" in capsys.readouterr().err


def test_the_sampler_moves_away_from_settings_that_fail():
    space, trials = {"x": Range(0.0, 1.0)}, []
    for _ in range(40):
        params = propose(trials, space, seed=0)
        result = {"state": TrialState.FAIL} if params["x"] > 0.3 else {"value": 0.0}
        trials.append(create_trial(params=params, distributions=distributions(space), **result))
    assert sum(trial.state == TrialState.FAIL for trial in trials[20:]) <= 7  # 14, if drawn blindly


def test_one_seed_prunes_only_from_the_bottom_quarter_and_never_without_peers():
    peers = [0.0, 10.0, 20.0, 30.0, 40.0]
    assert (pruning_bar(peers, seeds=1), pruning_bar(peers, seeds=2)) == (10, 20)
    assert pruning_bar(peers[:3], seeds=2) == float("-inf")


@pytest.mark.parametrize(
    ("winner", "baseline", "words"),
    [
        ([1] * 5, [0] * 5, "is better than the baseline: it won on 5 of 5 fresh seeds (p = 0.031)"),  # 1/32
        ([1] * 7 + [-1], [0] * 8, "is better than the baseline: it won on 7 of 8 fresh seeds (p = 0.035)"),  # 9/256
        ([1] * 6 + [-1] * 2, [0] * 8, "may be luck (p = 0.14)"),  # 37/256
        ([1] * 3, [0] * 3, "Inconclusive"),
        ([0] * 8, [0] * 8, "no better"),
        ([1] * 7 + [-100], [0] * 8, "no better"),
        ([1] * 7 + [None], [0] * 8, "no better"),
        ([-5] * 5, [None] * 5, "is better"),
    ],
)
def test_the_verdict_claims_no_more_than_the_seeds_show(winner, baseline, words):
    assert words in verdict(winner, baseline)
