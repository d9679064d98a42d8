"""Exports a run's policy, compares the file's actions with the policy's on the env's observations, and describes it."""

import copy
import importlib.metadata
import json
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box, Space

from rltrain.core.changes import is_plain
from rltrain.core.errors import InputError, RunError
from rltrain.core.frames import arrays, tensors
from rltrain.core.isolation import standard_switches
from rltrain.core.seeding import derive_seed, make_generator, separate_randomness
from rltrain.core.settings import parameters_of
from rltrain.core.specs import Obs
from rltrain.core.tree import leaf_at, map_leaves
from rltrain.envs import EnvFactory
from rltrain.envs.preprocessing import ACTION_MASK, PreprocessedSpaces, with_pixel_defaults
from rltrain.envs.random_play import play_randomly
from rltrain.envs.spaces import Spaces
from rltrain.envs.wrappers import configured, wrapper_name
from rltrain.export.formats import FORMATS, Run
from rltrain.export.module import ExportedPolicy, Port
from rltrain.models import Policy
from rltrain.runs.checkpoints import Kind
from rltrain.runs.evaluate import saved_envs
from rltrain.runs.folder import read_config
from rltrain.runs.objects import FOR_ACTING, by_keys, given_objects, open_config, placeholder, placeholders_in
from rltrain.runs.policy import read_saved_policy
from rltrain.transforms import Transform
from rltrain.transforms.arrays import Place, map_parts
from rltrain.transforms.transform import name_of, overrides

_LOOKS_LARGE, _FAR = 1e-3, 1e12
_NOT_TO_APPLY = (ACTION_MASK, "life_loss")  # one is an input of the file, and the other acts in training only
OBSERVATIONS = 256
_ENVS = 4  # of a batched simulator: few, so that they get past the starts of their episodes
BATCH_SIZES = (1, 2, 17, OBSERVATIONS)
_TOLERANCE = 1e-5  # of the distance between an action's bounds
_NUDGE, _NUDGES = 1e-6, 32  # how far weights are moved to learn what rounding can do, and how often at most


def export_run(
    run: Path, checkpoint: Kind, kind: str, settings: Mapping[str, Any], env: Any, network: Any
) -> tuple[bytes, list[str]]:
    """The file's content, once it has passed the check, and what the user should know about it."""
    _refuse_other_changes(changes := by_keys(settings))
    changes |= given_objects(env, network)
    has_env = changes.keys() >= set(placeholders_in(read_config(run), ["env"]))
    with open_config(run, changes, [*FOR_ACTING, *["env"] * has_env]) as config, ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # the batches are too small to share
        saved = read_saved_policy(run, config, checkpoint)
        return _export(saved.policy, saved.spaces, config, checkpoint, kind, has_env)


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


