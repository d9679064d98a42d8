import enum
import typing
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
import yaml
from numpy.typing import NDArray
from torch import nn

from rltrain import Hook, load_policy, make_env
from rltrain.cli.main import run_command
from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from tests.envs.samples import HERE, Counter, play
from tests.support import tiny, train


class Level(enum.Enum):
    EASY, HARD = "easy", "hard"


class Cell(NamedTuple):
    row: int
    column: int


@dataclass
class Layout:
    goal: tuple[int, int] = (0, 0)
    level: Level = Level.EASY


class Spawn(NamedTuple):
    place: tuple[int, int]
    level: "Level" = Level.EASY


class Options(typing.TypedDict):
    goal: typing.NotRequired[tuple[int, int]]


def half(reward):
    return reward / 2


def converted(value, annotation=None, default=None):
    def target(key=default):
        pass

    target.__annotations__ = {"key": annotation} if annotation else {}
    return convert_arguments(target, {"key": value}, "env.kwargs.")["key"]


@pytest.mark.parametrize(
    ("value", "annotation", "expected"),
    [
        ([2, 1e1], tuple[int, int], (2, 10)),
        ([1, 2, 3], tuple[int], (1, 2, 3)),
        ([2, 0], tuple, (2, 0)),
        ([2, 0], typing.Optional[typing.Tuple[int, int]], (2, 0)),  # noqa: UP006, UP045
        ([[1, 2]], list[tuple[int, int]], [(1, 2)]),
        ([[1, 2]], set[tuple[int, int]] | None, {(1, 2)}),
        ({"a": [1, 2]}, dict[str, tuple[float, ...]], {"a": (1, 2)}),
        ([1, 2], Cell, Cell(1, 2)),
        ([[1, 2], "HARD"], Spawn, Spawn((1, 2), Level.HARD)),
        ({"place": [1, 2]}, Spawn, Spawn((1, 2))),
        ({"goal": [1, 2]}, Options, {"goal": (1, 2)}),
        ({"HARD": 1.0}, dict[Level, float], {Level.HARD: 1.0}),
        ([[1, 2]], deque[tuple[int, int]], deque([(1, 2)])),
        ([1, 2], typing.NewType("Place", tuple[int, int]), (1, 2)),
        ({"goal": [1, 2]}, Layout, Layout((1, 2))),
        ([1, 2], NDArray[np.float32], np.float32([1, 2])),
        ([0.5], float | np.ndarray, np.array([0.5])),
        ([0.5], torch.Tensor, torch.tensor([0.5])),
        ("HARD", Level, Level.HARD),
        ("hard", Level | None, Level.HARD),
        ("a.csv", Path, Path("a.csv")),
        (f"{__name__}:half", Callable[[float], float] | None, half),
        ("torch.nn.Tanh", type[nn.Module], nn.Tanh),
        ([1, 2], "Optional[Tuple[int, int]]", (1, 2)),  # names that only a type checker imports
        # These fit as they are.
        (0.5, np.floating | np.ndarray, 0.5),
        ([1], Sequence[int] | np.ndarray, [1]),
        ("torch.relu", Callable | str, "torch.relu"),
        ("float32", type, "float32"),
        ([1], "Unknown[int]", [1]),
    ],
)
def test_a_value_becomes_what_its_annotation_asks_for(value, annotation, expected):
    assert repr(converted(value, annotation)) == repr(expected)


