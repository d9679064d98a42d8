"""What a vector env says about itself in its ``metadata``, and the same for the simulators that do not say it."""

from contextlib import suppress
from itertools import takewhile
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rltrain.core.errors import InputError
from rltrain.core.frames import declared_fields
from rltrain.core.settings import check_value
from rltrain.core.specs import Field
from rltrain.core.tree import Tree, leaf_at, leaves
from rltrain.envs.repairs import layers
from rltrain.transforms.arrays import parts_of

_POLICY, _CRITIC = "policy", "critic"  # Isaac Lab's names for its observation groups


def autoreset_mode(vector: VectorEnv) -> AutoresetMode:
    # The attribute comes first, because Gymnasium's own vector envs write their mode into metadata that they share.
    mode = getattr(vector.unwrapped, "autoreset_mode", None) or vector.metadata.get("autoreset_mode")
    try:
        return AutoresetMode(mode)
    except ValueError:
        raise InputError(
            f"The vector env {type(vector.unwrapped).__name__} does not say when it resets. "
            "Set its metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
        ) from None


def is_gymnasiums(vector: VectorEnv) -> bool:
    """These two take a seed for each env, and honour ``reset_mask`` in every mode."""
    return isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def can_stay_dense(vector: VectorEnv) -> bool:
    """Not if it spends a step on each reset, and cannot be told to reset one env at once instead."""
    return autoreset_mode(vector) != AutoresetMode.NEXT_STEP or is_gymnasiums(vector)


def is_one_instance(env: Any) -> bool | None:
    """Whether a process can hold only one. None if it does not say."""
    env = as_vector(env)
    return env.metadata.get("one_instance") if isinstance(env, VectorEnv) else None


def declared_device(env: Any) -> torch.device | None:
    """That of the batch, and not of the single envs in a SyncVectorEnv."""
    for layer in takewhile(lambda layer: not isinstance(layer, SyncVectorEnv), layers(env)):
        if isinstance(device := getattr(layer, "device", None), str | torch.device):
            with suppress(RuntimeError):  # the word has other meanings
                return torch.device(device)
    return None


def gives_tensors(vector: VectorEnv) -> bool:
    """Whether it gives tensors. An env that shows a sign of that is reset to see, so ask this only of a probe."""
    if any(isinstance(layer, _IsaacLab | _ManiSkill) for layer in layers(vector)):
        return True
    held = [*vars(vector).values(), *vars(vector.unwrapped).values()]
    has_sign = not is_gymnasiums(vector) and (any(map(torch.is_tensor, held)) or _has_groups(vector))
    if not (has_sign or declared_device(vector)):
        return False
    return device_of_observation(vector.single_observation_space, vector.reset(seed=0)[0]) is not None


def device_of_observation(space: gym.Space, obs: Any) -> torch.device | None:
    """None if it is in numpy."""
    for place, _ in parts_of(space):
        with suppress(LookupError, TypeError):  # which the batch explains
            if isinstance(part := leaf_at(obs, place), Tensor):
                return part.device
    return None


def observation_groups(vector: VectorEnv, fields: Tree[Field]) -> tuple[list[str] | None, list[str] | None]:
    """The entries of ``fields`` that the actor and the critic read by default. None stands for all."""
    if declared := {key: vector.metadata[key] for key in ("actor_keys", "critic_keys") if key in vector.metadata}:
        actor, critic = (
            check_value(declared.get(key), list[str] | None, f"The env's metadata['{key}']")
            for key in ("actor_keys", "critic_keys")
        )
        return actor, critic
    kept = {key for path, _ in leaves(fields) for key in path}  # a transform may have dropped a group
    if not (_POLICY in kept and _has_groups(vector) and gives_tensors(vector)):  # in numpy they are mere names
        return None, None
    return [_POLICY], [_CRITIC if _CRITIC in kept else _POLICY]


