"""Hydra makes a run's folder before rltrain can check the config. This takes back the ones that no run used."""

from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from rltrain.config.interpolation import as_if_launched


class UnusedFolders(Callback):
    _new: ClassVar[list[Path]] = []  # the folder and those of its parents that did not exist, innermost first

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._note(config, config.hydra.sweep)

    def _note(self, config: DictConfig, section: DictConfig) -> None:
        # Hydra meets the same errors next, and raises them.
        with as_if_launched(config), suppress(OmegaConfBaseException, OSError):
            folder = Path(section.dir).resolve()
            self._new[:] = [path for path in (folder, *folder.parents) if not path.exists()]

    @classmethod
    def remove(cls) -> None:
        new, cls._new[:] = list(cls._new), []
        if not new:
            return
        for folder in new[0].glob("*/"):
            _remove_if_empty(folder)
        if [path.name for path in new[0].glob("*")] == ["multirun.yaml"]:
            (new[0] / "multirun.yaml").unlink()
        for folder in new:
            with suppress(OSError):
                folder.rmdir()


def _remove_if_empty(tree: Path) -> None:
    """A job's folder may be several levels down."""
    inside = [tree, *tree.rglob("*")]
    if all(path.is_dir() and not path.is_symlink() for path in inside):
        for folder in sorted(inside, reverse=True):
            with suppress(OSError):
                folder.rmdir()
