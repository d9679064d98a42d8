"""Video files, streamed to disk."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import GifImagePlugin, Image

from rltrain.core.errors import RunError, import_extra
from rltrain.core.files import replacing

Write = Callable[[np.ndarray], None]  # takes a uint8 RGB frame

_ENLARGE_TO = 256  # pixels; a player would blur a tiny frame, and MP4 keeps one colour for four pixels
_PREVIEW_SIDE, _PREVIEW_FPS, _PREVIEW_SECONDS, _PREVIEW_BYTES = 240, 15, 30, 1_000_000
_SHORTEST_DELAY = 2  # hundredths of a second; browsers stretch a shorter one to a tenth
_LEAVE_IN_PLACE = 1  # the disposal method with which a frame is painted over the one before


@contextmanager
def video_file(path: Path, fps: Fraction) -> Iterator[Write]:
    """A GIF or an MP4, by its suffix. It appears only if the block ends well. All frames take the size of the first."""
    encoder = _gif if path.suffix.lower() == ".gif" else _mp4
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft, encoder(draft, fps) as write:
            yield _at_one_size(write)
    except OSError as error:
        raise RunError(f"The video {path} was not written: {error}") from error


def preview(video: Path) -> bytes:
    """The start of an MP4 as a small GIF, at the same speed."""
    stream = io.BytesIO()
    with import_extra("av", "video").open(str(video)) as container:
        track = container.streams.video[0]
        track.thread_count = 1
        stride = math.ceil(track.average_rate / _PREVIEW_FPS)
        scale = min(1, _PREVIEW_SIDE / max(track.width, track.height))
        size = math.ceil(track.width * scale), math.ceil(track.height * scale)
        gif = GifWriter(stream, track.average_rate / stride, colours=63, tolerance=8)  # above the MP4's noise
        for number, frame in enumerate(container.decode(track)):
            if frame.time >= _PREVIEW_SECONDS or stream.tell() >= _PREVIEW_BYTES:
                break
            if number % stride == 0:
                gif.write(np.asarray(frame.to_image().resize(size, Image.Resampling.BOX)))
    gif.finish()
    return stream.getvalue()


def _at_one_size(write: Write) -> Write:
    size: tuple[int, int] | None = None

    def write_resized(frame: np.ndarray) -> None:
        nonlocal size
        height, width, _ = frame.shape
        zoom = max(1, _ENLARGE_TO // max(height, width))
        size = size or (width * zoom, height * zoom)
        if size != (width, height):
            frame = np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.NEAREST))
        write(frame)

    return write_resized


@contextmanager
def _gif(path: Path, fps: Fraction) -> Iterator[Write]:
    with path.open("wb") as stream:
        gif = GifWriter(stream, fps)
        yield gif.write
        gif.finish()


@contextmanager
def _mp4(path: Path, fps: Fraction) -> Iterator[Write]:
    """H.264 in yuv420p with its index at the front, which every browser plays."""
    av = import_extra("av", "video")
    container = av.open(str(path), "w", format="mp4", options={"movflags": "faststart"})
    # The last two name the colours that FFmpeg converts to, which a player would otherwise guess from the size.
    options = {"preset": "veryfast", "crf": "18", "threads": "1", "colorspace": "smpte170m", "color_range": "tv"}
    track = container.add_stream("libx264", rate=fps, options=options)
    track.pix_fmt = "yuv420p"

    def write(frame: np.ndarray) -> None:
        height, width, _ = frame.shape
        if height % 2 or width % 2:  # which yuv420p cannot hold
            frame = np.pad(frame, [(0, height % 2), (0, width % 2), (0, 0)], mode="edge")
        if not track.codec_context.is_open:
            track.height, track.width, _ = frame.shape
        container.mux(track.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))

    try:
        yield write
        container.mux(track.encode())
    except BaseException:
        with suppress(av.FFmpegError):  # the first fault is the one to report
            container.close()
        raise
    container.close()


class GifWriter:
    """Streams Pillow's encoding of each frame, since its ``save`` holds every frame until the last.

    A frame paints only the pixels that moved by more than ``tolerance``, with a palette of its own.
    """

    def __init__(self, stream: BinaryIO, fps: Fraction, colours: int = 255, tolerance: int = 0) -> None:
        self._stream, self._fps, self._colours, self._tolerance = stream, fps, colours, tolerance
        self._frames = self._hundredths = 0
        self._painted: np.ndarray | None = None

    def write(self, frame: np.ndarray) -> None:
        self._frames += 1
        # From the total so far, or the rounding would add up: 30 frames a second would play as 33.
        delay = round(100 * self._frames / self._fps) - self._hundredths
        if self._painted is None:
            height, width, _ = frame.shape
            header, _ = GifImagePlugin.getheader(Image.new("P", (width, height)), info={"loop": 0})  # for ever
            self._stream.writelines(header)
            self._painted = frame.astype(np.int16)
            self._paint(frame, np.ones((height, width), bool), max(delay, _SHORTEST_DELAY))
        elif delay >= _SHORTEST_DELAY:
            red, green, blue = np.moveaxis(np.abs(frame - self._painted) > self._tolerance, 2, 0)
            changed = red | green | blue
            changed[0, 0] |= not changed.any()  # a frame cannot be empty
            np.copyto(self._painted, frame, where=changed[..., None])
            self._paint(frame, changed, delay)

    def finish(self) -> None:
        self._stream.write(b";")

    def _paint(self, frame: np.ndarray, changed: np.ndarray, delay: int) -> None:
        rows, columns = (np.flatnonzero(changed.any(axis)).tolist() for axis in (1, 0))
        box = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        # The default method spends the palette on the background, and turns a small agent grey.
        pixels = Image.fromarray(frame[changed][None]).quantize(self._colours, Image.Quantize.MAXCOVERAGE)
        palette = pixels.getpalette() or []
        clear = len(palette) // 3
        indices = np.full(changed[box].shape, clear, np.uint8)
        indices[changed[box]] = np.asarray(pixels)[0]
        patch = Image.fromarray(indices)
        patch.putpalette([*palette, 0, 0, 0])
        chunks = GifImagePlugin.getdata(
            patch,
            offset=(columns[0], rows[0]),
            duration=10 * delay,
            disposal=_LEAVE_IN_PLACE,
            transparency=clear if self._hundredths else None,
            include_color_table=True,
        )
        self._stream.writelines(chunks)
        chunks.clear()  # Pillow keeps this list in a class, which only a full garbage collection frees
        self._hundredths += delay
