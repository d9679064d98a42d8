"""Observations from random legal actions, for transforms that measure the env before training."""

import numpy as np
import torch

from rltrain.core.frames import tensors
from rltrain.core.specs import ActionSpec, Obs
from rltrain.core.transfers import to_numpy
from rltrain.core.tree import leaf_at, map_leaves
from rltrain.envs.batch import EnvBatch


def play_randomly(envs: EnvBatch, spec: ActionSpec, frames: int, generator: np.random.Generator) -> Obs:
    """At least ``frames`` observations, along one batch dimension and on the host."""
    data, rows = tensors(envs.frames), len(envs.frames)
    actions = np.zeros((rows, spec.size), np.float32)
    envs.reset(generator.integers(2**31, size=rows).tolist())
    seen = []
    for _ in range(0, frames, rows):
        seen.append(map_leaves(lambda obs: obs.to("cpu", copy=True), data["obs"]))
        actions[:, : spec.continuous] = generator.uniform(-1, 1, (rows, spec.continuous))
        scores = generator.uniform(1, 2, (rows, sum(spec.choices)))
        if spec.mask is not None:
            scores *= to_numpy(leaf_at(seen[-1], spec.mask)).reshape(rows, -1) != 0
        for place, options in enumerate(np.split(scores, np.cumsum(spec.choices, dtype=int), axis=1)[:-1]):
            actions[:, spec.continuous + place] = options.argmax(axis=1)
        data["action"].copy_(torch.from_numpy(actions))
        envs.step()
    return map_leaves(lambda *steps: torch.cat(steps), *seen)
