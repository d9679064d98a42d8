"""Exports a run's policy, compares the file's actions with the policy's on the env's observations, and describes it."""

import importlib.metadata
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from rltrain.core.changes import is_plain
from rltrain.core.errors import InputError
from rltrain.core.isolation import standard_switches
from rltrain.core.settings import parameters_of
from rltrain.envs import EnvFactory
from rltrain.envs.held_out import make_held_out
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.wrappers import configured, wrapper_name
from rltrain.export.comparing import BATCH_SIZES, FileComparison, StatefulComparison
from rltrain.export.formats import FORMATS
from rltrain.export.groups import group_policies
from rltrain.export.module import ExportedPolicy, StatefulExport
from rltrain.export.samples import real_episodes, real_observations, sampled_episodes, sampled_observations
from rltrain.models import Policy
from rltrain.runs.build import build_transforms
from rltrain.runs.checkpoints import Kind
from rltrain.runs.folder import read_config
from rltrain.runs.objects import FOR_ACTING, by_keys, given_objects, open_config, placeholder, placeholders_in
from rltrain.runs.policy import Saved, read_saved_policy
from rltrain.transforms import Transform
from rltrain.transforms.team import set_up
from rltrain.transforms.transform import name_of, overrides

# By group, or "" for one agent: a file's content, once it has passed the check, and what the user should know about it.
Files = dict[str, tuple[bytes, list[str]]]

_LOOKS_LARGE = 1e-3
_NOT_TO_APPLY = (ACTION_MASK, "life_loss")  # one is an input of the file, and the other acts in training only


def export_run(run: Path, checkpoint: Kind, kind: str, settings: Mapping[str, Any], env: Any, network: Any) -> Files:
    _refuse_other_changes(changes := by_keys(settings))
    changes |= given_objects(env, network)
    has_env = changes.keys() >= set(placeholders_in(trained := read_config(run), ["env"]))
    with open_config(run, changes, [*FOR_ACTING, *["env"] * has_env]) as config, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the batches are too small to share
        saved = read_saved_policy(run, config, checkpoint)
        envs = _envs(config, trained, saved.spaces) if has_env and config["env"]["id"] is not None else None
        return _export_all(saved, envs, config, checkpoint, kind)


def _refuse_other_changes(changes: Mapping[str, Any]) -> None:
    """With another ``model.activation``, say, the same weights would pass the check as another policy."""
    for key, value in changes.items():
        section = key.partition(".")[0]
        is_code = key.endswith("._target_") or not is_plain(value) or (isinstance(value, str) and ":" in value)
        if section not in ("env", "launch_dir") and not (is_code and section in FOR_ACTING):
            raise InputError(
                f"{key} cannot change for an export. It takes env.*, launch_dir, and the places of the policy's own "
                "code, such as model._target_=file.py:Name."
            )


@standard_switches()
def _envs(config: dict[str, Any], trained: dict[str, Any], spaces: PreprocessedSpaces) -> EnvFactory:
    """The policy brings its own statistics, so none are measured."""
    transforms, env = set_up(build_transforms(config), spaces.specs)[0], config["env"]
    if trained["env"]["id"] is None:  # its spaces came from the data, and need only fit into this env's
        return make_held_out(env | {"id": None}, [{"id": env["id"], "kwargs": env["kwargs"]}], transforms, spaces)
    return make_held_out(env, [], transforms, spaces)


@standard_switches()  # only now that the user's files are imported
def _export_all(saved: Saved, envs: EnvFactory | None, config: dict[str, Any], checkpoint: Kind, kind: str) -> Files:
    policy, spaces, seed = saved.policy, saved.spaces, config["seed"]
    about = {
        "version": importlib.metadata.version("rltrain"),
        "env": envs.id if envs else config["env"]["id"],
        "checkpoint": checkpoint,
        **outside_the_file(spaces, policy.transforms, config),
    }
    if not spaces.lineup:
        play = real_episodes if policy.is_stateful else real_observations
        real = partial(play, policy, envs, seed) if envs else None
        return {"": _export(policy, spaces, real, about, kind, seed)}
    files, joint = {}, real_episodes(policy, envs, seed) if envs else None
    for own in group_policies(policy, spaces):
        real = partial(own.samples_in, joint) if joint and own.acts_in(joint) else None
        members = {"group": own.group.name, "agents": own.group.agents, "index": own.index_key}
        files[own.group.name] = _export(own.policy, own.spaces, real, about | members, kind, seed)
    return files


