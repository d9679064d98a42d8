"""Objects in, runs out: ``train``, ``resume`` and ``evaluate``, and the makers."""

import copy
import gc
import json
import pickle
import shutil
import signal
import weakref
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml

import rltrain
from rltrain.cli.main import run_command
from rltrain.core.errors import Interrupted
from rltrain.losses import DQNLoss, loss_maker
from rltrain.models import MLP
from tests.runs.own_parts import Count, Halve, Narrow, Slope, always_one, log_frames, log_updates, reset_actor
from tests.support import QUICK_START, assert_same_run, final_weights, read_summary, series, slow_but, tiny, train

PARTS = "tests.runs.own_parts"
OBS = np.array([0.25], np.float32)
SMALL = {
    "logger": "none",
    "model.hidden_sizes": [16, 16],
    "collector": {"frames_per_batch": 64},
    "trainer": {"total_frames": 128, "batch_size": 32, "epochs": 2, "log_interval": 64},
    "recorder": {"episodes": 2, "interval": 64},
}
LONGER = {"trainer.total_frames": 256}
SLOW = pytest.mark.slow


def saved_config(folder):
    return yaml.safe_load((Path(folder) / "config.yaml").read_text())


def test_a_dict_of_settings_trains_as_the_same_arguments_do():
    settings = {
        "loss": "sac",
        "env": {"id": "Pendulum-v1", "kwargs": {"g": 9.0}},
        "model.hidden_sizes": (16, 16),
        "trainer": {"total_frames": 1.28e2, "batch_size": np.int64(32), "updates_per_frame": 0.5},
        "collector.frames_per_batch": 16,
        "collector.init_random_frames": 64,
        "logger": "none",
        "recorder": {"episodes": 0, "interval": 0},
    }
    by_dict, by_text = rltrain.train(settings), train(*tiny("sac", 128), "env.id=Pendulum-v1", "env.kwargs.g=9.0")
    assert_same_run(by_dict.folder, by_text.folder)
    assert saved_config(by_dict.folder) == saved_config(by_text.folder)


