"""Chooses and checks a replay buffer, and the sampler for a loss."""

from pathlib import Path
from typing import Annotated, Literal

from rltrain.core.console import log
from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError
from rltrain.core.frames import Schema
from rltrain.core.isolation import standard_switches
from rltrain.core.origins import origin_of, remembered
from rltrain.core.seeding import make_generator
from rltrain.core.settings import Count, Fraction, Positive, Rule, Whole, checked
from rltrain.core.tree import without_nulls
from rltrain.envs import EnvFactory
from rltrain.envs.goals import Goals
from rltrain.losses import Loss
from rltrain.models.memory import memories_in
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.chunks import ChunkSampler
from rltrain.replay.epochs import EpochSampler
from rltrain.replay.hindsight import Hindsight, Strategy
from rltrain.replay.mixing import MixSampler
from rltrain.replay.prioritized import PrioritizedBuffer, PrioritySampler, SumTree
from rltrain.replay.replay_sampler import ReplaySampler, UpdateRate
from rltrain.replay.ring import FixedRing, Ring
from rltrain.replay.sampler import Sampler
from rltrain.replay.sequences import SequenceSampler
from rltrain.replay.storage import MainMemory, MemoryThenFiles, ScratchFiles
from rltrain.runtime import Runtime

_ON_POLICY_STEPS, _OFF_POLICY_STEPS = 16, 8  # of a memory's sequences, by default
_AT_MOST_1000 = Rule(lambda value: value <= 1000, "at most 1000")
_OF_PRIORITIES, _OF_HINDSIGHT = (
    ("alpha", "beta", "final_beta", "eps"),
    ("strategy", "relabel_share", "success_ends_episode"),
)
_Folder = Annotated[Path, Rule(lambda value: isinstance(value, Path), "a path")]


@remembered
@standard_switches()
@checked
def make_replay_buffer(
    envs: EnvFactory,
    *,
    kind: Literal["uniform", "prioritized", "hindsight"] = "uniform",
    size: Count = 1_000_000,
    n_step: Annotated[Count, _AT_MOST_1000] = 1,
    storage: Literal["memory", "memmap"] = "memory",
    scratch_dir: str | _Folder | None = None,
    prefetch: Annotated[Whole, _AT_MOST_1000] = 0,
    alpha: Fraction | None = None,
    beta: Fraction | None = None,
    final_beta: Fraction | None = None,
    eps: Positive | None = None,
    strategy: Strategy | None = None,
    relabel_share: Fraction | None = None,
    success_ends_episode: bool | None = None,
    seed: Whole = 0,
) -> ReplayBuffer:
    """Make a replay buffer for the latest ``size`` frames of ``envs``.

    A sampled transition sums the rewards of up to ``n_step`` steps. With ``storage="memmap"`` the frames are kept in a
    file in ``scratch_dir``, and ``prefetch`` samples can be read ahead on a thread.

    A prioritized buffer takes the next four. A frame's priority is ``(abs(error) + eps) ** alpha``, by default
    with 1e-6 and 0.6. The exponent of the importance weights goes from ``beta`` (0.4) to ``final_beta`` (1).

    A hindsight buffer gives the ``relabel_share`` (0.8) of each sample the achieved goal of another frame of the same
    episode, which the ``strategy`` ("future") chooses. For an env without ``compute_terminated``,
    ``success_ends_episode`` says whether reaching a goal terminates, by default as the env's own episodes show. It is
    prioritized too if it is given any of the four.
    """
    priorities = without_nulls({"alpha": alpha, "beta": beta, "final_beta": final_beta, "eps": eps})
    if kind == "uniform" and priorities:
        raise InputError(f"replay_buffer.{next(iter(priorities))} needs replay_buffer=prioritized.")
    goals = without_nulls(dict(zip(_OF_HINDSIGHT, (strategy, relabel_share, success_ends_episode), strict=True)))
    if kind != "hindsight" and goals:
        raise InputError(f"replay_buffer.{next(iter(goals))} needs replay_buffer=hindsight.")
    if kind == "hindsight" and prefetch:
        raise InputError("replay_buffer=hindsight relabels a sample as it is drawn. Remove replay_buffer.prefetch.")
    setting = f"replay_buffer.size={size:,}"
    if size < envs.num_envs:
        log.warning(
            f"{setting} is less than one step of the {envs.num_envs:,} envs, so the frames of the first "
            f"{envs.num_envs - size:,} are never learned from. Raise it to many times env.num_envs."
        )
    is_prioritized = kind == "prioritized" or bool(priorities)
    tree_bytes = size * SumTree.BYTES_PER_LEAF if is_prioritized else 0
    if storage == "memmap":
        require_memory(tree_bytes, f"{setting}, for its priorities alone,", "Lower it.")
    place = ScratchFiles(setting, scratch_dir) if storage == "memmap" else MainMemory(setting, tree_bytes)
    ring = Ring(envs.schema, envs.num_envs, size, n_step, place)
    buffer_class = PrioritizedBuffer if is_prioritized else ReplayBuffer
    buffer = buffer_class(ring, generator := make_generator(seed, "replay"), prefetch, **priorities)
    buffer.continuous = envs.spaces.specs.action.continuous
    if kind == "hindsight":
        buffer.hindsight = Hindsight(ring, Goals(envs), generator, **goals)
    return buffer


