"""``rltrain list``: the experiments and config groups, each with the first line of its file's comment."""

import argparse
from pathlib import Path

from rltrain.config.internals import config_folder
from rltrain.config.source import CONFIG_FOLDER, GROUPS, LAUNCHERS, SEARCH, options_in
from rltrain.core.errors import InputError, suggest
from rltrain.core.yaml_file import read_header

_LAUNCHERS_WITHOUT_A_FILE = {
    "basic": "Run a sweep's jobs in turn.",
    "joblib": "Run a sweep's jobs side by side, as many as fit into this machine's CPUs.",
}


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("rltrain list", description="List the experiments and the config groups.")
    parser.add_argument("group", nargs="?", help="list only this group, such as experiment or loss")
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="also list your own configs in this folder")
    options = parser.parse_args(arguments)
    own = config_folder(options.config_dir)
    groups: dict[str, dict[str, str]] = {group: {} for group in ["experiment", *GROUPS]}
    groups[LAUNCHERS] = dict(_LAUNCHERS_WITHOUT_A_FILE)
    for folder in [CONFIG_FOLDER] if own is None else [CONFIG_FOLDER, own]:
        inside = {*folder.glob("[!.]*/"), *folder.glob("hydra/[!.]*/")}
        for group in sorted(inside - {folder / SEARCH, folder / "hydra"}):
            name = group.relative_to(folder).as_posix()
            for option, file in _nested_options(group).items():
                groups.setdefault(name, {})[option] = _description(file) + " (yours)" * (folder is own)
    if options.group is not None:
        if options.group not in groups:
            raise InputError(f"There is no group '{options.group}'. {suggest(options.group, groups)}")
        groups = {options.group: groups[options.group]}
    width = max(len(option) for descriptions in groups.values() for option in descriptions)
    print("\n\n".join(_table(group, descriptions, width) for group, descriptions in groups.items()))


def _nested_options(folder: Path, depth: int = 4) -> dict[str, Path]:
    """By the name that chooses them, such as robots/reach. ``depth`` ends a circle of links."""
    options = options_in(folder)
    for inside in sorted(folder.glob("[!.]*/")) if depth else ():
        options |= {f"{inside.name}/{name}": file for name, file in _nested_options(inside, depth - 1).items()}
    return options


def _description(file: Path) -> str:
    try:
        return read_header(file).description
    except InputError as error:  # one bad file must not hide the others
        return str(error)


def _table(group: str, descriptions: dict[str, str], width: int) -> str:
    rows = [f"  {option:{width}}  {description.strip()}".rstrip() for option, description in descriptions.items()]
    return "\n".join([f"{group}=", *rows])