@pytest.mark.parametrize("text", ["a,b", "it's", "[1]", "1e3", "null", "a\\", "~/x", "<lambda>"])
def test_text_in_a_dict_stays_text(text):
    def make(label):
        seen.append(label)
        return Slope()

    seen = []
    rltrain.train(SMALL | {"env.kwargs.label": text, "trainer.total_frames": 1, "recorder.episodes": 0}, env=make)
    assert set(seen) == {text}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"loss.clipp": 0.1}}, "Did you mean 'loss.clip'"),
        ({"overrides": {"loss.clipp": object()}}, "Did you mean 'loss.clip'"),
        ({"overrides": "loss=sac"}, "a list"),
        ({"network": Narrow(1, 1)}, "not a Narrow that is made already"),
        ({"network": lambda size: None}, r"must take \(in_features, out_features\)"),
        ({"hooks": [lambda: None]}, "a function that takes the trainer"),
        ({"total_timesteps": 5}, "trainer.total_frames"),
        ({"hooks": [3]}, "trainer.hooks"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(arguments, message):
    with pytest.raises(rltrain.InputError, match=message):
        rltrain.train(**{"overrides": SMALL, "env": Slope} | arguments)
    assert not Path("outputs").exists()


@pytest.mark.slow
def test_what_can_be_imported_is_saved_by_name_and_the_commands_need_nothing_else(capsys):
    def start(settings):
        hooks = [Count(step=2), partial(log_frames, scale=3), log_updates]
        env = partial(Slope, goal=0.2, shape=(1,), reward=always_one)
        return rltrain.train(SMALL | settings, env=env, network=partial(Narrow, width=4), hooks=hooks).folder

    folder = start({})
    config = saved_config(folder)
    assert (config["env"]["id"], config["model"]) == (f"{PARTS}:Slope", {"_target_": f"{PARTS}.Narrow", "width": 4})
    assert config["trainer"]["hooks"]["Count"] == {"_target_": f"{PARTS}.Count", "step": 2}
    assert run_command(["resume", str(folder), "trainer.total_frames=256"]) == 0
    assert_same_run(folder, start(LONGER))
    assert series(folder, "train/count") == [2, 4, 6, 8]
    assert series(folder, "train/seen") == [192, 384, 576, 768]
    assert series(folder, "train/made") == [4, 8, 12, 16]
    capsys.readouterr()
    assert run_command(["eval", str(folder), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == [20, 20]


def test_a_module_beside_a_script_is_saved_as_its_file(monkeypatch, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "slopes.py").write_text(f"from {PARTS} import Slope\nclass Own(Slope): ...\n")
    monkeypatch.syspath_prepend(tmp_path / "project")
    folder = rltrain.train(SMALL, env=__import__("slopes").Own).folder
    assert saved_config(folder)["env"]["id"] == "project/slopes.py:Own"


@pytest.mark.slow
def test_what_cannot_be_imported_is_asked_for_only_where_it_is_needed(capsys):
    class Local(Narrow): ...

    def callback(trainer):
        frames.append(trainer.frames)

    frames, objects = [], {"env": lambda: Slope(), "network": Local, "hooks": [callback]}
    summary, folder = rltrain.train(SMALL, **objects)
    assert f"rltrain.evaluate('{folder.relative_to(Path.cwd())}', env=..., network=..." in capsys.readouterr().out
    assert {file.suffix for file in folder.rglob("*.*")} == {"", ".yaml", ".json", ".jsonl", ".log", ".safetensors"}

    with pytest.raises(rltrain.InputError, match=r"model=<Local>\. From Python, pass network=\.\.\.\. To a"):
        rltrain.load_policy(folder)
    assert rltrain.load_policy(folder, network=Local)(OBS).shape == (1,)
    with pytest.raises(rltrain.InputError, match=r"env.id=<Slope>\. From Python, pass env=\.\.\.\. To a"):
        rltrain.evaluate(folder, network=Local)
    assert rltrain.evaluate(folder, env=Slope(), network=Local)["return_mean"] == summary["eval_return_mean"]
    with pytest.raises(rltrain.InputError, match=r"hooks.callback=<callback>\. From Python, pass hooks=\[\.\.\.\]"):
        rltrain.resume(folder, LONGER, env=Slope, network=Local)

    by_name = [f"env.id={PARTS}:Slope", f"model._target_={PARTS}:Narrow"]
    assert run_command(["eval", str(folder)]) == 2
    assert "add env.id=file.py:Name model._target_=file.py:Name." in capsys.readouterr().err
    assert run_command(["eval", str(folder), *by_name]) == 0
    assert run_command(["export", str(folder)]) == 2
    assert "add model._target_=file.py:Name." in capsys.readouterr().err
    assert run_command(["export", str(folder), by_name[1], "--format=pt2"]) == 0

    assert rltrain.resume(folder, LONGER, **objects) == (read_summary(folder), folder)
    assert frames == [64, 128, 192, 256]
    assert_same_run(folder, rltrain.train(SMALL | LONGER, **objects).folder)
    assert (
        run_command(["resume", str(folder), *by_name, "trainer.hooks.callback=null", "trainer.total_frames=320"]) == 0
    )
    assert rltrain.evaluate(folder)["return_mean"] == read_summary(folder)["eval_return_mean"]  # the names are kept


def test_the_advice_for_a_class_of_the_script_can_be_followed_and_keeps_its_arguments(capsys):
    class Variant(rltrain.PPOLoss): ...

    class Local(Halve): ...

    summary, folder = rltrain.train(SMALL | {"loss": Variant, "transforms": [Local(4)]}, env=Slope, folder="run")
    assert (
        "resume('run', {'transforms.local': ..., 'loss': ..., 'trainer.total_frames': 256})" in capsys.readouterr().out
    )
    classes = {"loss": Variant, "transforms.local": Local}
    assert rltrain.evaluate(folder, classes)["return_mean"] == summary["eval_return_mean"]
    assert rltrain.resume(folder, classes | LONGER).summary["frames"] == 256


def test_data_that_a_config_cannot_hold_is_asked_for_by_its_key():
    def make(prices, table):
        return Slope(goal=prices[0] + len(table))

    data = {"env.kwargs.prices": np.ones(3), "env.kwargs.table": list(range(20_000))}
    folder = rltrain.train(SMALL | data, env=make).folder
    assert (folder / "config.yaml").stat().st_size < 5000
    with pytest.raises(rltrain.InputError, match=r"pass \{'env.kwargs.prices': ..., 'env.kwargs.table': ...\}, env="):
        rltrain.resume(folder, LONGER)
    assert rltrain.resume(folder, LONGER | data, env=make).summary["frames"] == 256


def test_resume_refuses_another_env_by_name_and_leaves_a_finished_run_as_it_is():
    summary, folder = rltrain.train(SMALL, env=Slope, folder="mine")
    with pytest.raises(rltrain.InputError, match=r"env\.id cannot change"):
        rltrain.resume("mine", LONGER, env="Pendulum-v1")
    assert rltrain.resume("mine") == (summary, Path("mine").resolve())
    assert rltrain.resume(folder, LONGER, hooks=[Count()]).summary["frames"] == 256
    assert series(folder, "train/count") == [1, 2]


def test_a_function_is_a_hook_on_the_command_line_too():
    hook = [f"trainer.hooks.mine._target_={PARTS}:log_frames", "trainer.hooks.mine.scale=2", "trainer.log_interval=64"]
    assert series(train(*tiny("ppo", 128), f"env.id={PARTS}:Slope", *hook).folder, "train/seen") == [128, 256]


def test_a_function_hook_cannot_disturb_the_run_by_its_draws():
    disturbed = rltrain.train(SMALL, env=Slope, hooks=[lambda trainer: torch.manual_seed(0)])
    assert_same_run(disturbed.folder, rltrain.train(SMALL, env=Slope).folder)


def made(folder, loss="sac", frames=128, env=Slope, network=None, kind="sync", storage="memory", **settings):
    envs = rltrain.make_env(env, num_envs=2, transforms=[Halve(3), rltrain.VecNorm(clip=4)])
    network = network or partial(MLP, hidden_sizes=(8, 8), activation="tanh")
    rule = getattr(rltrain, f"make_{loss}_loss")(envs.specs, network, lr=1e-2, seed=0)
    workers = {"start_method": QUICK_START, "num_workers": 2} if kind != "sync" else {}
    collector = rltrain.make_collector(envs, rule.actor, frames_per_batch=32, kind=kind, seed=5, **workers)
    if loss != "ppo":
        settings |= {"replay_buffer": rltrain.make_replay_buffer(envs, size=999, storage=storage)}
    settings = {"recorder": rltrain.Recorder(64, 2, seed=7), "hooks": [Count(2)], "batch_size": 16} | settings
    return rltrain.make_trainer(collector, rule, total_frames=frames, folder=folder, log_interval=32, **settings)


@pytest.mark.parametrize("loss", slow_but([], ["sac", "ppo"]))
def test_a_run_from_the_makers_is_opened_like_any_other(loss, capsys):
    trainer = made("run", loss)
    summary = trainer.train()
    usual = rltrain.train(SMALL, env=Slope).folder
    assert {file.name for file in Path("run").iterdir()} == {file.name for file in usual.iterdir()}
    assert read_summary("run").items() >= summary.items()
    np.testing.assert_array_equal(rltrain.load_policy("run")(OBS), trainer.agent(OBS))
    assert rltrain.evaluate("run")["return_mean"] == summary["eval_return_mean"]
    assert run_command(["export", "run", "--format=pt2"]) == 0
    assert run_command(["resume", "run", "trainer.total_frames=256"]) == 0
    made("whole", loss, 256).train()
    assert_same_run("run", "whole")
    capsys.readouterr()
    assert run_command(["report", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["runs"][0]["score"] == read_summary("whole")["eval_return_mean"]


@pytest.mark.parametrize("loss", slow_but(["ppo"], ["ppo", "dqn", "ddpg", "td3", "sac", "tqc", "redq"]))
def test_a_loss_at_its_makers_defaults_is_loaded_as_it_was_trained(loss):
    envs = rltrain.make_env("CartPole-v1" if loss == "dqn" else "Pendulum-v1")
    rule = getattr(rltrain, f"make_{loss}_loss")(envs.specs)
    replay = None if rule.on_policy else rltrain.make_replay_buffer(envs, size=9)
    collector = rltrain.make_collector(envs, rule.actor, frames_per_batch=2)
    trainer = rltrain.make_trainer(collector, rule, total_frames=2, batch_size=2, replay_buffer=replay, folder="run")
    trainer.train()
    obs = gym.make(envs.id).reset(seed=0)[0]
    np.testing.assert_array_equal(rltrain.load_policy("run")(obs), trainer.agent(obs))
    assert rltrain.resume("run", {"trainer.total_frames": 4}).summary["frames"] == 4


def test_what_was_set_by_hand_before_training_survives_a_resume():
    def start(folder, frames):
        envs = rltrain.make_env(Slope)
        loss = rltrain.make_ppo_loss(envs.specs, seed=0)
        loss.clip = 0.01
        loss.critic.requires_grad_(False)
        collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=32)
        rltrain.make_trainer(collector, loss, total_frames=frames, folder=folder, log_interval=32).train()

    start("run", 32)
    rltrain.resume("run", {"trainer.total_frames": 64})
    start("whole", 64)
    assert_same_run("run", "whole")


def test_a_loss_whose_layers_were_replaced_is_asked_for():
    envs = rltrain.make_env(Slope)
    loss = rltrain.make_ppo_loss(envs.specs, Narrow)
    next(module for module in loss.actor.modules() if isinstance(module, Narrow))[1] = torch.nn.ReLU()
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=32)
    trainer = rltrain.make_trainer(collector, loss, total_frames=32, folder="run")
    trainer.train()
    with pytest.raises(rltrain.InputError, match=r"loss=<PPOLoss>\. From Python, pass \{'loss': \.\.\.\}"):
        rltrain.load_policy("run")
    np.testing.assert_array_equal(rltrain.load_policy("run", overrides={"loss": loss})(OBS), trainer.agent(OBS))


def test_what_was_set_on_a_hook_or_a_transform_after_it_was_made_is_saved_or_asked_for():
    hook, kwargs, norm = Count(), {"goal": 0.1}, rltrain.VecNorm()
    envs = rltrain.make_env(Slope, kwargs=kwargs, transforms=[norm])
    loss = rltrain.make_ppo_loss(envs.specs)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=32)
    trainer = rltrain.make_trainer(collector, loss, total_frames=32, folder="run", hooks=[hook])
    hook.step, kwargs["goal"], norm.clip = 5, 9, 0.01
    trainer.hooks.insert(0, late := Count())
    late.total = 3  # which no argument says
    trainer.train()
    config = saved_config("run")
    assert config["env"]["kwargs"] == {"goal": 0.1}
    assert config["trainer"]["hooks"] == {
        "Count": {"_target_": f"{PARTS}.Count", "step": 5},
        "Count_2": {"_target_": "<Count>"},
    }
    assert rltrain.load_policy("run").value(OBS) == pytest.approx(trainer.agent.value(OBS))


def test_a_hook_may_hold_its_owner_or_itself_and_is_freed():
    class Owned(rltrain.Hook):
        def __init__(self, owner):
            self.owner = owner

        def state_dict(self):
            return {"names": list(vars(self))}

    owner = {}
    owner |= {"itself": owner, "hook": Owned(owner)}
    owner["trainer"] = made("run", frames=32, hooks=[owner["hook"]])
    owner["trainer"].train()
    assert owner["hook"].state_dict() == {"names": ["owner"]}
    trainer = weakref.ref(owner["trainer"])
    del owner
    gc.collect()
    assert trainer() is None


def test_a_loaded_policy_can_be_sent_to_another_process():
    policy = rltrain.load_policy(rltrain.train(SMALL, env=Slope).folder)
    sent = pickle.loads(pickle.dumps(policy))
    assert (sent(OBS), sent.value(OBS)) == (policy(OBS), policy.value(OBS))


def test_a_copy_of_a_trainers_agent_keeps_the_weights_of_that_moment():
    trainer = made(None, frames=32)
    trainer.train()
    then, kept = (trainer.agent(OBS), trainer.agent.value(OBS)), copy.deepcopy(trainer.agent)
    trainer.total_frames = 64
    trainer.train()
    assert (kept(OBS), kept.value(OBS)) == then != (trainer.agent(OBS), trainer.agent.value(OBS))


def test_a_maker_of_ones_own_need_not_take_the_options_that_a_shipped_file_leaves_off():
    @loss_maker
    def make(specs, network, *, dueling=True, noise=None, init_noise_std=0, image_encoder=None, **settings) -> DQNLoss:
        return rltrain.make_dqn_loss(specs, network, **settings)

    settings = {"loss": "dqn", "loss._target_": make, "trainer.total_frames": 1, "recorder.episodes": 0}
    assert rltrain.train(settings, env="CartPole-v1").summary["status"] == "finished"
    with pytest.raises(rltrain.InputError, match=r"loss\.encoders is not a setting"):
        rltrain.train(settings | {"loss.encoders.x": "conv"}, env="CartPole-v1")


def test_the_makers_leave_a_folders_own_config_alone(caplog):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine: 1\n")
    made("run", frames=32).train()
    assert Path("run/config.yaml").read_text() == "mine: 1\n"
    assert "has a config.yaml of its own" in caplog.text
    made("other", frames=32, config={"idea": "wider"}).train()
    assert saved_config("other")["user_config"] == {"idea": "wider"}


@pytest.mark.parametrize(
    ("loss", "kind"),
    [("sac", "sync"), pytest.param("ppo", "parallel", marks=SLOW), pytest.param("sac", "async", marks=SLOW)],
)
def test_training_again_goes_on_in_the_same_folder(loss, kind):
    trainer = made("run", loss, kind=kind)
    first = trainer.train()
    assert trainer.train() == first
    shutil.copytree("run", "copy")
    torch.rand(3)
    trainer.total_frames = 2.56e2
    second = trainer.train()
    if kind == "async":  # which starts fresh episodes, as it does after a resume
        twin = rltrain.resume("copy", LONGER).folder
    else:
        made(twin := "whole", loss, 256, kind=kind).train()
    assert first["eval_return_mean"] != second["eval_return_mean"] == read_summary(twin)["eval_return_mean"]
    assert_same_run("run", twin)
    assert (read_summary("run")["frames"], saved_config("run")["trainer"]["total_frames"]) == (256, 256)


def test_training_again_needs_no_folder_and_leaves_the_callers_draws_fresh():
    trainer, draws = made(None, frames=32), set()
    for _ in range(3):
        trainer.train()
        draws.add(float(torch.rand(1)))
        trainer.total_frames += 32
    assert (trainer.frames, len(draws)) == (96, 3)


def test_what_a_hook_sets_up_at_the_start_does_not_replace_the_training_so_far():
    class Start(rltrain.Hook):
        calls = None

        def on_start(self, trainer):
            self.calls = np.zeros(1) if self.calls is None else np.multiply(self.calls, 0, out=self.calls)
            trainer.loss.tau = 0.5
            torch.nn.init.zeros_(next(trainer.loss.actor.parameters()))

        def on_iteration_end(self, trainer):
            self.calls += 1
            trainer.loss.tau /= 2
            trainer.log("train/calls", self.calls[0])

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    trainer = made("run", frames=64, hooks=[Start()])
    trainer.train()
    trainer.total_frames = 128
    trainer.train()
    made("whole", hooks=[Start()]).train()
    assert_same_run("run", "whole")


def test_envs_can_be_changed_between_two_trainings():
    def harder(trainer):
        if trainer.frames == 64:
            trainer.envs.set("goal", -1.0)

    trainer = made("run", frames=64, hooks=[])
    trainer.train()
    trainer.envs.set("goal", -1.0)
    assert trainer.envs.get("goal") == [-1, -1]
    trainer.total_frames = 128
    trainer.train()
    made("whole", hooks=[harder]).train()
    assert_same_run("run", "whole")


def test_resets_in_a_run_whose_loss_had_a_seed_resume_exactly():
    made("run", frames=64, hooks=[reset_actor]).train()
    rltrain.resume("run", {"trainer.total_frames": 128})
    made("whole", hooks=[reset_actor]).train()
    assert_same_run("run", "whole")


@pytest.mark.parametrize("listed", [False, True])
def test_the_keywords_of_a_held_out_partial_win_over_the_training_envs(listed, capsys):
    far = partial(Slope, goal=100)
    run = rltrain.train(SMALL | {"env.kwargs.goal": 0.0, "recorder.env": [far] if listed else far}, env=Slope)
    assert run.summary["eval_return_mean"] == pytest.approx(-2000, abs=60)
    assert rltrain.evaluate(run, {"recorder.env": [far]} if listed else {})["return_mean"] == run.summary["score"]
    rltrain.evaluate(run, {"recorder.env": None}, env=lambda goal=7: Slope(goal))
    assert "gets the training env's goal=0.0, not its function's default of 7" in capsys.readouterr().err


@pytest.mark.parametrize("lost", [[], ["train.log", "summary.json"]])
def test_a_run_that_has_lost_its_last_checkpoint_is_not_trained_over(lost):
    folder = rltrain.train(SMALL, env=Slope).folder
    shutil.rmtree(next(folder.glob("checkpoints/last-*")))
    for name in lost:
        (folder / name).unlink()
    with pytest.raises(rltrain.InputError, match=r"is missing.* trainer\.init_checkpoint=best"):
        rltrain.resume(folder, LONGER)
    assert series(folder, "frames") == [64, 128]


def test_a_transform_that_is_given_to_two_runs_starts_each_anew():
    settings = SMALL | {"transforms": [rltrain.VecNorm()]}
    assert_same_run(*(rltrain.train(settings, env=Slope).folder for _ in range(2)))


def test_resume_says_how_to_find_a_file_that_has_moved():
    Path("mine.py").write_text(f"from {PARTS} import Slope")
    folder = rltrain.train(SMALL, env="mine.py:Slope").folder
    Path("mine.py").unlink()
    with pytest.raises(rltrain.InputError, match="give its folder as launch_dir=DIR"):
        rltrain.resume(folder, LONGER)


def test_training_goes_on_after_ctrl_c():
    def press(trainer):
        if trainer.frames == 64:
            signal.raise_signal(signal.SIGINT)

    trainer = made("run", hooks=[press])
    with pytest.raises(Interrupted):
        trainer.train()
    assert read_summary("run")["status"] == "interrupted"
    assert trainer.train()["frames"] == 128
    made("whole", hooks=[]).train()
    np.testing.assert_equal(final_weights("run"), final_weights("whole"))


@pytest.mark.parametrize("cause", ["fault", "memmap", "resumed"])
def test_a_trainer_that_cannot_go_on_points_to_resume(cause):
    def fail(trainer):
        assert trainer.frames < 64

    trainer = made("run", frames=64, **{"fault": {"hooks": [fail]}, "memmap": {"storage": "memmap"}}.get(cause, {}))
    try:
        trainer.train()
    except AssertionError:
        assert read_summary("run")["status"] == "failed"
    if cause == "resumed":
        rltrain.resume("run", {"trainer.total_frames": 96})
    trainer.total_frames = 128
    with pytest.raises(rltrain.InputError, match=r"Continue with rltrain.resume\('run'\)"):
        trainer.train()
