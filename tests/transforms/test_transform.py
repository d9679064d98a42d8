import gymnasium as gym
import pytest

from rltrain import Transform, VecNorm, make_env
from rltrain.config.compose import compose_run
from rltrain.core.errors import InputError
from rltrain.core.specs import ActionSpec, Field, Specs
from rltrain.runs.build import build_transforms
from rltrain.transforms import FixedNorm, FrameSkip, FrameStack, NoopStart, RewardClip, Transforms
from rltrain.transforms.transform import name_of
from tests.support import ROOT


def names(choice):
    required = ["transforms.crop={height:1,width:1}"] * ("crop" in choice)
    required += ["transforms.select_keys.keys=[a]"] * ("select_keys" in choice)
    required += ["transforms.select_indices.indices=[0]"] * ("select_indices" in choice)
    required += ["transforms.one_hot_encode.classes=2"] * ("one_hot_encode" in choice)
    config, _ = compose_run(["env.id=CartPole-v1", f"transforms={choice}", *required])
    return [name_of(transform) for transform in build_transforms(config)]


def test_every_transform_is_named_as_its_file_and_a_list_keeps_its_order():
    sets = {"none", "pixels", "atari", "vecnorm_obs"}  # which choose or set up others
    files = sorted({path.stem for path in (ROOT / "configs" / "transforms").glob("*.yaml")} - sets)
    assert names("vecnorm_obs") == ["vecnorm"]
    assert names(f"[{','.join(files[::-1])}]") == files[::-1]


def test_a_set_can_be_extended_at_either_end():
    assert names("[crop,pixels,vecnorm]") == ["crop", "grayscale", "resize", "frame_stack", "vecnorm"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        (VecNorm, FrameStack),
        (RewardClip, FrameSkip),
        (FrameStack, FrameSkip),
        (FrameStack, NoopStart),
        (VecNorm, FixedNorm),
    ],
)
def test_an_order_that_cannot_be_honoured_is_refused_with_the_one_that_can(earlier, later):
    with pytest.raises(InputError, match=f"put {name_of(later())} before {name_of(earlier())}"):
        Transforms([earlier(), later()])
    Transforms([later(), earlier()])


class Flat(Transform):
    def wrap(self, env, training):
        return gym.wrappers.FlattenObservation(env)


def test_a_wrapper_that_a_saved_policy_could_not_repeat_is_refused():
    with pytest.raises(InputError, match="flat changes preprocessed observations"):
        make_env("CartPole-v1", transforms=[FrameStack(2), Flat()])
    assert make_env("CartPole-v1", transforms=[Flat(), FrameStack(2)]).specs.obs.shape == (2, 4)


@pytest.mark.parametrize(
    ("change", "kind", "warns"),
    [
        (lambda image: 255 - image, "image", False),
        (lambda image: image / 255, "numbers", True),
        (lambda image: image.float().mean(-1), "numbers", False),
    ],
)
def test_a_transform_that_costs_an_image_its_convolutions_is_pointed_out(change, kind, warns, caplog):
    transform = Transform()
    transform.observation = change
    assert Transforms([transform]).setup(Specs(Field("image", (8, 8)), ActionSpec(1))).obs.kind == kind
    assert ("no convolutions" in caplog.text) == warns
