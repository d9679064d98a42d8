"""From episodes to the frames in replay."""

import logging
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import rltrain
from rltrain import Dataset, Episode, InputError
from rltrain.datasets import blocks, converter, read_table
from rltrain.envs.relay import Relay
from rltrain.replay import storage
from rltrain.transforms import FixedNorm, FrameStack, Grayscale
from tests.datasets.logs import counting, offline, pendulum, play, stored


def steps(trainer):
    frames = stored(trainer)
    columns = frames["obs"][:, 0], frames["next_obs"][:, 0], frames["terminated"], frames["truncated"]
    return list(zip(*(column.int().tolist() for column in columns), strict=True))


@pytest.mark.parametrize("at_once", [1, 2**22])
def test_a_last_step_is_kept_if_it_has_a_successor_or_needs_none(monkeypatch, at_once):
    monkeypatch.setattr(blocks, "_BYTES_IN_A_BLOCK", at_once)
    monkeypatch.setattr(converter, "_BYTES_AT_ONCE", at_once)
    data = [counting(0, 2), counting(10, 3, final=False), counting(20, 2, True, False), counting(30, 1, True)]
    assert steps(offline(data)) == [
        *[(0, 1, 0, 0), (1, 2, 0, 1)],
        *[(10, 11, 0, 0), (11, 12, 0, 1)],
        *[(20, 21, 0, 0), (21, 21, 1, 0)],
        (30, 31, 1, 0),
    ]


def test_an_untold_ending_at_the_envs_time_limit_is_a_truncation():
    frames = stored(offline([counting(0, 200, None), counting(0, 150, None)]))
    assert frames["truncated"].nonzero().flatten().tolist() == [199]
    assert frames["terminated"].nonzero().flatten().tolist() == [349]


def test_without_an_env_the_longest_episodes_show_the_time_limit():
    data = Dataset([counting(0, 5, None), counting(0, 3, None), counting(0, 5, None)], validation=0)
    assert stored(offline(data, data.make_env()))["terminated"].nonzero().flatten().tolist() == [7]


def test_flat_arrays_are_cut_at_flags_and_where_the_successor_is_another():
    def rows(*values):
        return np.array(values, float)[:, None].repeat(3, 1)

    flat = {"obs": rows(0, 1, 5, 6, 7), "next_obs": rows(1, 2, 6, 7, 8), "action": np.zeros(5), "reward": np.zeros(5)}
    flat["terminals"] = [0, 0, 0, 1, 0]
    assert steps(offline(flat)) == [(0, 1, 0, 0), (1, 2, 0, 1), (5, 6, 0, 0), (6, 7, 1, 0), (7, 8, 0, 1)]


def test_other_libraries_episodes_and_iterators_are_datasets():
    one = counting(0, 2)
    arrays = {"observations": one.observations, "actions": one.actions, "rewards": one.rewards}
    given = [SimpleNamespace(**arrays, terminations=[0, 1], truncations=[0, 0]), arrays | {"terminated": False}]
    assert steps(offline(iter(given))) == [(0, 1, 0, 0), (1, 2, 1, 0), (0, 1, 0, 0), (1, 2, 0, 1)]


@pytest.mark.parametrize(
    ("flags", "terminated"),
    [
        ({"dones": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]}, [3]),
        ({"terminals": [0, 1, 0, 1], "timeouts": [0, 1, 0, 0]}, [3]),
        ({"terminated": [0, 1, 0, 1], "truncated": [0, 1, 0, 0]}, [1, 3]),
        ({"terminated": [0, 0, 0, 1], "done": [0, 1, 0, 1]}, [3]),
        ({"episode": ["a", "a", "b", "b"], "done": True}, [3]),
    ],
)
def test_the_flags_of_other_libraries(flags, terminated):
    obs = counting(0, 4).observations
    frames = stored(offline({"obs": obs[:-1], "next_obs": obs[1:], "action": [0.0] * 4, "reward": [0] * 4} | flags))
    assert frames["terminated"].nonzero().flatten().tolist() == terminated
    assert (frames["terminated"] | frames["truncated"]).tolist() == [False, True] * 2


@pytest.mark.parametrize(
    ("data", "warning"),
    [
        ([counting(0, 201)], "has 201 steps, and the env's end after 200"),
        ([counting(0, 200, True)], "are marked as terminated"),
        ({"obs": np.zeros((2, 3)), "action": [0.0] * 2, "reward": [0] * 2, "is_last": [0, 1]}, "left out: is_last"),
    ],
)
def test_endings_that_look_wrong_get_a_warning(data, warning, caplog):
    offline(data)
    assert caplog.text.count(warning) == 1


