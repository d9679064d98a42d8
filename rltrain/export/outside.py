"""The steps that stay outside an exported file, with the settings that it takes to repeat them."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from itertools import zip_longest
from typing import Any

from rltrain.core.settings import parameters_of
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.wrappers import configured, wrapper_name
from rltrain.transforms import Transform
from rltrain.transforms.transform import name_of, overrides

_NOT_TO_APPLY = (ACTION_MASK, "life_loss")  # one is an input of the file, and the other acts in training only


def outside_the_file(
    spaces: PreprocessedSpaces, transforms: Iterable[Transform], config: Mapping[str, Any]
) -> dict[str, Any]:
    settings: dict[str, deque[dict[str, Any]]] = defaultdict(deque)  # in order, since a name may come twice
    for entry in config["env"]["wrappers"]:
        settings[wrapper_name(entry)].append(configured(entry))
    applied = with_pixel_defaults(transforms, config["env"]["from_pixels"])
    for transform, entry in zip_longest(applied, config["transforms"].values()):
        if overrides(transform, "wrap"):
            settings[name_of(transform)].append(_settings_of(transform, entry))

    def steps(names: list[str]) -> list[dict[str, Any]]:
        return [
            {"name": name, "settings": settings[name].popleft() if settings[name] else {}}
            for name in names
            if name not in _NOT_TO_APPLY
        ]

    return {
        "env_changes": steps(spaces.env_changes),
        "raw_shape": None if spaces.raw.shape is None else list(spaces.raw.shape),
        "preprocessing": steps(spaces.steps),
    }


def _settings_of(transform: Transform, entry: Any) -> dict[str, Any]:
    """Ours keep each setting as an attribute, defaults included. Of a user's, only the config is known."""
    if type(transform).__module__.startswith("rltrain."):
        return {key: getattr(transform, key) for key in parameters_of(type(transform))[0]}
    return configured(entry)