def make_fixed_buffer(
    schema: Schema, size: int, like: ReplayBuffer | None, seed: int, for_training: bool = True
) -> ReplayBuffer:
    """For the ``size`` frames of a dataset, with the other settings that ``like`` was made with."""
    given = without_nulls(origin.arguments if (origin := origin_of(like)) else {})
    place = ScratchFiles if given.get("storage") == "memmap" else MemoryThenFiles
    storage = place(f"A dataset of {size:,} frames", given.get("scratch_dir"))
    ring = FixedRing(schema, 1, size, 1 if like is None else like.n_step, storage)
    priorities, goals = ({key: given[key] for key in keys if key in given} for keys in (_OF_PRIORITIES, _OF_HINDSIGHT))
    generator, prefetch = make_generator(seed, "dataset"), given.get("prefetch", 0) * for_training
    is_prioritized = for_training and isinstance(like, PrioritizedBuffer)
    buffer = (
        PrioritizedBuffer(ring, generator, prefetch, **priorities)
        if is_prioritized
        else ReplayBuffer(ring, generator, prefetch)
    )
    if like is not None and like.hindsight:  # with the same goals, so that what the data show of success holds for all
        buffer.hindsight = Hindsight(ring, like.hindsight.goals, generator, **goals)
        buffer.hindsight.checked = 0 if for_training else size
    return buffer


def make_sampler(
    loss: Loss,
    buffer: ReplayBuffer | None,
    batch_size: int,
    epochs: int | None,
    updates_per_frame: float | None,
    seed: int,
    runtime: Runtime | None = None,
    frames_per_batch: int = 1,
    mixed_with: tuple[ReplayBuffer, float] | None = None,
) -> Sampler:
    """An on-policy loss's passes over a rollout run on ``runtime``, or eagerly without one.

    ``mixed_with`` is a dataset's buffer, and its share of each batch.
    """
    name, given = type(loss).__name__, without_nulls({"epochs": epochs, "updates_per_frame": updates_per_frame})
    memory = next(iter(memories_in(loss)), None)
    if loss.on_policy:
        if buffer is not None:
            raise InputError(f"{name} learns from fresh rollouts only. Use replay_buffer=none.")
        if updates_per_frame is not None:
            raise InputError(f"{name} is on-policy: set trainer.epochs, not trainer.updates_per_frame.")
        if memory is None:
            return EpochSampler(batch_size, seed, **given, runtime=runtime)
        if memory.settings.burn_in:
            log.warning(f"memory.burn_in has no effect: {name} is on-policy, so its sequences start from stored state.")
        length = memory.settings.sequence_length or _ON_POLICY_STEPS
        return ChunkSampler(batch_size, seed, length, **given, runtime=runtime)
    if epochs is not None:
        raise InputError(f"{name} is off-policy: set trainer.updates_per_frame, not trainer.epochs.")
    if buffer is None:
        return UpdateRate(batch_size, **given)
    if mixed_with is None:
        sampler = replay_sampler(loss, buffer, batch_size, frames_per_batch, **given)
    elif 0 < (rows := round(mixed_with[1] * batch_size)) < batch_size:
        own = replay_sampler(loss, buffer, batch_size - rows, frames_per_batch, **given)
        sampler = MixSampler(own, data := replay_sampler(loss, mixed_with[0], rows, frames_per_batch, **given))
        sizes = [vars(each.layers[-1])["batch_size"] for each in (data, own)]
        log.info(f"Each batch has {sizes[0]:,} rows from the dataset and {sizes[1]:,} from replay.")
    else:
        raise InputError(f"dataset.share={mixed_with[1]} of trainer.batch_size={batch_size} leaves one side no rows.")
    if isinstance(sequences := sampler.layers[-1], SequenceSampler):
        log.info(f"Each update learns from {sequences.describe()}{', and more of the dataset' * bool(mixed_with)}.")
    return sampler


def replay_sampler(
    loss: Loss, buffer: ReplayBuffer, batch_size: int, frames_per_batch: int = 1, **rate: float
) -> Sampler:
    if (memory := next(iter(memories_in(loss)), None)) is None:
        sampler = ReplaySampler(buffer, batch_size, frames_per_batch, **rate)
    else:
        length = memory.settings.sequence_length or _OFF_POLICY_STEPS
        burn_in = memory.cell.burn_in if memory.settings.burn_in is None else memory.settings.burn_in
        sampler = SequenceSampler(buffer, batch_size, length, burn_in, **rate)
    return PrioritySampler(sampler) if isinstance(buffer, PrioritizedBuffer) else sampler
