"""Each reader on small files that are laid out as the format's own writer lays them out."""

import gzip
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from rltrain.core.errors import InputError
from rltrain.datasets import (
    read_atari_dqn,
    read_d4rl,
    read_gen_dgrl,
    read_imitation,
    read_robomimic,
    read_roboset,
    read_vd4rl,
)

h5py = pytest.importorskip("h5py")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def write_hdf5(file, arrays):
    with h5py.File(file, "w") as data:
        for key, rows in arrays.items():
            data[key] = rows
    return file


def column(*values):
    return np.array(values, np.float32)[:, None]


def first_values(rows):
    return None if rows is None else np.reshape(rows, (len(rows), -1))[:, 0].tolist()


def outline(episodes):
    """Each episode's observations, actions and rewards, by the first value of each row, and how it ended."""
    return [
        (
            first_values(episode.observations),
            first_values(episode.actions),
            first_values(episode.rewards),
            episode.terminated,
        )
        for episode in episodes
    ]


def d4rl_file(file, terminals, **others):
    steps = np.arange(len(terminals))
    arrays = {"observations": column(*steps), "actions": column(*steps + 10), "rewards": steps + 20.0}
    return write_hdf5(file, arrays | {"terminals": terminals} | others)


@pytest.mark.parametrize("shape", [(-1,), (-1, 1)])
def test_d4rl_ends_episodes_at_both_flags_and_a_time_out_is_no_termination(tmp_path, shape):
    terminals, timeouts = np.reshape([0, 0, 0, 1, 1, 0], shape), np.reshape([0, 1, 0, 0, 1, 0], shape)
    file = d4rl_file(tmp_path / "a.hdf5", terminals, timeouts=timeouts, rewards=np.arange(20, 26).reshape(shape))
    episodes = list(read_d4rl(file))
    assert outline(episodes) == [
        ([0, 1], [10, 11], [20, 21], False),
        ([2, 3], [12, 13], [22, 23], True),
        ([4], [14], [24], False),
        ([5], [15], [25], False),
    ]
    assert episodes[0].rewards.shape == (2,)


@pytest.mark.parametrize("timeouts", [{}, {"timeouts": [0, 1, 0]}])
def test_d4rl_takes_the_final_observation_from_next_observations(tmp_path, timeouts):
    file = d4rl_file(tmp_path / "a.hdf5", [0, 0, 1], next_observations=column(1, 7, 8), **timeouts)
    assert outline(read_d4rl(file)) == [([0, 1, 7], [10, 11], [20, 21], False), ([2, 8], [12], [22], True)]


def test_an_old_d4rl_file_needs_the_time_limit_which_counts_from_each_start(tmp_path):
    file = d4rl_file(tmp_path / "a.hdf5", [0, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0])
    with pytest.raises(InputError, match=r"a\.hdf5 has neither timeouts.*dataset\.episode_length"):
        list(read_d4rl(file))
    ends = [(seen, terminated) for seen, _, _, terminated in outline(read_d4rl(file, episode_length=3))]
    assert ends == [([0, 1, 2], False), ([3, 4], True), ([5, 6, 7], False), ([8, 9, 10], False), ([11], False)]


def test_a_folder_is_read_in_numeric_order_without_its_hidden_files(tmp_path):
    for number in (10, 2, 1):
        d4rl_file(tmp_path / f"part{number}.h5", [1], timeouts=[0], rewards=[number])
    (tmp_path / "._part1.h5").write_text("what macOS adds to an archive")
    assert [episode.rewards[0] for episode in read_d4rl(tmp_path)] == [1, 2, 10]


class Trap:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


IMITATION = [([0, 1, 2], [0, 1], [5, 6], None), ([3, 4], [1], [7], False), ([5, 6], [0], [8], None)]


def imitation_npz(file, **changes):
    arrays = {"obs": column(*range(7)), "acts": [0, 1, 1, 0], "indices": [2, 3], "terminal": [True, False, True]}
    np.savez_compressed(file, **arrays | changes)
    return file


def test_imitation_leaves_infos_unread_and_does_not_take_terminal_for_a_termination(tmp_path):
    file = imitation_npz(tmp_path / "a.npz", rews=[5, 6, 7, 8], infos=np.array([Trap(tmp_path / "ran")] * 4))
    assert outline(read_imitation(file)) == IMITATION
    assert not (tmp_path / "ran").exists()


