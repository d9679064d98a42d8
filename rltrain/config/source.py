"""Serves a folder of config files to Hydra, each in the form that its author meant."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from rltrain.core.errors import InputError
from rltrain.core.tree import keys_of
from rltrain.core.yaml_file import read_header, read_settings

CONFIG_FOLDER = Path(str(import_module("rltrain.configs").__file__)).parent
PRIMARY = "config"
GLOBAL = "_global_"
GROUPS = (
    "env",
    "transforms",
    "model",
    "memory",
    "dataset",
    "replay_buffer",
    "collector",
    "logger",
    "optimizer",
    "loss",
)
SET_GROUPS = ("transforms", "logger")  # sets of named entries, so that several options combine
SEARCH = "search"  # the folder of rltrain tune's search spaces, which is not a group
LAUNCHERS = "hydra/launcher"
_SUFFIXES = (".yaml", ".yml")


def options_in(folder: Path) -> dict[str, Path]:
    """The config files by name. Hidden files are what editors and file managers leave behind."""
    files = sorted(folder.glob("[!.]*"))
    return {file.stem: file for file in files if file.suffix.lower() in _SUFFIXES and file.is_file()}


def option_at(folder: Path, config_path: str) -> Path | None:
    group, _, name = without_suffix(config_path).rpartition("/")
    return options_in(folder / group).get(name)


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0] if name.lower().endswith(_SUFFIXES) else name


def read_option(file: Path, group: str) -> tuple[str | None, dict[str, Any]]:
    """A file's Hydra package and its settings. Where the header is missing, the content shows what was meant."""
    package, settings = read_header(file).package, read_settings(file)
    if package is not None and package.strip("_") == "global":
        package = GLOBAL
    if group in ("", "experiment"):
        if not settings:
            raise InputError(f"{file} holds no settings.")
        if package not in (None, GLOBAL):
            raise InputError(f"{file} begins with '# @package {package}'. Write '# @package {GLOBAL}'.")
        return GLOBAL, _with_choices_as_defaults(settings, file)
    if group not in GROUPS or package not in (None, GLOBAL, group):
        return package, settings
    if "_target_" in settings or not (package == GLOBAL or isinstance(settings.get(group), dict)):
        defaults = {"defaults": settings.pop("defaults")} if "defaults" in settings else {}
        if group in SET_GROUPS and "_target_" in settings:
            settings = {file.stem: settings}
        if group != "loss":
            return None, defaults | settings
        settings = defaults | {group: settings}  # only from the top can a loss choose among the other groups
    return GLOBAL, _with_choices_as_defaults(settings, file)


def keys_under(package: str | None, settings: Any) -> set[str]:
    """The dotted keys of a file's settings, once they stand in their package."""
    for name in reversed([] if package in (None, "", GLOBAL) else str(package).split(".")):
        settings = {name: settings}
    return keys_of(settings)


def _with_choices_as_defaults(settings: dict[str, Any], file: Path) -> dict[str, Any]:
    """``loss: sac``, among the keys or in the defaults list, becomes Hydra's ``override /loss: sac``."""
    if file == CONFIG_FOLDER / f"{PRIMARY}.yaml":
        return settings
    if not isinstance(settings.get("hydra", {}), dict):
        raise InputError(f"{file}: hydra must be a section of keys.")
    defaults = settings.pop("defaults", None) or []
    if not isinstance(defaults, list):
        raise InputError(f"{file}: defaults must be a list, with a dash before each entry.")
    for group in GROUPS:
        value = settings.get(group, {})
        if group in SET_GROUPS and isinstance(value, list) and value and isinstance(value[0], dict):
            defaults.append({group: "none"})
            settings[group] = {str(place): entry for place, entry in enumerate(value)}
        elif isinstance(value, str) and re.match(r"\w+[:=]", value):
            raise InputError(f"{file}: under {group}, write '{value}' as 'key: value', with a space after the colon.")
        elif not isinstance(value, dict):
            defaults.append({group: settings.pop(group)})
    included, choices, overrides = [], {}, []
    for entry in defaults:
        key, option = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
        group = str(key).removeprefix("override ").strip().removeprefix("/")
        if group in choices:
            raise InputError(f"{file} chooses {group} twice.")
        if group in GROUPS and group != file.parent.name:
            choices[group] = checked_choice(group, option, f"{file}: ")
        elif str(key).startswith("override "):
            overrides.append(entry)
        else:
            included.append(entry)
    # Hydra wants overrides last.
    defaults = [*included, *overrides, *({f"override /{group}": option} for group, option in choices.items())]
    return {"defaults": defaults, **settings} if defaults else settings


def checked_choice(group: str, option: Any, place: str = "") -> str | list[str]:
    """One option's name, or several where they combine."""
    if option == "":
        raise InputError(f"{place}{group} needs the name of an option. See rltrain list.")
    if not isinstance(option, list) or len(option) < 2:
        option = option[0] if isinstance(option, list) and option else option
        return "none" if option in (None, []) else without_suffix(str(option))
    if group in GROUPS and group not in SET_GROUPS:
        raise InputError(f"{place}{group} takes one option, not a list. To try each, use -m {group}=a,b.")
    names = [without_suffix(str(name)) for name in option]
    if len(set(names)) < len(names):
        raise InputError(f"{place}{group} lists an option twice: {', '.join(names)}.")
    return names


class FolderSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "rltrain"

    def file_of(self, config_path: str) -> Path | None:
        if without_suffix(config_path) == PRIMARY and Path(self.path) != CONFIG_FOLDER:
            return None  # in place of rltrain's own, it would take every default away
        return option_at(Path(self.path), config_path)

    def load_config(self, config_path: str) -> ConfigResult:
        file = self.file_of(config_path)
        assert file is not None
        if twins := [twin for suffix in _SUFFIXES if (twin := file.with_suffix(suffix)).exists()][1:]:
            raise InputError(f"{twins[0]} has the same name as {file.stem}.yaml beside it. Remove or rename one.")
        package, settings = read_option(file, config_path.partition("/")[0] if "/" in config_path else "")
        try:
            config = OmegaConf.create(settings)
        except OmegaConfBaseException as error:
            raise InputError(f"{file}: cannot read {error.full_key or 'it'}: {str(error).splitlines()[0]}.") from None
        return ConfigResult(self.provider, self.full_path(), config, {"package": package})

    def available(self) -> bool:
        return Path(self.path).is_dir()

    def is_config(self, config_path: str) -> bool:
        return self.file_of(config_path) is not None

    def is_group(self, config_path: str) -> bool:
        # Not just any folder: one named runtime/ would turn runtime=eager into the choice of a file.
        folder = Path(self.path, config_path)
        if config_path == SEARCH:
            return False
        return not config_path or any(options_in(inside) for inside in [folder, *folder.glob("[!.]*/")])

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        folder = Path(self.path, config_path)
        groups = [inside.name for inside in folder.glob("[!.]*/") if self.is_group(str(Path(config_path, inside.name)))]
        found = {ObjectType.GROUP: groups, ObjectType.CONFIG: [*options_in(folder)]}
        return sorted(name for kind, names in found.items() if results_filter in (None, kind) for name in names)