@standard_switches()  # only now that the user's files are imported
def _export(
    policy: Policy, spaces: PreprocessedSpaces, config: dict[str, Any], checkpoint: Kind, kind: str, has_env: bool
) -> tuple[bytes, list[str]]:
    if policy.actor.is_stateful:
        raise InputError(
            f"{type(policy.actor).__name__} keeps state between steps, and an exported file cannot. "
            "Use rltrain.load_policy."
        )
    envs = saved_envs(config, spaces) if has_env else None
    name = envs.id if envs else config["env"]["id"]
    module = ExportedPolicy(policy, spaces).eval().requires_grad_(False)
    metadata = {
        "version": importlib.metadata.version("rltrain"),
        "env": name,
        "checkpoint": checkpoint,
        "inputs": [port.to_data() for port in module.inputs],
        "outputs": [port.to_data() for port in module.outputs],
        **outside_the_file(spaces, policy.transforms, config),
    }
    metadata = json.loads(json.dumps(metadata, default=placeholder))  # a setting may be any object
    content = FORMATS[kind].write(module, metadata)
    play = FORMATS[kind].load(module, content)
    obs = real_observations(policy, envs, config["seed"]) if envs else _sampled_observations(spaces, config["seed"])
    source = f"observations of {name}" if envs else "samples of the observation space (the run could not save its env)"
    agreement = compare(play, module, policy, spaces, obs)
    lines = [
        *_describe(metadata),
        f"Largest difference from the policy's actions: {agreement.largest_difference:.3g}, over {OBSERVATIONS} "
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


class Agreement(NamedTuple):
    largest_difference: float  # in the env's units
    close_calls: int  # observations where the file is beyond the tolerance, but rounding moves the policy as far


@torch.no_grad()
def real_observations(policy: Policy, envs: EnvFactory, seed: int) -> Obs:
    """Half from the policy's own play, and half from random play, since a policy may well stay in one spot."""
    half = OBSERVATIONS // 2
    with separate_randomness(derive_seed(seed, "export globals")), closing(envs.open_for_evaluation(_ENVS)) as batch:
        frames, rows, played = tensors(batch.frames), len(batch.frames), []
        batch.reset([*(derive_seed(seed, "export", row) for row in range(min(rows, half))), *range(half, rows)])
        for _ in range(0, half, rows):
            played.append(map_leaves(lambda tensor: tensor.to("cpu", copy=True), frames["obs"]))
            frames["action"].copy_(policy(played[-1]))
            batch.step()
        random = play_randomly(batch, envs.spaces.specs.action, half, make_generator(seed, "export actions"))
    return map_leaves(lambda other, *own: torch.cat([torch.cat(own)[:half], other[:half].cpu()]), random, *played)


def _sampled_observations(spaces: Spaces, seed: int) -> Obs:
    def plausible(_: Place, part: Space) -> Space:
        """A bound such as the largest float32 stands for infinity, where Gymnasium samples values of size 1."""
        if not (isinstance(part, Box) and part.low.dtype.kind == "f"):
            return copy.deepcopy(part)
        low, high = np.where(part.low < -_FAR, -np.inf, part.low), np.where(part.high > _FAR, np.inf, part.high)
        return Box(low, high, dtype=part.low.dtype.type)

    space, obs = map_parts(plausible, spaces.observation), spaces.specs.zero_obs(OBSERVATIONS)
    space.seed(derive_seed(seed, "export"))
    writer = spaces.reader.writer(arrays(obs))
    for row in range(OBSERVATIONS):
        writer.write(row, space.sample())
    return obs


def compare(run: Run, module: ExportedPolicy, policy: Policy, spaces: Spaces, obs: Obs) -> Agreement:
    """Raises RunError if they disagree. ``policy`` acts as in ``load_policy``: row by row, and decoded by numpy."""
    ports, inputs, all_rows = module.outputs, module.input_arrays(obs), range(OBSERVATIONS)
    expected = _actions(policy, spaces, ports, obs, all_rows)
    given = np.stack([_run_in_batches(run, inputs, ports, size) for size in BATCH_SIZES])
    difference, tolerance = np.abs(given - expected), _columns([_tolerance(port)[None] for port in ports])
    low, high = expected - tolerance, expected + tolerance

    def wrong() -> np.ndarray:
        return ~((low <= given) & (given <= high))  # so that NaN is wrong

    def wrong_rows() -> list[int]:
        return np.flatnonzero(wrong().any(axis=(0, 2))).tolist()

    # Two options may be all but tied, and no actor need show its scores. So the policy itself is asked what rounding
    # can do to its action, unless it gives another answer each time anyway.
    close_calls = len(wrong_rows())
    if close_calls and np.array_equal(expected[::-1], _actions(policy, spaces, ports, obs, all_rows[::-1])):
        generator = torch.Generator().manual_seed(0)
        for _ in range(_NUDGES):
            if rows := wrong_rows():
                nudged = _actions(_nudged(policy, generator), spaces, ports, obs, rows)
                low[rows], high[rows] = np.fmin(low[rows], nudged - tolerance), np.fmax(high[rows], nudged + tolerance)
    if wrong().any():
        batch, row, column = np.unravel_index(np.where(wrong(), difference, -1).argmax(), given.shape)
        name = [port.name for port in ports for _ in range(port.zeros(1).numel())][column]
        raise RunError(
            f"The file disagrees with the policy on {len(wrong_rows())} of {OBSERVATIONS} observations. "
            f"The largest difference is {difference[batch, row, column]:.3g}: at batch size {BATCH_SIZES[batch]}, "
            f"'{name}' is {given[batch, row, column]:.7g} where the policy gives {expected[row, column]:.7g}.\n"
            "Look for a network or transform that draws random numbers, keeps state or mixes the rows of a batch."
        )
    return Agreement(float(difference.max()), close_calls)


@torch.no_grad()
def _actions(policy: Policy, spaces: Spaces, ports: Sequence[Port], obs: Obs, rows: Sequence[int]) -> np.ndarray:
    chosen = torch.cat([policy(map_leaves(lambda field, row=row: field[row : row + 1], obs)) for row in rows])
    actions = spaces.decode_actions(chosen.numpy())
    return _columns([np.array([leaf_at(action, port.place) for action in actions]) for port in ports])


def _run_in_batches(run: Run, inputs: Sequence[np.ndarray], ports: Sequence[Port], size: int) -> np.ndarray:
    batches = []
    for start in range(0, OBSERVATIONS, size):
        batch = [array[start : start + size] for array in inputs]
        try:
            outputs = run(batch)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"The file fails on a batch of {len(batch[0])}: {reason}") from error
        for port, output in zip(ports, outputs, strict=True):
            if (output.dtype, output.shape) != (port.dtype, shape := (len(batch[0]), *port.space.shape)):
                raise RunError(f"The file's '{port.name}' is {output.dtype} {output.shape}, not {port.dtype} {shape}.")
        batches.append(_columns(outputs))
    return np.concatenate(batches)


def _columns(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The parts of a batch of actions, side by side."""
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1, dtype=np.float64)


def _tolerance(port: Port) -> np.ndarray:
    space: Any = port.space
    if not isinstance(space, Box):
        return np.zeros(space.shape)
    # Narrow bounds far from zero leave few numbers between them.
    step = np.spacing(np.maximum(abs(space.low), abs(space.high))) if port.dtype.kind == "f" else 0
    return np.asarray(_TOLERANCE * (space.high.astype(np.float64) - space.low) + step)


@torch.no_grad()
def _nudged(policy: Policy, generator: torch.Generator) -> Policy:
    nudged = copy.deepcopy(policy)
    for weights in nudged.parameters():
        weights.add_(_NUDGE * (1 + weights.abs()) * torch.randn(weights.shape, generator=generator))
    return nudged
