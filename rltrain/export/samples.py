"""The observations and episodes on which an exported file is checked."""

import copy
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space
from torch import Tensor

from rltrain.core.frames import arrays, tensors
from rltrain.core.seeding import derive_seed, make_generator, separate_randomness
from rltrain.core.specs import Obs
from rltrain.core.tree import map_leaves
from rltrain.envs import EnvFactory
from rltrain.envs.random_play import play_randomly
from rltrain.envs.spaces import Spaces
from rltrain.hooks.evaluation import evaluating_player
from rltrain.models import Policy
from rltrain.transforms.arrays import Place, map_parts

OBSERVATIONS = 256
_ENVS = 4  # of a batched simulator: few, so that they get past the starts of their episodes
_FAR = 1e12
_MOST_STEPS = 1000  # of one kind of play, after which its episode is cut
_SAMPLED_STARTS = [0, 1, 4, 20, 70]


class EpisodeSteps(NamedTuple):
    """Episodes one after the other, with a row for each step."""

    obs: Obs
    first: Tensor
    reward: Tensor  # of the step before, even if that ended another episode


@torch.no_grad()
def real_observations(policy: Policy, envs: EnvFactory, seed: int) -> Obs:
    """Half from the policy's own play, and half from random play, since a policy may well stay in one spot."""
    half = OBSERVATIONS // 2
    with separate_randomness(derive_seed(seed, "export globals")), closing(envs.open_for_evaluation(_ENVS)) as batch:
        frames, rows, played = tensors(batch.frames), len(batch.frames), []
        batch.reset([*(derive_seed(seed, "export", row) for row in range(min(rows, half))), *range(half, rows)])
        for _ in range(0, half, rows):
            played.append(map_leaves(lambda tensor: tensor.to("cpu", copy=True), frames["obs"]))
            frames["action"].copy_(policy(played[-1]))
            batch.step()
        random = play_randomly(batch, envs.spaces.specs.action, half, make_generator(seed, "export actions"))
    return map_leaves(lambda other, *own: torch.cat([torch.cat(own)[:half], other[:half].cpu()]), random, *played)


def sampled_observations(spaces: Spaces, seed: int) -> Obs:
    def plausible(_: Place, part: Space) -> Space:
        """A bound such as the largest float32 stands for infinity, where Gymnasium samples values of size 1."""
        if not (isinstance(part, Box) and part.low.dtype.kind == "f"):
            return copy.deepcopy(part)
        low, high = np.where(part.low < -_FAR, -np.inf, part.low), np.where(part.high > _FAR, np.inf, part.high)
        return Box(low, high, dtype=part.low.dtype.type)

    space, obs = map_parts(plausible, spaces.observation), spaces.specs.zero_obs(OBSERVATIONS)
    space.seed(derive_seed(seed, "export"))
    writer = spaces.reader.writer(arrays(obs))
    for row in range(OBSERVATIONS):
        writer.write(row, space.sample())
    return obs


def real_episodes(policy: Policy, envs: EnvFactory, seed: int) -> EpisodeSteps:
    """Whole ones of the first env: some as the policy acts, and some as it explored when training began."""
    steps = []

    def row(tree: Any) -> Any:
        return map_leaves(lambda tensor: tensor[:1].to("cpu", copy=True), tree)

    with separate_randomness(derive_seed(seed, "export globals")), closing(envs.open_for_evaluation()) as batch:
        frames, generator = tensors(batch.frames), make_generator(seed, "export")
        for exploring_at in (None, 0):
            player = evaluating_player(policy, batch, eager=True, exploring_at=exploring_at)
            player.reset(generator.integers(2**31, size=len(batch.frames)).tolist())
            for step in range(_MOST_STEPS):
                if step >= OBSERVATIONS // 2 and player.first[0]:
                    break
                steps.append(row({"obs": frames["obs"], "first": player.first, "reward": frames["reward"]}))
                player.step()
    return EpisodeSteps(**map_leaves(lambda *rows: torch.cat(rows), *steps))


def sampled_episodes(spaces: Spaces, seed: int) -> EpisodeSteps:
    first = torch.zeros(OBSERVATIONS, dtype=torch.bool)
    first[_SAMPLED_STARTS] = True
    rewards = make_generator(seed, "export").standard_normal(OBSERVATIONS, np.float32)
    return EpisodeSteps(sampled_observations(spaces, seed), first, torch.from_numpy(rewards))
