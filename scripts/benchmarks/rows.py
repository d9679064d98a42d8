"""Everything that is measured, in the order in which it runs."""

from dataclasses import asdict, dataclass, replace
from operator import itemgetter

from benchmarks.measure import Command, Result
from benchmarks.probes import Workload
from benchmarks.sides import (
    Side,
    d3rlpy_on,
    generated,
    probe,
    ranks_on,
    rejax_on,
    rltools_on,
    rltrain,
    rltrain_offline,
    rltrain_on,
    sb3_on,
    sbx_on,
    settings_for,
    torchrl_redq_on,
)

CHEETAH, PONG = "HalfCheetah-v5", "PongNoFrameskip-v4"
# Two rollouts of warm-up, since JAX compiles again once the first update has changed the types in its state.
PPO_PENDULUM = Workload("ppo", "Pendulum-v1", 64, 64, frames_per_batch=4096, warm_up=8192, frames=20480, num_envs=4)
PPO_CHEETAH = Workload("ppo", CHEETAH, 64, 64, frames_per_batch=2048, warm_up=4096, frames=8192)
SAC = Workload("sac", CHEETAH, 256, 256, frames_per_batch=1, random_frames=512, warm_up=592, frames=400)
DDPG = replace(SAC, algorithm="ddpg", frames=500)
TQC = replace(SAC, algorithm="tqc", frames=300)
SMALL_SAC = Workload("sac", "Pendulum-v1", 64, 100, frames_per_batch=1, random_frames=100, warm_up=200, frames=9800)
# Both warm up until rltrain's early checks of a recording are over, as SAC does.
PPO_PONG = Workload("ppo", PONG, 512, 256, frames_per_batch=1024, warm_up=2048, frames=1024, num_envs=8)
DQN_PONG = Workload("dqn", PONG, 512, 32, frames_per_batch=4, random_frames=256, warm_up=576, frames=400)
# Four frames of warm-up, to pass the early checks of a recording. Later ones come at 1% of the time.
REDQ = replace(SAC, algorithm="redq", warm_up=516, frames=12)
# With no env, a frame is an update.
OFFLINE = Workload("td3_bc", "", 256, 256, frames_per_batch=1, warm_up=80, frames=400)
# So few updates that collecting is much of the work. 74 rollouts are the first whole number past 300,000 frames.
LIGHT_PPO = replace(PPO_PENDULUM, batch_size=256, frames=74 * 4096)
LIGHT = {"epochs": 2, "gamma": 0.9}
LIGHT_ON_TWIN = "env.backend=tensor trainer.epochs={epochs} loss.gamma={gamma}".format_map(LIGHT)

RECURRENT_PPO = Workload("ppo", "CartPole-v1", 64, 256, frames_per_batch=256, warm_up=1024, frames=4096, num_envs=8)
# As sb3-contrib's networks: the cell reads the observation alone, and one hidden layer reads the cell alone.
WITH_LSTM = "memory=lstm memory.size=64 memory.sequence_length=32 memory.last_action=false memory.skip=false"

# BenchMARL's defaults. One rollout is timed, after one of warm-up.
MAPPO = Workload("mappo", "balance", 256, 400, frames_per_batch=6000, warm_up=6000, frames=6000, num_envs=10)
ON_VMAS = "env.backend=vmas env.max_episode_steps=100"
# As BenchMARL's networks: no agent is told its index, and the critic reads all observations and nothing else.
AS_BENCHMARL = (
    "agents.index=false loss.critic_keys=[state] loss.lr=5e-5 loss.adam_eps=1e-6 loss.gae_lambda=0.9 "
    "loss.value_coef=1 loss.max_grad_norm=5 loss.normalize_advantage=false"
)
MANY_AGENTS = Workload("mappo", "balance", 64, 400, frames_per_batch=2000, warm_up=2000, frames=4000, num_envs=100)

