import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import rltrain
from rltrain.cli.main import run_command
from rltrain.envs import make_env
from rltrain.export.exporting import outside_the_file
from rltrain.export.writing import export_policy
from rltrain.transforms import LifeLoss, StepLimit
from tests.envs import samples
from tests.export.export_samples import HERE, Masked, Zoo
from tests.support import ROOT, tiny, train

FIXTURES = ROOT / "tests" / "fixtures" / "format-1"
PAGE = (ROOT / "docs" / "export.md").read_text()
EXAMPLES = dict(zip(["onnx", "pt2", "memory"], re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), strict=True))


def trained(env, *overrides, loss="ppo", network=None):
    settings = [setting for setting in tiny(loss, 128) if not (network and setting.startswith("model."))]
    settings += [f"model._target_={HERE}:{network}"] if network else []
    return train(*settings, f"env.id={env}", "runtime=eager", *overrides).folder


def export(run, *arguments):
    return run_command(["export", str(run), *arguments])


def exported(run, kind):
    """The file as a function of numpy arrays by name, and its metadata. No part of rltrain reads it."""
    assert export(run, "--format", kind, "--output", f"policy.{kind}") == 0
    if kind == "onnx":
        session = onnxruntime.InferenceSession("policy.onnx")
        names = [output.name for output in session.get_outputs()]
        assert {port.shape[0] for port in session.get_inputs() + session.get_outputs()} == {"batch"}
        metadata = json.loads(session.get_modelmeta().custom_metadata_map["rltrain"])
        return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), metadata
    extra = {"rltrain": ""}
    module = torch.export.load("policy.pt2", extra_files=extra).module()

    def act(inputs):
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        actions = module(tensors["observation"] if list(tensors) == ["observation"] else tensors)
        actions = actions if isinstance(actions, dict) else {"action": actions}
        return {name: tensor.numpy() for name, tensor in actions.items()}

    return act, json.loads(extra["rltrain"])


def printed_difference(text):
    return float(re.search(r"Largest difference from the policy's actions: (\S+),", text)[1])


def pendulum_returns(policy):
    env, returns = gym.make("Pendulum-v1"), [0, 0, 0]
    for seed in range(3):
        policy.reset()
        obs, _ = env.reset(seed=seed)
        for _ in range(200):
            obs, reward, *_ = env.step(policy(obs))
            returns[seed] += reward
    return returns


@pytest.fixture(scope="module")
def zoo_run(tmp_path_factory):
    return trained(f"{HERE}:Zoo", f"hydra.run.dir={tmp_path_factory.mktemp('zoo')}", network="Lively")


