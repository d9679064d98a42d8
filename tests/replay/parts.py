"""Envs, rollouts and a naive replay buffer for the tests to compare with."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rltrain.core.frames import arrays
from rltrain.core.tree import leaf_at, leaves, map_leaves
from rltrain.envs import make_env
from rltrain.replay import make_replay_buffer

NUMBER = spaces.Box(-np.inf, np.inf, (1,))


def image(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


class Blank(gym.Env):
    """Only its spaces matter."""

    def __init__(self, space):
        self.observation_space, self.action_space = space, spaces.Box(-1, 1, (1,))


class Steady(gym.Env):
    """Always shows 0 and pays 1, and ends after five steps."""

    observation_space, action_space = NUMBER, spaces.Box(-1, 1, (1,))

    def __init__(self, terminates=False):
        self.terminates = terminates

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == 5
        return np.zeros(1, np.float32), 1.0, ends and self.terminates, ends and not self.terminates, {}


class Film(gym.Env):
    """Shows its last few pictures of noise, stacked along ``axis``, in episodes of up to four steps."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, picture=(8, 8), stack=4, axis=0, join="stack", longest=4):
        self.picture, self.stack, self.axis, self.join, self.longest = tuple(picture), stack, axis, join, longest
        self.observation_space = image(*self.reset(seed=0)[0].shape)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left, self.pictures = self.np_random.integers(self.longest // 2, self.longest) + 1, []
        return self.show(self.stack), {}

    def step(self, action):
        self.left -= 1
        return self.show(1), 1.0, self.left == 0, False, {}

    def show(self, copies):
        self.pictures += [self.np_random.integers(256, size=self.picture, dtype=np.uint8)] * copies
        return getattr(np, self.join)(self.pictures[-self.stack :], self.axis)


for env in (Blank, Steady, Film):
    if f"Replay{env.__name__}-v0" not in gym.registry:
        gym.register(f"Replay{env.__name__}-v0", env, disable_env_checker=True)


def blank_envs(space=NUMBER, num_envs=1, **settings):
    return make_env("ReplayBlank-v0", kwargs={"space": space}, num_envs=num_envs, **settings)


def rollout_of(envs, rewards, **fields):
    """One env's frames. Unless ``fields`` say otherwise, frame t goes from observation t to t + 1."""
    count = len(rewards)
    rollout = envs.zero_frames(count, 1)
    for name, values in ({"reward": rewards, "obs": range(count), "next_obs": range(1, count + 1)} | fields).items():
        rollout[name].copy_(torch.tensor(list(values)).reshape(rollout[name].shape))
    return rollout


def filled(rewards, **settings):
    envs = blank_envs()
    buffer = make_replay_buffer(envs, **settings)
    buffer.add(rollout_of(envs, rewards))
    return buffer


def random_rollout(envs, steps, random):
    """Images are noise, one of three shades or a mixture, so that some pictures repeat, at any place and time."""
    rollout = envs.zero_frames(steps, envs.num_envs)
    for _, array in leaves(arrays(rollout)):
        if array.dtype == np.uint8:
            for one in array.reshape(-1, *array.shape[2:]):
                shape = [length if random.random() < 0.4 else 1 for length in one.shape]
                one[...] = random.integers(3, size=shape)
        else:
            array[...] = random.random(array.shape) < 0.15 if array.dtype == bool else random.normal(size=array.shape)
    return rollout


def play(envs, steps):
    batch = envs.open()
    batch.reset(envs.seeds(0))
    rollout = envs.zero_frames(steps, envs.num_envs)
    for time in range(steps):
        obs = batch.frames["obs"].clone()
        batch.step()
        rollout[time] = batch.frames
        rollout[time, :]["obs"].copy_(obs)
    batch.close()
    return rollout


class NaiveReplay:
    """Keeps a copy of every frame for ever, and walks from one to the next."""

    def __init__(self, size, num_envs, n_step=1):
        self.size, self.num_envs, self.n_step, self.frames = size, num_envs, n_step, []

    def held(self):
        return range(len(self.frames))[-self.size :]

    def add(self, rollout):
        source = arrays(rollout)
        for place in np.ndindex(*rollout.batch_size):
            self.frames.append(map_leaves(lambda array, place=place: np.array(array[place]), source))

    def end_episode(self, env):
        self.frames[env - self.num_envs]["truncated"] = True

    def transition(self, index):
        steps = []
        for frame in self.frames[index :: self.num_envs][: self.n_step]:
            steps.append(frame)
            if frame["terminated"] or frame["truncated"]:
                break
        found = {name: steps[0][name] for name in ("obs", "action", "reward")}
        found |= {name: steps[-1][name] for name in ("next_obs", "terminated", "truncated")}
        if self.n_step > 1:
            found["steps"] = len(steps)
            found["reward"] = [frame["reward"] for frame in steps] + [0] * (self.n_step - len(steps))
        return found

    def check(self, sample):
        sample = arrays(sample)
        for row, index in enumerate(sample["index"].tolist()):
            assert index in self.held()
            for path, expected in leaves(self.transition(index)):
                assert np.array_equal(leaf_at(sample, path)[row], expected), (path, index)


def assert_same(first, second):
    for (path, one), (_, other) in zip(leaves(first), leaves(second), strict=True):
        assert torch.equal(one, other), path
