"""Run by two ranks: each rank learns from its own envs of a rollout, and again alone from all of them."""

import copy
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor

import rltrain
from rltrain.distributed.ranks import ALONE, joined_ranks
from rltrain.losses import Batch
from rltrain.models import MLP
from rltrain.replay import Sampler
from rltrain.replay.epochs import EpochSampler
from rltrain.runtime import Runtime
from rltrain.trainer.learner import Learner
from tests.distributed.programs import Peeking

NETWORK = partial(MLP, hidden_sizes=(16, 16), activation="tanh")
# With a tiny epsilon Adam would hide the gradient's scale, and so a sum in place of the mean.
SETTINGS = {"lr": 0.01, "adam_eps": 1.0, "max_grad_norm": 100.0}


class Rows(Sampler):
    def add(self, frames):
        self.fields = {name: frames[name].flatten(0, 1).clone() for name in ("obs", "action", "reward", "next_obs")}

    def read(self):
        ones = torch.ones_like(self.fields["reward"])
        return Batch(**self.fields, discount=0.9 * ones, weight=ones)

    def plan(self, frames, progress):
        return [3]


def learn(loss, envs, frames, runtime, ranks):
    """How far each weight has moved, and the statistics."""
    loss, transforms, runtime = copy.deepcopy(loss), copy.deepcopy(envs.transforms), Runtime(runtime)
    before = torch.nn.utils.parameters_to_vector(loss.parameters())
    sampler = EpochSampler(batch_size=frames.numel(), epochs=3, seed=0) if loss.on_policy else Rows()
    learner = Learner(loss, transforms, sampler, envs.schema, runtime, ranks)
    transforms.update(frames, learner.device, ranks)
    sampler.add(frames)
    learner.learn(frames.numel(), 0.0)
    moved = torch.nn.utils.parameters_to_vector(loss.parameters()) - before
    return {
        "moved": moved.tolist(),
        "mean": transforms.members[0].obs_statistics[0].mean.tolist(),
        "runtime": runtime.name,
    }


def main(cases):
    # The traced graph runs as it is, since compiling it takes each rank half a minute. test_outward.py compiles one.
    torch._inductor.compile = lambda graph, inputs, options: graph
    torch.manual_seed(0)
    envs = rltrain.make_env("Pendulum-v1", num_envs=4, transforms=[rltrain.VecNorm()])
    ppo, ddpg = (make(envs.specs, NETWORK, **SETTINGS) for make in (rltrain.make_ppo_loss, rltrain.make_ddpg_loss))
    peeking = copy.deepcopy(ddpg)
    peeking.__class__ = Peeking
    losses = {"ppo": ppo, "ddpg": ddpg, "peeking": peeking}
    frames = rltrain.make_collector(envs, ppo.actor, frames_per_batch=64).collect()
    with joined_ranks(timeout=300) as ranks:
        own = frames[:, 2 * ranks.rank : 2 * ranks.rank + 2].clone()
        results = {"mean": np.mean(frames["obs"].numpy(), axis=(0, 1)).tolist()}
        for case in cases:
            name, runtime = case.split("-")
            results[case] = {
                "together": learn(losses[name], envs, own, runtime, ranks),
                "joined": learn(losses[name], envs, frames, "eager", ALONE),
                "own": learn(losses[name], envs, own, "eager", ALONE),
            }
        Path(f"rank-{ranks.rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