# The same further settings in rltrain's words and in SB3's, by algorithm. DQN explores as it does late in a run,
# since SB3 and SBX skip the network for a random action.
ON_PONG = {
    "ppo": (
        "trainer.epochs=4 loss.clip=0.1 loss.entropy_coef=0.01 loss.lr=2.5e-4",
        {"n_epochs": 4, "clip_range": 0.1, "ent_coef": 0.01, "learning_rate": 2.5e-4},
    ),
    "dqn": (
        "loss.double_q=false loss.dueling=false loss.lr=1e-4 loss.epsilon=0.05 loss.tau=1 loss.target_interval=250 "
        "replay_buffer.size=100000",
        {
            "gradient_steps": 1,
            "exploration_initial_eps": 0.05,
            "target_update_interval": 1000,
            "buffer_size": 100_000,
            "optimize_memory_usage": True,
            "replay_buffer_kwargs": {"handle_timeout_termination": False},  # which the line above requires
        },
    ),
}
# Likewise in RLtools' words. Its networks and its SAC are left at their defaults, and rltrain follows them.
BESIDE_RLTOOLS = {
    "ppo": (
        "model.activation=relu loss.lr=1e-3 trainer.epochs={epochs} loss.gamma={gamma}".format_map(LIGHT),
        {"N_EPOCHS": LIGHT["epochs"], "GAMMA": LIGHT["gamma"], "ACTION_ENTROPY_COEFFICIENT": 0},
    ),
    "sac": ("loss.lr=1e-3 loss.alpha=0.5", {}),
}

# The products of 256x256 matrices: forward, the actor twice and two critics three times; backward, the critics'
# weights and inputs, their inputs again for the actor, and the actor's weights and inputs.
SAC_UPDATE_GIGAFLOP = (2 + 6 + 4 + 2 + 2) * 2 * 256**3 / 1e9
ONLY_AVX2 = {
    "RLTRAIN_INSTRUCTION_SET": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "RL_TOOLS_COMPILER": "g++ -mno-avx512f",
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


def all_rows(quick: bool, avx512: bool = True, gpu: bool = True) -> list[Row]:
    """``quick`` makes each just long enough to show that it works. The others add the rows that need such hardware."""
    works = [PPO_PENDULUM, PPO_CHEETAH, SAC, DDPG, TQC, REDQ, SMALL_SAC, LIGHT_PPO, PPO_PONG, DQN_PONG, RECURRENT_PPO]
    if quick:
        works = [replace(work, frames=work.frames_per_batch) for work in works]
    ppo_pendulum, ppo_cheetah, sac, ddpg, tqc, redq, small_sac, light_ppo, ppo_pong, dqn_pong, recurrent = works
    on_twin, on_twin_whole = _light_ppo(light_ppo)
    one_core = [
        _ppo("ppo_pendulum", "PPO Pendulum", ppo_pendulum, eager=True),
        _ppo("ppo_halfcheetah", "PPO HalfCheetah", ppo_cheetah),
        _off_policy("sac", "SAC HalfCheetah", sac, eager=True),
        _off_policy("ddpg", "DDPG HalfCheetah", ddpg),
        _tqc(tqc),
        _rltools("sac_small", "Small SAC", small_sac),
        _rltools("ppo_light_gymnasium", "Light PPO, Gymnasium's Pendulum", light_ppo),
        on_twin,
        _pong("ppo_pong", "PPO Pong", ppo_pong),
        _pong("dqn_pong", "DQN Pong", dqn_pong),
    ]
    return [
        *one_core,
        _off_policy("sac_two_cores", "SAC HalfCheetah, two cores", sac, cores=2),
        _pong("ppo_pong_two_cores", "PPO Pong, two cores", ppo_pong, cores=2),
        _recurrent(recurrent),
        _mappo(quick),
        *(_many_agents(count) for count in (4, 40)),
        _redq(redq),
        _offline("td3_bc", "TD3+BC, offline", quick),
        _offline("iql", "IQL, offline", quick),
        on_twin_whole,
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
        _loading("minari", "Minari, HDF5", quick),
        _loading("table", "CSV table", quick),
        _grouped(replace(sac, frames_per_batch=16, frames=max(16, sac.frames))),
        _ranks("ranks_pong", "PPO Pong", ppo_pong, 16),
        _ranks("ranks_sac", "SAC HalfCheetah, two envs", _with_two_envs(sac), 8),
        _ranks("ranks_pendulum", "PPO Pendulum", ppo_pendulum, 8),
        *(_gpu_rows(sac, ppo_pong, dqn_pong, ppo_pendulum) if gpu else []),
    ]


def _eager(work: Workload) -> Side:
    return Side("rltrain, `runtime=eager`", rltrain_on(work, "eager"), 10, once=True, aside=True)


def _sbx_inline(work: Workload) -> Side:
    return Side("SBX, inline", sbx_on(work, inline=True), 22)


def _ppo(name: str, title: str, work: Workload, eager: bool = False) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work), 5),
        Side("SBX", sbx_on(work), 23, once=True),
        Side("SB3", sb3_on(work), 11, once=True),
    ]
    return Row(name, title, sides + [_sbx_inline(work)] + [_eager(work)] * eager)


