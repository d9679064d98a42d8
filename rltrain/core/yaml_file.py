"""Reads a YAML file as people save it, in any common encoding, or says where and why it cannot be read."""

import json
import re
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from yaml.constructor import ConstructorError

from rltrain.core.errors import InputError
from rltrain.core.limits import MAX_TEXT, Budget, TooLargeError, too_deep

_TAG = "tag:yaml.org,2002:"
_PACKAGE = re.compile(r"#+\s*@\s*package\b[\s:]*(\S*)")
_PASTED_SPACES = re.compile(r"(^|[:,-])[ \xa0]+", re.MULTILINE)  # web pages lay text out with no-break spaces
_UNDECODED = "\N{REPLACEMENT CHARACTER}"


class Header(NamedTuple):
    """From the comments above a file's first key."""

    package: str | None
    description: str


class _Loader(yaml.SafeLoader):
    """Numbers as the command line reads them. To YAML 1.1, 3e-4 is text, 010 is 8 and 1:30 is 90."""

    yaml_implicit_resolvers = {  # noqa: RUF012 - PyYAML's own table
        first: [entry for entry in entries if entry[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, entries in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


_DIGITS = r"[0-9]+(_[0-9]+)*"
_FLOAT = rf"[-+]?(({_DIGITS}(\.({_DIGITS})?)?|\.{_DIGITS})(e[-+]?[0-9]+)?|\.inf|\.nan)$"
_Loader.add_implicit_resolver(f"{_TAG}int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(_FLOAT, re.IGNORECASE), list("-+0123456789."))
_Loader.add_constructor(f"{_TAG}int", lambda loader, node: int(node.value))


def read_header(file: Path) -> Header:
    lines = (line.strip() for line in _read_text(file).splitlines())
    top = takewhile(lambda line: line in ("", "---") or line.startswith(("#", "%")), lines)
    comments = [line for line in top if line.startswith("#")]
    packages = (found[1] for line in comments if (found := _PACKAGE.match(line)))
    descriptions = (line.strip("# ") for line in comments if not _PACKAGE.match(line))
    return Header(next(packages, None), next(filter(None, descriptions), ""))


def read_settings(file: Path) -> dict[str, Any]:
    text = _read_text(file)
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None or root.tag == f"{_TAG}null":
            return {}
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{file} must hold lines of 'key: value', with a space after each colon.")
        _inspect(root, Budget(str(file)), depth=0)
        # A section whose lines are all commented out changes nothing. As null, it would erase the defaults.
        root.value = [
            (key, yaml.MappingNode(f"{_TAG}map", []) if _is_blank(node) else node) for key, node in root.value
        ]
        settings: dict[str, Any] = loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        raise InputError(_explain(error, file, text)) from None
    except (yaml.YAMLError, ValueError, KeyError) as error:  # the last two from a value that does not fit its tag
        raise InputError(f"{file} cannot be read as YAML: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise too_deep(str(file)) from None
    return settings


def _read_text(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_TEXT + 1)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    if len(data) > MAX_TEXT:
        raise TooLargeError(str(file), f"more than {MAX_TEXT:,} bytes")
    # JSON's detection knows UTF-8, -16 and -32, with or without a mark. Other bytes do no harm in a comment.
    text = data.decode(json.detect_encoding(data), errors="replace")
    return _PASTED_SPACES.sub(lambda found: found[0].replace("\xa0", " "), text)


def _inspect(node: yaml.Node, budget: Budget, depth: int) -> None:
    """Walks through aliases, so that their whole size is known before any is expanded."""
    budget.spend(depth, node.value)
    if isinstance(node, yaml.ScalarNode):
        if _UNDECODED in node.value:
            raise ConstructorError(problem="this is not UTF-8. Save the file as UTF-8", problem_mark=node.start_mark)
        return
    children = node.value
    if isinstance(node, yaml.MappingNode):
        _check_keys([key for key, _ in node.value])
        children = [child for pair in node.value for child in pair]
    for child in children:
        _inspect(child, budget, depth + 1)


def _check_keys(keys: list[yaml.Node]) -> None:
    lines: dict[str, int] = {}
    for key in keys:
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