def test_a_tables_done_at_the_time_limit_is_no_termination(tmp_path):
    rows = [f"0,0,0,0.5,1,{step in (199, 202)}" for step in range(203)]
    (tmp_path / "log.csv").write_text("\n".join(["x,y,z,a,reward,done", *rows]))
    frames = stored(offline(partial(read_table, tmp_path / "log.csv", ["x", "y", "z"], "a")))
    assert [frames[flag].nonzero().flatten().tolist() for flag in ("truncated", "terminated")] == [[198], [201]]


def test_a_reader_may_fill_the_same_arrays_again():
    def read():
        episode = counting(0, 1)
        for reward in range(3):
            episode.rewards[:] = reward
            yield episode

    assert [stored(offline(source))["reward"].tolist() for source in (read, read())] == [[0, 1, 2]] * 2


def test_cloning_needs_no_final_observation():
    assert len(stored(offline([counting(0, 1, final=False)] * 2, make_loss=rltrain.make_bc_loss))) == 2


def test_actions_are_scaled_from_the_envs_units_and_those_outside_are_counted(caplog):
    data = [counting(0, 2, action=-1.0), counting(0, 3, action=2.5), counting(0, 1, action=2.0)]
    assert stored(offline(data))["action"].flatten().tolist() == [-0.5, -0.5, 1, 1, 1, 1]
    assert "3 actions lie outside" in caplog.text
    assert "Episode 1, step 0: actions holds 2.5" in caplog.text


def changed(**parts):
    return [counting(0, 4), Episode(**vars(counting(0, 4)) | parts)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (changed(rewards=[0, 0, np.nan, 0]), "Episode 1, step 2: rewards is nan"),
        (changed(observations=[[0, 0, 0]] * 4 + [[0, 1e39, 0]]), r"Episode 1, step 4: observations\[1\] is 1e\+39"),
        (changed(observations=[[0, 0, 0]] * 2 + [[0, 0]] * 3), "Episode 1: observations is ragged: row 2"),
        (changed(actions=[0, "left", 0, 0]), "Episode 1: actions holds 'left' in row 1"),
        (changed(rewards=[0, 0]), "Episode 1 has 4 actions, and rewards of shape"),
        (changed(observations=np.zeros((7, 3))), "Episode 1 has 7 observations and 4 actions"),
        (changed(observations=np.zeros((5, 4))), r"Episode 1: observations are of shape \(4,\)"),
        (changed(observations=np.zeros((5, 4)))[1:], r"does not fit the env: .* \(4,\), and the env's \(3,\)"),
        (changed(actions={"torque": np.zeros(4)})[1:], "the env has actions, and the data have actions.torque"),
        (changed(rewards=None)[1:], "TD3 needs rewards"),
        ([counting(0, 1, final=False)], "has a next observation"),
        ({"obs": (np.zeros(3),) * 20, "action": (np.zeros(3),) * 20}, "For steps, give a list"),
        ([], "holds no episode"),
        ("data.csv", "choose its format"),
        ({"obs": np.zeros((2, 3))}, "has no 'actions'"),
        ({"obs": np.zeros((2, 3)), "action": [0, 0], "terminated": [0, 2]}, "holds 2 in row 1"),
    ],
)
def test_bad_data_are_refused_with_the_place_and_the_cause(data, message):
    with pytest.raises(InputError, match=message):
        offline(data)


def test_choices_outside_the_space_or_the_mask_are_refused():
    observation = spaces.Dict({"cell": spaces.Discrete(3, start=1), "action_mask": spaces.MultiBinary(2)})
    envs = rltrain.make_env(Relay(observation, spaces.Discrete(2, start=5)))

    def load(cell=(1, 2, 3), action=(5, 6), mask=((1, 1), (0, 1), (1, 1))):
        episode = Episode({"cell": list(cell), "action_mask": np.array(mask), "more": [0] * 3}, list(action), [0, 0])
        return stored(offline([episode], envs, rltrain.make_dqn_loss))

    assert load()["action"].flatten().tolist() == [0, 1]
    for wrong, message in [
        ({"action": (5, 7)}, "step 1: actions holds 7, which is none of"),
        ({"action": (5, 5)}, "step 1: the action is one that its action_mask forbids"),
        ({"cell": (1, 2, 0)}, "step 2: observation.cell holds 0"),
        ({"cell": (1, 2.5, 3)}, "step 1: observations.cell holds 2.5"),
    ]:
        with pytest.raises(InputError, match=message):
            load(**wrong)


def test_a_source_that_changes_between_the_passes_is_refused():
    lengths = iter([3, 4])
    with pytest.raises(InputError, match="gave other episodes"):
        offline(lambda: [counting(0, next(lengths))])


