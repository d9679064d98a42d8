"""A user's own YAML files, as people save them."""

from pathlib import Path

import pytest
from hydra.types import RunMode
from omegaconf import OmegaConf

from rltrain.cli.main import run_command
from rltrain.config.compose import compose_run, own_hydra_state
from rltrain.config.loader import Loader
from rltrain.core.errors import InputError
from rltrain.core.yaml_file import read_header, read_settings
from rltrain.runs.check import check_config

FOLDER = Path("mes réglages, v2")
SAMPLE = """\
# @package _global_
# Un essai réussi.
defaults:
  - override /loss: sac
env:
  id: Pendulum-v1
loss:
  lr: 3e-4
trainer:
  total_frames: 1_000_000
"""


def save(name, text, encoding="utf-8"):
    file = FOLDER / name
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(text.encode(encoding))
    return file


def composed(*overrides):
    return check_config(compose_run(["--config-dir", FOLDER, *overrides])[0])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_encoding_and_line_ending_gives_the_same_settings(encoding, newline):
    file = save("x.yaml", SAMPLE.replace("\n", newline), encoding)
    assert read_header(file).package == "_global_"
    assert read_settings(file) == {
        "defaults": [{"override /loss": "sac"}],
        "env": {"id": "Pendulum-v1"},
        "loss": {"lr": 0.0003},
        "trainer": {"total_frames": 1000000},
    }


def test_numbers_are_read_as_they_look():
    settings = read_settings(save("x.yaml", "a: [1E6, .5, 5., -1e-3, 010, 1:30, 2024-01-02, 1.2.3]"))
    assert repr(settings["a"]) == repr([1000000.0, 0.5, 5.0, -0.001, 10, "1:30", "2024-01-02", "1.2.3"])


def test_no_break_spaces_from_a_web_page_count_as_layout_but_stay_inside_values():
    assert read_settings(save("x.yaml", "env:\n\xa0\xa0id:\xa0a\xa0b")) == {"env": {"id": "a\xa0b"}}


def _bomb(line):
    return "a0: &a0 {x: 1}\n" + "".join(line.format(new=f"a{n + 1}", old=f"a{n}") for n in range(25))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("env:\n\tid: x\n", "line 2: YAML allows no tab"),
        ("loss:\n  lr: 1\nseed: 1\nloss:\n  gamma: 1\n", "line 4: duplicate key 'loss', which line 1 has"),
        ("seed: 1\n  name: x\n", "line 2: mapping values are not allowed"),
        ("seed=1\n", "must hold lines of 'key: value'"),
        ("seed: 1\n---\nseed: 2\n", "line 2: expected a single document"),
        ("a: !!python/name:os.getcwd\n", "line 1: could not determine a constructor"),
        ("a: \0 bc\n", "cannot be read as YAML"),
        pytest.param(_bomb("{new}: &{new} [*{old}, *{old}]\n"), "more than 10,000 values", id="aliases"),
        pytest.param(_bomb("{new}: &{new} {{<<: [*{old}, *{old}]}}\n"), "more than 10,000 values", id="merges"),
        ("a: &a [*a]\n", "contains itself"),
        pytest.param("a: " + "[" * 40 + "]" * 40, "more than 32 levels", id="deep"),
        pytest.param("a: " + "{a: " * 5000, "more than 32 levels", id="deeper than Python's stack"),
        pytest.param("#" * 250_001, "more than 250,000 bytes", id="long"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_its_name_and_the_cause(text, message):
    with pytest.raises(InputError, match=rf"réglages, v2/x\.yaml.*{message}"):
        read_settings(save("x.yaml", text))


def test_a_value_in_an_unknown_encoding_is_not_guessed():
    with pytest.raises(InputError, match="line 2: this is not UTF-8"):
        read_settings(save("x.yaml", "seed: 1\nname: café\n", "cp1252"))


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE.replace("# @package _global_\n", "").replace("3e-4", "'3e-4'").replace("1_000_000", '"1e6"'),
        "# Mine.\n---\n" + SAMPLE.replace("override /loss", "loss") + "replay_buffer:\n  # size: 5\n",
    ],
    ids=["no header, quoted numbers", "late header, plain default, empty section"],
)
def test_an_experiment_means_the_same_however_it_is_written(text):
    save("experiment/réussi.yml", text.replace("\n", "\r\n"), "utf-16")
    config = composed("experiment=réussi")
    assert config["loss"]["_target_"] == "rltrain.make_sac_loss"
    assert repr((config["loss"]["lr"], config["trainer"]["total_frames"])) == "(0.0003, 1000000)"
    assert config["replay_buffer"]["size"] == 1_000_000


