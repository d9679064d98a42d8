"""The user's code and data, for a worker on a node that may not have them."""

import glob
import os
import site
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rltrain.core.errors import InputError
from rltrain.core.imports import code_folders, imported_files
from rltrain.distributed.shipping import module_files

_MOST_BYTES = 500e6


@dataclass(frozen=True)
class UserFiles:
    cwd: Path
    contents: dict[Path, bytes]

    @classmethod
    def gather(cls, patterns: Sequence[str]) -> "UserFiles":
        """The user's imported modules with the ones beside them, and the files and folders that ``patterns`` match."""
        paths = {*_code(), *(path for pattern in patterns for path in _matches(pattern))}
        if (size := sum(path.stat().st_size for path in paths)) > _MOST_BYTES:
            raise InputError(
                f"collector.files comes to {size / 1e6:,.0f} MB, and at most {_MOST_BYTES / 1e6:.0f} MB are sent. "
                "Put large data on a disk that all nodes share, and give the env its absolute path."
            )
        try:
            return cls(Path.cwd(), {path: path.read_bytes() for path in sorted(paths)})
        except OSError as error:
            raise InputError(f"Cannot read {error.filename} to send it to the workers: {error.strerror}.") from None

    def settle(self) -> dict[Path, Path]:
        """Enter the launch folder, or a copy unless this node has the same files. Says where folders are copied to."""
        if self.cwd.is_dir() and all(_holds(path, content) for path, content in self.contents.items()):
            os.chdir(self.cwd)
            return {}
        root = Path(tempfile.mkdtemp(prefix="rltrain"))
        moved = {path: root / path.relative_to(path.anchor) for path in (self.cwd, *self.contents)}
        for path, content in self.contents.items():
            moved[path].parent.mkdir(parents=True, exist_ok=True)
            moved[path].write_bytes(content)
        moved[self.cwd].mkdir(parents=True, exist_ok=True)
        os.chdir(moved[self.cwd])
        moved |= {parent: root / parent.relative_to(parent.anchor) for path in moved for parent in path.parents}
        for original, copy in moved.items():
            _link_the_rest(original, copy)
        return moved


def _link_the_rest(folder: Path, copy: Path) -> None:
    """A node that has the folder keeps what was not sent, such as data, when one file in it has been edited."""
    with suppress(OSError):
        for entry in folder.iterdir():
            if entry.name != "__pycache__" and not (copy / entry.name).exists():
                (copy / entry.name).symlink_to(entry)


def _code() -> Iterator[Path]:
    files = {name: Path(file) for name, file in module_files().items() if file and file.endswith(".py")}
    named = [files[name].parent for name in imported_files.values() if name in files]
    own = [folder.resolve() for folder in (*code_folders(), Path(sys.path[0]), *named)]
    libraries = [*sysconfig.get_paths().values(), *site.getsitepackages(), site.getusersitepackages()]
    installed = [Path(folder).resolve() for folder in libraries if folder != sysconfig.get_path("data")]
    installed.append(Path(__file__).parents[1].resolve())
    for folder in {file.parent for name, file in files.items() if name != "rltrain.configs"}:
        if _is_within(folder.resolve(), own) and not _is_within(folder.resolve(), installed):
            # Those that are not imported yet too: an env may import them only when it is stepped.
            found = folder.rglob("*.py") if (folder / "__init__.py").exists() else folder.glob("*.py")
            yield from (path.absolute() for path in found if path.is_file())


def _matches(pattern: str) -> Iterator[Path]:
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207 - it may be absolute
    if not found:
        raise InputError(f"collector.files: nothing matches {pattern} in {Path.cwd()}.")
    for match in (Path(os.path.abspath(name)) for name in found):  # noqa: PTH100 - links keep their names
        yield from (path for path in (match, *match.rglob("*")) if path.is_file())


def _is_within(path: Path, folders: Sequence[Path]) -> bool:
    return any(map(path.is_relative_to, folders))


def _holds(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() == content
    except OSError:
        return False
