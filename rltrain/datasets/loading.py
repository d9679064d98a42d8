"""Fills replay buffers from a dataset, and gives the transforms its statistics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.frames import FrameField, Schema
from rltrain.core.seeding import make_generator
from rltrain.core.transfers import upload
from rltrain.core.tree import map_leaves
from rltrain.datasets.blocks import UNTOLD, with_progress
from rltrain.datasets.converter import HAS_NEXT_ACTION, NEXT_ACTION, Converter
from rltrain.datasets.dataset import Dataset, as_dataset
from rltrain.datasets.survey import Survey
from rltrain.envs import EnvFactory
from rltrain.losses import Loss
from rltrain.replay import ReplayBuffer
from rltrain.replay.make import make_fixed_buffer
from rltrain.replay.ring import Ring
from rltrain.transforms import Transforms
from rltrain.transforms.transform import overrides

_BYTES_AT_ONCE = 2**23


@dataclass
class LoadedDataset:
    survey: Survey
    training: ReplayBuffer
    held_out: ReplayBuffer | None


def with_next_action(schema: Schema, loss: Loss) -> Schema:
    shape: Any = schema["action"]
    fields = {NEXT_ACTION: FrameField(shape.shape, step="last"), HAS_NEXT_ACTION: FrameField((), torch.bool, "last")}
    return {**schema, **fields} if loss.needs_next_action else schema


def load_dataset(
    dataset: Dataset, envs: EnvFactory, loss: Loss, schema: Schema, like: ReplayBuffer | None, seed: int
) -> LoadedDataset:
    """Into buffers of its own size, which are otherwise made as the one that they are ``like`` was."""
    converter = Converter(envs, schema)
    survey = dataset.survey(converter.check)
    log.info(survey.describe())
    terminated, usable = _endings(survey, envs, loss)
    trained = _steps_to_train_on(usable, dataset.held_out_share(envs), survey.name)
    sizes = int(trained.sum()), int((usable - trained).sum())
    training = make_fixed_buffer(schema, sizes[0], like, seed)
    held_out = make_fixed_buffer(schema, sizes[1], like, 0, for_training=False) if sizes[1] else None
    buffers: Any = training, held_out
    for place, frames in _convert(dataset, converter, terminated, trained, usable):
        buffers[place].add(frames)
    return LoadedDataset(survey, training, held_out)


def show_to_transforms(ring: Ring, transforms: Transforms, device: torch.device, calibrate: bool) -> None:
    """As if a collector had brought these frames. To ``calibrate`` is to take them in place of random play."""
    if calibrate and (count := max((each.calibration_frames for each in transforms), default=0)):
        obs = ring.frames(np.linspace(0, len(ring) - 1, min(count, len(ring))).astype(np.int64))["obs"]
        transforms.calibrate(map_leaves(lambda tensor: upload(tensor, device), obs))
    if any(overrides(each, "update") for each in transforms):
        rows = max(1, _BYTES_AT_ONCE // ring.zero_transitions(1).bytes())
        for start in range(0, len(ring), rows):
            transforms.update(ring.frames(np.arange(start, min(start + rows, len(ring)))).unsqueeze(1), device)


def as_rollout(episodes: Any, envs: EnvFactory, loss: Loss, schema: Schema) -> TensorDict:
    """``[time, env]`` frames: the episodes end to end, cut into a column for each env, and begun again to fill it."""
    dataset, converter = as_dataset(episodes), Converter(envs, schema)
    terminated, usable = _endings(dataset.survey(converter.check), envs, loss)
    pieces = [frames for _, frames in _convert(dataset, converter, terminated, usable, usable)]
    frames, width = TensorDict.cat(pieces).squeeze(1), envs.num_envs
    rows = torch.arange(-(-len(frames) // width) * width) % len(frames)
    rollout: Any = frames[rows.reshape(width, -1).T.contiguous()]
    rollout["truncated"][-1] |= ~rollout["terminated"][-1]
    return rollout


def _convert(
    dataset: Dataset, converter: Converter, terminated: np.ndarray, trained: np.ndarray, usable: np.ndarray
) -> Iterator[tuple[int, TensorDict]]:
    """The first ``trained`` steps of each episode, with the place 0, and the rest of its ``usable`` ones with 1."""
    survey, first = dataset.survey(), 0
    changed = InputError(f"{survey.name} gave other episodes when it was read again. It must stay the same.")
    for block in with_progress(dataset.blocks(), f"Loading {survey.name}", int(survey.lengths.sum())):
        own = slice(first, first := first + len(block.lengths))
        if not np.array_equal(block.lengths, survey.lengths[own]):
            raise changed
        step = np.arange(block.lengths.sum()) - block.starts.repeat(block.lengths)
        is_trained, is_usable = (step < counts[own].repeat(block.lengths) for counts in (trained, usable))
        yield from converter.frames(block, terminated[own], is_trained, is_usable & ~is_trained)
    if first != len(survey.lengths):
        raise changed
    converter.warn_of_clipping()


def _mind_time_limit(survey: Survey, limit: int) -> None:
    if (longest := survey.lengths.max()) > limit:
        log.warning(
            f"An episode of {survey.name} has {longest:,} steps, and the env's end after {limit:,}. "
            "If it is several, mark their ends, or transitions will cross them."
        )
    elif len(endings := survey.terminated[survey.lengths == limit]) and (endings == 1).all():
        log.warning(
            f"All episodes of {survey.name} that reach the time limit of {limit:,} steps are marked as terminated, so "
            "their last states count as worthless. If that flag marks any ending, give it as 'done'."
        )


def _endings(survey: Survey, envs: EnvFactory, loss: Loss) -> tuple[np.ndarray, np.ndarray]:
    """For each episode: whether it terminated, and how many of its steps have a successor or need none."""
    if survey.returns is None and loss.needs_rewards:
        raise InputError(f"{loss.title} needs rewards, and {survey.name} has none. Add them, or use loss=bc.")
    if envs.time_limit is not None and loss.needs_rewards:
        _mind_time_limit(survey, envs.time_limit)
    limit = survey.time_limit(envs.time_limit)
    terminated, untold = survey.terminations(limit), survey.terminated == UNTOLD
    if untold.any():
        cut = int((untold & ~terminated).sum())
        log.info(
            f"The data do not tell a time limit from a final state. {untold.sum() - cut:,} episodes count as "
            + (f"terminated, and {cut:,} as cut at {limit:,} steps." if cut else "terminated.")
        )
    usable = survey.lengths - ~(survey.has_final | terminated | (not loss.needs_rewards))
    if not usable.any():
        raise InputError(
            f"No step of {survey.name} has a next observation. Give each episode's final observation, "
            "or mark its last step as terminated."
        )
    return terminated, usable


def _steps_to_train_on(usable: np.ndarray, held_out: float, name: str) -> np.ndarray:
    """For each episode. The choice does not follow the run's seed, so that the validation losses of runs compare."""
    trained, episodes = usable.copy(), np.flatnonzero(usable)
    if held_out and len(episodes) > 1:
        count = min(max(1, round(held_out * len(episodes))), len(episodes) - 1)
        trained[make_generator(0, "validation").permutation(episodes)[:count]] = 0
        log.info(f"Validation holds out {count:,} of the episodes.")
    elif held_out:
        if usable.sum() < 2:
            raise InputError(f"{name} has one step, which leaves none to hold out. Set dataset.validation=0.")
        trained[episodes] = max(1, int((1 - held_out) * usable.sum()))
        log.info(f"Validation holds out the episode's last {(usable - trained).sum():,} steps.")
    return trained
