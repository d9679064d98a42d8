"""Small JAX envs, written as a user of each library would write them."""

from types import SimpleNamespace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jumanji
from flax import struct
from gymnax.environments import environment, spaces
from jumanji import specs
from jumanji.types import restart, termination, transition


@struct.dataclass
class Place(environment.EnvState):
    cell: int
    key: jax.Array


class Corridor(environment.Environment):
    """Action 1 moves on, and the third cell ends the episode. So does the third step."""

    @property
    def default_params(self):
        return environment.EnvParams(max_steps_in_episode=3)

    def reset_env(self, key, params):
        state = Place(time=0, cell=0, key=jax.random.key(0))
        return self.get_obs(state), state

    def step_env(self, key, state, action, params):
        state = state.replace(time=state.time + 1, cell=state.cell + action)
        done = (state.cell == 3) | (state.time >= params.max_steps_in_episode)
        return self.get_obs(state), state, action * 1.0, done, {"moved": action, "key": state.key}

    def get_obs(self, state, params=None, key=None):
        return {"cell": state.cell, "time": jnp.array([state.time], float)}

    def action_space(self, params):
        return spaces.Discrete(2)

    def observation_space(self, params):
        return spaces.Dict({"cell": spaces.Discrete(4), "time": spaces.Box(0, 3, (1,))})


class NoisyCorridor(Corridor):
    def step_env(self, key, state, action, params):
        obs, state, reward, done, info = super().step_env(key, state, action, params)
        return obs, state, reward + jax.random.normal(key), done, info


class View(NamedTuple):
    action: jax.Array
    action_mask: jax.Array


class Echo(jumanji.Environment):
    """Shows the last action, which has two parts, and ends as ``Corridor`` does, moved by the first part."""

    time_limit = 3

    def __init__(self, mask=((0, 1, 0), (0, 0, 1)), counts=(2, 3)):
        self._mask, self._counts = jnp.array(mask, bool), counts

    @property
    def action_spec(self):
        return specs.MultiDiscreteArray(jnp.array(self._counts))

    @property
    def observation_spec(self):
        return specs.Spec(View, action=specs.Array((2,), int), action_mask=specs.Array(self._mask.shape, bool))

    def reset(self, key):
        return {"time": 0, "cell": 0}, restart(View(jnp.zeros(2, int), self._mask))

    def step(self, state, action):
        state["time"] += 1  # in place, as some of Jumanji's own envs do
        state["cell"] += action[0]
        done = (state["cell"] == 3) | (state["time"] >= self.time_limit)
        return state, jax.lax.cond(done, termination, transition, jnp.array([1.0, 3.0]), View(action, self._mask))


class Body(NamedTuple):
    obs: dict
    reward: jax.Array
    done: jax.Array
    metrics: dict
    info: dict


class Slider:
    """Has the interface of Playground's and Brax's envs, which are too large for CI. It falls at 3."""

    action_size = 1

    def __init__(self, **config):
        self.unwrapped = SimpleNamespace(_config=config)

    def reset(self, key):
        return self._at(jnp.zeros(1), key)

    def step(self, state, action):
        return self._at(state.obs["state"] + action, state.info["rng"])

    def _at(self, x, key):
        done = (x[0] >= 3).astype(float)
        return Body({"state": x, "privileged_state": -x}, x[0], done, {"at/x": x[0]}, {"rng": key, "time_out": done})
