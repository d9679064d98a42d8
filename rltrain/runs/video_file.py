"""The file that a video of a saved policy goes to. It is checked without torch, so that a mistake need not wait."""

from pathlib import Path

from rltrain.core.errors import InputError
from rltrain.core.files import require_writable


def check_video_file(file: Path, name: str) -> Path:
    """The absolute path, since the env is played from the folder that the run was launched in."""
    if file.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"{name} {file} must name a file that ends in .mp4 or .gif.")
    require_writable(file := file.expanduser(), name)
    return file.absolute()
