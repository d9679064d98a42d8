"""Frames: the TensorDict that passes between envs, collectors, hooks and samplers, and the schema of its fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from gymnasium import Wrapper
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from tensordict import TensorDict

from rltrain.core.errors import InputError
from rltrain.core.specs import Specs
from rltrain.core.transfers import widened
from rltrain.core.tree import Tree, leaves, map_leaves

# An env that sets this key of its info ends the episode for learning but plays on, as when a game takes one life.
TERMINATED_WITHOUT_RESET = "rltrain.terminated_without_reset"

# What a batch holds beside the fields of its frames.
_RESERVED = ("discount", "done", "index", "join", "log", "metrics", "priority", "steps", "weight")


@dataclass(frozen=True)
class FrameField:
    """One array of a frame. An env, an actor or a sampler adds its own by name, in its ``frame_fields``.

    ``step`` says what an n-step transition holds of it: the value of its first or its last step, or the discounted
    sum over all. With None the field is for hooks only, and is neither stored in replay nor given to the loss.
    """

    shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.float32
    step: Literal["first", "last", "sum"] | None = "first"


Schema: TypeAlias = Mapping[str, Tree[FrameField]]


def frame_schema(specs: Specs) -> Schema:
    """The fields that every frame has."""
    return {
        "obs": map_leaves(lambda field: FrameField(field.shape, field.dtype), specs.obs),
        "action": FrameField((specs.action.size,)),  # laid out as ActionSpec says
        "reward": FrameField(step="sum"),  # as the env gave it
        # The true successor: at an episode's end, its final observation.
        "next_obs": map_leaves(lambda field: FrameField(field.shape, field.dtype, "last"), specs.obs),
        "terminated": FrameField(dtype=torch.bool, step="last"),  # a final state, so nothing is bootstrapped
        "truncated": FrameField(dtype=torch.bool, step="last"),  # the episode was cut short
        "episode_return": FrameField(dtype=torch.float64, step=None),  # so far, this frame included
        "episode_length": FrameField(dtype=torch.int64, step=None),  # where the episode ends, and 0 elsewhere
    }


def with_fields(schema: Schema, fields: Mapping[str, FrameField], owner: str) -> Schema:
    """``schema`` and the ``frame_fields`` of ``owner``."""
    for name, field in fields.items():
        if name in schema or name in _RESERVED:
            raise InputError(f"{owner} adds the frame field '{name}', and that name is taken. Choose another.")
        if not isinstance(field, FrameField) or field.step not in ("first", "last", "sum", None):
            raise InputError(f"{owner}'s frame field '{name}' must be a FrameField whose step is first, last or sum.")
    return {**schema, **fields}


def declared_fields(env: object) -> dict[str, FrameField]:
    """The ``frame_fields`` of an env and of the wrappers around it."""
    own = dict(getattr(env, "frame_fields", {}))
    if isinstance(env, Wrapper | VectorWrapper):
        return declared_fields(env.env) | own
    return declared_fields(env.envs[0]) | own if isinstance(env, SyncVectorEnv) else own


def learned_from(schema: Schema) -> Schema:
    """Without the fields that are for hooks only."""
    return {name: tree for name, tree in schema.items() if all(field.step for _, field in leaves(tree))}


def zero_frames(schema: Schema, *batch_shape: int, device: torch.device | None = None) -> TensorDict:
    def zeros(field: FrameField) -> torch.Tensor:
        dtype = widened(torch.zeros(0, device=device)).dtype if field.dtype == torch.float64 else field.dtype
        return torch.zeros((*batch_shape, *field.shape), dtype=dtype, device=device)

    return TensorDict(map_leaves(zeros, schema), batch_size=batch_shape)


def tensors(frames: Any) -> Any:
    """The same memory as plain dicts of tensors, which are quicker to index than a TensorDict."""
    return map_leaves(lambda tensor: tensor, frames)


def arrays(frames: Any) -> Any:
    """The same memory as plain dicts of numpy arrays, for code that runs on every frame."""
    return map_leaves(torch.Tensor.numpy, frames)
