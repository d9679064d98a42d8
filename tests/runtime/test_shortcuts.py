"""Each shortcut gives the bits of the Python that it stands for."""

import inspect
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import rltrain
from rltrain.core.errors import RunError
from rltrain.envs import actions, batch
from rltrain.runtime import Runtime, shortcuts
from rltrain.transforms import Resize
from tests.envs.test_batch import Scripted, loop_over
from tests.support import assert_same_run, tiny, train

VECTOR, IMAGE = spaces.Box(-9, 9, (3,)), spaces.Box(0, 255, (8, 8), np.uint8)
ONES, PIXELS = np.ones(3, np.float32), np.arange(64, dtype=np.uint8).reshape(8, 8)


def switch_off(monkeypatch):
    """Every shortcut, wherever it has been imported."""
    compiled = [value for value in vars(shortcuts).values() if inspect.isbuiltin(value)]
    assert compiled
    for module in [module for name, module in sys.modules.items() if name.startswith("rltrain.")]:
        for name, value in list(vars(module).items()):
            if any(value is shortcut for shortcut in compiled):
                monkeypatch.setattr(
                    module, name, shortcuts._copy_in_numpy if name == "copy_into_row" else lambda *_: None
                )


def outcome(space, result):
    env = Scripted(space, None)
    env.result, loop = result, loop_over(env)
    loop.frames["action"].fill_(0.25)
    try:
        loop.step()
        loop.step()
    except RunError as error:
        return str(error)
    frames = {key: value.tolist() for key, value in loop.frames.exclude("obs").items(True, True)}
    return frames, loop.state_dict()[0]["log"]["actions"].tolist()


@pytest.mark.parametrize(
    ("space", "result", "is_usual"),
    [
        (VECTOR, (ONES, 0.1, False, False, {}), True),
        (VECTOR, (ONES, np.float32(0.1), np.True_, 0, {"other": 1}), True),
        (VECTOR, (ONES, -1, False, True, {}), True),
        (IMAGE, (PIXELS, True, False, False, {}), True),
        (spaces.Dict(a=VECTOR, b=spaces.Dict(c=IMAGE)), ({"a": ONES, "b": {"c": PIXELS}}, 1.0, False, False, {}), True),
        (IMAGE, (PIXELS.T, 0.0, False, False, {}), False),
        (IMAGE, (PIXELS.view(np.int8) - 1, 0.0, False, False, {}), False),
        (IMAGE, (PIXELS.reshape(4, 16), 0.0, False, False, {}), False),
        (VECTOR, (np.ma.masked_array(ONES, [0, 1, 0]), 0.0, False, False, {}), False),
        (VECTOR, (ONES.astype(np.float16), np.float16(1), False, False, {}), False),
        (VECTOR, (np.frombuffer(bytes(13), np.float32, offset=1), 0.0, False, False, {}), False),
        (VECTOR, (ONES, 2**70, False, False, {}), False),
        (VECTOR, (ONES.astype(">f4"), 0.0, False, False, {}), False),
        (VECTOR, (ONES.view(np.int32), 0.0, False, False, {}), False),
        (VECTOR, (torch.ones(3), torch.tensor(2.0), False, False, None), False),
        (VECTOR, (np.float32([0, 0, np.nan]), 0.0, False, False, {}), False),
        (VECTOR, (np.float32([-np.inf, 0, 0]), 0.0, False, False, {}), False),
        (VECTOR, (ONES, 1e39, False, False, {}), False),
        (VECTOR, (ONES, np.int32(7), False, False, {}), False),
        (VECTOR, (ONES, 0.0, False, False, {batch.TERMINATED_WITHOUT_RESET: True}), False),
        (VECTOR, (ONES, 0.0, False, {}), False),
        (spaces.MultiDiscrete([2, 2]), (np.array([0, 2]), 0.0, False, False, {}), False),
        (spaces.Dict(a=VECTOR), ({"b": ONES}, 0.0, False, False, {}), False),
    ],
)
def test_a_step_is_written_or_refused_as_in_python(monkeypatch, space, result, is_usual):
    answers = []

    def spy(*arguments):
        answers.append(shortcuts.write_step(*arguments))
        return answers[-1]

    monkeypatch.setattr(batch, "write_step", spy)
    found = outcome(space, result)
    monkeypatch.setattr(batch, "write_step", lambda *_: None)
    assert found == outcome(space, result)
    assert (answers[0] is not None) == is_usual


