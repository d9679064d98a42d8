"""The way from an env's raw observation to the one that is stored, which a saved policy must go without the env."""

from collections.abc import Iterable
from typing import Any

import gymnasium as gym

from rltrain.envs.lineup import Lineup
from rltrain.envs.masks import MaskInObservation
from rltrain.envs.relay import Relay
from rltrain.envs.spaces import Spaces, space_from_data, space_to_data
from rltrain.transforms import FrameStack, Grayscale, Preprocessing, Resize, Transform
from rltrain.transforms.arrays import MASK_KEY, without_foreign_parts

FROM_PIXELS, ACTION_MASK = "env.from_pixels", "env.action_mask"  # their names among the layers


def with_pixel_defaults(transforms: Iterable[Transform], from_pixels: bool) -> list[Transform]:
    """Rendered frames that nothing preprocesses get ``transforms=pixels``: they are large, and show no motion."""
    transforms = list(transforms)
    if from_pixels and not any(isinstance(transform, Preprocessing) for transform in transforms):
        transforms += [Grayscale(), Resize(84, 84), FrameStack(3)]
    return transforms


class PreprocessedSpaces(Spaces):
    """The spaces after preprocessing, and what came before it.

    ``env_changes`` names the layers that made the ``raw`` observation, and ``steps`` those that lead on from there.
    """

    def __init__(
        self, observation: gym.Space, action: gym.Space, raw: gym.Space, env_changes: list[str], steps: list[str]
    ) -> None:
        super().__init__(observation, action)
        self.raw, self.env_changes, self.steps = without_foreign_parts(raw), env_changes, steps

    def describe(self) -> list[str]:
        layers = self.env_changes + self.steps
        return [f"Around each env: {', '.join(layers)}"] * bool(layers) + super().describe()

    def to_data(self) -> dict[str, Any]:
        raw = {"raw": space_to_data(self.raw)} if self.steps else {}
        return super().to_data() | raw | {"env_changes": self.env_changes, "steps": self.steps}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "PreprocessedSpaces":
        spaces = data["observation"], data["action"], data.get("raw", data["observation"])
        observation, action, raw = map(space_from_data, spaces)
        made = cls(observation, action, raw, data.get("env_changes", []), data.get("steps", []))
        made.set_groups(*data.get("groups", (None, None)))
        if "lineup" in data:
            made.set_lineup(Lineup.from_data(data["lineup"]))
        return made


def preprocessing_of(spaces: PreprocessedSpaces, transforms: Iterable[Transform]) -> list[Preprocessing]:
    applied = with_pixel_defaults(transforms, FROM_PIXELS in spaces.env_changes)
    return [transform for transform in applied if isinstance(transform, Preprocessing)]


class Preprocessor:
    """Runs the very wrappers that training ran, on observations that are handed to it one by one."""

    def __init__(self, spaces: PreprocessedSpaces, transforms: Iterable[Transform]) -> None:
        self.needs_mask, self._started = ACTION_MASK in spaces.steps, False
        self._relay = Relay(spaces.raw, spaces.action)
        env: gym.Env = self._relay
        self.remembers = False
        for transform in preprocessing_of(spaces, transforms):
            env = transform.wrap(env, training=False)
            # A user's wrapper may keep earlier frames without saying so.
            self.remembers |= transform.remembers or not type(transform).__module__.startswith("rltrain.")
        self._env = MaskInObservation(env) if self.needs_mask else env

    @classmethod
    def between(cls, observation: gym.Space, action: gym.Space, steps: Iterable[Preprocessing]) -> "Preprocessor":
        """For the later ``steps`` alone, which take observations of this space."""
        return cls(PreprocessedSpaces(gym.spaces.Discrete(1), action, observation, [], []), steps)

    def reset(self) -> None:
        self._started = False

    def __call__(self, obs: Any, action_mask: Any = None) -> Any:
        info = {MASK_KEY: action_mask}
        self._relay.on_reset, self._relay.on_step = (obs, info), (obs, 0.0, False, False, info)
        result = self._env.step(None) if self._started else self._env.reset()
        self._started = True
        return result[0]
