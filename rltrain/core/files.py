"""Writes that a crash, a power cut or a moved folder cannot leave half done."""

import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rltrain.core.errors import InputError, RunError


class FollowedFolder:
    """Finds a folder that has been moved, which only Linux can, even if another has taken its old path."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def find(self) -> Path | None:
        with suppress(OSError):
            held = os.fstat(self._descriptor)
            for path in (self._path, Path(os.path.realpath(f"/proc/self/fd/{self._descriptor}"))):
                if path.exists() and os.path.samestat(path.stat(), held):
                    return path
            if not held.st_nlink:
                return None
        return self._path if os.path.isdir(self._path) else None  # noqa: PTH112 - a mounted bucket renumbers folders

    def path(self) -> Path:
        if (found := self.find()) is None:
            raise RunError(
                f"The folder {self._path} was deleted or moved while it was being written. "
                "If it was moved, give its new place to rltrain resume."
            )
        return found


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which takes the place of ``path`` only if the block succeeds."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def require_writable(path: Path, flag: str) -> None:
    """Refuse, before the work is done, a file that a command could not write."""
    if os.path.isdir(path):  # noqa: PTH112 - pathlib raises for a folder that cannot be searched
        raise InputError(f"{path} is a folder, and {flag} must name a file.")
    folder = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write {path}: {folder} is not a folder that you can write to. Set another {flag}.")


def write_output(path: Path, content: bytes) -> None:
    """Write the file that a command's ``--output`` names, and any folder that it needs."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise RunError(f"Cannot write {path}: {error.strerror}. Make room, or set another --output.") from error


def append_whole(path: Path, record: bytes) -> None:
    """Add a record to a log. If the disk fills, no part of it stays to spoil the records that follow."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while record:
                record = record[file.write(record) :]
        except OSError:
            file.truncate(size)
            raise