@pytest.mark.parametrize("channels", [(3,), ()])
def test_images_enter_the_preprocessing_where_they_fit(channels):
    env = Relay(spaces.Box(0, 255, (36, 36, 3), np.uint8), spaces.Discrete(2))
    envs = rltrain.make_env(env, transforms=[Grayscale(), FrameStack(2)])
    data = [
        Episode([np.full((36, 36, *channels), shade, np.uint8) for shade in shades], [0, 1], [0, 0])
        for shades in ((10, 20, 30), (40, 50, 60))
    ]
    frames = stored(offline(data, envs, rltrain.make_dqn_loss))
    shades = [frames[key].flatten(1).unique(dim=1).tolist() for key in ("obs", "next_obs")]
    assert shades == [[[10, 10], [10, 20], [40, 40], [40, 50]], [[10, 20], [20, 30], [40, 50], [50, 60]]]


def test_transforms_get_the_statistics_of_the_training_episodes_alone():
    data = Dataset([counting(0, 10), counting(100, 10)], validation=0.5)
    for transform in rltrain.VecNorm(), FixedNorm(50):
        trainer = offline(data, rltrain.make_env("Pendulum-v1", transforms=[transform]))
        seen = transform.observation(stored(trainer)["obs"])[:, 0]
        assert torch.allclose(seen, (torch.arange(10) - 4.5) / 8.25**0.5, atol=1e-4)


def test_one_long_episode_holds_out_its_end():
    trainer = offline(Dataset([counting(0, 10)], validation=0.2), recorder=rltrain.Recorder())
    assert steps(trainer)[-2:] == [(6, 7, 0, 0), (7, 8, 0, 1)]
    assert trainer.hooks[0].validation._buffer.storage["obs"][:, 0].tolist() == [8, 9]


def test_the_next_action_is_that_of_the_step_after_the_sum():
    class Peeking(rltrain.TD3Loss):
        needs_next_action = True

    episode = Episode(**vars(counting(0, 4)) | {"actions": [0.0, 0.5, 1.0, 1.5]})
    envs = rltrain.make_env("Pendulum-v1")
    replay = rltrain.make_replay_buffer(envs, size=1, n_step=2)
    trainer = offline([episode, episode], envs, lambda specs, seed: Peeking.build(specs), replay_buffer=replay)
    sample = trainer.learning.buffer.sample(100)
    found = zip(sample["obs"][:, 0], sample["next_action"][:, 0], sample["has_next_action"], strict=True)
    assert {tuple(map(float, row)) for row in found} == {(0, 0.5, 1), (1, 0.75, 1), (2, 0, 0), (3, 0, 0)}


@pytest.mark.parametrize(
    ("actions", "settings", "limit", "space"),
    [
        ([[0.5, -1.0], [3.0, 2.0]], {}, None, spaces.Box(np.float32([0.5, -1]), np.float32([3, 2]))),
        ([0.5, 1.0], {}, 2, spaces.Box(-2, 2, (1,))),
        ([1, 3], {}, None, spaces.Discrete(3, start=1)),
        ([[0, 0], [1, 2]], {}, None, spaces.MultiDiscrete([2, 3])),
        ([0.0, 1.0], {"actions": "discrete"}, None, spaces.Discrete(2)),
        ([18, 24], {"actions": "continuous"}, None, spaces.Box(18, 24, (1,))),
    ],
)
def test_the_action_space_comes_from_the_data(actions, settings, limit, space):
    data = Dataset([Episode(np.zeros((3, 2)), actions)], **settings)
    assert data.make_env(action_limit=limit).spaces.action == space


def test_data_beyond_half_of_the_memory_go_into_a_file(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "rltrain")
    data, expected = pendulum(), stored(offline(pendulum()))
    monkeypatch.setattr(storage, "memory_limit", lambda: 1000)
    trainer = offline(data)
    assert "goes into a file" in caplog.text
    assert not trainer.learning.buffer.ring.is_plain
    assert (stored(trainer) == expected).all()


def test_the_frames_are_those_that_a_collector_stores():
    envs = rltrain.make_env("CartPole-v1", transforms=[FrameStack(3)])
    collector = rltrain.make_collector(envs, rltrain.make_dqn_loss(envs.specs).actor, frames_per_batch=100)
    rollout = collector.collect()[:, 0]
    env, actions = gym.make("CartPole-v1"), iter(rollout["action"].int().flatten().tolist())
    (episode,) = play(env, 1, partial(next, actions), seed=envs.seeds(0)[0])
    frames = stored(offline([episode], envs, rltrain.make_dqn_loss))
    assert (frames == rollout.select(*frames.keys())[: len(episode.actions)]).all()