def _export(
    policy: Policy,
    spaces: PreprocessedSpaces,
    real: Callable[[], Any] | None,
    about: dict[str, Any],
    kind: str,
    seed: int,
) -> tuple[bytes, list[str]]:
    """``real`` gives the env's observations to check the file on, as episodes if the policy has a state."""
    module = (StatefulExport if policy.is_stateful else ExportedPolicy)(policy, spaces).eval().requires_grad_(False)
    metadata = {
        **about,
        "inputs": [port.to_data() for port in module.inputs],
        "outputs": [port.to_data() for port in module.outputs],
        **({"state": module.roles} if isinstance(module, StatefulExport) else {}),
    }
    metadata = json.loads(json.dumps(metadata, default=placeholder))  # a setting may be any object
    content = FORMATS[kind].write(module, metadata)
    play, name = FORMATS[kind].load(module, content), about["env"]
    lack = "has no env" if name is None else "could not save its env"
    lack += ", or the group never came" * ("group" in about)
    source = f"observations of {name}" if real else f"samples of the observation space (the run {lack})"
    if isinstance(module, StatefulExport):
        steps = real() if real else sampled_episodes(spaces, seed)
        comparison: FileComparison = StatefulComparison(play, module, spaces, steps)
        source += f", played as {int(steps.first.sum())} episodes and"
    else:
        comparison = FileComparison(play, module, spaces, real() if real else sampled_observations(spaces, seed))
    agreement = comparison.agreement()
    lines = [
        *_describe(metadata),
        f"Largest difference from the policy's actions: {agreement.largest_difference:.3g}, over {comparison.count} "
        f"{source} in batches of {', '.join(map(str, BATCH_SIZES))}",
    ]
    if agreement.close_calls:
        lines.append(f"On {agreement.close_calls} of them rounding alone changes the policy's action, as at a tie.")
    elif agreement.largest_difference > _LOOKS_LARGE:
        lines.append("That is rounding: it is small beside the action's bounds.")
    return content, lines


def _describe(metadata: dict[str, Any]) -> list[str]:
    lines = [
        f"{title} {port['name']}: {port['dtype']} [{', '.join(map(str, port['shape']))}]"
        for title, key in (("Input ", "inputs"), ("Output", "outputs"))
        for port in metadata[key]
    ]
    if index := metadata.get("index"):
        first, *_, last = agents = metadata["agents"]
        lines.append(
            f"Give the agent's place in its group as '{index}': 0 for {first}, up to {len(agents) - 1} for {last}."
        )
    if state := metadata.get("state"):
        lines.append(f"Give zeros as '{state['input']}' at an episode's start, and then the last '{state['output']}'.")
        if state["reward"]:
            lines.append(f"Give the env's reward for the previous step as '{state['reward']}', or 0 at the start.")
    raw = f" of shape {metadata['raw_shape']}" if metadata["raw_shape"] else ""
    outside = [
        f"Outside the file, for you to apply to {target}: {', '.join(map(_as_call, metadata[key]))}"
        for target, key in (("the env", "env_changes"), (f"each observation{raw}", "preprocessing"))
        if metadata[key]
    ]
    return lines + (outside or ["No preprocessing stays outside the file."])


def _as_call(step: dict[str, Any]) -> str:
    settings = ", ".join(f"{key}={value}" for key, value in step["settings"].items() if value is not None)
    return step["name"] + (f"({settings})" if settings else "")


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