@pytest.mark.parametrize(
    ("value", "default", "expected"),
    [
        ([2, 1], (1, 1), (2, 1)),
        ([0.5, 2, 3], (1, 1), (0.5, 2, 3)),
        ({"cars": 3, "name": "007"}, {"speed": 0.5}, {"cars": 3, "name": "007"}),
        ([[2, 1]], ((1, 1), (2, 2)), ((2, 1),)),
        ({"a": [2, 1]}, {"b": (1, 1)}, {"a": (2, 1)}),
        ([1], np.zeros(2, np.float32), np.float32([1])),
        ([0.5], np.zeros(2, int), np.array([0.5])),
        ([1], torch.zeros(2), torch.ones(1)),
        ("torch.nn.Tanh", nn.ReLU, nn.Tanh),
        ("tanh", nn.ReLU, "tanh"),
        ("random", (1, 1), "random"),
        ([2, 1], None, [2, 1]),
        ({"goal": [1, 2]}, Layout((7, 7), Level.HARD), Layout((1, 2), Level.HARD)),
        ({"level": "HARD"}, Spawn((7, 7)), Spawn((7, 7), Level.HARD)),
    ],
)
def test_without_an_annotation_it_follows_the_default(value, default, expected):
    assert repr(converted(value, default=default)) == repr(expected)


def test_a_default_that_is_a_class_outweighs_an_annotation_of_its_base():
    assert converted("torch.nn.Tanh", nn.Module, nn.ReLU) is nn.Tanh


@pytest.mark.parametrize(
    ("value", "annotation", "message"),
    [
        ("half", Callable, "Write file.py:Name"),
        (f"{__name__}:halve", Callable, "Did you mean 'half'"),
        ("math.pi", Callable, "neither a class nor a function"),
        ("hrd", Level, "Did you mean 'HARD'"),
        ([[1], [1, 2]], np.ndarray, "rows of equal length"),
        ([1], Cell, r"takes \[row,column\]"),
        ({"row": 1, "col": 2}, Cell, r"takes \[row,column\]"),
    ],
)
def test_what_cannot_be_converted_is_refused_by_its_key(value, annotation, message):
    with pytest.raises(InputError, match=f"env.kwargs.key: .*{message}"):
        converted(value, annotation)


class Maze(Counter):
    def __init__(self, goal: tuple[int, int] = (0, 0), start=None):
        super().__init__(pay=(goal == (2, 0)) + 2 * (start == (2, 1)))


class SmallMaze(Maze):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)


def test_an_envs_argument_is_followed_to_its_base_class_and_its_registration(monkeypatch):
    spec = gym.envs.registration.EnvSpec("Maze-v0", SmallMaze, kwargs={"start": (1, 1)})
    monkeypatch.setitem(gym.registry, spec.id, spec)
    assert play(make_env(spec.id, kwargs={"goal": [2, 0], "start": [2, 1]}).open(), 1)["reward"].item() == 3


def test_gymnasiums_wrappers_take_functions_and_arrays():
    wrappers = [
        {"_target_": "TransformReward", "func": f"{__file__}:half"},
        {"_target_": "RescaleObservation", "min_obs": [0, 0], "max_obs": [1000, 3000]},
    ]
    frames = play(make_env(f"{HERE}:Counter", kwargs={"width": 2}, wrappers=wrappers).open(), 1)
    assert (frames["reward"].item(), frames["next_obs"].ravel().tolist()) == (0.5, [1, 3])


class Net(nn.Sequential):
    def __init__(self, inputs, outputs, sizes=(8,), squash: type[nn.Module] = nn.ReLU):
        assert isinstance(sizes, tuple)
        super().__init__(nn.Linear(inputs, *sizes), squash(), nn.Linear(*sizes, outputs))


class Note(Hook):
    def __init__(self, file: Path, weights: np.ndarray):
        file.write_text(str(2 * weights))


def test_hooks_and_networks_get_objects_while_the_config_stays_plain():
    hook = f"+trainer.hooks.note={{_target_:{__name__}.Note,file:note.txt,weights:[1,2]}}"
    model = f"model._target_={__name__}.Net", "+model.sizes=[4]", "+model.squash=torch.nn.Tanh"
    run = train(
        *tiny("sac", 80), "env.id=Pendulum-v1", hook, *model, "+loss.critic_model.sizes=[5]", "runtime=eager"
    ).folder
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["model"]["sizes"], config["trainer"]["hooks"]["note"]["file"]) == ([4], "note.txt")
    assert Path("note.txt").read_text() == "[2 4]"
    assert run_command(["resume", str(run), "trainer.total_frames=96"]) == 0
    load_policy(run)
