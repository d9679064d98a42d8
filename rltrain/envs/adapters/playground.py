"""MuJoCo Playground's envs."""

from collections.abc import Mapping
from typing import Any

from rltrain.core.errors import InputError, import_extra
from rltrain.core.tree import by_dotted_key
from rltrain.envs.adapters.brax import EPISODE_LENGTH, BraxSimulator
from rltrain.envs.adapters.jax import require_known, require_settings
from rltrain.envs.rendering import choose_gl
from rltrain.envs.simulator import Wanted


class PlaygroundSimulator(BraxSimulator):
    """The env's config holds the time limit and the action repeat, which it leaves to wrappers."""

    def __init__(self, env: Any, wanted: Wanted) -> None:
        config = env.unwrapped._config
        if config.get("impl", "jax") != "jax":  # Warp shares part of its state between the envs of a batch
            raise InputError(f"rltrain cannot step {wanted.name} with impl={config['impl']}. Set impl to jax.")
        super().__init__(env, wanted, config.get("episode_length", EPISODE_LENGTH), config.get("action_repeat", 1))

    @staticmethod
    def _create(env_id: str, kwargs: Mapping[str, Any], max_episode_steps: int | None) -> Any:
        """``kwargs`` are laid over the env's config, to any depth."""
        choose_gl()
        registry = import_extra("mujoco_playground", "playground").registry
        require_known("MuJoCo Playground", env_id, registry.ALL_ENVS)
        config, changes = registry.get_default_config(env_id), by_dotted_key(kwargs)
        require_settings(env_id, changes, by_dotted_key(config.to_dict()))
        defaults = {"impl": "jax", "episode_length": max_episode_steps}
        try:
            config.update_from_flattened_dict({k: v for k, v in defaults.items() if v and k in config} | changes)
        except TypeError as error:
            raise InputError(f"env.kwargs does not fit the config of {env_id}: {error}") from None
        return registry.load(env_id, config)

    def _draw(self, state: Any) -> Any:
        return self._env.render(state)


make, adapt = PlaygroundSimulator.make, PlaygroundSimulator
