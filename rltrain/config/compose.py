"""From the command's arguments to the plain, resolved config of one run."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import version
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import setup_globals
from hydra.types import RunMode

from rltrain.config.hints import hydra_errors
from rltrain.config.internals import parse_arguments
from rltrain.config.interpolation import as_if_launched, to_plain
from rltrain.config.loader import Loader
from rltrain.core.errors import InputError

_ONE_RUN = "rltrain.train makes one run"


def compose_run(overrides: Sequence[str]) -> tuple[dict[str, Any], Path]:
    """The resolved config and the folder of a single run. Nothing is written."""
    if isinstance(overrides, str):
        raise InputError(f"Give the overrides as a list, such as {overrides.split()}.")
    options = parse_arguments([str(override) for override in overrides])
    if options.help or options.hydra_help or options.cfg or options.info or options.shell_completion:
        raise InputError(f"{_ONE_RUN}. Flags that only print, such as --cfg and --help, belong to the command.")
    sweep_refusal = InputError(f"{_ONE_RUN}, so it takes no -m. Call it in a loop, or use the command.")
    if options.multirun:
        raise sweep_refusal
    with own_hydra_state():
        loader = Loader(options.config_dir)
        config = loader.load_configuration(options.config_name, options.overrides, RunMode.RUN)
        if config.hydra.mode == RunMode.MULTIRUN:
            raise sweep_refusal
        with as_if_launched(config), hydra_errors(loader.folders):
            return to_plain(config), Path(config.hydra.run.dir)


@contextmanager
def own_hydra_state() -> Iterator[None]:
    """Hydra keeps its state in singletons and the root logger. An app that calls rltrain gets its own back."""
    base, current, root = version.VersionBase.instance(), HydraConfig.instance(), logging.getLogger()
    outer, level = (base.version_base, current.cfg, list(root.handlers)), root.level
    version.setbase("1.3")
    current.cfg = None
    setup_globals()
    try:
        yield
    finally:
        base.version_base, current.cfg, root.handlers[:] = outer
        root.setLevel(level)
