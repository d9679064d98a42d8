"""From the command's arguments to the plain, resolved config of one run."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import setup_globals
from hydra.types import RunMode
from omegaconf import OmegaConf

from rltrain.config.hints import hydra_errors
from rltrain.config.internals import parse_arguments
from rltrain.config.interpolation import as_if_launched, to_plain
from rltrain.config.loader import Loader
from rltrain.config.source import GROUPS
from rltrain.core.errors import InputError
from rltrain.core.imports import importable_name
from rltrain.runs.objects import by_keys, placeholder

Settings = Mapping[str, Any] | Sequence[str]

_ONE_RUN = "rltrain.train makes one run"


def compose_run(overrides: Sequence[str]) -> tuple[dict[str, Any], Path]:
    """The resolved config and the folder of a single run. Nothing is written."""
    options = parse_arguments([str(override) for override in overrides])
    if options.help or options.hydra_help or options.cfg or options.info or options.shell_completion:
        raise InputError(f"{_ONE_RUN}. Flags that only print, such as --cfg and --help, belong to the command.")
    sweep_refusal = InputError(f"{_ONE_RUN}, so it takes no -m. Call it in a loop, or use the command.")
    if options.multirun:
        raise sweep_refusal
    with own_hydra_state():
        loader = Loader(options.config_dir)
        config = loader.load_configuration(options.config_name, options.overrides, RunMode.RUN)
        if config.hydra.mode == RunMode.MULTIRUN:
            raise sweep_refusal
        with as_if_launched(config), hydra_errors(loader.folders):
            return to_plain(config), Path(config.hydra.run.dir)


def as_overrides(settings: Settings) -> tuple[list[str], dict[str, Any]]:
    """Settings from Python as the command's arguments, and by dotted key the values that text cannot carry.

    Each of those has a stand-in among the arguments, so that its key is checked like any other.
    """
    if isinstance(settings, str):
        raise InputError(f"Give the overrides as a list, such as {settings.split()}.")
    if not isinstance(settings, Iterable):
        raise InputError(f"Give the settings as a dict or a list, not {settings!r}. An env goes in env=.")
    if not isinstance(settings, Mapping):
        return [str(override) for override in settings], {}
    plain: Any = OmegaConf.to_container(settings, resolve=True) if OmegaConf.is_config(settings) else settings
    overrides, objects = [], {}
    for key, value in by_keys(plain).items():
        is_choice = key.lstrip("+") in (*GROUPS, "experiment") or key.startswith("hydra")
        text = _spell(value)
        if text is None or not (is_choice or type(value) in (type(None), bool, int, float, str)):
            objects[key.lstrip("+")] = value
        if text is not None or not is_choice:
            overrides.append(f"{key}={text or _spell(importable_name(value, Path.cwd()) or placeholder(value))}")
    return overrides, objects


def _spell(value: Any) -> str | None:
    """In the grammar of overrides. None for what it cannot say, or only at length."""
    if isinstance(value, list | tuple) and len(value) <= 100:
        items = [_spell(item) for item in value]
        return None if None in items else f"[{','.join(map(str, items))}]"
    if isinstance(value, str | Path) and len(str(value)) <= 1000:
        return QuotedString(str(value), Quote.single).with_quotes()
    if isinstance(value, int | float | None):
        return json.dumps(value) if isinstance(value, bool | None) else str(value)
    return None


@contextmanager
def own_hydra_state() -> Iterator[None]:
    """Hydra keeps its state in singletons and the root logger. An app that calls rltrain gets its own back."""
    base, current, root = version.VersionBase.instance(), HydraConfig.instance(), logging.getLogger()
    outer, level = (base.version_base, current.cfg, list(root.handlers)), root.level
    version.setbase("1.3")
    current.cfg = None
    setup_globals()
    try:
        yield
    finally:
        base.version_base, current.cfg, root.handlers[:] = outer
        root.setLevel(level)
