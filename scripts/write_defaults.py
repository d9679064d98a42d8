"""Writes the defaults of the signatures into the files in configs/, which must be readable without torch.

To change a default, change the signature and run this. Comments and layout stay as they are, and so do
interpolations and the lines that are marked "(YAML only)".
"""

import argparse
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from rltrain import Recorder, make_collector, make_env, make_replay_buffer, make_trainer
from rltrain.collectors.asynchronous import AsyncCollector
from rltrain.collectors.on_ray import RaySettings
from rltrain.config.source import GROUPS, read_option
from rltrain.core.imports import locate
from rltrain.core.settings import parameters_of
from rltrain.envs.lineup import AgentSettings
from rltrain.models import MLP, with_memory
from rltrain.replay.epochs import EpochSampler
from rltrain.replay.hindsight import Hindsight
from rltrain.replay.prioritized import PrioritizedBuffer
from rltrain.replay.replay_sampler import UpdateRate
from rltrain.runs.check import config_root

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
MARK = "(YAML only)"
# What takes the keys of a section that has no _target_. Where a maker's default is None, that of its part counts.
TAKERS: dict[str, Sequence[Callable[..., Any]]] = {
    "": [config_root],
    "env": [make_env],
    "agents": [AgentSettings],
    "model": [MLP],
    "collector": [make_collector, AsyncCollector, RaySettings],
    "replay_buffer": [make_replay_buffer, PrioritizedBuffer, Hindsight],
    "trainer": [make_trainer, EpochSampler, UpdateRate],
    "recorder": [Recorder],
}


def option_files() -> list[Path]:
    return [CONFIGS / "config.yaml", *(file for group in GROUPS for file in sorted(CONFIGS.glob(f"{group}/*.yaml")))]


def with_defaults(file: Path) -> str:
    """The file's text, with each value as its signature has it."""
    text, group = file.read_text(), "" if file.stem == "config" else file.parent.name
    package, settings = read_option(file, group)
    if not settings:
        return text
    lines = text.splitlines()
    for node, value, default in reversed(list(_copies(yaml.compose(text), settings, "" if package else group))):
        start, end = node.start_mark, node.end_mark
        if MARK not in lines[start.line - _is_block(node)] and (spelling := _respelled(value, default)):
            if _is_block(node):
                raise SystemExit(f"{file}, line {start.line}: write {spelling} there, or mark the line {MARK}.")
            text = text[: start.index] + spelling + text[end.index :]
    return text


def _copies(section: yaml.Node, values: dict[str, Any], name: str) -> Iterator[tuple[yaml.Node, Any, Any]]:
    """Each value that a signature has a default for: its node, itself and that default."""
    defaults: dict[str, Any] = {}
    takers = [locate(values["_target_"])] if values.get("_target_") else TAKERS.get(name, [])
    for taker in [*takers, *[with_memory] * (name == "memory")]:
        for key, parameter in parameters_of(taker)[0].items():
            if parameter.default is not parameter.empty and defaults.get(key) is None:
                defaults[key] = parameter.default
    defaults.pop("kind", None)  # like _target_, it says which option the file is
    for key, node in ((key.value, node) for key, node in section.value):
        if key in defaults and key not in TAKERS:
            yield node, values[key], defaults[key]
        elif isinstance(values.get(key), dict):
            yield from _copies(node, values[key], key)


def _is_block(node: yaml.Node) -> bool:
    return isinstance(node, yaml.CollectionNode) and not node.flow_style


def _respelled(value: Any, default: Any) -> str | None:
    """What to write in place of ``value``, unless it agrees with the default."""
    default = list(default) if isinstance(default, tuple) else default
    if isinstance(value, str) and "${" in value:
        with_fallback = re.sub(r"^(\$\{oc\.select:[\w.]+,).*\}$", rf"\g<1>{_spell(default)}}}", value)
        return with_fallback if with_fallback != value else None
    empty = (None, [], {})
    agrees = (value == default and isinstance(value, bool) == isinstance(default, bool)) or (
        value in empty and default in empty
    )
    return None if agrees else _spell(default)


def _spell(value: Any) -> str:
    if type(value) is int and value >= 10_000:
        return f"{value:_}"
    return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=1000).strip()[1:-1]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for file in option_files():
        if (text := with_defaults(file)) != file.read_text():
            file.write_text(text)
            print(f"Wrote {file.relative_to(CONFIGS.parent)}")


if __name__ == "__main__":
    main()
