import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from rltrain.core.errors import RunError
from rltrain.loggers.video import preview, video_file
from tests.video.stage import watch

both_formats = pytest.mark.parametrize("name", ["film.mp4", "film.gif"])


def write(name, frames, fps=10):
    with video_file(Path(name), Fraction(fps)) as add:
        for frame in frames:
            add(frame)
    return Path(name)


def moving_square(count, height=131, width=151):
    for step in range(count):
        frame = np.full((height, width, 3), (255, 255, 255), np.uint8)
        frame[20:60, step % 100 : step % 100 + 40] = 200, 30, 90
        yield frame


def test_a_gif_holds_a_drawing_exactly_pauses_included():
    frames = [frame for frame in moving_square(6) for _ in range(2)]
    np.testing.assert_array_equal(watch(write("film.gif", frames))[0], frames)


def test_a_gif_loops_for_ever_and_needs_no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with Image.open(write("film.gif", moving_square(3))) as gif:
        assert (gif.n_frames, gif.info["loop"]) == (3, 0)


def test_an_mp4_of_an_odd_size_keeps_its_colours_in_a_form_that_browsers_play():
    file = write("film.mp4", moving_square(6))
    last = watch(file)[0][-1]
    assert last.shape == (132, 152, 3)
    np.testing.assert_allclose([last[40, 25], last[-1, -1]], [(200, 30, 90), (255, 255, 255)], atol=4)
    with av.open(str(file)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert file.read_bytes().index(b"moov") < file.read_bytes().index(b"mdat")


@both_formats
@pytest.mark.parametrize("fps", [0.5, 30, Fraction(125, 3), 60])
def test_it_plays_at_the_given_speed(name, fps):
    assert watch(write(name, moving_square(60), fps))[1] == pytest.approx(60 / fps, abs=0.02)


@both_formats
def test_tiny_frames_are_enlarged_and_later_ones_take_the_size_of_the_first(name):
    frames = watch(write(name, [np.zeros((4, 8, 3), np.uint8), np.full((5, 5, 3), 255, np.uint8)]))[0]
    assert [(frame.shape, frame.mean() > 250) for frame in frames] == [((128, 256, 3), False), ((128, 256, 3), True)]


@both_formats
def test_a_file_is_replaced_by_a_whole_one_or_not_at_all(name):
    before = write(name, moving_square(3)).read_bytes()

    def cut_short():
        yield from moving_square(50)
        assert Path(name).read_bytes() == before
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write(name, cut_short())
    assert {file.name: file.read_bytes() for file in Path().iterdir()} == {name: before}


@both_formats
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_gets_a_clear_error(name):
    Path(f".{name}.draft").symlink_to("/dev/full")
    with pytest.raises(RunError, match=f"{name} was not written.*No space left"):
        write(name, moving_square(3))
    assert not list(Path().iterdir())


def test_a_preview_is_small_however_long_or_busy_the_video(monkeypatch):
    frames, seconds = watch(preview(write("long.mp4", moving_square(20, 300, 480), fps=0.5)))
    assert (frames[0].shape, seconds) == ((150, 240, 3), 30)
    monkeypatch.setattr("rltrain.loggers.video._PREVIEW_BYTES", 20_000)
    noise = np.random.default_rng(0).integers(256, size=(20, 20, 130, 3), dtype=np.uint8)
    assert 20_000 < len(preview(write("busy.mp4", noise))) < 24_000
