"""Datasets that Minari itself has written, read as episodes."""

import json
import sys
from pathlib import Path

import minari
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from rltrain import InputError
from rltrain.datasets import read_minari

LINE = spaces.Box(-9, 9, (1,))
FORMATS = ["hdf5", "arrow", "parquet"]


def steps(terminations, observations=None, actions=None):
    count = len(terminations)
    return EpisodeBuffer(
        observations=np.arange(count + 1, dtype=np.float32)[:, None] if observations is None else observations,
        actions=-np.arange(count, dtype=np.float32)[:, None] if actions is None else actions,
        rewards=[10.0 + step for step in range(count)],
        terminations=list(map(bool, terminations)),
        truncations=[False] * (count - 1) + [not terminations[-1]],
    )


def write(episodes, observation=LINE, action=LINE, folder="set-v0", **options):
    Path(folder).mkdir(parents=True)
    MinariStorage.new(Path(folder, "data").absolute(), observation, action, **options).update_episodes(episodes)
    return Path(folder)


@pytest.mark.parametrize("kind", FORMATS)
def test_dicts_and_tuples_come_with_their_spaces_and_endings(kind):
    observation = spaces.Dict(place=LINE, pair=spaces.Tuple([spaces.Discrete(5), spaces.MultiBinary(2)]))
    seen = {"place": np.float32([[1], [2], [3]]), "pair": (np.array([4, 0, 2]), np.int8([[0, 1], [1, 1], [1, 0]]))}
    episodes = [steps(flags, seen, np.array([2, 1])) for flags in ([0, 1], [0, 0])]
    first, second = read_minari(write(episodes, observation, spaces.Discrete(3), data_format=kind))
    assert (first.terminated, second.terminated) == (True, False)
    assert second.spaces == (observation, spaces.Discrete(3))
    assert second.name.endswith("episode 1")
    assert second.observations["place"].tolist() == [[1], [2], [3]]
    assert second.observations["pair"]["0"].tolist() == [4, 0, 2]
    assert second.observations["pair"]["1"].tolist() == [[0, 1], [1, 1], [1, 0]]
    assert (second.actions.tolist(), second.rewards.tolist()) == ([2, 1], [10, 11])


@pytest.mark.parametrize("kind", FORMATS)
def test_jpeg_images_are_decoded(kind):
    images = np.zeros((3, 32, 40, 3), np.uint8) + np.uint8([[200, 40, 0], [0, 200, 40], [40, 0, 200]])[:, None, None]
    folder = write([steps([0, 0], images)], spaces.Box(0, 255, (32, 40, 3), np.uint8), data_format=kind)
    (episode,) = read_minari(folder)
    assert episode.observations.dtype == np.uint8
    np.testing.assert_allclose(episode.observations, images.astype(int), atol=3)


def test_a_termination_within_an_episode_splits_it():
    first, second = read_minari(write([steps([0, 1, 0])]))
    assert (first.observations.ravel().tolist(), first.rewards.tolist(), first.terminated) == (
        [0, 1, 2],
        [10, 11],
        True,
    )
    assert (second.observations.ravel().tolist(), second.actions.tolist(), second.terminated) == ([2, 3], [[-2]], False)


@pytest.mark.parametrize("path", ["root/lab/set-v0", "root/lab/set-v0/data", "lab/set-v0"])
def test_the_path_is_a_folder_or_a_local_id(path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "root")
    write([steps([1])], folder="root/lab/set-v0")
    assert len(list(read_minari(path))) == 1


def test_an_id_that_is_not_local_is_refused_and_nothing_is_made(monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", "root")
    with pytest.raises(InputError, match="lab/absent-v0 is no Minari dataset"):
        list(read_minari("lab/absent-v0"))
    assert not Path("root").exists()


def test_the_env_that_a_dataset_names_is_not_imported_even_where_minari_would(monkeypatch):
    Path("named_env.py").write_text("from tests.toy_envs import Toy\n")
    monkeypatch.syspath_prepend(Path.cwd())
    folder = write([steps([0, 1])], env_spec=EnvSpec("Named-v0", "named_env:Toy"))
    metadata = json.loads((file := folder / "data" / "metadata.json").read_text())
    del metadata["observation_space"], metadata["action_space"]
    file.write_text(json.dumps(metadata | {"dataset_id": "set-v0", "minari_version": "0.5.3"}))
    (episode,) = read_minari(folder)
    assert (episode.observations.tolist(), episode.spaces) == ([[0], [1], [2]], None)
    assert "named_env" not in sys.modules
    minari.MinariDataset(folder / "data")
    assert sys.modules.pop("named_env")


@pytest.mark.parametrize(
    ("kind", "file", "place"),
    [("hdf5", "main_data.hdf5", "episode 0"), ("hdf5", "metadata.json", "its metadata"), ("arrow", "1/*", "episode 1")],
)
def test_a_damaged_file_is_refused_by_name(kind, file, place):
    folder = write([steps([1]), steps([1])], data_format=kind)
    for path in (folder / "data").glob(file):
        path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match=f"cannot read {place}.* of set-v0"):
        list(read_minari(folder))
