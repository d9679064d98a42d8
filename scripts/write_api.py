"""Writes docs/api.md from the signatures and docstrings of rltrain's public names. Run it after changing one."""

import argparse
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import rltrain
from rltrain.core.signatures import ReadableSignature, type_text

PAGE = Path(__file__).resolve().parents[1] / "docs" / "api.md"
WIDTH = 120
# Users get these from a call or an attribute, and never import them.
RETURNED = ("rltrain.runs.run.Result", "rltrain.envs.reach.ReachableEnvs", "rltrain.replay.sampler.SamplerContext")
# rltrain makes these itself, so their constructors are not shown.
MADE = {"Agent", "EnvFactory", "PrioritizedBuffer", "ReachableEnvs", "ReplayBuffer", "Spaces", "Trainer"}
# Only rltrain's own parts call these, and they may change.
INTERNAL = {
    "EnvBatch": ("reach", "restore_changes"),
    "EnvFactory": ("use_transforms",),
    "ReachableEnvs": ("connect",),
    "Recorder": ("after_hooks", "check", "check_interval", "check_metric", "scoring", "terms"),
    "Trainer": ("agree_on_stopping", "close_envs", "learning", "reopen_envs"),
}
INTRODUCTION = """\
# API

These are the public functions and classes, with the signatures and docstrings that `help()` shows. A method is listed
under the class that introduces it, and again only where a subclass has more to say. Import each from the package under
whose heading it stands. The keywords of the `make_` functions are the keys of the [configuration](configuration.md):
`make_env(num_envs=8)` is `env.num_envs=8`.

`python scripts/write_api.py` writes this page.
"""


class Entry(NamedTuple):
    name: str
    value: Any
    owner: type | None = None  # of a method or a property

    @property
    def full_name(self) -> str:
        return f"{self.owner.__name__}.{self.name}" if self.owner else self.name

    @property
    def is_alias(self) -> bool:
        """A type such as ``Network``, which has neither a signature nor a docstring of its own."""
        return typing.get_origin(self.value) is not None

    @property
    def docstring(self) -> str:
        text = inspect.cleandoc(self.value.__doc__ or "")
        is_made_up = inspect.isclass(self.value) and text.startswith(f"{self.value.__name__}(")  # by dataclass
        return "" if is_made_up or not _is_documentable(self.value) else text


def _is_documentable(value: Any) -> bool:
    return inspect.isroutine(value) or inspect.isdatadescriptor(value) or isinstance(value, type | functools.partial)


@functools.cache
def sections() -> dict[str, list[Entry]]:
    """The public names of each package. One that several packages offer stands under the first."""
    packages = [f"rltrain.{each.name}" for each in pkgutil.iter_modules(rltrain.__path__) if each.ispkg]
    found, seen = {}, []
    for package in map(importlib.import_module, ["rltrain", *packages]):
        offered = [Entry(name, getattr(package, name)) for name in getattr(package, "__all__", ())]
        entries = [entry for entry in offered if entry.is_alias or entry.value not in seen]
        seen += [entry.value for entry in entries]
        found[package.__name__] = sorted(entries, key=lambda entry: inspect.isclass(entry.value))
    returned = [kind for kind in map(pkgutil.resolve_name, RETURNED) if kind not in seen]
    found["Objects that rltrain hands you"] = [Entry(kind.__name__, kind) for kind in returned]
    return {title: entries for title, entries in found.items() if entries}


def members(entry: Entry) -> Iterator[Entry]:
    """The methods and properties that a class introduces, and those of a base that it says more about."""
    for name, value in vars(entry.value).items() if inspect.isclass(entry.value) and not entry.is_alias else ():
        is_private = (name.startswith("_") and name != "__call__") or name in INTERNAL.get(entry.name, ())
        if is_private or name.endswith("_extra_state"):  # torch calls the latter
            continue
        if inspect.isfunction(value) or isinstance(value, property | staticmethod | classmethod):
            bases = [base for base in entry.value.__mro__[1:] if base.__module__.startswith("rltrain")]
            if value.__doc__ or not any(name in vars(base) for base in bases):
                yield Entry(name, getattr(entry.value, name), entry.value)