def _has_groups(vector: VectorEnv) -> bool:
    return isinstance(space := vector.single_observation_space, gym.spaces.Dict) and _POLICY in space.spaces


def as_vector(env: Any) -> Any:
    """A batch of envs as a VectorEnv that declares its traits. Anything else is left as it is."""
    if not isinstance(env, gym.Env | VectorEnv) or any(isinstance(layer, _Batched) for layer in layers(env)):
        return env
    is_maniskill = any(kind.__module__.startswith("mani_skill.") for kind in type(env.unwrapped).__mro__)
    if isinstance(env, VectorEnv):
        return _ManiSkill(env) if is_maniskill else env
    if not _has_batched_spaces(env):
        return env
    if getattr(env.unwrapped, "is_vector_env", False):
        return _IsaacLab(env)
    batched = _ManiSkill(env) if is_maniskill else _Batched(env)
    # A batch of one on the CPU that waits to be reset does all that a single env does.
    waits = is_maniskill or "autoreset_mode" not in env.metadata
    return env if waits and batched.num_envs == 1 and str(declared_device(env) or "cpu") == "cpu" else batched


def _has_batched_spaces(env: gym.Env) -> bool:
    """Not under a wrapper that takes the first axis away. Isaac Lab may leave groups out of the batched space."""
    names = "num_envs", "single_observation_space", "single_action_space"
    if getattr(env, "observation_space", None) is None or not all(map(env.has_wrapper_attr, names)):
        return False
    count, single, _ = map(env.get_wrapper_attr, names)
    shapes = {(count, *(part.shape or ())) for _, part in parts_of(single)}
    return any(part.shape in shapes for _, part in parts_of(env.observation_space))


class _Batched(VectorEnv):
    """Around a ``gymnasium.Env`` that has ``num_envs``, ``single_*_space`` and batched spaces."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata, self.spec = env, dict(env.metadata), env.spec
        self.render_mode, self.frame_fields = env.unwrapped.render_mode, declared_fields(env)
        for name in ("num_envs", "single_observation_space", "single_action_space", "observation_space"):
            setattr(self, name, next(getattr(layer, name) for layer in layers(env) if hasattr(layer, name)))
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        if any(isinstance(layer, gym.wrappers.TimeLimit) for layer in layers(env)):
            raise InputError(
                f"Gymnasium's TimeLimit counts for one env, and {type(env.unwrapped).__name__} holds a batch. "
                "Remove max_episode_steps, and set the limit inside the env."
            )

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close_extras(self, **options: Any) -> None:
        self.env.close()


class _IsaacLab(_Batched):
    """It resets inside ``step`` whether or not its version says so, and owns the process's one simulation context."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "one_instance": True} | self.metadata
        self._is_finite = getattr(getattr(env.unwrapped, "cfg", None), "is_finite_horizon", False)

    def step(self, actions: Any) -> Any:
        actions = tree_map_only(Tensor, lambda part: part[:, None] if part.ndim == 1 else part, actions)  # Discrete
        obs, reward, terminated, truncated, extras = self.env.step(actions)
        return obs, reward, terminated | truncated if self._is_finite else terminated, truncated, extras


class _ManiSkill(_Batched):
    """Its metadata is shared by all its envs, so it says SAME_STEP also of those that never reset themselves."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        self._resets_itself = any(getattr(layer, "auto_reset", False) for layer in layers(env))

    def step(self, actions: Any) -> Any:
        obs, *outcomes, info = self.env.step(actions)
        if "final_info" in info:  # it has a row for every env, while the rest is from the reset
            return obs, *outcomes, info["final_info"] | {"final_obs": info["final_observation"]}
        if not self._resets_itself and len(rows := (outcomes[1] | outcomes[2]).nonzero()[:, 0]):
            outcomes, info = tree_map_only(Tensor, Tensor.clone, (outcomes, info | {"final_obs": obs}))
            obs, _ = self.env.reset(options={"env_idx": rows})
        return obs, *outcomes, info