def _off_policy(name: str, title: str, work: Workload, cores: int = 1, eager: bool = False) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work, cores=cores), 6),
        Side("SBX", sbx_on(work, cores), 21, once=cores == 1),
        Side("SB3", sb3_on(work, cores), 11, once=True),
    ]
    return Row(name, title, sides + [_sbx_inline(work)] * (cores == 1) + [_eager(work)] * eager)


def _tqc(work: Workload) -> Row:
    sides = [
        Side("rltrain", rltrain_on(work, more="loss.num_critics=2"), 5),  # SBX always has two
        Side("SBX", sbx_on(work), 21, once=True),
        _sbx_inline(work),
    ]
    return Row("tqc", "TQC HalfCheetah", sides)


def _rltools(name: str, title: str, work: Workload) -> Row:
    ours, theirs = BESIDE_RLTOOLS[work.algorithm]
    sides = [
        Side("rltrain", rltrain_on(work, more=ours), 7),
        Side("RLtools", rltools_on(work, "train", theirs), 6, build=rltools_on(work, "build", theirs)),
    ]
    return Row(name, title, sides)


def _pong(name: str, title: str, work: Workload, cores: int = 1) -> Row:
    ours, theirs = ON_PONG[work.algorithm]
    seconds = 27 / cores**0.5 if work.algorithm == "ppo" else 14
    relaid = sb3_on(work, cores, settings=theirs, channels_last=True)
    sides = [
        Side("rltrain", rltrain_on(work, cores=cores, more=ours), 0.6 * seconds),
        Side("SB3", sb3_on(work, cores, settings=theirs), seconds),
        Side("SB3, `channels_last`", relaid, seconds, once=True, aside=True),
    ]
    if work.algorithm == "dqn":
        sides.append(Side("SBX, inline, no `scan`", sbx_on(work, inline=True, settings=theirs), 20))
    return Row(name, title, sides)


def _recurrent(work: Workload) -> Row:
    ours = rltrain_on(work, more=f"{WITH_LSTM} model.hidden_sizes=[{work.width}] trainer.epochs=20")
    theirs = probe("baselines", "recurrent_ppo", peer=True, seed=..., settings={"n_epochs": 20}, **asdict(work))
    return Row("ppo_recurrent", "Recurrent PPO", [Side("rltrain", ours, 4), Side("sb3-contrib", theirs, 20)])


def _mappo(quick: bool) -> Row:
    work, epochs = (replace(MAPPO, frames_per_batch=400, warm_up=400, frames=400), 2) if quick else (MAPPO, 45)
    ours = rltrain_on(work, more=f"{ON_VMAS} env.kwargs.n_agents=4 {AS_BENCHMARL} trainer.epochs={epochs}")
    theirs = probe("benchmarl_mappo", "train", peer=True, seed=..., epochs=epochs, **asdict(work))
    return Row("mappo", "MAPPO, VMAS balance", [Side("rltrain", ours, 25), Side("BenchMARL", theirs, 70)])


def _many_agents(count: int) -> Row:
    work = MANY_AGENTS
    settings = f"{settings_for(work)} {ON_VMAS} env.kwargs.n_agents={count}"
    command = rltrain(settings, "BesideSimulator", start=work.warm_up, end=work.warm_up + work.frames)
    return Row(
        f"agents_{count}", f"MAPPO with {count} agents", [Side("rltrain", command, 5 + count / 2, once=True)], "agents"
    )


def _with_two_envs(work: Workload) -> Workload:
    return replace(work, num_envs=2, frames_per_batch=2, frames=max(2, work.frames))


def _ranks(name: str, title: str, work: Workload, estimate: float) -> Row:
    more = ON_PONG[work.algorithm][0] if work.atari else ""
    sides = [
        Side("two ranks on two cores", ranks_on(work, 2, more), estimate),
        Side("one rank on one core", rltrain_on(work, more=more), estimate),
    ]
    return Row(name, title, sides, "ranks")


