"""Everything that is measured, in the order in which it runs."""

from dataclasses import dataclass, replace
from operator import itemgetter

from benchmarks.measure import Command, Result
from benchmarks.probes import Workload
from benchmarks.sides import Side, probe, rejax_on, rltrain, rltrain_on, sb3_on, sbx_on, settings_for, torchrl_redq_on

CHEETAH = "HalfCheetah-v5"
# Two rollouts of warm-up, since JAX compiles again once the first update has changed the types in its state.
PPO_PENDULUM = Workload("ppo", "Pendulum-v1", 64, 64, frames_per_batch=4096, warm_up=8192, frames=20480, num_envs=4)
PPO_CHEETAH = Workload("ppo", CHEETAH, 64, 64, frames_per_batch=2048, warm_up=4096, frames=8192)
SAC = Workload("sac", CHEETAH, 256, 256, frames_per_batch=1, random_frames=512, warm_up=592, frames=400)
DDPG = replace(SAC, algorithm="ddpg", frames=500)
# Four frames of warm-up, to pass the early checks of a recording. Later ones come at 1% of the time.
REDQ = replace(SAC, algorithm="redq", warm_up=516, frames=12)
# So few updates that collecting is much of the work. 74 rollouts are the first whole number past 300,000 frames.
LIGHT_PPO = replace(PPO_PENDULUM, batch_size=256, frames=74 * 4096)
LIGHT = {"epochs": 2, "gamma": 0.9}
LIGHT_ON_TWIN = "env.backend=tensor trainer.epochs={epochs} loss.gamma={gamma}".format_map(LIGHT)

# The products of 256x256 matrices: forward, the actor twice and two critics three times; backward, the critics'
# weights and inputs, their inputs again for the actor, and the actor's weights and inputs.
SAC_UPDATE_GIGAFLOP = (2 + 6 + 4 + 2 + 2) * 2 * 256**3 / 1e9
ONLY_AVX2 = {
    "RLTRAIN_INSTRUCTION_SET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


@dataclass(frozen=True)
class Row:
    """The first side against the best of the others. A row of one side is a study, in a table of its own."""

    name: str
    title: str
    sides: list[Side]
    section: str = "peers"  # its table in docs/benchmarks.md
    unit: str = "frames/s"  # more is better, except for "s"
    variant: bool = False  # of another row, so the chart leaves it out


def all_rows(quick: bool, avx512: bool = True) -> list[Row]:
    """``quick`` makes each just long enough to show that it works. ``avx512`` adds the rows that do without it."""
    works = [PPO_PENDULUM, PPO_CHEETAH, SAC, DDPG, REDQ, LIGHT_PPO]
    if quick:
        works = [replace(work, frames=work.frames_per_batch) for work in works]
    ppo_pendulum, ppo_cheetah, sac, ddpg, redq, light_ppo = works
    one_core = [
        _ppo("ppo_pendulum", "PPO Pendulum", ppo_pendulum, eager=True),
        _ppo("ppo_halfcheetah", "PPO HalfCheetah", ppo_cheetah),
        _off_policy("sac", "SAC HalfCheetah", sac, eager=True),
        _off_policy("ddpg", "DDPG HalfCheetah", ddpg),
    ]
    return [
        *one_core,
        _off_policy("sac_two_cores", "SAC HalfCheetah, two cores", sac, cores=2),
        _redq(redq),
        *_light_ppo(light_ppo),
        _to_score("ppo", 4096, 30, quick),
        _to_score("sac", 500, 80, quick),
        _replay("memory", "uniform", "memory", quick),
        _replay("memmap", "uniform", "memmap", quick),
        _replay("prioritized", "prioritized", "memory", quick),
        *(_only_avx2(row) for row in one_core if avx512),
        _peak(sac),
        _start_up(),
        *(_threads(work, copies, 3 if quick else 16) for work in (sac, ppo_pendulum) for copies in (1, 2)),
        *_studies(quick),
        *(_many_envs(light_ppo, count) for count in (256, 1024, 4096, 16384, 65536)[: 2 if quick else None]),
        _grouped(replace(sac, frames_per_batch=16, frames=max(16, sac.frames))),
    ]


def _eager(work: Workload) -> Side:
    return Side("rltrain, `runtime=eager`", rltrain_on(work, "eager"), 10, aside=True)


def _sbx_inline(work: Workload) -> Side:
    return Side("SBX, inline", sbx_on(work, inline=True), 22)


def _ppo(name: str, title: str, work: Workload, eager: bool = False) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work), 5),
        Side("SBX", sbx_on(work), 23),
        Side("SB3", sb3_on(work), 11, once=True),
    ]
    return Row(name, title, sides + [_sbx_inline(work)] + [_eager(work)] * eager)


def _off_policy(name: str, title: str, work: Workload, cores: int = 1, eager: bool = False) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work, cores=cores), 6),
        Side("SBX", sbx_on(work, cores), 21),
        Side("SB3", sb3_on(work, cores), 11, once=True),
    ]
    return Row(name, title, sides + [_sbx_inline(work)] * (cores == 1) + [_eager(work)] * eager)


def _grouped(work: Workload) -> Row:
    sides = [Side("rltrain", rltrain_on(work), 6), Side("SBX", sbx_on(work), 21)]
    return Row("sac_grouped", "SAC HalfCheetah, 16 frames and then 16 updates", sides, variant=True)


def _redq(work: Workload) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work), 8),
        Side("TorchRL", torchrl_redq_on(work, "deprecated"), 19),
        Side("TorchRL, `REDQLoss`", torchrl_redq_on(work, "current"), 27, once=True),
        Side("TorchRL, private critic loss", torchrl_redq_on(work, "split"), 16, once=True, aside=True),
    ]
    return Row("redq", "REDQ HalfCheetah", sides)