@pytest.mark.filterwarnings("ignore:overflow")
def test_float64_takes_the_shortcut_once_its_resolution_is_known():
    env = Scripted(VECTOR, None)
    env.result, loop = (np.full(3, 0.1), 0.0, True, False, {}), loop_over(env)
    while not (resolution := loop.spaces.reader.resolutions[()]).is_done:
        resolution.watch(ONES)
    loop.step()
    obs = np.array([0.1, 1 / 3, -7.7])
    assert shortcuts.write_step(loop._plan, 0, (obs, 0.0, False, False, {})) is False
    assert loop.frames["next_obs"][0].tolist() == obs.astype(np.float32).tolist()
    env.result = np.full(3, 1e39), 0.0, False, False, {}
    with pytest.raises(RunError, match="holds inf"):
        loop.step()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_actions_are_scaled_as_in_numpy(monkeypatch, dtype):
    low = np.array([[-0.3, 1.1], [5, -1e6]], dtype)
    decode = actions.ActionDecoder(spaces.Tuple([VECTOR, spaces.Box(low, low * 0.7 + 2.9, dtype=dtype)]))
    chosen = np.random.default_rng(0).normal(size=(500, 7)).astype(np.float32)
    chosen[0, 3:5] = np.nan, np.inf
    found = np.array([second for _, second in decode(chosen)])
    monkeypatch.setattr(actions, "scale_to_bounds", lambda *_: None)
    np.testing.assert_array_equal(found, np.array([second for _, second in decode(chosen)]), strict=True)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "CartPole-v1"])
def test_a_rollout_is_the_same_without_the_shortcuts(monkeypatch, env_id):
    def collect():
        torch.manual_seed(0)
        envs = rltrain.make_env(env_id, num_envs=3, max_episode_steps=12)
        actor = rltrain.make_ppo_loss(envs.specs, noise="gsde" if envs.specs.action.continuous else "gaussian").actor
        with closing(rltrain.make_collector(envs, actor, frames_per_batch=90, runtime=Runtime("eager"))) as collector:
            return collector.collect()

    found = collect()
    switch_off(monkeypatch)
    assert (found == collect()).all()


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["ppo", "sac"])
def test_a_run_is_the_same_without_the_shortcuts(monkeypatch, loss):
    found = train(*tiny(loss), "env.id=Pendulum-v1", "env.num_envs=2", "env.max_episode_steps=30")
    switch_off(monkeypatch)
    assert_same_run(
        found.folder, train(*tiny(loss), "env.id=Pendulum-v1", "env.num_envs=2", "env.max_episode_steps=30").folder
    )


@pytest.mark.parametrize("columns", [slice(1, 3), slice(0, 4, 2)], ids=["contiguous", "strided"])
def test_a_row_is_copied_into_some_columns(columns):
    rollout, source = np.zeros((3, 4, 5)), np.arange(10.0).reshape(2, 5)
    expected = rollout.copy()
    expected[1, columns] = source
    shortcuts.copy_into_row(((rollout[:, columns], source),), 1)
    np.testing.assert_array_equal(rollout, expected)
    with pytest.raises(IndexError):
        shortcuts.copy_into_row(((rollout[:, columns], source),), 3)


@pytest.mark.parametrize("channels", [3, 4])
def test_grey_is_pillows(channels):
    image = np.random.default_rng(0).integers(0, 256, (97, 61, channels), np.uint8)
    grey = np.empty((97, 61), np.uint8)
    assert shortcuts.to_grey(image, grey)
    np.testing.assert_array_equal(grey, Image.fromarray(image).convert("L"))


def test_resizing_is_pillows():
    generator, taken = np.random.default_rng(0), []
    sizes = [(210, 160, 84, 84), (16, 1600, 16, 16), (9, 40, 20, 20), *generator.integers(16, 200, (150, 4))]
    for rows, columns, height, width in sizes:
        image = generator.integers(0, 400, (rows, columns)).clip(0, 255).astype(np.uint8)
        expected = Image.fromarray(image).resize((width, height), Image.Resampling.BOX)
        np.testing.assert_array_equal(Resize(int(height), int(width)).change(image), expected)
        taken.append(shortcuts.resize(image, np.empty((height, width), np.uint8)))
    assert taken[:3] == [True, True, None]