def test_imitation_may_have_no_rewards_and_its_counts_must_agree(tmp_path):
    assert [episode.rewards for episode in read_imitation(imitation_npz(tmp_path / "a.npz"))] == [None] * 3
    with pytest.raises(InputError, match=r"b\.npz: indices mark 3 episodes.* obs has 0 rows more"):
        list(read_imitation(imitation_npz(tmp_path / "b.npz", obs=column(0, 1, 2, 3))))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["arrow", "parquet"])
def test_imitation_reads_hugging_face_tables(tmp_path, suffix):
    seen, actions, rewards, _ = zip(*IMITATION, strict=True)
    images = [[[[value] * 3] * 2 for value in episode] for episode in seen]
    table = pa.table(
        {
            "obs": pa.array(images, pa.list_(pa.list_(pa.list_(pa.uint8())))),
            "acts": actions,
            "infos": [["{}"] * len(episode) for episode in actions],
            "terminal": [True, False, True],
            "rews": rewards,
        }
    )
    if suffix == "arrow":
        for name in ("data-00000-of-00001.arrow", "cache-1f.arrow"):  # `datasets` leaves caches beside the data
            with pa.ipc.new_stream(tmp_path / name, table.schema) as stream:
                stream.write(table)
    else:
        pq.write_table(table, tmp_path / "train-00000-of-00001.parquet")
    episodes = list(read_imitation(tmp_path))
    assert outline(episodes) == IMITATION
    assert (episodes[0].observations.shape, episodes[0].observations.dtype) == ((3, 2, 3), np.uint8)


def test_ragged_arrow_rows_are_not_folded_into_a_regular_array(tmp_path):
    rows = [[0.0, 1.0], [2.0], [3.0, 4.0, 5.0]]
    pq.write_table(pa.table({"obs": [rows], "acts": [[0, 1]], "terminal": [True]}), tmp_path / "a.parquet")
    assert next(read_imitation(tmp_path)).observations == rows


def test_files_that_need_pickle_are_refused_by_name(tmp_path):
    trap = Trap(tmp_path / "ran")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps([trap]))
    np.save(tmp_path / "b.npy", {"observations": trap})
    imitation_npz(file := tmp_path / "c.npz", obs=np.array([trap]))
    for read, path, name in [(read_imitation, tmp_path / "a.pkl", "a.pkl"), (read_imitation, file, "c.npz")]:
        with pytest.raises(InputError, match=f"{name}.*pickle"):
            list(read(path))
    file.unlink()
    with pytest.raises(InputError, match=r"b\.npy.*pickle"):
        list(read_gen_dgrl(tmp_path))
    assert not (tmp_path / "ran").exists()


def robomimic_file(file, dones=(0, 0, 1), without=()):
    arrays = {"mask/train": np.array([b"demo_10", b"demo_2"]), "mask/valid": np.array([b"demo_1"])}
    for number in (1, 2, 10):
        demo = {"actions": column(1, 2, 3), "rewards": [0, 0, number], "dones": dones}
        for key, start in {"object": 0, "robot0_eef_pos": 10}.items():
            demo |= {f"obs/{key}": start + column(0, 1, 2), f"next_obs/{key}": start + column(1, 2, 3)}
        arrays |= {f"data/demo_{number}/{key}": rows for key, rows in demo.items() if not key.startswith(without)}
    return write_hdf5(file, arrays)


@pytest.mark.parametrize(("dones", "terminated"), [((0, 1, 1), None), ((0, 0, 1), None), ((0, 1, 0), False)])
def test_a_robomimic_demo_is_one_episode_in_each_mode_of_dones(tmp_path, dones, terminated):
    episodes = read_robomimic(robomimic_file(tmp_path / "a.hdf5", dones), obs=["object"])
    assert outline(episodes) == [([0, 1, 2, 3], [1, 2, 3], [0, 0, number], terminated) for number in (1, 2, 10)]


def test_robomimic_reads_a_split_and_by_default_every_key(tmp_path):
    episodes = list(read_robomimic(robomimic_file(tmp_path / "a.hdf5", without=("next_obs",)), split="train"))
    assert [episode.rewards[-1] for episode in episodes] == [2, 10]
    seen = {key: first_values(rows) for key, rows in episodes[0].observations.items()}
    assert seen == {"object": [0, 1, 2], "robot0_eef_pos": [10, 11, 12]}


