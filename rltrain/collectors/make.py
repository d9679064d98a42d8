"""Chooses and checks a collector."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

import torch

from rltrain.collectors.asynchronous import AsyncCollector
from rltrain.collectors.collector import Collector, Setup
from rltrain.collectors.on_ray import RayCollector, RaySettings
from rltrain.collectors.sync import ParallelBatch, SyncCollector
from rltrain.core.console import log
from rltrain.core.devices import allowed_cpus, device_of, require_memory
from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.origins import remembered
from rltrain.core.seeding import seed_isolated
from rltrain.core.settings import Count, NonNegative, Positive, Whole, checked
from rltrain.core.tree import without_nulls
from rltrain.distributed.process import StartMethod
from rltrain.distributed.workers import WorkerSettings
from rltrain.envs import EnvFactory
from rltrain.models import Actor, Policy
from rltrain.runtime import Runtime

_FEWEST_STEPS = 8  # in a default on-policy rollout, or thousands of envs would leave advantages one step to look ahead


@remembered
@standard_switches()
@checked
def make_collector(
    envs: EnvFactory,
    actor: Actor,
    *,
    kind: Literal["sync", "parallel", "async", "ray"] = "sync",
    frames_per_batch: Count | Literal["auto"] | None = None,
    init_random_frames: Whole = 0,
    num_workers: Count | None = None,
    max_lag: Whole | None = None,
    timeout: Positive = 60.0,
    start_method: StartMethod = "auto",
    address: str | None = None,
    resources: Mapping[str, NonNegative] | None = None,
    files: Sequence[str] | None = None,
    max_restarts: Whole | None = None,
    seed: Whole = 0,
    runtime: Runtime | None = None,
) -> Collector:
    """Open the envs, and make the collector in which ``actor``, the loss's own, plays them.

    ``frames_per_batch`` counts the frames of all envs together. By default it is the rollout length of an on-policy
    loss (2,048 for PPO) in whole steps, at least 8 in a tensor simulator, and otherwise one step of each env. The first
    ``init_random_frames`` frames have uniform random actions.

    ``kind`` says where the envs run: in this process (``sync``) or in workers.

    ``num_workers`` is by default one for each free CPU, or on a cluster for each env. ``async`` and ``ray`` collect
    ``max_lag`` (1) rollouts ahead of the learner. A worker counts as stuck after ``timeout`` seconds on one step.

    ``ray`` joins the cluster at ``address`` or starts its own. Each worker reserves ``resources`` (a CPU), gets the
    ``files`` that its envs read, and is replaced ``max_restarts`` (3) times.
    """
    if num_workers is not None and kind == "sync":
        raise InputError("collector=sync has no workers. Use collector=parallel, async or ray.")
    if max_lag is not None and kind not in ("async", "ray"):
        raise InputError(f"collector={kind} never lags. Use collector=async or ray with collector.max_lag.")
    for_ray = without_nulls({"address": address, "resources": resources, "files": files, "max_restarts": max_restarts})
    if for_ray and kind != "ray":
        raise InputError(f"collector.{next(iter(for_ray))} has no effect with collector={kind}. Use collector=ray.")
    if start_method != "auto" and kind == "ray":
        raise InputError("Ray starts the workers of collector=ray. Remove collector.start_method.")
    if kind == "parallel" and envs.traits.recordable:
        raise InputError(
            f"collector=parallel would step {envs.id} apart from the policy, which is many times slower than "
            "recording the two together. Use collector=sync, or async."
        )
    frames_per_batch = _fit_to_envs(frames_per_batch, envs, getattr(actor, "rollout_frames", None))
    rollout_bytes = frames_per_batch * envs.zero_frames(1).bytes()
    require_memory(2 * rollout_bytes, f"collector.frames_per_batch={frames_per_batch:,}", "Lower it.")
    seed_isolated(seed)
    policy = Policy(envs.transforms.to(device_of(actor)), actor)
    setup = Setup(envs, policy, runtime or Runtime("auto", device_of(actor)), frames_per_batch, init_random_frames)
    lag, spare_cpus = without_nulls({"max_lag": max_lag}), allowed_cpus() - torch.get_num_threads()
    if kind == "ray":
        count = _count_workers(num_workers, envs.num_envs, free_cpus=envs.num_envs if address else spare_cpus)
        return RayCollector(setup, RaySettings(count, timeout, **for_ray), seed, **lag)
    if kind == "async":
        count = _count_workers(num_workers, envs.num_envs, free_cpus=spare_cpus)
        return AsyncCollector(setup, WorkerSettings(count, timeout, start_method), seed, **lag)
    if kind == "parallel":
        count = _count_workers(num_workers, envs.num_envs, free_cpus=allowed_cpus())  # the learner waits for them
        settings = WorkerSettings(count, timeout, start_method)
        return SyncCollector(setup, partial(ParallelBatch, envs, settings, seed, setup.runtime.name == "eager"), seed)
    return SyncCollector(setup, partial(envs.open, device=device_of(actor)), seed)


def _fit_to_envs(frames_per_batch: int | Literal["auto"] | None, envs: EnvFactory, on_policy_frames: int | None) -> int:
    """An on-policy loss leaves its rollout length on its actor."""
    num_envs = envs.num_envs
    fewest_steps = _FEWEST_STEPS if on_policy_frames and envs.gives_tensors else 1
    if frames_per_batch is None or frames_per_batch == "auto":
        return max(fewest_steps, math.ceil((on_policy_frames or 1) / num_envs)) * num_envs
    if frames_per_batch % num_envs and envs.sets_own_size:  # no default can know that size
        frames_per_batch = max(fewest_steps, math.ceil(frames_per_batch / num_envs)) * num_envs
        log.info(f"collector.frames_per_batch is rounded up to {frames_per_batch:,}: whole steps of {num_envs} envs.")
    if frames_per_batch % num_envs:
        nearest = max(1, round(frames_per_batch / num_envs)) * num_envs
        raise InputError(
            f"collector.frames_per_batch={frames_per_batch} must be a multiple of env.num_envs={num_envs}, "
            f"such as {nearest}."
        )
    return frames_per_batch


def _count_workers(asked: int | None, num_envs: int, free_cpus: int) -> int:
    if asked is not None and asked > num_envs:
        log.warning(
            f"collector.num_workers={asked} is more than env.num_envs={num_envs}, and a worker needs an env: "
            f"using {num_envs}. Raise env.num_envs to use them all."
        )
    return min(asked or max(1, free_cpus), num_envs)
