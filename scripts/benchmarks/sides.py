"""The contenders: how each library is started on a piece of work, and which figure is read from it."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any

from benchmarks.measure import Command, Result
from benchmarks.probes import Workload

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
UNOBSERVED = (
    "logger=none recorder.episodes=0 recorder.interval=0 trainer.progress=false trainer.checkpoint_interval=0 "
    "trainer.log_interval=1000000"
)
DATA_FILES = {"d4rl": "noise.hdf5", "minari": "noise-v0", "table": "noise.csv"}


@dataclass(frozen=True)
class Side:
    label: str
    command: Command
    estimate: float  # seconds for one measurement
    figure: Callable[[Result], float] = itemgetter("rate")
    once: bool = False  # measured once, unless it turns out to be the fastest peer
    aside: bool = False  # shown, but not a candidate for the fastest peer
    build: Command | None = None  # runs ahead of each measurement, in its folder, to fill a cache or write data


def probe(module: str, function: str, *, peer: bool = False, cores: int = 1, **arguments: Any) -> Command:
    """A call of a function in probes/. ``seed=...`` stands for the seed of each repeat."""
    text = json.dumps(arguments, default=lambda _: "SEED").replace('"SEED"', "SEED")
    variables = dict.fromkeys(THREAD_VARIABLES, str(cores))
    return Command(["-m", "benchmarks.probes", module, function, text], peer, variables, cores)


def rltrain(overrides: str, hook: str, *, cores: int = 1, copies: int = 1, **settings: Any) -> Command:
    """The command itself, with a hook from probes/hooks.py. It chooses its own threads."""
    added = {"_target_": f"benchmarks.probes.hooks.{hook}", **settings}
    hooks = [f"+trainer.hooks.probe.{key}={value}" for key, value in added.items()]
    arguments = ["-m", "rltrain", *overrides.split(), "seed=SEED", "hydra.run.dir=FOLDER", *hooks]
    return Command(arguments, cores=cores, copies=copies)


def rltrain_on(work: Workload, runtime: str = "native", cores: int = 1, more: str = "") -> Command:
    settings = f"{settings_for(work)} runtime={runtime} {more}"
    return rltrain(settings, "SteadyRate", cores=cores, start=work.warm_up, end=work.warm_up + work.frames)


def ranks_on(work: Workload, ranks: int, more: str = "") -> Command:
    """A core for each rank. They share out the envs and each batch, and so learn as one process does."""
    shares = {name: getattr(work, name) // ranks for name in ("num_envs", "frames_per_batch", "batch_size")}
    more += " threads=1" if work.algorithm == "ppo" else f" threads=1 trainer.updates_per_frame={ranks}"
    command = rltrain_on(replace(work, **shares), cores=ranks, more=more)
    torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return replace(command, arguments=[*torchrun, *command.arguments])


def settings_for(work: Workload) -> str:
    transforms, layers = ("atari", "") if work.atari else ("none", f"{work.width},{work.width}")
    return (
        f"loss={work.algorithm} transforms={transforms} env.id={work.env_id} env.num_envs={work.num_envs} "
        f"model.hidden_sizes=[{layers}] trainer.batch_size={work.batch_size} "
        f"collector.frames_per_batch={work.frames_per_batch} collector.init_random_frames={work.random_frames} "
        f"trainer.total_frames=1e9 {UNOBSERVED}"  # the hook stops it, ahead of the last save
    )


def generated(kind: str, frames: int, observation_size: int, action_size: int) -> tuple[Command, str]:
    """What writes a dataset, and the settings with which rltrain trains on all of it."""
    sizes = {"frames": frames, "observation_size": observation_size, "action_size": action_size}
    settings = f"dataset={kind} dataset.path={DATA_FILES[kind]} dataset.validation=0 transforms=none {UNOBSERVED}"
    if kind == "table":
        for name, size in (("obs", observation_size), ("action", action_size)):
            settings += f" dataset.{name}=[{','.join(f'{name}{place}' for place in range(size))}]"
        settings += " dataset.reward=reward dataset.episode=episode"
    return probe("data", "write", kind=kind, path=DATA_FILES[kind], **sizes), settings


def rltrain_offline(work: Workload, data: str) -> Command:
    settings = (
        f"loss={work.algorithm} {data} model.hidden_sizes=[{work.width},{work.width}] "
        f"trainer.batch_size={work.batch_size} trainer.total_updates=1e9 transforms=none"
    )
    return rltrain(settings, "SteadyRate", start=work.warm_up, end=work.warm_up + work.frames)


def d3rlpy_on(work: Workload) -> Command:
    return probe("d3rlpy_offline", "train", peer=True, seed=..., path=DATA_FILES["d4rl"], **asdict(work))


def sb3_on(work: Workload, cores: int = 1, **more: Any) -> Command:
    return probe("baselines", "sb3", peer=True, cores=cores, seed=..., **more, **asdict(work))


def sbx_on(work: Workload, cores: int = 1, inline: bool = False, **more: Any) -> Command:
    command = probe("baselines", "sbx", peer=True, cores=cores, seed=..., inline=inline, **more, **asdict(work))
    # XLA sizes its pool by the affinity. Torch only holds SBX's batches, and its idle threads would spin on a core.
    command.variables.update(dict.fromkeys(THREAD_VARIABLES, "1"), JAX_PLATFORMS="cpu")
    if inline:  # no work is handed to other threads, which may suit one core
        command.variables["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false"
    return command


def rejax_on(work: Workload, inline: bool = False, **settings: Any) -> Command:
    command = probe("rejax_ppo", "train", peer=True, seed=..., **settings, **asdict(work))
    command.variables["JAX_PLATFORMS"] = "cpu"
    if inline:
        command.variables.update(XLA_FLAGS="--xla_cpu_multi_thread_eigen=false", JAX_CPU_ENABLE_ASYNC_DISPATCH="false")
    return command


def rltools_on(work: Workload, function: str, settings: dict[str, Any]) -> Command:
    command = probe("rltools_loop", function, peer=True, seed=..., settings=settings, **asdict(work))
    command.variables["RL_TOOLS_FORCE_MKL"] = "1"  # or it would go on without
    return command


def torchrl_redq_on(work: Workload, variant: str) -> Command:
    return probe("torchrl_redq", "train", peer=True, seed=..., variant=variant, **asdict(work))