def test_an_experiment_builds_on_another_and_chooses_options_by_plain_keys():
    save("experiment/mine.yaml", "defaults: [ppo_cartpole]\nlogger: none\ntransforms: [reward_clip, vecnorm]\nseed: 7")
    config = composed("+experiment=mine.yaml")
    assert (config["env"]["id"], config["seed"], config["logger"]) == ("CartPole-v1", 7, {})
    assert list(config["transforms"]) == ["reward_clip", "vecnorm"]


def test_a_file_named_like_a_built_in_one_is_used_and_that_is_said(capsys):
    file = save("experiment/ppo_pendulum.yaml", "seed: 41")
    save("config.yaml", "seed: 42")
    (FOLDER / "runtime").mkdir()
    arguments = ["--config-dir", str(FOLDER), "experiment=ppo_pendulum", "runtime=eager", "--cfg", "job"]
    assert run_command(arguments) == 0
    shown = capsys.readouterr()
    assert "seed: 41" in shown.out
    assert "runtime: eager" in shown.out
    assert f"{file} is used in place of the built-in" in shown.err
    assert "config.yaml is not read" in shown.err


@pytest.mark.parametrize(
    "text",
    [
        "_target_: rltrain.make_ppo_loss\ngamma: 0.5\ndefaults:\n  - override /replay_buffer: none\n",
        "replay_buffer: none\nloss:\n  _target_: rltrain.make_ppo_loss\n  gamma: 0.5\n",
        "# @package _global_\nreplay_buffer: none\nloss:\n  _target_: rltrain.make_ppo_loss\n  gamma: 0.5\n",
        "defaults: [ppo]\ngamma: 0.5\n",
    ],
)
def test_a_loss_file_works_with_or_without_the_header(text):
    save("loss/mine.yaml", text)
    config = composed("loss=mine", "env.id=CartPole-v1")
    assert (config["loss"]["_target_"], config["loss"]["gamma"]) == ("rltrain.make_ppo_loss", 0.5)
    assert config["replay_buffer"] is None


def test_own_options_keep_their_values_and_their_order():
    save("model/wide.yaml", "defaults: [mlp]\nhidden_sizes: [512]\n")
    save("transforms/halve.yaml", "_target_: rltrain.transforms.RewardScale\nscale: 0.5\n")
    config = composed("loss=ppo", "model=wide", "transforms=[vecnorm,halve,reward_clip]", "env.id=CartPole-v1")
    assert (config["model"]["hidden_sizes"], config["model"]["activation"]) == ([512], "tanh")
    assert list(config["transforms"]) == ["vecnorm", "halve", "reward_clip"]


def test_an_option_on_the_command_line_takes_the_experiments_values_for_the_old_one_away():
    save("experiment/mine.yaml", SAMPLE + "replay_buffer: {size: 5}\nlogger: {tensorboard: {}}\n")
    config = composed("experiment=mine", "replay_buffer=none", "logger=wandb")
    assert (config["replay_buffer"], list(config["logger"])) == (None, ["wandb"])


def test_another_loss_keeps_the_experiments_values_that_it_has_and_says_so(caplog):
    save("experiment/mine.yaml", SAMPLE + "  updates_per_frame: 2\n  batch_size: 8\nreplay_buffer: {size: 5}\n")
    config = composed("experiment=mine", "loss=ppo")
    assert (config["loss"]["lr"], config["replay_buffer"]) == (0.0003, None)
    assert "updates_per_frame" not in config["trainer"]
    assert caplog.messages == [
        "loss=ppo has no use for the experiment's replay_buffer.size, trainer.updates_per_frame: left out.",
        "With loss=ppo, the experiment still sets loss.lr, trainer.batch_size.",
    ]


