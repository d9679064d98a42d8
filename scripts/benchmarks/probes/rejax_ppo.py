"""Rejax, which compiles a whole run of PPO, gymnax's env included, into one call."""

import time
from typing import Any

import jax
from rejax import PPO

from benchmarks.probes import Counters, Workload, report_training


def train(seed: int, epochs: int, gamma: float, **workload: Any) -> None:
    """The call cannot stop part of the way, so any warm-up is a whole run ahead of the one that is timed."""
    work = Workload(**workload)
    algorithm = PPO.create(
        env=work.env_id,
        agent_kwargs={"hidden_layer_sizes": [work.width] * 2, "activation": "tanh"},
        num_envs=work.num_envs,
        num_steps=work.frames_per_batch // work.num_envs,
        num_minibatches=work.frames_per_batch // work.batch_size,
        num_epochs=epochs,
        gamma=gamma,
        ent_coef=0.0,
        total_timesteps=work.frames,
        eval_freq=work.frames,
        skip_initial_evaluation=True,
    ).replace(eval_callback=lambda *_: ())
    key = jax.random.PRNGKey(seed)
    run = jax.jit(algorithm.train).lower(key).compile()
    if work.warm_up:
        jax.block_until_ready(run(key))
    start = Counters(0, [0, 0], time.perf_counter())
    state, _ = jax.block_until_ready(run(key))
    networks = [state.critic_ts, state.actor_ts]
    end = Counters(int(state.global_step), [int(each.step) for each in networks], time.perf_counter())
    report_training(start, end, jax.tree.leaves([each.params for each in networks]), algorithm.minibatch_size)
