"""The names of Stable-Baselines3 and the RL Zoo are answered with rltrain's keys, wherever they are written."""

import re
from pathlib import Path

import pytest

import rltrain
from rltrain.config.compose import compose_run
from rltrain.config.hints import shipped_keys
from rltrain.core.errors import InputError
from rltrain.core.settings import check_settings, suggest_key
from rltrain.core.synonyms import SYNONYMS
from rltrain.core.tree import keys_of
from rltrain.runs.check import check_config
from tests.support import ROOT, slow_but

EXPECTED = {
    "learning_rate": "loss.lr",
    "n_envs": "env.num_envs",
    "clip_range": "loss.clip",
    "learning_starts": "collector.init_random_frames",
    "net_arch": "model.hidden_sizes",
    "buffer_size": "replay_buffer.size",
    "algo": "loss=sac",
    "batch_size": "trainer.batch_size",
}


def refusal(*overrides):
    with pytest.raises(InputError) as raised:
        check_config(compose_run(["env.id=Pendulum-v1", *overrides])[0])
    return str(raised.value)


@pytest.mark.parametrize("name", slow_but([], EXPECTED))
def test_a_name_is_translated_at_the_top_with_or_without_a_plus(name):
    assert EXPECTED[name] in refusal(f"{name}=1")
    assert EXPECTED[name] in refusal(f"+{name}=1")


@pytest.mark.slow
@pytest.mark.parametrize("section", ["env", "model", "loss", "collector", "replay_buffer", "trainer", "recorder"])
def test_a_name_is_translated_in_any_section(section):
    for plus in ("", "+"):
        assert "collector.init_random_frames" in refusal("loss=sac", f"{plus}{section}.learning_starts=1")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("n_timesteps: 1e5", "trainer.total_frames"),
        ("loss: {ent_coef: 0.01}", "loss.entropy_coef"),
        ("model: {policy_kwargs: {net_arch: [8]}}", "model.hidden_sizes"),
        ("transforms: {vecnorm: {norm_reward: false}}", "transforms.vecnorm.rewards"),
    ],
)
def test_a_name_is_translated_in_a_file(text, key):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/zoo.yaml").write_text(text)
    assert key in refusal("--config-dir", "conf", "experiment=zoo")


def test_a_keyword_is_translated_with_the_maker_that_takes_it():
    specs = rltrain.make_env("Pendulum-v1").specs
    with pytest.raises(InputError, match=r"is loss\.lr\. Here, pass lr=\.$"):
        rltrain.make_ppo_loss(specs, learning_rate=1e-3)
    with pytest.raises(InputError, match=r"is replay_buffer\.size\. From Python, pass size= to make_replay_buffer\.$"):
        rltrain.make_sac_loss(specs, buffer_size=1000)
    with pytest.raises(InputError, match=r"Here, pass num_envs=\.$"):
        rltrain.make_env("Pendulum-v1", n_envs=4)


def test_an_argument_of_a_users_own_part_is_answered_with_that_parts_arguments():
    def hook(lr=0.1, steps=3):
        pass

    with pytest.raises(InputError, match=r"Did you mean 'trainer\.hooks\.mine\.lr'\?$"):
        check_settings(hook, {"learning_rate": 1}, "trainer.hooks.mine.")
    with pytest.raises(InputError, match=r"Did you mean 'trainer\.hooks\.mine\.steps'\?$"):
        check_settings(hook, {"n_steps": 1}, "trainer.hooks.mine.")


def test_a_key_that_the_loss_lacks_is_not_answered_with_itself():
    assert suggest_key("loss.target_kl", ["loss.gamma", "loss.lr"]) == "Choose from: gamma, lr."


@pytest.mark.parametrize(
    "key", ["recorder.kwargs.x", "recorder.envs.kwargs.x", "eval.env.kwargs.x", "eval_env.kwargs.x"]
)
def test_a_key_for_evaluation_is_never_answered_with_one_that_changes_training(key):
    known = ["env", "env.kwargs", "env.kwargs.x", "recorder", "recorder.episodes"]
    assert suggest_key(key, known) == "Did you mean 'recorder.env.kwargs.x'?"
    assert not re.search(r"(?<!recorder\.)env\.kwargs", suggest_key("recorder.env.kwargs.x", known))


@pytest.mark.slow
def test_every_key_and_choice_in_the_table_is_real():
    config = compose_run(["env.id=Pendulum-v1"])[0]
    choices = dict(shipped_keys())
    keys = keys_of(without_empty_sections(config)).union(*choices.values(), ["hydra.run.dir"])
    named = {code.lstrip("+") for text in SYNONYMS.values() for code in re.findall(r"`(.*?)`", text)}
    assert len(named) > 50
    assert {code for code in named if code.partition("=")[0] not in keys} == set()
    for code in sorted(code for code in named if "=" in code and code not in choices):
        check_config(compose_run(["env.id=Pendulum-v1", f"loss={'sac' if 'alpha' in code else 'td3'}", code])[0])


def without_empty_sections(section):
    """With None for each empty mapping, whose key would otherwise not be listed."""
    return {
        key: without_empty_sections(value) or None if isinstance(value, dict) else value
        for key, value in section.items()
    }


@pytest.mark.slow
def test_the_manuals_converted_settings_are_accepted():
    section = (ROOT / "docs" / "stable-baselines3.md").read_text().split("need converting\n")[1].split("\n#")[0]
    converted = re.findall(r"\| `([^`]*)` \|$", section, re.MULTILINE)
    losses = {"clip": "ppo", "epsilon": "dqn", "noise": "td3"}
    assert len(converted) > 10
    for overrides in converted:
        loss = next((loss for word, loss in losses.items() if word in overrides), "sac")
        check_config(compose_run(["env.id=Pendulum-v1", f"loss={loss}", *overrides.split()])[0])


def test_the_manual_shows_the_same_table():
    section = (ROOT / "docs" / "stable-baselines3.md").read_text().split("\n## Names\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*`) \| (.*) \|$", section, re.MULTILINE)
    assert {name: text for names, text in rows for name in re.findall(r"\w+", names)} == SYNONYMS
