"""Each simulator on its real package, against the same env driven by hand."""

import os
import sys
from contextlib import closing
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from rltrain import make_env
from rltrain.core.errors import InputError
from rltrain.core.imports import legacy_gym
from rltrain.transforms import FrameStack, NoopStart
from tests import warm
from tests.envs.samples import play
from tests.support import ROOT, command


@pytest.mark.parametrize(("env_id", "action"), [("Hopper-v5", np.zeros(3)), ("LunarLander-v3", 0)])
def test_mujoco_and_box2d_give_their_own_episode(env_id, action):
    frames = play(make_env(env_id).open(), 5, seeds=[3])
    with gym.make(env_id) as env:
        env.reset(seed=3)
        expected = [env.step(action)[0] for _ in range(5)]
    np.testing.assert_array_equal(frames["next_obs"][:, 0], np.float32(expected))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"id": "dm_control/cartpole-swingup-v0"}, {"id": "cartpole-swingup", "backend": "dm_control"}]
)
def test_dm_control_gives_its_own_episode_and_its_time_limit_truncates(settings):
    envs = make_env(**settings, kwargs={"task_kwargs": {"time_limit": 0.03}})
    frames = play(envs.open(), 3, action=0.5, seeds=[3])
    from dm_control import suite

    env = suite.load("cartpole", "swingup", task_kwargs={"random": 3})
    env.reset()
    expected = [env.step([0.5]).observation["position"] for _ in range(3)]
    np.testing.assert_array_equal(frames["next_obs"]["position"][:, 0], np.float32(expected))
    assert (frames["truncated"][:, 0].tolist(), frames["terminated"].any()) == ([False, False, True], False)


def old_cartpole():
    return legacy_gym().make("CartPole-v1", disable_env_checker=True)


@pytest.mark.parametrize("settings", [{"id": "CartPole-v1", "backend": "gym"}, {"id": f"{__name__}:old_cartpole"}])
def test_legacy_gym_gives_its_own_episodes(settings):
    frames = play(make_env(**settings).open(), 25, seeds=[3])
    env, expected = old_cartpole(), []
    env.reset(seed=3)
    for _ in range(25):
        obs, _, terminated, _, _ = env.step(0)
        expected.append(obs)
        if terminated:
            env.reset()
    assert frames["terminated"].any()
    np.testing.assert_array_equal(frames["next_obs"][:, 0], expected)


def test_an_id_that_a_users_module_registers_with_legacy_gym_is_found():
    Path("old.py").write_text(
        "import gym\ngym.register('OldPole-v0', 'gym.envs.classic_control:CartPoleEnv', max_episode_steps=2)"
    )
    assert play(make_env("old.py:OldPole-v0").open(), 2)["truncated"][:, 0].tolist() == [False, True]


@pytest.mark.parametrize(
    "settings",
    [
        {"id": "CartPole-v1", "backend": "gym"},
        {"id": "dm_control/cartpole-swingup-v0"},
        {"id": "CartPole-v1", "from_pixels": True},
    ],
)
def test_adapted_envs_continue_a_later_episode_from_their_state(settings):
    envs = make_env(**settings, max_episode_steps=6, transforms=[NoopStart(2), FrameStack(2)])
    with closing(envs.open()) as first, closing(envs.open()) as second:
        first.reset([1])
        second.reset([2])
        for _ in range(11):
            first.step()
        assert second.load_state_dict(first.state_dict(), [2]) == {}
        for _ in range(8):
            first.step()
            second.step()
        assert (first.frames == second.frames).all()


MISSING = """
import sys
from rltrain import make_env
from rltrain.core.errors import InputError

sys.modules.update(dict.fromkeys(["mujoco", "Box2D", "ale_py", "dm_control", "gym", "envpool", "pygame"]))
for settings in [
    dict(id="Hopper-v5"),
    dict(id="LunarLander-v3"),
    dict(id="ALE/Pong-v5"),
    dict(id="dm_control/cartpole-swingup-v0"),
    dict(id="CartPole-v1", backend="gym"),
    dict(id="CartPole-v1", backend="envpool"),
    dict(id="CartPole-v1", from_pixels=True),
]:
    try:
        make_env(**settings)
    except InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_missing_back_end_gets_one_line_with_its_extra():
    result = warm.run([sys.executable, "-c", MISSING])
    extras = ["mujoco", "box2d", "atari", "dm-control", "gym", "envpool", "render"]
    commands = [line.partition("run: ")[2] for line in result.stdout.splitlines()]
    assert commands == [f"pip install '.[{extra}]'" for extra in extras], result.stderr
    assert all(f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text() for extra in extras)


@pytest.mark.parametrize(
    "env_id",
    [
        "Pendulum-v1",
        pytest.param("InvertedPendulum-v5", marks=pytest.mark.slow),
        pytest.param("dm_control/cartpole-swingup-v0", marks=pytest.mark.slow),
    ],
)
def test_each_env_renders_its_own_moving_picture_whatever_others_open_and_close(env_id):
    envs = make_env(env_id, from_pixels=True, frame_skip=2, num_envs=2)
    alone = play(envs.open(range(1)), 2, action=0.3, seeds=[0])["next_obs"][:, 0]
    batch = envs.open()
    play(envs.open_for_evaluation(), 1)
    together = play(batch, 2, action=0.3, seeds=[0, 1])["next_obs"]
    assert (alone.shape, alone.dtype) == ((2, 3, 84, 84), np.uint8)
    assert alone.std() > 5
    assert (alone[1, 2] != alone[1, 0]).any()
    np.testing.assert_array_equal(together[:, 0], alone)


def without_display():
    return {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}


@pytest.mark.slow
def test_mujoco_trains_from_pixels_with_no_display_no_noise_and_no_litter():
    settings = ["env.id=HalfCheetah-v5", "env.from_pixels=true", "transforms=pixels", "threads=1", "logger=none"]
    small = ["transforms.resize.height=16", "transforms.resize.width=16", "model.hidden_sizes=[16,16]"]
    short = ["collector.frames_per_batch=8", "trainer.total_frames=8", "trainer.batch_size=8", "recorder.episodes=0"]
    result = command("loss=ppo", *settings, *small, *short, env=without_display())
    assert result.returncode == 0, result.stderr
    assert "16x16 image with 3 channels" in result.stdout + result.stderr
    assert "warn" not in (result.stdout + result.stderr).lower()
    assert [path.name for path in Path().iterdir()] == ["outputs"]


def test_mujoco_that_cannot_render_names_the_fix(monkeypatch):
    make_env("InvertedPendulum-v5")  # imports MuJoCo, which reads the variable too
    monkeypatch.setenv("MUJOCO_GL", "disable")
    with pytest.raises(InputError, match=r"MUJOCO_GL=disable.*apt-get install"):
        make_env("InvertedPendulum-v5", from_pixels=True)


def test_an_unstable_simulation_is_reported_in_the_log_and_not_in_a_file(caplog):
    with closing(make_env("InvertedPendulum-v5").open()) as batch:
        batch.reset([0])
        batch.envs[0].unwrapped.data.qvel[:] = 1e30
        batch.step()
    assert "unstable" in caplog.text
    assert not list(Path().iterdir())
