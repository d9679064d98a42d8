"""The setting that a study starts from, frozen so that later changes to config files cannot reach its trials."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from rltrain.config.compose import own_hydra_state
from rltrain.config.hints import hydra_errors
from rltrain.config.interpolation import as_if_launched, to_plain
from rltrain.config.loader import Loader
from rltrain.config.overrides import apply_override, parse_override, read_overrides
from rltrain.config.source import CONFIG_FOLDER, GROUPS, PRIMARY, options_in
from rltrain.core.console import log
from rltrain.core.errors import InputError
from rltrain.core.imports import code_from
from rltrain.core.scoring import Metric
from rltrain.core.startup import import_libraries
from rltrain.core.tree import by_dotted_key

Point = Mapping[str, Any]  # values by dotted key

_FROM_OUTSIDE = re.compile(r"\$\{\s*(hydra|now|unique|oc\.env)\b")


@dataclass(frozen=True)
class Base:
    settings: dict[str, Any]  # with their interpolations, so that a value which follows a searched one still does
    loss: str  # the chosen option
    launch_dir: str

    @cached_property
    def checked(self) -> dict[str, Any]:
        return self.checked_at({})

    @cached_property
    def metric(self) -> Metric:
        return Metric.of(self.checked["recorder"])

    def settings_at(self, point: Point) -> dict[str, Any]:
        settings = copy.deepcopy(self.settings)
        for key, value in point.items():
            if key == "collector.frames_per_batch" and type(value) is int:  # so that a space suits any number of envs
                value = f"${{whole_steps:{value},${{env.num_envs}}}}"
            apply_override(settings, replace(parse_override(f"{key}=null"), _value=value), add_any=True)
        return settings

    def config_at(self, point: Point) -> dict[str, Any]:
        with hydra_errors([]):
            return to_plain(OmegaConf.create(self.settings_at(point)))

    def to_run_at(self, point: Point) -> dict[str, Any]:
        """Checked, as a run saves it. Values that do not go together are left for the run to fail on."""
        with suppress(InputError):
            return self.checked_at(point)
        return self.config_at(point)

    def checked_at(self, point: Point) -> dict[str, Any]:
        config = self.config_at(point)
        import_libraries()
        from rltrain.runs.check import check_config

        was_disabled, log.disabled = log.disabled, True  # it would say the same for every point
        try:
            with code_from(Path(self.launch_dir), Path.cwd()):
                return check_config(config)
        finally:
            log.disabled = was_disabled


def compose_base(overrides: Sequence[str], config_dir: Path | None) -> Base:
    for override in read_overrides(overrides, on_repeat=log.warning):
        if override.is_hydra_override():
            raise InputError(f"rltrain tune takes no {override.key_or_group}. See --output and --jobs.")
        if override.is_sweep_override():
            raise InputError(f"{override.input_line} has several values. To search them, list them in a --space file.")
    with own_hydra_state():
        loader = Loader(config_dir)
        config = loader.load_configuration(PRIMARY, list(overrides), RunMode.RUN)
        with as_if_launched(config), hydra_errors(loader.folders):
            resolved = to_plain(config)
    settings = _freeze(OmegaConf.to_container(config), resolved)
    return Base(settings, str(config.hydra.runtime.choices.loss), str(Path.cwd()))


def default_base(loss: str) -> Base:
    """The shipped settings with this loss, or with the default one in place of a user's own."""
    return compose_base(["env.id=any", *[f"loss={loss}"] * (loss in options_in(CONFIG_FOLDER / "loss"))], None)


def _freeze(written: Any, resolved: Any) -> Any:
    """As written, except for interpolations that look outside the settings."""
    if isinstance(written, dict):
        return {key: _freeze(written[key], value) for key, value in resolved.items()}
    if isinstance(written, list):
        return [_freeze(*pair) for pair in zip(written, resolved, strict=True)]
    return resolved if isinstance(written, str) and _FROM_OUTSIDE.search(written) else written


def fixed_keys(overrides: Sequence[str]) -> list[str]:
    """The keys that the command line sets or removes. Choosing a group's option fixes none."""
    given = {override.key_or_group: override.value() for override in read_overrides(overrides)}
    return [key for key in by_dotted_key(given) if key not in (*GROUPS, "experiment")]


def overlap(key: str, other: str) -> bool:
    """Whether they are the same, or one lies inside the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")
