"""Trees: a single value, or dicts of values nested to any depth. Observations have this form."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar, Union

from rltrain.core.limits import Limit

T = TypeVar("T")
Tree: TypeAlias = Union[T, Mapping[str, "Tree[T]"]]  # noqa: UP007 - `|` cannot take a forward reference
KeyPath: TypeAlias = tuple[str, ...]

ABSENT = object()


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Each value with the keys that lead to it. A TensorDict counts as a dict."""
    if isinstance(tree, Mapping):
        for key, branch in tree.items():
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


def leaf_at(tree: Any, path: KeyPath) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def by_dotted_key(tree: Any) -> dict[str, Any]:
    return {".".join(map(str, path)): value for path, value in leaves(tree)}


def value_at(settings: Any, key: str | KeyPath) -> Any:
    """By a dotted key or its parts, through lists too. ``ABSENT`` if there is none."""
    for name in key.split(".") if isinstance(key, str) else key:
        entries = {str(place): entry for place, entry in enumerate(settings)} if type(settings) is list else settings
        settings = entries.get(name, ABSENT) if isinstance(entries, dict) else ABSENT
    return settings


def map_leaves(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree of plain dicts that holds ``function(leaf, *the same leaf of the others)``."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, branch, *(other[key] for other in others)) for key, branch in tree.items()}
    return function(tree, *others)


def map_with_paths(function: Callable[[KeyPath, Any], Any], tree: Any, path: KeyPath = ()) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_with_paths(function, branch, (*path, key)) for key, branch in tree.items()}
    return function(path, tree)


def copy_containers(settings: Any, within: tuple[int, ...] = ()) -> Any:
    """A copy of the dicts and lists, around the same objects."""
    if not is_container(settings, within) or type(settings) is tuple:
        return settings
    within += (id(settings),)
    if type(settings) is dict:
        return {key: copy_containers(value, within) for key, value in settings.items()}
    return [copy_containers(value, within) for value in settings]


def is_container(value: Any, within: tuple[int, ...] = ()) -> bool:
    """Whether it may be part of a config: neither too large, nor one of those that it is ``within``, by their ids."""
    return type(value) in (dict, list, tuple) and len(value) <= Limit.VALUES.most and id(value) not in within


def keys_of(settings: Any) -> set[str]:
    """The dotted keys of all values and sections."""
    return {".".join(map(str, path[: depth + 1])) for path, _ in leaves(settings) for depth in range(len(path))}


def without_keys(settings: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def under_prefix(prefix: str, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def without_nulls(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As keyword arguments, these leave each default to the function that takes them."""
    return {key: value for key, value in settings.items() if value is not None}
