"""Reads YAML within the limits: settings as people type and save them, and what rltrain has saved itself."""

import copy
import json
import re
from functools import lru_cache
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import ConstructorError

from rltrain.core.errors import InputError
from rltrain.core.limits import Limit, SizeGuard, TooLargeError

_TAG = "tag:yaml.org,2002:"
_PACKAGE = re.compile(r"#+\s*@\s*package\b[\s:]*(\S*)")
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # web pages lay text out with no-break spaces
_UNDECODED = "\N{REPLACEMENT CHARACTER}"
_SPARE_LEVELS = 4  # that a config gains when it is saved, as inside a study's plan


class Header(NamedTuple):
    """From the comments above a file's first key."""

    package: str | None
    description: str


class _SettingsLoader(yaml.SafeLoader):
    """Numbers as the command line reads them. To YAML 1.1, 3e-4 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own table
        first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"[0-9]+(_[0-9]+)*"
_FLOAT = rf"[-+]?(({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?|\.inf|\.nan)$"
_SettingsLoader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_SettingsLoader.add_implicit_resolver(f"{_TAG}float", re.compile(_FLOAT, re.IGNORECASE), list("-+0123456789."))
_SettingsLoader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


class _QuickLoader(yaml.SafeLoader):
    """Parses with libyaml. It does not compose with it, since that recurses in C and crashes on deep nesting."""

    def __init__(self, text: str | bytes) -> None:
        super().__init__("")
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        vars(self).update(check_event=parser.check_event, peek_event=parser.peek_event, get_event=parser.get_event)


def read_header(file: Path) -> Header:
    lines = (line.strip() for line in _read_text(file).splitlines())
    top = takewhile(lambda line: line in ("", "---") or line.startswith(("#", "%")), lines)
    comments = [line for line in top if line.startswith("#")]
    packages = (found[1] for line in comments if (found := _PACKAGE.match(line)))
    descriptions = (line.strip("# ") for line in comments if not _PACKAGE.match(line))
    return Header(next(packages, None), next(filter(None, descriptions), ""))


def read_settings(file: Path) -> dict[str, Any]:
    """In any common encoding, or an InputError that says where and why the file cannot be read."""
    return copy.deepcopy(_settings_in(_read_text(file), file))


@lru_cache  # each job of a sweep reads the same files
def _settings_in(text: str, file: Path) -> dict[str, Any]:
    try:
        loader = _SettingsLoader(text)
        nodes = _measured_nodes(loader, str(file))
        if not nodes or (root := nodes[0]).tag == f"{_TAG}null":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{file} must hold lines of 'key: value', with a space after each colon.")
        for node in nodes:
            _refuse_slips(node)
        # A section whose lines are all commented out changes nothing. As null, it would erase the defaults.
        root.value = [
            (key, yaml.MappingNode(f"{_TAG}map", []) if _is_blank(node) else node) for key, node in root.value
        ]
        settings: dict[str, Any] = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, file, text)) from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # the last two from a value that does not fit its tag
        raise InputError(f"{file} cannot be read as YAML: {str(error).splitlines()[0]}") from None
    return settings


def read_saved(file: Path) -> Any:
    return load_saved(_read_bytes(file, Limit.SAVED_BYTES), str(file))


def load_saved(text: str | bytes, subject: str) -> Any:
    """As ``yaml.safe_load``, with its errors, but refuses text that expands to far more than it spells out."""

    def load(loader: yaml.SafeLoader) -> Any:
        nodes = _measured_nodes(loader, subject, spare=len(text), depth=-_SPARE_LEVELS)
        return loader.construct_document(nodes[0]) if nodes else None

    try:
        return load(_QuickLoader(text))
    except yaml.YAMLError:  # libyaml refuses what PyYAML writes for a path that is not UTF-8
        return load(yaml.SafeLoader(text))


def _read_bytes(file: Path, limit: Limit) -> bytes:
    with file.open("rb") as stream:
        data = stream.read(limit.most + 1)
    limit.check(str(file), len(data))
    return data


def _read_text(file: Path) -> str:
    try:
        data = _read_bytes(file, Limit.BYTES)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    # JSON's detection knows UTF-8, -16 and -32, with or without a mark. Other bytes do no harm in a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)


def _measured_nodes(loader: yaml.SafeLoader, subject: str, spare: int = 0, depth: int = 0) -> list[yaml.Node]:
    """All nodes, the root first. It walks through aliases, so that their size is known before any is expanded."""
    guard, nodes = SizeGuard(subject, spare), []

    def walk(node: yaml.Node, depth: int) -> None:
        guard.add(node.value, depth)
        nodes.append(node)
        if not isinstance(node, yaml.ScalarNode):
            for child in chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                walk(child, depth + 1)

    try:
        if root := loader.get_single_node():
            walk(root, depth)
    except RecursionError:
        raise TooLargeError(subject, Limit.LEVELS.excess) from None
    return nodes


def _refuse_slips(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and _UNDECODED in node.value:
        raise ConstructorError(problem="this is not UTF-8. Save the file as UTF-8", problem_mark=node.start_mark)
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode):
            problem = "a key must be plain text"
        elif key.value in lines:
            problem = f"duplicate key '{key.value}', which line {lines[key.value]} has already. Join the two"
        else:
            lines[key.value] = key.start_mark.line + 1
            continue
        raise ConstructorError(problem=problem, problem_mark=key.start_mark)


def _is_blank(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null" and not node.value


def _explain(error: yaml.MarkedYAMLError, file: Path, text: str) -> str:
    assert error.problem_mark is not None
    index, line = error.problem_mark.index, error.problem_mark.line + 1
    if text[index : index + 1] == "\t":
        return f"{file}, line {line}: YAML allows no tab here. Use spaces."
    return f"{file}, line {line}: {', '.join(filter(None, [error.context, error.problem]))}."
