"""What exists only in a script's ``__main__`` reaches workers that are new interpreters."""

import sys
import threading
from pathlib import Path

import pytest

import rltrain
from rltrain.core.errors import InputError
from tests import warm
from tests.collectors.worlds import collecting
from tests.envs.levels import Levels

SCRIPT = """
import dataclasses, functools
from contextlib import closing
import gymnasium as gym, numpy as np, torch, rltrain

@dataclasses.dataclass
class Prices:
    base: float = 1.0

@functools.cache
def twice(value):
    return 2 * value

class Shop(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, base=1.0):
        self.prices = Prices(base)

    @functools.cached_property
    def pay(self):
        return twice(sum(dataclasses.asdict(self.prices).values()))

    def reset(self, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), self.pay, False, False, {}

class Bonus(gym.RewardWrapper):
    def reward(self, reward):
        return reward + 100

class Shifted(rltrain.Transform):
    def wrap(self, env, training):
        return gym.wrappers.TransformObservation(env, lambda obs: obs + 0.5, env.observation_space)

class Network(torch.nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).tanh()

def scaled_by(factor):
    return lambda env: gym.wrappers.TransformReward(env, lambda reward: factor * reward)

gym.register("Shop-v0", entry_point="__main__:Shop", kwargs={"base": 2.0})
given = [Shop, lambda: gym.Wrapper(gym.make("Shop-v0")), Shop(3.0), lambda base=4.0: Shop(base)]
envs = rltrain.make_env(given, wrappers=[scaled_by(10), "__main__:Bonus"], transforms=[Shifted()])
loss = rltrain.make_ppo_loss(envs.specs, Network)
settings = {"kind": "async", "num_workers": 1, "start_method": "spawn", "frames_per_batch": 8}
with closing(rltrain.make_collector(envs, loss.actor, **settings)) as collector:
    rollout = collector.collect()
    print(rollout["reward"][0].tolist(), rollout["obs"].unique().tolist(), envs.get("prices")[3] == Prices(4.0))
    collector.reopen()
    print(collector.collect()["reward"][0].tolist(), collector.runtime.name)
"""


@pytest.mark.slow
def test_a_scripts_classes_lambdas_and_registrations_work_in_a_spawned_worker():
    Path("script.py").write_text(SCRIPT)
    result = warm.run([sys.executable, "script.py"])
    rewards = [120.0, 140.0, 160.0, 180.0]
    assert result.stdout.splitlines() == [f"{rewards} [0.5] True", f"{rewards} native"], result.stderr


def test_an_instance_that_cannot_be_copied_is_refused_with_workers():
    env = Levels()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match=r"Levels instance cannot be copied .* a worker needs its own. Give a class"):
        collecting("parallel", rltrain.make_env(env), num_workers=1)
