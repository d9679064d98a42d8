import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import rltrain
from rltrain.core.errors import InputError
from rltrain.core.frames import arrays
from rltrain.envs import Spaces
from rltrain.models import Encoder
from rltrain.runs.storage import read_checkpoint, write_checkpoint
from tests.support import series, tiny, train
from tests.toy_envs import Toy

ANY_ACTION = ANY_OBSERVATION = spaces.Discrete(2)

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
simple_spaces = st.one_of(
    st.builds(
        lambda low, width, shape, dtype: spaces.Box(low, low + width, shape, dtype),
        st.integers(-20, 20),
        st.integers(1, 9),
        shapes,
        st.sampled_from([np.float16, np.float32, np.float64, np.int8, np.int64]),
    ),
    st.builds(lambda n, start: spaces.Discrete(n, start=start), st.integers(1, 4), st.integers(-3, 3)),
    st.builds(
        lambda shape, start: spaces.MultiDiscrete(np.resize([2, 3, 4], shape), start=np.resize([start, 0], shape)),
        shapes.filter(len),
        st.integers(-3, 3),
    ),
    st.builds(spaces.MultiBinary, shapes.filter(len)),
)
nested_spaces = st.recursive(
    simple_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["a", "b.c", "0", "obs", "keys"]), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=5,
)


@pytest.mark.slow
@settings(max_examples=60)
@given(nested_spaces)
def test_a_network_sees_an_observation_as_gymnasium_flattens_it(space):
    read = Spaces(space, ANY_ACTION)
    space.seed(0)
    samples, obs = [space.sample() for _ in range(3)], read.specs.zero_obs(3)
    writer = read.reader.writer(arrays(obs))
    for row, sample in enumerate(samples):
        writer.write(row, sample)
    assert writer.first_invalid() is None
    features = Encoder(read.specs.obs)(obs)
    assert features.dtype == torch.float32
    np.testing.assert_allclose(features, [spaces.flatten(space, sample) for sample in samples], rtol=1e-6)


@pytest.mark.slow
@settings(max_examples=60)
@given(nested_spaces)
def test_actions_lie_in_their_space_and_reach_its_ends(space):
    read = Spaces(ANY_OBSERVATION, space)
    spec = read.specs.action
    lowest = [-1] * spec.continuous + [0] * len(spec.choices)
    highest = [1] * spec.continuous + [count - 1 for count in spec.choices]
    beyond = [7] * spec.continuous + highest[spec.continuous :]
    actions = read.decode_actions(np.array([lowest, highest, beyond], np.float32))
    for action, end in zip(actions, ["low", "high", "high"], strict=True):
        assert space.contains(action)
        np.testing.assert_equal(action, extreme(space, end))


def extreme(space, end):
    match space:
        case spaces.Dict():
            return {key: extreme(part, end) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(extreme(part, end) for part in space)
        case spaces.Box():
            return getattr(space, end)
        case spaces.MultiBinary():
            return np.full(space.shape, int(end == "high"))
    return space.start + (end == "high") * (getattr(space, "nvec", getattr(space, "n", 0)) - 1)


def test_each_part_of_a_mixed_action_reads_its_own_columns():
    space = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(10, 12, (2,)), spaces.Discrete(5), spaces.Box(0, 4)])
    (action,) = Spaces(ANY_OBSERVATION, space).decode_actions(np.array([[-0.5, 0, 0.5, 0, 4]], np.float32))
    np.testing.assert_equal(action, (-1, [10.5, 11], 4, [3]))


@pytest.mark.slow
@settings(max_examples=8)
@given(nested_spaces, nested_spaces, st.sampled_from(["ppo", "sac"]))
def test_random_nested_spaces_train(observation, action, name):
    chosen = {"observation": observation, "action": action if name == "ppo" else spaces.Box(-3, 5, (2, 2), np.float64)}
    envs = rltrain.make_env(
        "tests.toy_envs:Sampling", kwargs=chosen, num_envs=2, max_episode_steps=3, transforms=[rltrain.VecNorm()]
    )
    loss = getattr(rltrain, f"make_{name}_loss")(envs.specs)
    replay = None if loss.on_policy else rltrain.make_replay_buffer(envs, size=20)
    collector = rltrain.make_collector(envs, loss.actor, frames_per_batch=8)
    summary = rltrain.make_trainer(collector, loss, total_frames=16, batch_size=8, replay_buffer=replay).train()
    assert summary["updates"] >= 16
    assert summary["runtime"] == "native"


@settings(max_examples=20)
@given(nested_spaces)
def test_spaces_survive_a_checkpoint(tmp_path_factory, space):
    folder = tmp_path_factory.mktemp("spaces") / "saved"
    write_checkpoint(folder, {"spaces": Spaces(space, space).to_data()})
    loaded = Spaces.from_data(read_checkpoint(folder, "spaces"))
    assert loaded.observation == loaded.action == space
    assert loaded.specs == Spaces(space, space).specs


def test_blackjack_is_45_inputs_wide():
    assert Encoder(rltrain.make_env("Blackjack-v1").specs.obs).width == 45


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (spaces.Box(0, 255, (84, 84, 3), np.uint8), "image"),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), "image"),
        (spaces.Box(0, 255, (128,), np.uint8), "numbers"),
        (spaces.Box(0, 1, (10, 10), np.uint8), "numbers"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "numbers"),
    ],
)
def test_only_a_large_enough_uint8_box_is_an_image(space, kind):
    assert Spaces(space, ANY_ACTION).specs.obs.kind == kind


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Sequence(spaces.Discrete(2)), spaces.Dict()])
def test_any_other_space_is_refused_by_name(space):
    with pytest.raises(InputError, match=rf"observation\.odd, {type(space).__name__}"):
        Spaces(spaces.Dict(odd=space), ANY_ACTION)
    with pytest.raises(InputError, match=f"action space {type(space).__name__}"):
        Spaces(ANY_OBSERVATION, space)


class FromMinusOne(Toy):
    action_space = spaces.Discrete(3, start=-1)

    def reward(self, action):
        return float(action == -1)


@pytest.mark.slow
def test_a_discrete_space_that_starts_below_zero_is_learned():
    summary, run = train(f"env.id={__file__}:FromMinusOne", *tiny("ppo", 640), "loss.lr=0.01", "recorder.episodes=1")
    assert summary["eval_return_mean"] == 5
    assert series(run, "train/return")[-1] > 3
    assert rltrain.load_policy(run)([1.0]) == -1