@pytest.fixture
def run():
    return Path(shutil.copytree(FIXTURES / "sac", "run"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_every_kind_of_space_goes_in_and_out_by_name(kind, zoo_run, capfd):
    capfd.readouterr()
    act, metadata = exported(zoo_run, kind)
    assert (metadata["checkpoint"], metadata["env"]) == ("last", f"{HERE}:Zoo")
    out, err = capfd.readouterr()
    assert err == ""
    assert "Input  parts.1.7: int8 [batch, 2, 2]" in out
    assert "Output action.rest.1: float64 [batch]" in out
    assert re.fullmatch(r"Wrote .*\n(Input .*\n){7}(Output .*\n){7}No pre.*\nLargest .*\n(.*rounding.*\n)?", out)

    env, policy = Zoo(), rltrain.load_policy(zoo_run)
    seen = [env.reset(seed=seed)[0] for seed in range(40)]
    inputs = {key: np.array([obs[key] for obs in seen]) for key in env.observation_space if key != "parts"}
    inputs["parts.0"] = np.array([obs["parts"][0] for obs in seen])
    inputs["parts.1.7"] = np.array([obs["parts"][1][7] for obs in seen])
    outputs = act(inputs)
    outputs["action.arm"] = outputs.pop("action.arm_")  # an input has that name
    assert set(outputs["action.gear"]) == {-1, 0, 1}
    assert {10, 12} < set(outputs["action.arm"][:, 0, 0])
    for row, obs in enumerate(seen):
        given = {key: outputs[f"action.{key}"][row] for key in env.action_space if key != "rest"}
        given["rest"] = outputs["action.rest.0"][row], np.asarray(outputs["action.rest.1"][row])
        expected = policy(obs)
        assert env.action_space.contains(given)
        for key in ("gear", "dials", "steps"):
            np.testing.assert_array_equal(given[key], expected[key], strict=True)
        np.testing.assert_array_equal(given["rest"][0], expected["rest"][0], strict=True)
        np.testing.assert_allclose(given["rest"][1], expected["rest"][1], atol=1e4, strict=True)
        np.testing.assert_allclose(given["arm"], expected["arm"], atol=1e-5, rtol=2e-7, strict=True)
        np.testing.assert_allclose(given["half"], expected["half"], atol=5e-4, strict=True)


@pytest.mark.slow
def test_an_action_mask_is_an_input_and_is_kept_to():
    run = trained(f"{HERE}:Masked", "env.action_mask=true", network="Lively")
    act, metadata = exported(run, "onnx")
    seen, infos = zip(*(Masked().reset(seed=seed) for seed in range(40)), strict=True)
    masks = np.array([info["action_mask"] for info in infos])
    first, second = map(np.array, zip(*seen, strict=True))
    actions = act({"observation.0": first, "observation.1": second, "action_mask": masks})["action"]
    assert masks[np.arange(40), actions - 10].all()
    assert actions.tolist() == list(map(rltrain.load_policy(run), seen, masks))
    assert metadata["preprocessing"] == []


@pytest.mark.slow
def test_the_metadata_and_pillow_are_enough_to_repeat_what_stays_outside(capsys):
    steps = "transforms=[select_keys,crop,pixels,vecnorm]", "transforms.select_keys.keys=[eyes,speed]"
    sizes = "transforms.crop={height:15,width:21,top:4}", "transforms.resize={height:9,width:8}"
    layers = "env.frame_skip=2", "env.wrappers=[{_target_:TimeLimit,max_episode_steps:9}]"
    run = trained(f"{samples.HERE}:Camera", *steps, *sizes, *layers)
    act, metadata = exported(run, "onnx")
    out = capsys.readouterr().out
    assert "to the env: env.frame_skip=2, TimeLimit(max_episode_steps=9)\n" in out
    assert "crop(height=15, width=21, top=4), grayscale, resize(height=9, width=8), frame_stack(frames=3)\n" in out
    assert metadata["inputs"][0] == {"name": "eyes.left", "dtype": "uint8", "shape": ["batch", 3, 9, 8]}
    settings = {step["name"]: step["settings"] for step in metadata["preprocessing"]}
    assert list(settings) == ["select_keys", "crop", "grayscale", "resize", "frame_stack"]
    assert settings["select_keys"] == {"keys": ["eyes", "speed"]}

    def prepared(image):
        crop, resize = settings["crop"], settings["resize"]
        top, left = crop["top"], (image.shape[1] - crop["width"]) // 2
        grey = Image.fromarray(image[top : top + crop["height"], left : left + crop["width"]]).convert("L")
        return np.asarray(grey.resize((resize["width"], resize["height"]), Image.Resampling.BOX))

    policy, (before, now) = rltrain.load_policy(run), (samples.Camera().reset(seed=seed)[0] for seed in (0, 1))
    policy(before)
    stack = [before] * (settings["frame_stack"]["frames"] - 1) + [now]
    inputs = {
        "eyes.left": np.array([[prepared(obs["eyes"]["left"]) for obs in stack]]),
        "speed": np.array([[obs["speed"] for obs in stack]], np.float32),
    }
    expected = policy(now)
    for rows in (1, 300):
        actions = act({name: array.repeat(rows, axis=0) for name, array in inputs.items()})["action"]
        np.testing.assert_allclose(actions, [expected] * rows, atol=1e-6)


def test_steps_that_no_config_names_are_listed_too_and_one_for_training_only_is_not():
    limits = [StepLimit(5), LifeLoss(), StepLimit(7)]
    envs = make_env("tests.video.stage:Stage", from_pixels=True, transforms=limits)
    config = {"env": {"wrappers": [], "from_pixels": True}, "transforms": {}}
    outside = outside_the_file(envs.spaces, envs.transforms, config)
    assert outside["raw_shape"] == [131, 33, 3]
    assert [tuple(step.values()) for step in outside["env_changes"] + outside["preprocessing"]] == [
        ("env.from_pixels", {}),
        ("step_limit", {"max_steps": 5}),
        ("step_limit", {"max_steps": 7}),
        ("grayscale", {"keys": None}),
        ("resize", {"height": 84, "width": 84, "keys": None}),
        ("frame_stack", {"frames": 3, "keys": None}),
    ]


@pytest.mark.slow
def test_longdouble_spaces_train_and_are_exported_as_float64():
    run = trained(f"{HERE}:Precise", "transforms=[frame_stack,vecnorm]", "transforms.frame_stack.frames=1")
    seen = np.linspace([-3], [3], 20)
    actions = exported(run, "pt2")[0]({"observation": seen[:, None]})["action"]
    expected = np.array(list(map(rltrain.load_policy(run), seen)))
    assert (actions.dtype, expected.dtype) == (np.float64, np.longdouble)
    np.testing.assert_allclose(actions, expected, atol=1e-6)


def assert_the_documented_example_plays_whole_episodes(kind, run, policy):
    """With neither the run nor rltrain at hand."""
    assert bytes(ROOT) not in (run / f"policy.{kind}").rename(f"policy.{kind}").read_bytes()
    shutil.rmtree(run)
    absent = ["rltrain", "tests", "tensordict", "onnx", "onnxscript", "torch" if kind == "onnx" else "onnxruntime"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n{EXAMPLES[kind]}"  # importing them now fails
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert list(map(float, result.stdout.split())) == pytest.approx(pendulum_returns(policy), rel=1e-4)


@pytest.mark.slow
def test_onnxruntime_alone_plays_a_bfloat16_run_with_gsde_a_fixed_norm_and_a_users_transform():
    transforms = "transforms=fixed_norm", "transforms.fixed_norm.frames=50", f"+transforms.own._target_={HERE}:SymLog"
    model = "precision=bfloat16", "model.hidden_sizes=[32,32]", "loss.noise=gsde"
    run = trained("Pendulum-v1", *model, *transforms, loss="sac")
    assert export(run) == 0  # by default as ONNX, into the run's folder
    assert_the_documented_example_plays_whole_episodes("onnx", run, rltrain.load_policy(run))


@pytest.mark.slow
def test_torch_alone_plays_the_best_checkpoint_when_that_is_asked_for(run, capsys):
    best, last = (rltrain.load_policy(run, kind) for kind in ("best", "last"))
    assert pendulum_returns(best) != pytest.approx(pendulum_returns(last), rel=2e-4)
    assert export(run, "--format", "pt2", "--checkpoint", "best") == 0
    assert "best checkpoint" in capsys.readouterr().out
    assert_the_documented_example_plays_whole_episodes("pt2", run, best)


@pytest.mark.slow
def test_a_tie_that_rounding_decides_is_no_disagreement(capsys):
    assert export(trained("CartPole-v1", network="Tied"), "--output", "new/folder/policy.onnx") == 0
    out = capsys.readouterr().out
    assert printed_difference(out) == 1
    assert "rounding alone changes the policy's action" in out


@pytest.mark.parametrize(
    ("env", "network"),
    [("Pendulum-v1", "Counting"), pytest.param("CartPole-v1", "Centred", marks=pytest.mark.slow)],
)
def test_a_file_that_disagrees_is_not_written(env, network, capsys):
    run = trained(env, network=network)
    Path("out").mkdir()
    Path("out/policy.pt2").write_text("the last good one")
    assert export(run, "--output", "out/policy.pt2") == 1
    assert re.search(r"disagrees with the policy on \d+ of 256 .* largest difference is", capsys.readouterr().err)
    assert [file.read_text() for file in Path("out").iterdir()] == ["the last good one"]


@pytest.mark.parametrize(
    ("network", "kind", "message"),
    [
        ("Branching", "pt2", r"cannot be traced .*export_samples.py:\d+ \(if inputs.sum\(\) > 0:\)"),
        pytest.param("Special", "onnx", r"cannot be written as ONNX.*i0e.*\nTry --format pt2", marks=pytest.mark.slow),
    ],
)
def test_a_network_that_cannot_be_exported_gets_a_short_error(network, kind, message, capfd):
    run = trained("CartPole-v1", network=network)
    capfd.readouterr()
    assert export(run, "--format", kind) == 2
    out, err = capfd.readouterr()
    assert re.search(message, err)
    assert (out, len(err.splitlines())) == ("", 2)
    assert not list(run.glob("*policy*"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--format onnx --output policy.pt2", "does not fit"),
        ("--output policy.bin", "names no format"),
        ("--format pt2 --output run", "is a folder"),
        ("--format pt2 --output run/config.yaml", "only a .pt2 file is replaced"),
        ("--output run/config.yaml/policy.pt2", "not a folder that you can write to"),
    ],
)
def test_an_output_that_cannot_be_right_is_refused(arguments, message, run, capsys):
    assert export(run, *arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert (run / "config.yaml").read_bytes() == (FIXTURES / "sac" / "config.yaml").read_bytes()


@pytest.mark.parametrize("env", ["MountainCarContinuous-v0", f"{HERE}:weak_pendulum"])
def test_an_env_whose_spaces_or_action_bounds_have_changed_is_refused(env, run, capsys):
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("id: Pendulum-v1", f"id: {env}"))
    assert export(run, "--format", "pt2") == 2
    assert "have changed since" in capsys.readouterr().err


def test_onnx_without_its_extra_says_how_to_install_it(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    assert export(run) == 2
    assert "pip install '.[export]'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_made_of_objects_is_exported_from_python_with_or_without_its_env(capsys):
    def network(inputs, outputs):
        return torch.nn.Linear(inputs, outputs)

    settings = [*tiny("ppo", 64), "logger=none", "recorder.episodes=0", "transforms=none"]
    run = rltrain.train(settings, env=lambda: gym.make("CartPole-v1"), network=network).folder
    with pytest.raises(rltrain.InputError, match="network="):
        export_policy(run, format="pt2")
    for env, checked_on in ((None, "samples of the observation space"), (gym.make("CartPole-v1"), "observations of")):
        file = export_policy(run, format="pt2", env=env, network=network)
        assert checked_on in capsys.readouterr().out
    seen = torch.randn(9, 4)
    expected = rltrain.load_policy(run, network=network).batch(seen.numpy())
    assert (file, torch.export.load(file).module()(seen).tolist()) == (run / "policy.pt2", expected.tolist())


def test_overrides_say_where_code_is_and_cannot_change_the_policy(run, capsys):
    assert export(run, "--format", "pt2", f"env.id={HERE}:weak_pendulum") == 2
    assert "weak_pendulum" in capsys.readouterr().err
    assert export(run, "model.activation=tanh", "--format", "pt2") == 2
    assert "model.activation cannot change" in capsys.readouterr().err