def _references(line):
    return "env:\n id: x\n kwargs:\n  a0: x\n" + "".join(line % (n + 1, n, n) for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("experiment/x.yaml", SAMPLE.replace("lr:", "lrr:"), "x.yaml: loss.lrr is not a setting of make_sac_loss. Did"),
        ("experiment/x.yaml", SAMPLE.replace("3e-4", "-1"), "x.yaml: loss.lr must be at least 0"),
        ("experiment/x.yaml", SAMPLE + "gamma: 0.5", "x.yaml: gamma is not a setting of rltrain. Did you mean 'loss.g"),
        ("experiment/x.yaml", "env:\n  id:Pendulum-v1", "x.yaml: under env, write 'id:Pendulum-v1' as 'key: value'"),
        ("experiment/x.yaml", "# Nothing yet.", "x.yaml holds no settings"),
        ("experiment/x.yaml", "defaults: [x]", "one that includes itself"),
        ("experiment/x.yaml", "loss: sacc", "There is no loss 'sacc'. Did you mean 'sac'?"),
        ("experiment/x.yaml", "name: ${oops", "x.yaml: cannot read name"),
        ("experiment/x.yaml", "name: ${seed}\nseed: ${name}", "refers to itself"),
        ("experiment/x.yaml", _references("  a%d: ${.a%d}${.a%d}\n"), "more than 1,000 interpolations"),
        ("experiment/x.yaml", f"name: '{'${' * 1500}x{'}' * 1500}'", "x.yaml is too large: it has more than 32 levels"),
        ("experiment/x.yaml", SAMPLE + "name: " + "x" * 400, "File name too long"),
        ("experiments/x.yaml", SAMPLE, "experiments/x.yaml, put it in DIR/experiment/"),
    ],
    ids=[
        "key",
        "value",
        "stray",
        "colon",
        "empty",
        "circle",
        "option",
        "syntax",
        "recursion",
        "bomb",
        "nesting",
        "name",
        "folder",
    ],
)
def test_a_wrong_experiment_gets_one_line_and_leaves_nothing(name, text, message, capsys):
    save(name, text)
    assert run_command(["--config-dir", str(FOLDER), "experiment=x"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert list(Path().iterdir()) == [FOLDER]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("section", "reference"),
    [
        ("env.kwargs", "${oc.select:env.kwargs.a%d}"),
        ("env.kwargs", "${${env.kwargs.here}.a%d}"),
        ("env.kwargs", "${oc.decode:'\\${.a%d}'}"),
        ("hydra.job.env_set", "${hydra:job.env_set.a%d}"),
    ],
    ids=["resolver", "computed key", "decoded", "hydra"],
)
def test_references_are_counted_however_they_are_made(section, reference):
    values = {"a0": "", **{f"a{n + 1}": (reference % n) * 40 for n in range(8)}}
    settings = OmegaConf.create({"env": {"id": "x", "kwargs": {"here": "env.kwargs", "top": reference % 8}}})
    OmegaConf.update(settings, section, values)
    save("experiment/x.yaml", OmegaConf.to_yaml(settings))
    with pytest.raises(InputError, match="more than 1,000 interpolations"):
        composed("experiment=x")


def test_one_loader_composes_each_job_apart_from_the_earlier_ones():
    file = save("experiment/x.yaml", SAMPLE)
    with own_hydra_state():
        loader = Loader(FOLDER)
        for overrides in (["experiment=x", "loss.lr=1", "+env.kwargs.g=5"], ["loss=dqn"], ["experiment=x"]):
            config = loader.load_configuration("config", overrides, RunMode.RUN)
            assert config.hydra.job.name == "rltrain"
            config.hydra.job.name = "changed"
    assert (config.loss.lr, config.env.kwargs, config.hydra.overrides.task) == (0.0003, {}, ["experiment=x"])
    assert str(loader.with_origin(InputError("loss.lr is wrong."))) == f"{file}: loss.lr is wrong."


def test_a_file_that_has_changed_is_read_again():
    for seed in (1, 2):
        file = save("x.yaml", f"env: {{seed: {seed}}}")
        assert read_settings(file).pop("env") == read_settings(file).pop("env") == {"seed": seed}


def test_two_files_of_one_name_are_refused():
    save("experiment/x.yaml", SAMPLE)
    save("experiment/x.yml", SAMPLE)
    with pytest.raises(InputError, match=r"x\.yml has the same name as x\.yaml"):
        composed("experiment=x")
