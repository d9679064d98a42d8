"""Short messages, with the nearest valid choice, for what goes wrong while a config is composed."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.errors import HydraException, MissingConfigException
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.source import CONFIG_FOLDER, GROUPS, LAUNCHERS, keys_under, options_in, read_option
from rltrain.core.errors import InputError, missing_extra, suggest
from rltrain.core.settings import suggest_key
from rltrain.core.tree import keys_of

LAUNCHER_EXTRAS = {  # the package of each, and the extra that installs it
    "joblib": ("hydra-joblib-launcher", "joblib"),
    "ray": ("hydra-ray-launcher", "ray-launcher"),
    "submitit_local": ("hydra-submitit-launcher", "submitit"),
    "submitit_slurm": ("hydra-submitit-launcher", "submitit"),
}


@contextmanager
def hydra_errors(folders: Sequence[Path]) -> Iterator[None]:
    """Only around code that runs none of the user's, whose own Hydra errors must keep their traceback."""
    try:
        yield
    except MissingConfigException as error:
        raise InputError(_missing_file(error, folders)) from None
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        if unknown := re.match(r"Could not override '(hydra\.launcher\.[^']+)'", str(error)):
            raise InputError(
                f"The chosen {LAUNCHERS} has no setting {unknown[1]}. To see its settings, give hydra/launcher=NAME "
                "--cfg hydra -p hydra.launcher. A new key inside one of their sections needs a + before it."
            ) from None
        causes = [error, error.__cause__] if isinstance(error.__cause__, OmegaConfBaseException) else [error]
        texts = [re.split(r"\n\n|\n\s*full_key", str(cause).strip())[0] for cause in causes]
        raise InputError(": ".join(" ".join(text.split()) for text in texts if text)) from None


def _missing_file(error: MissingConfigException, folders: Sequence[Path]) -> str:
    group, _, option = str(error.missing_cfg_file).strip("/").rpartition("/")
    if group == LAUNCHERS and option in LAUNCHER_EXTRAS:
        return str(missing_extra(*LAUNCHER_EXTRAS[option]))
    named_in = re.match(r"In '(?!hydra/)(.+?/.+?)': ", str(error))
    message = f"{named_in[0] if named_in else ''}There is no {group or 'config'} '{option}'."
    for folder in [*folders[:-1], Path.cwd()]:
        for place in [folder, *folder.glob("[!.]*/"), *folder.glob(f"[!.]*/{group}/")]:
            if (file := options_in(place).get(option)) and CONFIG_FOLDER not in file.resolve().parents:
                if place.name == group:
                    return f"{message} To use {file}, add --config-dir {place.parent}."
                if place.name not in GROUPS:
                    return f"{message} To use {file}, put it in DIR/{group}/ and add --config-dir DIR."
    if not (options := {*(error.options or [])}.union(*(options_in(folder / group) for folder in folders))):
        return f"{message} Give its name, without a path, and its folder's parent as --config-dir."
    hint = suggest(option, options)
    if group == "env" and not hint.startswith("Did"):
        hint = f"Did you mean 'env.id={option}'?"
    if group == "optimizer":
        hint += " Name any other class in full, as in optimizer._target_=torch.optim.RAdam."
    return f"{message} {hint}"


def unknown_key(key: str, settings: dict[str, Any]) -> str:
    if owners := [choice for choice, keys in shipped_keys() if key in keys]:
        return f"{key} is not a setting of the chosen options. It comes with {' or '.join(owners)}."
    return f"There is no setting '{key}'. {suggest_key(key, {*keys_of(settings), *GROUPS, 'experiment'})}"


def shipped_keys(groups: Sequence[str] = GROUPS) -> Iterator[tuple[str, set[str]]]:
    """Each built-in choice, such as ``loss=ppo``, with the keys that it sets."""
    for group in groups:
        for option, file in options_in(CONFIG_FOLDER / group).items():
            package, settings = read_option(file, group)
            yield f"{group}={option}", keys_under(package or group, settings)
