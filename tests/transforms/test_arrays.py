"""The transforms that change an observation's arrays: images, axes, keys and stacks."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rltrain import make_env
from rltrain.core.errors import InputError, RunError
from rltrain.models import make_encoder
from rltrain.transforms import (
    Crop,
    Flatten,
    FrameStack,
    Grayscale,
    OneHotEncode,
    Resize,
    SelectIndices,
    SelectKeys,
    Unsqueeze,
)
from tests.envs.samples import HERE, Camera, Still, play

GRID = np.arange(8 * 12, dtype=np.uint8).reshape(8, 12) * 2
LAYOUTS = {
    "plain": lambda plane: plane,
    "channels last": lambda plane: np.stack([plane, plane + 1, plane + 2], axis=-1),
    "one channel last": lambda plane: plane[..., None],
    "channels first": lambda plane: np.stack([plane, plane + 1, plane + 2]),
    "stacked colour": lambda plane: np.stack([np.stack([plane, plane + 1, plane + 2], axis=-1)] * 2),
}


def apply(transform, obs, space=None):
    env = transform.wrap(Still(space or spaces.Box(0, 255, obs.shape, obs.dtype), obs), training=True)
    result = env.reset()[0]
    assert env.observation_space.contains(result)
    return result


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_resize_averages_areas_in_any_layout(layout):
    halved = GRID.reshape(4, 2, 6, 2).mean(axis=(1, 3)).astype(np.uint8)
    np.testing.assert_array_equal(apply(Resize(4, 6), layout(GRID)), layout(halved), strict=True)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_crop_cuts_from_the_centre_or_from_a_corner_in_any_layout(layout):
    np.testing.assert_array_equal(apply(Crop(4, 6), layout(GRID)), layout(GRID[2:6, 3:9]), strict=True)
    np.testing.assert_array_equal(apply(Crop(4, 6, top=0, left=1), layout(GRID)), layout(GRID[:4, 1:7]))


def test_a_float_image_is_resized_when_named_and_keeps_its_fractions():
    space = spaces.Dict(depth=spaces.Box(0, np.inf, (8, 12)))
    depth = apply(Resize(4, 6, keys=["depth"]), {"depth": np.float32(GRID / 8)}, space)["depth"]
    np.testing.assert_allclose(depth, (GRID / 8).reshape(4, 2, 6, 2).mean(axis=(1, 3)))


@pytest.mark.parametrize(("colour", "grey"), [((255, 0, 0), 76), ((0, 255, 0), 150), ((0, 0, 255), 29)])
def test_grayscale_weighs_colours_by_their_brightness(colour, grey):
    image = np.full((8, 12, 3), colour, np.uint8)
    expected = np.full((8, 12), grey, np.uint8)
    for layout in (image, np.moveaxis(image, -1, 0), np.dstack([image, expected]), expected):
        np.testing.assert_array_equal(apply(Grayscale(), layout), expected, strict=True)
    np.testing.assert_array_equal(apply(Grayscale(), np.stack([image, image * 0])), [expected, expected * 0])


def test_select_indices_keeps_elements_of_the_last_axis_in_the_order_given():
    assert apply(SelectIndices([2, 0]), np.arange(6.0).reshape(2, 3)).tolist() == [[2, 0], [5, 3]]


def test_one_hot_encode_makes_choices_of_codes_and_refuses_one_that_is_too_high():
    def envs(classes):
        return make_env(
            lambda: Still(spaces.Box(0, 255, (2,), np.uint8), np.uint8([2, 0])), transforms=[OneHotEncode(classes)]
        )

    assert make_encoder(envs(3).specs, None)(torch.tensor([[2, 0]])).tolist() == [[0, 0, 1, 1, 0, 0]]
    with pytest.raises(RunError, match="outside its space"):
        envs(2).open().reset([0])


def test_unsqueeze_and_flatten_move_no_value():
    cube = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(apply(Unsqueeze(-1), cube), cube[..., None], strict=True)
    np.testing.assert_array_equal(apply(Flatten(), cube), cube.ravel(), strict=True)
    np.testing.assert_array_equal(apply(Flatten(0, 1), cube), cube.reshape(6, 4), strict=True)


def test_frame_stack_is_oldest_first_and_starts_afresh_though_the_env_reuses_its_array():
    frames = play(make_env(f"{HERE}:Counter", kwargs={"length": 3}, transforms=[FrameStack(3)]).open(), 4)
    assert frames["obs"][:, 0, :, 0].tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 2], [0, 0, 0]]
    assert frames["next_obs"][:, 0, :, 0].tolist() == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]]


def test_stacked_choices_stay_choices():
    assert sum(field.width for field in make_env("Blackjack-v1", transforms=[FrameStack(2)]).specs.obs.values()) == 90
    assert apply(FrameStack(2), -1, spaces.Discrete(3, start=-1)).tolist() == [-1, -1]


def test_keys_choose_the_parts_and_images_stay_uint8():
    transforms = [SelectKeys(["eyes.left", "speed"]), Grayscale(), Resize(10, 12), FrameStack(2, keys=["eyes"])]
    obs = play(make_env(f"{HERE}:Camera", transforms=transforms).open(), 1)["obs"]
    assert obs.keys() == {"eyes", "speed"}
    assert (obs["eyes"]["left"].shape[2:], obs["eyes"]["left"].dtype) == ((2, 10, 12), np.uint8)
    np.testing.assert_array_equal(obs["speed"][0, 0], np.float32(Camera().reset(seed=0)[0]["speed"]))


def test_a_mask_in_the_observation_is_neither_dropped_nor_stacked_and_the_envs_dict_is_untouched():
    space = spaces.Dict(a=spaces.Box(0, 1, (1,)), b=spaces.Box(0, 1, (1,)), action_mask=spaces.MultiBinary(2))
    obs = {"a": np.zeros(1, np.float32), "b": np.ones(1, np.float32), "action_mask": np.int8([1, 0])}
    assert apply(SelectKeys(["b"]), obs, space).keys() == {"b", "action_mask"}
    stacked = apply(FrameStack(3), obs, space)
    assert (stacked["a"].shape, stacked["action_mask"].shape, obs["a"].shape) == ((3, 1), (2,), (1,))


@pytest.mark.parametrize(
    ("env_id", "transform", "message"),
    [
        ("CartPole-v1", Resize(), "resize finds nothing to change.*env.from_pixels=true"),
        ("CartPole-v1", SelectKeys(["a"]), "select_keys finds no 'a'.* single array"),
        ("CartPole-v1", SelectIndices([0, 4]), "some of its 4 elements"),
        ("CartPole-v1", Unsqueeze(5), "unsqueeze cannot change observation"),
        ("CartPole-v1", Flatten(1, 2), "no axes from 1 to 2"),
        (f"{HERE}:Camera", SelectKeys(["eyes.lft"]), "Did you mean 'eyes.left'"),
        (f"{HERE}:Camera", Crop(20, 20, top=1), "reach outside 20x24"),
        (f"{HERE}:Camera", Grayscale(["speed"]), "observation.speed.* no height and width"),
        (f"{HERE}:Camera", FrameStack(2, ["orders"]), "observation.orders.* not an array"),
    ],
)
def test_a_transform_that_does_not_fit_the_observation_is_refused_by_name(env_id, transform, message):
    with pytest.raises(InputError, match=message):
        make_env(env_id, transforms=[transform])


def test_fractions_in_a_uint8_image_are_not_rounded_to_black():
    with pytest.raises(RunError, match="do not fit the uint8"):
        apply(Resize(4, 6), GRID / 255, spaces.Box(0, 255, GRID.shape, np.uint8))
