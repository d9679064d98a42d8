"""Chooses and checks a replay buffer, and the sampler for a loss."""

from pathlib import Path
from typing import Annotated, Literal

from rltrain.core.console import log
from rltrain.core.devices import require_memory
from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.origins import remembered
from rltrain.core.seeding import make_generator
from rltrain.core.settings import Count, Fraction, Positive, Rule, Whole, checked
from rltrain.core.tree import without_nulls
from rltrain.envs import EnvFactory
from rltrain.losses import Loss
from rltrain.models.memory import memories_in
from rltrain.replay.buffer import ReplayBuffer
from rltrain.replay.chunks import ChunkSampler
from rltrain.replay.epochs import EpochSampler
from rltrain.replay.prioritized import PrioritizedBuffer, PrioritySampler, SumTree
from rltrain.replay.replay_sampler import ReplaySampler, UpdateRate
from rltrain.replay.ring import Ring
from rltrain.replay.sampler import Sampler
from rltrain.replay.sequences import SequenceSampler
from rltrain.replay.storage import MainMemory, ScratchFiles
from rltrain.runtime import Runtime

_ON_POLICY_STEPS, _OFF_POLICY_STEPS = 16, 8  # of a memory's sequences, by default
_AT_MOST_1000 = Rule(lambda value: value <= 1000, "at most 1000")
_Folder = Annotated[Path, Rule(lambda value: isinstance(value, Path), "a path")]


@remembered
@standard_switches()
@checked
def make_replay_buffer(
    envs: EnvFactory,
    *,
    kind: Literal["uniform", "prioritized"] = "uniform",
    size: Count = 1_000_000,
    n_step: Annotated[Count, _AT_MOST_1000] = 1,
    storage: Literal["memory", "memmap"] = "memory",
    scratch_dir: str | _Folder | None = None,
    prefetch: Annotated[Whole, _AT_MOST_1000] = 0,
    alpha: Fraction | None = None,
    beta: Fraction | None = None,
    final_beta: Fraction | None = None,
    eps: Positive | None = None,
    seed: Whole = 0,
) -> ReplayBuffer:
    """Make a replay buffer for the latest ``size`` frames of ``envs``.

    A sampled transition sums the rewards of up to ``n_step`` steps. With ``storage="memmap"`` the frames are kept in a
    file in ``scratch_dir``, and ``prefetch`` samples can be read ahead on a thread.

    Only a prioritized buffer takes the other four. A frame's priority is ``(abs(error) + eps) ** alpha``, by default
    with 1e-6 and 0.6. The exponent of the importance weights goes from ``beta`` (0.4) to ``final_beta`` (1).
    """
    priorities = without_nulls({"alpha": alpha, "beta": beta, "final_beta": final_beta, "eps": eps})
    if kind == "uniform" and priorities:
        raise InputError(f"replay_buffer.{next(iter(priorities))} needs replay_buffer=prioritized.")
    setting = f"replay_buffer.size={size:,}"
    if size < envs.num_envs:
        log.warning(
            f"{setting} is less than one step of the {envs.num_envs:,} envs, so the frames of the first "
            f"{envs.num_envs - size:,} are never learned from. Raise it to many times env.num_envs."
        )
    tree_bytes = size * SumTree.BYTES_PER_LEAF if kind == "prioritized" else 0
    if storage == "memmap":
        require_memory(tree_bytes, f"{setting}, for its priorities alone,", "Lower it.")
    place = ScratchFiles(setting, scratch_dir) if storage == "memmap" else MainMemory(setting, tree_bytes)
    ring = Ring(envs.schema, envs.num_envs, size, n_step, place)
    buffer_class = PrioritizedBuffer if kind == "prioritized" else ReplayBuffer
    return buffer_class(ring, make_generator(seed, "replay"), prefetch, **priorities)


def make_sampler(
    loss: Loss,
    buffer: ReplayBuffer | None,
    batch_size: int,
    epochs: int | None,
    updates_per_frame: float | None,
    seed: int,
    runtime: Runtime | None = None,
    frames_per_batch: int = 1,
) -> Sampler:
    """An on-policy loss's passes over a rollout run on ``runtime``, or eagerly without one."""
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
    if memory is None:
        sampler = ReplaySampler(buffer, batch_size, frames_per_batch, **given)
    else:
        length = memory.settings.sequence_length or _OFF_POLICY_STEPS
        burn_in = memory.cell.burn_in if memory.settings.burn_in is None else memory.settings.burn_in
        sampler = SequenceSampler(buffer, batch_size, length, burn_in, **given)
        log.info(f"Each update learns from {sampler.describe()}.")
    return PrioritySampler(sampler) if isinstance(buffer, PrioritizedBuffer) else sampler
