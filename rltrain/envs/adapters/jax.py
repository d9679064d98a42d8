"""What the adapters of JAX's simulators share: one env's pure functions become one compiled step of a batch."""

import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import Space, spaces

from rltrain.core.console import log
from rltrain.core.errors import InputError, suggest
from rltrain.envs.adapters.jax_startup import modest_jax
from rltrain.envs.simulator import Simulator, Transitions

_CPU = torch.device("cpu")
_FIGURE_PIXELS = 400
_PROCESS = os.getpid()


class JaxStep(NamedTuple):
    """One step of one env, with no reset."""

    state: Any
    obs: Any
    reward: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]


class JaxSimulator(Simulator):
    """A subclass describes one env, and sets its ``action_space``. Each env has its own key, from its own seed."""

    restorable = True

    def __init__(self, env: Any, num_envs: int, max_episode_steps: int | None, device: torch.device | None) -> None:
        _refuse_fork()
        self._env, self.num_envs, self._limit = env, num_envs, max_episode_steps
        self.device, self._jax_device = _place(device or _CPU)
        # What is carried between steps is kept flat, which is quicker to pass and is all that a checkpoint needs.
        carry, obs = jax.eval_shape(self._begin, np.zeros(2, np.uint32))
        self._layout, self._structure = jax.tree.flatten(carry)
        self._arrays: list[jax.Array] = []
        self.observation_space = _space_like(obs)
        self._reset_all, self._step_all = jax.jit(self._reset_batch), jax.jit(self._step_batch)

    @classmethod
    def make(cls, env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None = None) -> Any:
        """One of the library's own envs, by its id."""
        _refuse_fork()
        return cls._create(env_id, kwargs, max_episode_steps)

    @staticmethod
    @abstractmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any: ...

    @abstractmethod
    def _start(self, key: jax.Array) -> tuple[Any, Any]:
        """The state and the observation at which an episode starts."""

    @abstractmethod
    def _advance(self, key: jax.Array, state: Any, action: Any) -> JaxStep: ...

    @abstractmethod
    def _draw(self, state: Any) -> np.ndarray | None: ...

    def reset(self, seeds: Sequence[int]) -> Any:
        halves = np.array([divmod(seed % 2**64, 2**32) for seed in seeds], np.uint32)
        self._arrays, obs = self._reset_all(jax.device_put(halves, self._jax_device))
        return jax.tree.map(torch.from_dlpack, obs)

    def step(self, action: Any) -> Transitions:
        self._arrays, transitions = self._step_all(self._arrays, jax.tree.map(_from_torch, action))
        return Transitions(*jax.tree.map(torch.from_dlpack, transitions))

    def render(self) -> np.ndarray | None:
        state, _, _ = self._unpack([array[0] for array in self._arrays])
        return self._draw(state)

    def state_dict(self) -> dict[str, Any]:
        return {"arrays": [np.array(array) for array in self._arrays]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._arrays = jax.device_put([np.array(array) for array in state["arrays"]], self._jax_device)

    def _begin(self, key: jax.Array) -> tuple[Any, Any]:
        key, own = jax.random.split(key)
        state, obs = self._start(own)
        return (state, key, 0), obs

    def _reset_batch(self, seeds: jax.Array) -> tuple[list[jax.Array], Any]:
        def reset(high: jax.Array, low: jax.Array) -> tuple[list[jax.Array], Any]:
            carry, obs = self._begin(jax.random.fold_in(jax.random.PRNGKey(high), low))
            return _pack(carry), obs

        return jax.vmap(reset)(*seeds.T)

    def _step_batch(self, arrays: list[jax.Array], actions: Any) -> tuple[list[jax.Array], Any]:
        arrays, keys, step = jax.vmap(self._step_one)(arrays, actions)
        ended, going_on = step.terminated | step.truncated, (arrays, step.obs)
        # A reset can cost as much as a step, so it is skipped when no episode has ended.
        arrays, obs = jax.lax.cond(ended.any(), lambda: jax.vmap(self._renew)(ended, keys, going_on), lambda: going_on)
        return arrays, (step.obs, step.reward, step.terminated, step.truncated, obs, step.info)

    def _step_one(self, arrays: list[jax.Array], action: Any) -> tuple[list[jax.Array], jax.Array, JaxStep]:
        state, key, count = self._unpack(arrays)
        key, own = jax.random.split(key)
        step = self._advance(own, state, action)
        terminated, truncated = (jnp.asarray(flag, bool).reshape(()) for flag in (step.terminated, step.truncated))
        if self._limit is not None:
            truncated |= count + 1 >= self._limit
        reward = jnp.asarray(step.reward, jnp.float32).reshape(())
        outcome = JaxStep(None, step.obs, reward, terminated, truncated & ~terminated, _numbers_in(step.info))
        return _pack((step.state, key, count + 1)), key, outcome

    def _renew(self, ended: jax.Array, key: jax.Array, going_on: Any) -> Any:
        carry, obs = self._begin(key)
        return jax.tree.map(
            lambda new, old: jnp.where(ended, new, old).astype(old.dtype), (_pack(carry), obs), going_on
        )

    def _unpack(self, arrays: list[jax.Array]) -> Any:
        return self._structure.unflatten(
            jax.random.wrap_key_data(array) if _is_key(like) else array
            for array, like in zip(arrays, self._layout, strict=True)
        )


def _pack(carry: Any) -> list[jax.Array]:
    """Plain arrays as a checkpoint gives them back: no typed keys, and no weak types, which compile differently."""
    arrays = (jax.random.key_data(leaf) if _is_key(leaf) else jnp.asarray(leaf) for leaf in jax.tree.leaves(carry))
    return [jax.lax.convert_element_type(array, array.dtype) for array in arrays]


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _refuse_fork() -> None:
    if os.getpid() != _PROCESS:
        raise InputError("JAX would hang in a forked worker. Set collector.start_method to auto or spawn.")


def _place(device: torch.device) -> tuple[torch.device, Any]:
    with modest_jax():
        if device.type == "cuda" and jax.default_backend() == "gpu":
            index = torch.cuda.current_device() if device.index is None else device.index
            return torch.device("cuda", index), jax.devices()[index]
        if device.type != "cpu":
            log.debug(f"JAX cannot use {device}, so the envs are stepped on the CPU.")
        return _CPU, jax.devices("cpu")[0]


def _from_torch(tensor: torch.Tensor) -> Any:
    """JAX takes numpy's arrays quickest, and would refuse or warn of 64 bits from DLPack."""
    if tensor.is_cpu:
        return tensor.numpy()
    return jnp.from_dlpack((tensor.float() if tensor.is_floating_point() else tensor.int()).contiguous())


def _numbers_in(info: Mapping[str, Any]) -> dict[str, Any]:
    """What ``env.log_info`` can read. The rest, such as keys and histories, stays in JAX."""
    return {
        name: _numbers_in(value) if isinstance(value, Mapping) else jnp.asarray(value, jnp.float32).reshape(())
        for name, value in info.items()
        if isinstance(value, Mapping) or (jnp.isscalar(value) and not _is_key(value))
    }


def _space_like(obs: Any) -> Space:
    if isinstance(obs, Mapping):
        return spaces.Dict({key: _space_like(part) for key, part in obs.items()})
    if isinstance(obs, tuple | list):
        return spaces.Tuple(map(_space_like, obs))
    if obs.dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, obs.shape, obs.dtype)
    low, high = (0, 1) if obs.dtype == bool else (np.iinfo(obs.dtype).min, np.iinfo(obs.dtype).max)
    return spaces.Box(low, high, obs.shape, obs.dtype)


