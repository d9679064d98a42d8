"""Puts the layers around an env: frame skip, pixels, wrappers, transforms and the action mask, in that order."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import gymnasium as gym

from rltrain.core.errors import InputError
from rltrain.core.frames import FrameField, declared_fields
from rltrain.envs.actions import limit_actions
from rltrain.envs.info import Tally, Tap
from rltrain.envs.masks import MaskInObservation, require_flat_mask
from rltrain.envs.preprocessing import ACTION_MASK, FROM_PIXELS, PreprocessedSpaces
from rltrain.envs.rendering import Pixels, warn_of_blank_frames
from rltrain.envs.wrappers import WrapperEntry, apply_wrappers, warn_of_normalisers, wrapper_name
from rltrain.transforms import Crop, FrameSkip, Preprocessing, Resize, StepLimit, Transform
from rltrain.transforms.transform import name_of, overrides


@dataclass(frozen=True)
class Assembly:
    frame_skip: int
    from_pixels: bool
    wrappers: Sequence[WrapperEntry]
    transforms: Sequence[Transform]
    action_mask: bool
    # The space of each task's frames. Measuring it takes a reset, which would cost an evaluation its first scenario.
    _rendered: dict[str, gym.Space] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.frame_skip > 1 and any(isinstance(transform, FrameSkip) for transform in self.transforms):
            raise InputError("env.frame_skip and the transform frame_skip would multiply. Set only one of them.")

    @property
    def frame_size(self) -> tuple[int, int] | None:
        """The size that rendered frames are shrunk to, unless a crop counts on their own size first."""
        first = next((transform for transform in self.transforms if isinstance(transform, Crop | Resize)), None)
        return (first.height, first.width) if isinstance(first, Resize) else None

    @property
    def env_changes(self) -> list[str]:
        """The layers that need a single env to act on. The others need only its observations."""
        names = [f"env.frame_skip={self.frame_skip}"] * (self.frame_skip > 1) + [FROM_PIXELS] * self.from_pixels
        names += [wrapper_name(entry) for entry in self.wrappers]
        wrapping = [each for each in self.transforms if overrides(each, "wrap") and not isinstance(each, Preprocessing)]
        return names + [name_of(transform) for transform in wrapping]

    def time_limit(self, layers: Iterable[object]) -> int | None:
        """That of an env with these layers, in the agent's steps."""
        limits = [layer._max_episode_steps for layer in layers if isinstance(layer, gym.wrappers.TimeLimit)]
        skip = math.prod(each.frames for each in self.transforms if isinstance(each, FrameSkip)) * self.frame_skip
        agents = [each.max_steps for each in self.transforms if isinstance(each, StepLimit)]
        return min([math.ceil(limit / skip) for limit in limits] + agents, default=None)

    def wrap(self, env: gym.Env, task: str, training: bool, tally: Tally | None = None) -> gym.Env:
        """A ``tally`` is shown the info of every step, also of those that a frame skip hides."""
        env = self._wrap(env, task, training, tally)[0]
        return Tap(env, tally, outermost=True) if tally else env

    def read_spaces(
        self, env: gym.Env, task: str, action_limit: float | None, fields: dict[str, FrameField]
    ) -> PreprocessedSpaces:
        """Wraps the env, adds the wrappers' frame fields to ``fields``, and closes it."""
        try:
            env, raw = self._wrap(env, task, training=True)
            warn_of_normalisers(task, env)
            fields |= declared_fields(env)
            if not self.action_mask:
                require_flat_mask(env.observation_space)
            steps = [name_of(transform) for transform in self.transforms if isinstance(transform, Preprocessing)]
            steps += [ACTION_MASK] * self.action_mask
            actions = limit_actions(env.action_space, action_limit)
            return PreprocessedSpaces(env.observation_space, actions, raw, self.env_changes, steps)
        finally:
            env.close()

    def _wrap(self, env: gym.Env, task: str, training: bool, tally: Tally | None = None) -> tuple[gym.Env, gym.Space]:
        """The wrapped env, and the space of the observations that enter the preprocessing."""

        def apply(transform: Transform, env: gym.Env) -> gym.Env:
            return transform.wrap(Tap(env, tally) if tally and transform.sums_rewards else env, training)

        if self.frame_skip > 1:
            env = apply(FrameSkip(self.frame_skip), env)  # inside the pixels, so skipped frames are not drawn
        if self.from_pixels:
            env = Pixels(env, None if training else self._rendered[task])
            if task not in self._rendered:
                self._rendered[task] = env.observation_space
                if env.stays_blank():
                    warn_of_blank_frames(f"In random play, {task}", "with env.from_pixels=true the policy is blind")
        env = apply_wrappers(env, self.wrappers)
        raw = None
        for transform in self.transforms:
            before, env = env.observation_space, apply(transform, env)
            if isinstance(transform, Preprocessing):
                raw = before if raw is None else raw
            elif raw is not None and env.observation_space is not before:
                raise InputError(
                    f"The transform {name_of(transform)} changes preprocessed observations in a way that a saved "
                    "policy cannot repeat. Put it first, or derive it from rltrain.transforms.Preprocessing."
                )
        raw = env.observation_space if raw is None else raw
        return MaskInObservation(env) if self.action_mask else env, raw