@pytest.mark.parametrize(
    ("settings", "without", "message"),
    [
        ({"split": "test"}, (), "mask has no 'test'. It holds: train, valid"),
        ({"obs": ["objects"]}, (), "demo_1 has no 'objects'. Did you mean 'object'"),
        ({"obs": []}, (), "Set dataset.obs .* Choose from: object, robot0_eef_pos"),
        ({}, ("obs", "next_obs"), "demo_1 has no observations.*dataset_states_to_obs"),
    ],
)
def test_robomimic_says_what_is_missing(tmp_path, settings, without, message):
    with pytest.raises(InputError, match=message):
        list(read_robomimic(robomimic_file(tmp_path / "a.hdf5", without=without), **settings))


@pytest.mark.parametrize(("last", "actions", "rewards"), [(np.nan, [4, 5], [8, 9]), (6, [4, 5, 6], [7, 8, 9])])
def test_a_roboset_trial_that_ends_with_no_action_has_each_reward_a_row_later(tmp_path, last, actions, rewards):
    arrays = {}
    for number, done in {10: False, 9: True}.items():
        trial = {"observations": column(1, 2, 3), "actions": column(4, 5, last), "rewards": [7, 8, 9]}
        arrays |= {f"Trial{number}/{key}": rows for key, rows in (trial | {"done": [False, False, done]}).items()}
    episodes = read_roboset(write_hdf5(tmp_path / "a.h5", arrays))
    assert outline(episodes) == [([1, 2, 3], actions, rewards, done) for done in (True, False)]


def test_roboset_reads_a_real_robots_controls_and_joints(tmp_path):
    data = {"ctrl_arm": [[1, 2], [3, 4]], "ctrl_ee": column(5, 6), "qp_arm": column(7, 8), "qv_arm": column(0, 1)}
    data |= {"rgb_top": np.zeros((2, 4, 6, 3), np.uint8), "time": [0, 1]}
    file = write_hdf5(tmp_path / "a.h5", {f"Trial0/data/{key}": rows for key, rows in data.items()})
    (episode,) = read_roboset(file)
    assert (episode.actions.tolist(), episode.rewards) == ([[1, 2, 5], [3, 4, 6]], None)
    assert list(episode.observations) == ["qp_arm", "qv_arm"]
    assert next(read_roboset(file, obs=["rgb_top"])).observations.shape == (2, 4, 6, 3)


def images(count):
    """Channels last. The first value of each is its number, and no two values of one are equal."""
    return (np.arange(count)[:, None, None, None] + np.arange(48).reshape(4, 4, 3)).astype(np.uint8)


@pytest.mark.parametrize(
    ("ending", "terminated"),
    [
        ({"discount": [1, 1, 1], "is_terminal": [False] * 3, "is_last": [False, False, True]}, False),
        ({"discount": [1, 1, 0], "is_terminal": [False, False, True]}, True),
        ({"discount": [1, 1, 0]}, True),
    ],
)
def test_vd4rl_drops_the_dummy_action_and_reward_of_the_first_row(tmp_path, ending, terminated):
    np.savez(tmp_path / "a.npz", image=images(3), action=column(0, 5, 6), reward=[0, 1, 2], **ending)
    assert outline(read_vd4rl(tmp_path)) == [([0, 1, 2], [5, 6], [1, 2], terminated)]


def test_a_vd4rl_shard_has_channels_first_and_may_be_cut_in_mid_episode(tmp_path):
    arrays = {"observation": images(6).transpose(0, 3, 1, 2), "action": column(4, 5, 0, 6, 7, 0)}
    arrays |= {"reward": [1, 2, 0, 3, 4, 0], "discount": [1, 1, 1, 1, 0, 1], "step_type": [1.0, 2, 0, 1, 2, 0]}
    episodes = list(read_vd4rl(write_hdf5(tmp_path / "0.hdf5", arrays)))
    assert outline(episodes) == [([0, 1], [5], [2], False), ([2, 3, 4], [6, 7], [3, 4], True)]
    np.testing.assert_array_equal(episodes[0].observations, images(2), strict=True)


@pytest.mark.parametrize(("done", "count", "terminated"), [(True, 2, None), (False, 3, False)])
def test_gen_dgrl_gives_images_as_procgen_does_and_none_from_the_next_level(tmp_path, done, count, terminated):
    seen = images(3).transpose(0, 3, 1, 2).astype(np.float32)
    np.savez(tmp_path / "a.npz", observations=seen, actions=[[14], [3]], rewards=column(0, 10), dones=[False, done])
    (episode,) = read_gen_dgrl(tmp_path)
    np.testing.assert_array_equal(episode.observations, images(count), strict=True)
    assert (episode.actions.tolist(), episode.rewards.tolist(), episode.terminated) == ([14, 3], [0, 10], terminated)


