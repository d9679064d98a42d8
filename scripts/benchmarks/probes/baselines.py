"""Stable-Baselines3, and SBX, which shares its interface."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecFrameStack

from benchmarks.probes import Counters, Workload, report_training
from benchmarks.probes.score import Judge

# The RL Baselines3 Zoo's hyperparams/ppo.yml and sac.yml for Pendulum-v1: envs, frames, and what is not a default.
ZOO = {
    "ppo": (4, 100_000, {"n_steps": 1024, "gamma": 0.9, "learning_rate": 1e-3, "use_sde": True, "sde_sample_freq": 4}),
    "sac": (1, 20_000, {"learning_rate": 1e-3}),
}
Settings = dict[str, Any] | None  # further arguments of the algorithm

torch.distributions.Distribution.set_default_validate_args(False)


def sb3(seed: int, settings: Settings = None, channels_last: bool = False, **workload: Any) -> None:
    work = Workload(**workload)
    model = _model(stable_baselines3, work, seed, settings, optimizer_kwargs=_fused_adam(work.algorithm))
    if channels_last:
        model.policy.to(memory_format=torch.channels_last)
    if work.algorithm in ("ppo", "dqn"):
        optimisers = [model.policy.optimizer]
    else:
        optimisers = [model.critic.optimizer, model.actor.optimizer]
        optimisers += [model.ent_coef_optimizer] if work.algorithm == "sac" else []
    start, end = _train(model, work, lambda: [int(next(iter(each.state.values()))["step"]) for each in optimisers])
    report_training(start, end, [parameter for each in optimisers for parameter in each.state], model.batch_size)


def recurrent_ppo(seed: int, settings: dict[str, Any], **workload: Any) -> None:
    """An LSTM and one hidden layer, for actor and critic each."""
    from sb3_contrib import RecurrentPPO

    work = Workload(**workload)
    policy = {"net_arch": [work.width], "lstm_hidden_size": work.width, "optimizer_kwargs": _fused_adam("ppo")}
    sizes = {"n_steps": work.frames_per_batch // work.num_envs, "batch_size": work.batch_size}
    envs = _envs(work.env_id, work.num_envs)
    model = RecurrentPPO("MlpLstmPolicy", envs, policy_kwargs=policy, seed=seed, device="cpu", **sizes, **settings)
    state = model.policy.optimizer.state
    start, end = _train(model, work, lambda: [int(next(iter(state.values()))["step"])])
    report_training(start, end, list(state), model.batch_size)


def sbx(seed: int, inline: bool, settings: Settings = None, **workload: Any) -> None:
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", not inline)  # before SBX makes its first array
    import sbx

    work = Workload(**workload)
    if work.atari:  # XLA differentiates convolutions many times as slowly inside a compiled loop, on a CPU
        jax.lax.scan = _single_turn
    model = _model(sbx, work, seed, settings)

    def states() -> list[Any]:
        names = ("actor_state", "vf_state", "qf_state", "qf1_state", "qf2_state", "ent_coef_state")
        return [getattr(owner, name) for owner in (model, model.policy) for name in names if hasattr(owner, name)]

    # Reading a step count also waits for whatever JAX has queued.
    start, end = _train(model, work, lambda: [int(state.step) for state in states()])
    report_training(start, end, jax.tree.leaves([state.params for state in states()]), model.batch_size)


def sb3_to_score(seed: int, algorithm: str, target: float, interval: int) -> None:
    num_envs, budget, settings = ZOO[algorithm]
    make, envs = getattr(stable_baselines3, algorithm.upper()), _envs("Pendulum-v1", num_envs)
    policy = {"optimizer_kwargs": _fused_adam(algorithm)}
    model, judge = make("MlpPolicy", envs, seed=seed, device="cpu", policy_kwargs=policy, **settings), Judge(target)
    while model.num_timesteps < 2 * budget:  # its rates are constant, so an unlucky seed may go on
        model.learn(interval, reset_num_timesteps=False, log_interval=None)
        if judge.passes(lambda obs: model.predict(obs, deterministic=True)[0], model.num_timesteps):
            break
    with tempfile.TemporaryDirectory() as scratch:
        model.save(f"{scratch}/model")


def _single_turn(step: Callable, carry: Any, inputs: Any, unroll: int) -> Any:
    """What ``jax.lax.scan`` computes for SBX's DQN, when that makes one update at a time."""
    assert len(inputs) == 1
    return step(carry, inputs[0])


def _fused_adam(algorithm: str) -> dict[str, Any]:
    """PPO sets its usual epsilon only when it is given no settings for the optimiser."""
    return {"fused": True, "eps": 1e-5 if algorithm == "ppo" else 1e-8}


def _envs(env_id: str, count: int) -> DummyVecEnv:
    """Ready made, so that no Monitor is added."""
    return DummyVecEnv([partial(gym.make, env_id, disable_env_checker=True)] * count)


def _atari_envs(env_id: str, count: int) -> VecEnv:
    import ale_py

    gym.register_envs(ale_py)
    return VecFrameStack(DummyVecEnv([lambda: AtariWrapper(gym.make(env_id, disable_env_checker=True))] * count), 4)


def _model(library: ModuleType, work: Workload, seed: int, more: Settings, **policy: Any) -> BaseAlgorithm:
    envs = (_atari_envs if work.atari else _envs)(work.env_id, work.num_envs)
    steps = work.frames_per_batch // work.num_envs
    if work.algorithm == "ppo":
        settings = {"n_steps": steps, "n_epochs": 10}
    else:
        settings = {"train_freq": steps, "gradient_steps": work.frames_per_batch, "learning_starts": work.random_frames}
    if work.algorithm == "ddpg":
        shape = envs.action_space.shape
        settings["action_noise"] = NormalActionNoise(np.zeros(shape), np.full(shape, 0.1))
    if not work.atari:
        policy["net_arch"] = [work.width] * 2
    elif library is not stable_baselines3:  # SBX reads the CNN's features from here, and SB3 has 512
        policy["net_arch"] = [work.width]
    settings |= {"batch_size": work.batch_size, "policy_kwargs": policy, "seed": seed, "device": "cpu", **(more or {})}
    return getattr(library, work.algorithm.upper())("CnnPolicy" if work.atari else "MlpPolicy", envs, **settings)


def _train(model: BaseAlgorithm, work: Workload, steps: Callable[[], list[int]]) -> list[Counters]:
    counters = []
    for frames in (work.warm_up, work.frames):
        model.learn(frames, reset_num_timesteps=False, log_interval=None)
        counters.append(Counters(model.num_timesteps, steps(), time.perf_counter()))
    return counters