def signature(entry: Entry) -> str:
    """As Python source, wrapped to the width of the page."""
    name, value = entry.full_name, entry.value
    if entry.is_alias:
        return f"{name} = {type_text(value)}"
    if isinstance(value, functools.partial):
        return f"{name} = partial({value.func.__name__}, {', '.join(f'{k}={v!r}' for k, v in value.keywords.items())})"
    if isinstance(value, property):
        return f"{name}: {type_text(inspect.signature(value.fget).return_annotation)}"
    if inspect.isclass(value) and (name in MADE or not _has_constructor(value)):
        return name
    found = inspect.signature(value)
    parameters = [each for each in found.parameters.values() if each.name != "self"]
    returns = found.empty if inspect.isclass(value) else found.return_annotation
    shown = ReadableSignature(parameters, return_annotation=returns)
    text = f"{name}{shown}"
    if len(text) <= WIDTH:
        return text
    for whole in [*map(str, shown.parameters.values()), text[text.rfind(")") :]]:  # lines break only between these
        text = text.replace(whole, whole.replace(" ", "\0"))
    return textwrap.fill(text, WIDTH, subsequent_indent="    ", break_long_words=False).replace("\0", " ")


def _has_constructor(kind: type) -> bool:
    """Those that it inherits from Python or torch say nothing, and differ between versions."""
    return any(
        base.__module__.startswith("rltrain") and {"__init__", "__new__"} & {*vars(base)} for base in kind.__mro__
    )


def describe(entry: Entry) -> Iterator[str]:
    yield f"### {entry.name}"
    if (text := signature(entry)) != entry.name:
        yield f"```text\n{text}\n```"
    bases = entry.value.__mro__[1:] if inspect.isclass(entry.value) else ()
    if public := [base.__name__ for base in bases if base in _classes()]:
        yield f"Extends [{public[0]}](#{public[0].lower()})."
    if entry.docstring:
        yield _markdown(entry.docstring)
    if own := list(members(entry)):
        yield "\n".join(
            f"- `{' '.join(signature(one).split())}`\n\n{_indented(one.docstring)}\n" for one in own
        ).rstrip()


def _classes() -> list[type]:
    return [entry.value for entries in sections().values() for entry in entries if inspect.isclass(entry.value)]


def _markdown(docstring: str) -> str:
    """With single backticks, and an ``Args:`` section as a list."""
    prose, _, arguments = docstring.partition("Args:\n")
    docstring = prose + re.sub(r"^    (\w+):", r"- `\1`:", arguments, flags=re.MULTILINE).replace("\n        ", "\n  ")
    return re.sub(r"(?<!`)``(?!`)", "`", docstring)


def _indented(docstring: str) -> str:
    return textwrap.indent(_markdown(docstring), "  ")


def page() -> str:
    parts = [INTRODUCTION.rstrip()]
    for title, entries in sections().items():
        links = ", ".join(f"[{entry.name}](#{entry.name.lower()})" for entry in entries)
        parts += [f"## {title}", textwrap.fill(links, WIDTH), *(part for entry in entries for part in describe(entry))]
    return "\n\n".join(parts) + "\n"


def all_entries() -> list[Entry]:
    return [one for entries in sections().values() for entry in entries for one in (entry, *members(entry))]


def missing() -> list[str]:
    """The names on the page that lack a docstring."""
    lacking = [one for one in all_entries() if _is_documentable(one.value) and not (one.is_alias or one.docstring)]
    return [one.full_name for one in lacking]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--missing", action="store_true", help="only list the names that lack a docstring")
    if parser.parse_args().missing:
        print(*missing(), sep="\n")
    else:
        PAGE.write_text(page())


if __name__ == "__main__":
    main()
