"""Where a buffer's bytes live: in memory, or in files that have no name."""

import mmap
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO, Protocol

import numpy as np

from rltrain.core.console import log
from rltrain.core.devices import memory_limit, require_memory
from rltrain.core.errors import InputError


class Storage(Protocol):
    holds_files: bool

    def allocate(self, count: int) -> np.ndarray:
        """``count`` zero bytes, freed with the last view of them. An InputError if there is no room."""


class MainMemory:
    """``setting`` is what errors blame, and ``held`` the bytes that the buffer keeps elsewhere in memory."""

    holds_files = False

    def __init__(self, setting: str, held: int) -> None:
        self._setting, self._held = setting, held

    def allocate(self, count: int) -> np.ndarray:
        require_memory(self._held + count, self._setting, "Lower it, or set replay_buffer.storage=memmap.")
        self._held += count
        return np.zeros(count, np.uint8)  # the system lends the pages only as they are written


class ScratchFiles:
    """No other run can open a file without a name, and the system removes it however this process ends."""

    holds_files = True

    def __init__(self, setting: str, folder: Path | str | None) -> None:
        self._setting, self._folder = setting, Path(folder or tempfile.gettempdir()).expanduser().absolute()

    def allocate(self, count: int) -> np.ndarray:
        try:
            self._require_disk(count)
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder, prefix="rltrain-replay-") as file:
                _claim_blocks(file, count)
                return np.frombuffer(mmap.mmap(file.fileno(), count), np.uint8)
        except OSError as error:
            raise InputError(
                f"Cannot keep {_amount(count)} of replay in {self._folder}: {error.strerror}. "
                "Choose another replay_buffer.scratch_dir."
            ) from None

    def _require_disk(self, count: int) -> None:
        existing = next(folder for folder in (self._folder, *self._folder.parents) if folder.exists())
        if count > (free := shutil.disk_usage(existing).free):
            raise InputError(
                f"{self._setting} needs {_amount(count)} of disk, and {self._folder} has {_amount(free)} "
                "free. Lower it, or choose another replay_buffer.scratch_dir."
            )


class MemoryThenFiles:
    """For a dataset, whose size is not the user's to lower. It takes at most half of the memory."""

    def __init__(self, setting: str, folder: Path | str | None) -> None:
        self._files, self._setting, self._held, self.holds_files = ScratchFiles(setting, folder), setting, 0, False

    def allocate(self, count: int) -> np.ndarray:
        if self._held + count <= memory_limit() // 2:
            self._held += count
            return np.zeros(count, np.uint8)
        if not self.holds_files:
            log.info(f"{self._setting} takes more than half of the memory, so it goes into a file, as with memmap.")
        self.holds_files = True
        return self._files.allocate(count)


def _amount(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"


def _claim_blocks(file: IO[bytes], count: int) -> None:
    """A sparse file would meet a full disk much later, as a SIGBUS."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, count)
    else:
        zeros = bytes(1 << 20)
        file.writelines(zeros for _ in range(0, count, len(zeros)))
        file.flush()