def _gpu_rows(sac: Workload, ppo_pong: Workload, dqn_pong: Workload, ppo_pendulum: Workload) -> list[Row]:
    def row(name: str, title: str, work: Workload, more: str = "", sb3: bool = True) -> Row:
        ours, theirs = ON_PONG[work.algorithm] if work.atari else (more, {})
        graphs, eager = (rltrain_on(work, runtime, 2, f"device=cuda {ours}") for runtime in ("cudagraph", "eager"))
        sides = [
            Side("rltrain, `runtime=cudagraph`", graphs, 10),
            Side("rltrain, `runtime=eager`", eager, 12, once=True, aside=sb3),
            *([Side("SB3", sb3_on(work, 2, settings=theirs | {"device": "cuda"}), 12)] if sb3 else []),
        ]
        return Row(name, title, [replace(side, command=replace(side.command, gpu=True)) for side in sides], "gpu")

    rollout = 16 * 4096
    many = Workload("ppo", "Pendulum-v1", 64, rollout // 4, rollout, 2 * rollout, 16 * rollout, num_envs=4096)
    one_rollout = replace(ppo_pendulum, frames=4096)  # eager steps this small are slow on a GPU
    return [
        row("gpu_sac", "SAC HalfCheetah, GPU", sac),
        row("gpu_ppo_pong", "PPO Pong, GPU", ppo_pong),
        row("gpu_dqn_pong", "DQN Pong, GPU", dqn_pong),
        row("gpu_ppo_pendulum", "PPO Pendulum, GPU", one_rollout),
        row("gpu_ppo_tensor", "PPO on 4,096 batched Pendulums, GPU", many, LIGHT_ON_TWIN, sb3=False),
    ]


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


def _offline(algorithm: str, title: str, quick: bool) -> Row:
    work = replace(OFFLINE, algorithm=algorithm, frames=2 if quick else OFFLINE.frames)
    write, data = generated("d4rl", 10_000 if quick else 1_000_000, observation_size=17, action_size=6)
    sides = [
        Side("rltrain", rltrain_offline(work, data), 6, build=write),
        Side("d3rlpy", d3rlpy_on(work), 15, build=write),
    ]
    return Row(algorithm, title, sides, unit="updates/s")


def _loading(kind: str, title: str, quick: bool) -> Row:
    sides = []
    for frames in (2000, 20_000) if quick else (100_000, 1_000_000, 10_000_000):
        write, data = generated(kind, frames, observation_size=3, action_size=1)
        first_update = rltrain(f"loss=td3_bc {data}", "StopAtOnce")
        sides.append(Side(f"{frames:,}", first_update, 4 + 3e-6 * frames, itemgetter("reported_after"), build=write))
    return Row(f"load_{kind}", title, sides, "loading", "s")


def _light_ppo(work: Workload) -> list[Row]:
    def sides(work: Workload, figure: str) -> list[Side]:
        return [
            Side("rltrain", rltrain_on(work, more=LIGHT_ON_TWIN), 5, itemgetter(figure)),
            Side("Rejax", rejax_on(work, **LIGHT), 15, itemgetter(figure)),
            Side("Rejax, inline", rejax_on(work, inline=True, **LIGHT), 15, itemgetter(figure), once=True),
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
        Side("SB3", theirs, sb3_estimate, seconds),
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

    sides = [
        replace(each, command=limited(each.command), build=each.build and limited(each.build)) for each in row.sides
    ]
    return Row(f"{row.name}_avx2", row.title, [side for side in sides if not side.aside], "avx2")


def _peak(work: Workload) -> Row:
    def gigaflops(result: Result) -> float:
        return SAC_UPDATE_GIGAFLOP * result["work"]["critic steps"] / result["update_seconds"]

    sides = [Side("SAC update", rltrain_on(work), 6, gigaflops), Side("multiply-adds", probe("peak", "gigaflops"), 1)]
    return Row("peak", "Share of the core's peak", sides, "runtime", "GFLOP/s")


def _start_up() -> Row:
    first_iteration = rltrain("+experiment=ppo_pendulum", "StopAtOnce")
    importing = Command(["-c", "import torch; from benchmarks.probes import report; report()"])
    sides = [
        Side("to the end of the first iteration", first_iteration, 2, itemgetter("reported_after")),
        Side("`import torch`, to its exit", importing, 1.5, itemgetter("seconds")),
        Side("`import torch`, to the end of the import", importing, 1.5, itemgetter("reported_after")),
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
    overhead = probe("collectors", "overhead", env_id="Pendulum-v1", num_envs=4, steps=1024, turns=1 if quick else 41)
    growth = probe("replay", "growth", env_id="Pendulum-v1", sizes=sizes, batch_size=256, calls=500 // less)
    atari = probe("replay", "atari_memory", frames=100_000 // less)
    return [
        Row(name, title, [Side("rltrain", command, estimate, once=True)], section=name)
        for name, title, command, estimate in (
            ("collecting", "What collecting adds to a bare step", overhead, 9),
            ("collectors", "Collectors beside a bare loop", collectors, 30),
            ("twin", "Collecting from a twin beside a bare loop", twin, 30),
            ("replay_growth", "Replay as it grows", growth, 12),
            ("atari_memory", "Replay's memory for Atari", atari, 8),
        )
    ]
