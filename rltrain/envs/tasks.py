"""The different envs that share one batch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from rltrain.core.errors import InputError
from rltrain.core.settings import check_settings, check_value
from rltrain.core.tree import leaves
from rltrain.envs.observations import field_name
from rltrain.envs.sources import EnvObject, EnvSource
from rltrain.envs.spaces import Spaces


@dataclass(frozen=True)
class Task:
    label: str | EnvSource  # the envs of a list of objects share the first one's, so they are logged together
    source: str | EnvSource
    kwargs: Mapping[str, Any]

    def __post_init__(self) -> None:
        if self.kwargs and isinstance(self.source, EnvSource) and self.source.maker is None:
            raise InputError(
                f"env.kwargs.{next(iter(self.kwargs))} is not an argument of the {self.id} instance, which is made "
                "already. Give its class or a factory instead."
            )

    @property
    def name(self) -> str:
        """Safe in a logger's tag."""
        return _tag(_name_of(self.label))

    @property
    def id(self) -> str:
        return _name_of(self.source)


def read_tasks(ids: Any, kwargs: Mapping[str, Any], named: Mapping[str, Any] | None) -> list[Task]:
    """One task for each id, or for each entry of ``named``, whose own id and kwargs go over the common ones."""
    ids = check_value(ids, str | Sequence[str | EnvObject] | EnvObject, "env.id")
    is_list = isinstance(ids, list)
    sources = [_source(entry) for entry in (ids if is_list else [ids])]
    if not named:
        if objects := [source for source in sources if isinstance(source, EnvSource)]:
            return [Task(objects[0], source, kwargs) for source in sources]
        tasks = [Task(str(env_id).rpartition(":")[2], env_id, kwargs) for env_id in sources]
    elif is_list:
        raise InputError("env.id is a list and env.tasks is set. Give each of env.tasks its own id instead.")
    else:
        tasks = []
        for name, entry in named.items():
            own = check_settings(_task, entry or {}, f"env.tasks.{name}.")
            source = _source(own.get("id")) or sources[0]
            tasks.append(Task(str(name), source, {**kwargs, **(own.get("kwargs") or {})}))
    names = [task.name for task in tasks]
    if not names:
        raise InputError("env.id is an empty list. Name an env.")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two tasks are called '{repeated[0]}'. Give each its own name in env.tasks.")
    return tasks


def require_same_spaces(tasks: Sequence[Task], spaces: Sequence[Spaces]) -> None:
    """The bounds of observations may differ, since no network reads them."""
    for task, other in zip(tasks[1:], spaces[1:], strict=True):
        if difference := _difference(spaces[0], other):
            both = f"tasks {tasks[0].name} and {task.name}"
            both = f"envs {tasks[0].id} and {task.id} of the list" if task.name == tasks[0].name else both
            raise InputError(f"The {both} cannot share a policy: {difference}.")


def _task(id: str | EnvObject | None = None, kwargs: Mapping[str, Any] | None = None) -> None:
    """The keys of an entry of ``env.tasks``."""


_task.__qualname__ = "a task"


@cache  # the trainer asks for every env's task as it logs episodes
def _tag(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name)


def _source(given: Any) -> Any:
    return given if given is None or isinstance(given, str) else EnvSource(given)


def _name_of(source: str | EnvSource) -> str:
    return source if isinstance(source, str) else source.name


def _difference(first: Spaces, second: Spaces) -> str | None:
    if first.action != second.action:
        return f"their action spaces are {first.action} and {second.action}"
    fields = [dict(leaves(spaces.specs.obs)) for spaces in (first, second)]
    for path in fields[0] | fields[1]:
        if fields[0].get(path) != fields[1].get(path):
            one, other = (
                f"{own[path].width} {own[path].kind} {own[path].shape}" if path in own else "absent" for own in fields
            )
            return f"{field_name(path)} is {one} in the first and {other} in the second"
    return None
