"""Resolves ``${...}`` within the limits, and defines the resolvers that the shipped configs use."""

import math
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.grammar_visitor import GrammarVisitor

from rltrain.core.errors import InputError
from rltrain.core.limits import MAX_INTERPOLATIONS, Budget, TooLargeError

_SUBJECT = "The config"


def _default_name(choices: Mapping[str, Any], env_id: Any) -> str:
    envs = [str(each).rpartition(":")[2] for each in (env_id if OmegaConf.is_list(env_id) else [env_id])]
    name = choices.get("experiment") or "_".join([str(choices["loss"]), *envs])
    return re.sub(r"[^\w.-]+", "_", str(name))[:100]


def _whole_steps(frames: int, num_envs: Any) -> int:
    """At least ``frames``, in whole steps of every env. A wrong ``num_envs`` gets its own error later."""
    try:
        return math.ceil(frames / float(num_envs)) * int(float(num_envs))
    except (ArithmeticError, TypeError, ValueError):
        return frames


OmegaConf.register_new_resolver("whole_steps", _whole_steps, replace=True)
OmegaConf.register_new_resolver("default_name", _default_name, replace=True)
OmegaConf.register_new_resolver("unique", lambda: secrets.token_hex(3), use_cache=True, replace=True)


def to_plain(config: DictConfig) -> dict[str, Any]:
    """The settings outside the ``hydra`` section, resolved."""
    budget = Budget(_SUBJECT)
    with _bounded():
        return {str(key): _resolve(config, key, str(key), budget, strict=True) for key in config if key != "hydra"}


@contextmanager
def as_if_launched(config: DictConfig, number: int = 0, folder: Path | None = None) -> Iterator[None]:
    """Lets ``${hydra:...}`` resolve before a job starts, with stand-ins for what only its launcher knows."""
    output_dir = config.hydra.runtime.cwd if folder is None else str(folder)
    stand_ins = {"job": {"id": str(number), "num": number}, "runtime": {"output_dir": output_dir}}
    launched: Any = OmegaConf.merge(config, {"hydra": stand_ins})
    outer = HydraConfig.instance().cfg
    HydraConfig.instance().set_config(launched)
    try:
        yield
    finally:
        HydraConfig.instance().cfg = outer


def preview(config: DictConfig) -> dict[str, Any]:
    """What ``to_plain`` will give once the job has been launched."""
    with as_if_launched(config):
        return to_plain(config)


def refuse_if_too_large(config: DictConfig) -> None:
    """Before Hydra resolves anything. Other faults wait, since the config may not be complete yet."""
    budget = Budget(_SUBJECT)
    with _bounded():
        for key in config:
            _resolve(config, key, str(key), budget, strict=False)


def _resolve(parent: Any, slot: Any, key: str, budget: Budget, strict: bool) -> Any:
    try:
        value = parent[slot]
    except (OmegaConfBaseException, RecursionError) as error:
        if strict:
            raise InputError(_explain(error, key)) from None
        value = None
    budget.spend(key.count("."), value)
    if isinstance(value, DictConfig):
        return {name: _resolve(value, name, f"{key}.{name!s}", budget, strict) for name in value}
    if isinstance(value, ListConfig):
        return [_resolve(value, place, f"{key}.{place}", budget, strict) for place in range(len(value))]
    return value


def _explain(error: Exception, key: str) -> str:
    if missing := re.search(r"Missing mandatory value: ([\w.]+)", str(error)):
        example = ", such as env.id=Pendulum-v1, or choose an experiment from rltrain list"
        return f"{missing[1]} needs a value{example if missing[1] == 'env.id' else ''}."
    if re.search("Recursi", f"{error!r}"):
        return f"{key} refers to itself, through ${{...}}."
    return f"Cannot resolve {key}: {str(error).splitlines()[0].rpartition('resolving interpolation: ')[2]}."


@contextmanager
def _bounded() -> Iterator[None]:
    """OmegaConf resolves each reference anew, so ten lines can ask for billions, and it has no hook to count them."""
    visit, budget, count = GrammarVisitor.visitInterpolation, Budget(_SUBJECT), 0
    refusals: list[TooLargeError] = []

    def counted_visit(visitor: GrammarVisitor, context: Any) -> Any:
        nonlocal count
        count += 1
        try:
            if count > MAX_INTERPOLATIONS:
                raise TooLargeError(_SUBJECT, f"more than {MAX_INTERPOLATIONS:,} interpolations, once expanded")
            value = visit(visitor, context)
            budget.spend(0, str(value))
        except TooLargeError as refusal:
            refusals.append(refusal)  # kept, because OmegaConf wraps errors in its own, or swallows them
            raise
        return value

    GrammarVisitor.visitInterpolation = counted_visit  # type: ignore[method-assign, assignment]
    try:
        yield
    finally:
        GrammarVisitor.visitInterpolation = visit  # type: ignore[method-assign]
        if refusals:
            raise refusals[0] from None