def _light_ppo(work: Workload) -> list[Row]:
    def sides(work: Workload, figure: str) -> list[Side]:
        return [
            Side("rltrain", rltrain_on(work, more=LIGHT_ON_TWIN), 5, itemgetter(figure)),
            Side("Rejax", rejax_on(work, **LIGHT), 15, itemgetter(figure)),
            Side("Rejax, inline", rejax_on(work, inline=True, **LIGHT), 15, itemgetter(figure)),
        ]

    return [
        Row("ppo_light", "Light PPO, batched Pendulum", sides(work, "rate")),
        Row("ppo_light_whole", "Light PPO, from launch to exit", sides(replace(work, warm_up=0), "seconds"), unit="s"),
    ]


def _many_envs(work: Workload, count: int) -> Row:
    rollout = 16 * count
    work = replace(work, num_envs=count, frames_per_batch=rollout, warm_up=rollout, frames=max(2 * rollout, 2**18))
    sides = [Side("rltrain", rltrain_on(work, more=LIGHT_ON_TWIN), 4 + count / 8000, once=True)]
    return Row(f"envs_{count}", f"Light PPO with {count:,} envs", sides, "envs")


def _to_score(algorithm: str, interval: int, sb3_estimate: float, quick: bool) -> Row:
    def seconds(result: Result) -> float:
        return result["seconds"] - result["scoring_seconds"]

    rule = {"target": -2000 if quick else -200, "interval": interval}
    theirs = probe("baselines", "sb3_to_score", peer=True, seed=..., algorithm=algorithm, **rule)
    sides = [
        Side("rltrain", rltrain(f"+experiment={algorithm}_pendulum", "StopAtScore", **rule), 9, seconds),
        Side("SB3", theirs, sb3_estimate, seconds, once=algorithm == "sac"),
    ]
    title = f"{algorithm.upper()} Pendulum, from launch to {rule['target']}"
    return Row(f"{algorithm}_to_score", title, sides, unit="s")


def _replay(name: str, kind: str, storage: str, quick: bool) -> Row:
    work = {"seed": ..., "env_id": CHEETAH, "kind": kind, "storage": storage, "size": 100_000, "batch_size": 256}
    work["calls"] = 100 if quick else 8000
    sides = [
        Side("rltrain", probe("replay", "rate", **work), 4),
        Side("TorchRL", probe("torchrl_replay", "rate", peer=True, **work), 7),
    ]
    return Row(f"replay_{name}", f"Replay add and sample, {name}", sides, unit="rounds/s")


def _only_avx2(row: Row) -> Row:
    def limited(command: Command) -> Command:
        xla = f"{command.variables.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()
        return replace(command, variables=command.variables | ONLY_AVX2 | {"XLA_FLAGS": xla})

    sides = [replace(side, command=limited(side.command)) for side in row.sides if not side.aside]
    return Row(f"{row.name}_avx2", f"{row.title}, AVX2 only", sides, variant=True)


def _peak(work: Workload) -> Row:
    def gigaflops(result: Result) -> float:
        return SAC_UPDATE_GIGAFLOP * result["work"]["critic steps"] / result["update_seconds"]

    sides = [Side("SAC update", rltrain_on(work), 6, gigaflops), Side("multiply-adds", probe("peak", "gigaflops"), 1)]
    return Row("peak", "Share of the core's peak", sides, "runtime", "GFLOP/s")


def _start_up() -> Row:
    seconds = itemgetter("reported_after")
    sides = [
        Side("rltrain's first iteration", rltrain("+experiment=ppo_pendulum", "StopAtOnce"), 4, seconds),
        Side("importing torch and tensordict", probe("imports", "only"), 3, seconds),
    ]
    return Row("start_up", "Start-up", sides, "runtime", "s")


def _threads(work: Workload, copies: int, seconds: int) -> Row:
    turns = rltrain(settings_for(work), "ThreadTurns", cores=2, copies=copies, start=work.warm_up, seconds=seconds)
    sides = [Side("rltrain", turns, seconds + 4, lambda result: result["auto"] / result["one"])]
    name, runs = ("alone", "one run") if copies == 1 else ("paired", "each of two runs")
    title = f"{work.algorithm.upper()} {work.env_id.partition('-')[0]}, {runs} on two cores"
    return Row(f"threads_{work.algorithm}_{name}", title, sides, "threads")


def _studies(quick: bool) -> list[Row]:
    less = 10 if quick else 1
    sizes, turns = [100_000 // less, 1_000_000 // less], {"rollouts": 1, "turns": 1 if quick else 41}
    collectors = probe("collectors", "compare", cores=2, env_id="Hopper-v5", num_envs=16, workers=2, **turns)
    twin = probe("collectors", "twin", env_id="Pendulum-v1", num_envs=256, turns=1 if quick else 21)
    growth = probe("replay", "growth", env_id="Pendulum-v1", sizes=sizes, batch_size=256, calls=500 // less)
    atari = probe("replay", "atari_memory", frames=100_000 // less)
    return [
        Row(name, title, [Side("rltrain", command, estimate, once=True)], section=name)
        for name, title, command, estimate in (
            ("collectors", "Collectors beside a bare loop", collectors, 30),
            ("twin", "Collecting from a twin beside a bare loop", twin, 30),
            ("replay_growth", "Replay as it grows", growth, 12),
            ("atari_memory", "Replay's memory for Atari", atari, 8),
        )
    ]
