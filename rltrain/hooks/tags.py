"""Which tags a run will log, as far as that is known before it trains, so that a wrong metric is refused early."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import closing
from typing import Any, get_args

from rltrain.collectors.player import Player
from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError, suggest
from rltrain.core.frames import tensors
from rltrain.core.isolation import standard_switches
from rltrain.core.scoring import VALIDATION_LOSS, is_measured_on_data
from rltrain.core.seeding import separate_randomness
from rltrain.envs import EnvFactory
from rltrain.envs.info import Column, LoggedInfo, Reduction
from rltrain.hooks.matches import RATES
from rltrain.models import Policy, RandomActor
from rltrain.runtime import Runtime
from rltrain.transforms import Transforms

_RESULTS = ("return_mean", "return_std", "length_mean", "cut_episodes")
SNAPSHOTS = "snapshots"  # the part of a tag that tells the results against earlier policies
VALIDATION_TAGS = (VALIDATION_LOSS, "eval/action_error")  # and the loss of each objective
_INFO_TAG = re.compile(rf"eval/info/(.+)_({'|'.join(get_args(Reduction))})(?:/[\w.-]+)?")


def comes_from_evaluation(tag: str) -> bool:
    """Or else training or a hook logs it."""
    is_played = tag.startswith(("eval/return_mean/", "eval/info/")) or tag in [f"eval/{name}" for name in _RESULTS]
    return is_played or is_measured_on_data(tag)


def evaluation_tags(envs: EnvFactory) -> list[str]:
    team = envs.specs.team
    return _tags("eval", (*_RESULTS, *(RATES if team and team.self_play else ())), envs)


def episode_tags(envs: EnvFactory) -> list[str]:
    """Of the training episodes. A line of the log has them only if one ended."""
    return _tags("train", ("return", "length"), envs)


def _tags(section: str, names: Sequence[str], envs: EnvFactory) -> list[str]:
    """The first name, and those of the info, are also logged for each task, and the first for each group."""
    tasks, info = list(dict.fromkeys(envs.tasks)), [column.name for column in envs.log_info.columns]
    by_task = [f"{name}/{task}" for name in (names[0], *info) for task in tasks if len(tasks) > 1]
    by_group = [f"{names[0]}/{group.name}" for group in (envs.specs.team.groups if envs.specs.team else ())]
    return [f"{section}/{name}" for name in (*names, *info, *by_task, *by_group)]


def refuse_if_never_logged(tag: str, known: Collection[str], has_hooks: bool) -> None:
    """A loss or a hook may log other tags than the ``known`` ones, which only training shows."""
    if tag in ("frames", "seconds", "train/updates") or tag.startswith("time/"):
        raise InputError(f"recorder.metric={tag} does not measure the policy. To compare runs, use report --metric.")
    if tag.startswith(f"eval/{SNAPSHOTS}/") and "eval/win_rate" in known:
        raise InputError(f"recorder.metric={tag} has other opponents each time, so its scores do not compare.")
    if is_measured_on_data(tag):
        if VALIDATION_LOSS not in known:
            raise InputError(f"recorder.metric={tag} needs held-out episodes of a dataset. Set dataset.validation=0.1.")
        return
    is_rltrains = comes_from_evaluation(tag) or (not has_hooks and tag.startswith(("eval/", "train/")))
    if tag not in known and (is_rltrains or (not has_hooks and _completed(tag, known))):
        raise unknown_metric(tag, known)


def _completed(tag: str, known: Collection[str]) -> str | None:
    """The tag that was meant by one without its first parts."""
    info = [f"eval/{tag}"] * bool(_INFO_TAG.fullmatch(f"eval/{tag}"))
    return next((each for each in (*known, *info) if each.endswith(f"/{tag}")), None)


def unknown_metric(tag: str, known: Collection[str]) -> InputError:
    near = f"Did you mean '{whole}'?" if (whole := _completed(tag, known)) else suggest(tag, known)
    return InputError(
        f"recorder.metric={tag} is never logged. {f'{near} ' * near.startswith('Did')}Choose from "
        f"{', '.join(sorted(known))}, or name a number in the env's info as eval/info/KEY_sum "
        f"(or _{', _'.join(get_args(Reduction)[1:])})."
    )


def info_for(tag: str, log_info: Mapping[str, Any] | None) -> tuple[Column | None, dict[str, Any]]:
    """The entry that ``log_info`` lacks for evaluations to have this tag, and the change that adds it to an env."""
    columns, found = LoggedInfo(log_info).columns, _INFO_TAG.fullmatch(tag)
    if not found or (column := Column._make(found.groups())) in columns:
        return None, {}
    return column, {"log_info": {column.key: [each.reduction for each in (*columns, column) if each.key == column.key]}}


@standard_switches()
def require_info(envs: EnvFactory, column: Column, max_steps: int) -> None:
    """Play at random until the info has a number for ``column``, which is mostly at once, or an episode is over."""
    policy, place = Policy(Transforms(), RandomActor(envs.spaces.specs.action)), envs.log_info.columns.index(column)
    was_disabled, log.disabled = log.disabled, True  # the error says what a warning about the key would
    try:
        with separate_randomness(0), closing(envs.open_for_evaluation()) as batch:
            player, frames = Player(batch, policy, Runtime("eager", device_of(policy)), True), tensors(batch.frames)
            player.reset(range(len(batch.frames)))
            ended = frames["terminated"].new_zeros(len(batch.frames))
            for _ in range(max_steps):
                player.step()
                ended |= frames["episode_length"] > 0
                if not frames["episode_info"][:, place].isnan().all():
                    return
                if ended.all():
                    break
    finally:
        log.disabled = was_disabled
    keys = envs.log_info.last_keys
    raise InputError(
        f"recorder.metric=eval/{column.name} needs a number in the info under '{column.key}', and an episode of "
        f"{envs.id} had none. {f'{suggest(column.key, keys)} ' if keys else ''}"
        f"If only some episodes have it, add env.log_info.{column.key}={column.reduction}."
    )