def require_known(backend: str, env_id: str, known: Collection[str]) -> None:
    if env_id not in known:
        raise InputError(f"env.id={env_id}: {backend} has no such env. {suggest(env_id, known)}")


def require_settings(env_id: str, kwargs: Mapping[str, Any], known: Collection[str]) -> None:
    for key in kwargs:
        if key not in known:
            hint = suggest(key, known) if known else "It takes none."
            raise InputError(f"env.kwargs.{key} is not a setting of {env_id}. {hint}")


def refuse_batching_wrappers(env: Any, inner: str) -> None:
    """Those of each library hide final observations, or add an axis. A wrapper keeps its env in ``inner``."""
    while env is not None:
        if any(word in (name := type(env).__name__) for word in ("AutoReset", "Vmap", "EpisodeWrapper")):
            raise InputError(f"rltrain batches, limits and resets a JAX env itself. Give it the env without {name}.")
        env = vars(env).get(inner)


def photograph(plot: Callable[[], Any]) -> np.ndarray:
    """The image of the matplotlib figure that ``plot`` draws, without a window."""
    import matplotlib.pyplot as plt

    backend = plt.get_backend()
    plt.switch_backend("agg")
    try:
        with warnings.catch_warnings(action="ignore"):  # of a window that cannot be shown
            plot()
            figure: Any = plt.gcf()
            figure.set_dpi(_FIGURE_PIXELS / figure.get_figheight())
            figure.canvas.draw()
        image = np.array(figure.canvas.buffer_rgba())[..., :3]
        plt.close(figure)
        return image
    finally:
        plt.switch_backend(backend)