def atari_shard(folder, number, values, terminals, added=None, size=2):
    """A row's frame, action and reward all hold its value."""
    values = np.array(values, np.uint8)
    frames = np.broadcast_to(values[:, None, None], (len(values), size, size)).copy()
    store = {"observation": frames, "action": values.astype(np.int32), "reward": values.astype(np.float32)}
    store["terminal"] = np.isin(np.arange(len(values)), terminals).astype(np.uint8)
    arrays = {f"$store$_{key}": rows for key, rows in store.items()} | ({} if added is None else {"add_count": added})
    for name, rows in arrays.items():
        with gzip.open(folder / f"{name}_ckpt.{number}.gz", "wb", compresslevel=1) as stream:
            np.save(stream, rows)


@pytest.mark.parametrize(
    ("added", "rest"),
    [(19, [([3, 4], False), ([5], False)]), (8, [([3], False)]), (None, [([3, 4, 5], False)])],
    ids=["full", "partly filled", "no count"],
)
def test_atari_drops_the_padding_and_no_episode_crosses_the_cursor(tmp_path, added, rest):
    atari_shard(tmp_path, 0, [1, 0, 0, 0, 0, 0, 0, 3, 4, 5], terminals=[3], added=added)
    expected = [([1, 0, 0, 0], True), *rest]
    assert outline(read_atari_dqn(tmp_path)) == [(rows, rows, rows, terminated) for rows, terminated in expected]


def test_atari_reads_shards_in_numeric_order_or_those_that_are_chosen(tmp_path):
    for number in (10, 2, 1):
        atari_shard(tmp_path, number, [number], [0])
    assert [episode.actions[0] for episode in read_atari_dqn(tmp_path)] == [1, 2, 10]
    assert [episode.actions[0] for episode in read_atari_dqn(tmp_path, shards=[1, 10])] == [1, 10]
    with pytest.raises(InputError, match=r"no file named \$store\$_observation_ckpt\.3\.gz"):
        list(read_atari_dqn(tmp_path, shards=[1, 3]))


def test_ataris_terminal_at_the_time_limit_is_no_termination(tmp_path):
    atari_shard(tmp_path, 0, [0] * 3 + [1] * 27_000 + [0] * 3 + [1] * 26_999, terminals=[27_002, 54_004])
    ends = [(len(episode.actions), episode.terminated) for episode in read_atari_dqn(tmp_path)]
    assert ends == [(27_000, False), (26_999, True)]


def test_an_atari_shard_that_fails_its_checksum_is_refused(tmp_path):
    atari_shard(tmp_path, 0, [1, 2], [1])
    file = tmp_path / "$store$_observation_ckpt.0.gz"
    content = file.read_bytes()
    file.write_bytes(content[:-8] + bytes(4) + content[-4:])
    with pytest.raises(InputError, match=r"observation_ckpt\.0\.gz cannot be read.*CRC"):
        list(read_atari_dqn(tmp_path))


def test_an_atari_shard_is_not_held_in_memory_whole(tmp_path):
    atari_shard(tmp_path, 0, [1] * 1000, terminals=range(19, 1000, 20), size=84)
    tracemalloc.start()
    try:
        total = sum(episode.observations.nbytes for episode in read_atari_dqn(tmp_path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 1000 * 84 * 84
    assert peak < total / 4


READERS = {
    read_d4rl: "a.hdf5",
    read_imitation: "data-00000-of-00001.arrow",
    read_robomimic: "a.hdf5",
    read_roboset: "a.h5",
    read_vd4rl: "a.npz",
    read_gen_dgrl: "a.npz",
    read_atari_dqn: "$store$_observation_ckpt.0.gz",
}


@pytest.mark.parametrize("read", READERS)
def test_a_wrong_path_or_a_damaged_file_is_named(tmp_path, read):
    with pytest.raises(InputError, match="absent does not exist"):
        list(read(tmp_path / "absent"))
    with pytest.raises(InputError, match="holds no file named"):
        list(read(tmp_path))
    atari_shard(tmp_path, 0, [1, 2], [1])
    (file := tmp_path / READERS[read]).write_text("version 1 of a pointer to a large file")
    with pytest.raises(InputError) as caught:
        list(read(tmp_path))
    assert str(caught.value).startswith(str(file))


@pytest.mark.parametrize("read", [read_robomimic, read_roboset, read_vd4rl])
def test_a_file_of_another_format_is_refused(tmp_path, read):
    with pytest.raises(InputError, match=r"a\.hdf5.* has no '\w+'\. It holds: actions, observations, rewards"):
        list(read(d4rl_file(tmp_path / "a.hdf5", [1])))
