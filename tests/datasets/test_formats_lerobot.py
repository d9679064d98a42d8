"""LeRobot's two layouts, written by hand with real videos."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from rltrain.core.errors import InputError
from rltrain.datasets import read_lerobot

av = pytest.importorskip("av")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

FPS, CAMERA = 30, "observation.images.top"
STEPS = [[0, 1, 2], [3, 4, 5, 6], [7, 8]]  # of each episode. Every value in a step follows from its number
PATHS = {
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
}


def image(step):
    return np.full((16, 32, 3), (20 + 25 * step, 100, 200), np.uint8)


def png(step):
    Image.fromarray(image(step)).save(buffer := io.BytesIO(), "png")
    return {"bytes": buffer.getvalue(), "path": f"frame-{step:06d}.png"}


def new_file(root, name):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    return root / name


def write_video(file, steps):
    with av.open(file, "w") as video:
        stream = video.add_stream("libx264", FPS, {"g": "5", "crf": "5"}, width=32, height=16)
        for step in steps:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(image(step))))
        video.mux(stream.encode())


def write_dataset(root, version="v3.0", camera=None, extras=None):
    """``extras`` has further columns, each with a value for every step."""
    extras, rows = extras or {}, []
    for number, steps in enumerate(STEPS):
        for step in steps:
            row = {"episode_index": number, "timestamp": np.float32((step - steps[0]) / FPS)}
            row |= {"observation.state": [step, 0.5], "action": [step + 10.0]}
            row |= {CAMERA: png(step)} if camera == "image" else {}
            rows.append(row | {key: values[step] for key, values in extras.items()})
    features = {key: {"dtype": "float32"} for key in rows[0]} | ({CAMERA: {"dtype": camera}} if camera else {})
    info = {"codebase_version": version, "fps": FPS, "chunks_size": 2, "features": features}
    info["data_path"], info["video_path"] = PATHS[version]
    new_file(root, "meta/info.json").write_text(json.dumps(info))
    records = [{"episode_index": number, "length": len(steps)} for number, steps in enumerate(STEPS)]
    if version == "v2.1":
        new_file(root, "meta/episodes.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        names = ["chunk-000/{}episode_000000", "chunk-000/{}episode_000001", "chunk-001/{}episode_000002"]
        tables = {name.format(""): steps for name, steps in zip(names, STEPS, strict=True)}
        videos = {name.format(f"{CAMERA}/"): steps for name, steps in zip(names, STEPS, strict=True)}
    else:  # rows and videos move on to a new file at different episodes
        tables = {"chunk-000/file-000": range(7), "chunk-000/file-001": range(7, 9)}
        videos = {f"{CAMERA}/chunk-000/file-000": range(3), f"{CAMERA}/chunk-000/file-001": range(3, 9)}
        for record, table, video, start in zip(records, [0, 0, 1], [0, 1, 1], [0, 0, 4 / FPS], strict=True):
            place = {"chunk_index": 0, "file_index": video, "from_timestamp": start}
            record |= {"data/chunk_index": 0, "data/file_index": table}
            record |= {f"videos/{CAMERA}/{key}": value for key, value in place.items()}
        pq.write_table(pa.Table.from_pylist(records), new_file(root, "meta/episodes/chunk-000/file-000.parquet"))
    for name, steps in tables.items():
        pq.write_table(pa.Table.from_pylist([rows[step] for step in steps]), new_file(root, f"data/{name}.parquet"))
    for name, steps in videos.items() if camera == "video" else ():
        write_video(new_file(root, f"videos/{name}.mp4"), steps)
    return root


@pytest.mark.parametrize("version", PATHS)
def test_a_lone_state_is_a_plain_array_and_rewards_may_be_absent(tmp_path, version):
    for episode, steps in zip(read_lerobot(write_dataset(tmp_path, version)), STEPS, strict=True):
        assert episode.observations.tolist() == [[step, 0.5] for step in steps]
        assert episode.actions.tolist() == [[step + 10] for step in steps]
        assert (episode.rewards, episode.terminated) == (None, False)


@pytest.mark.parametrize("camera", ["video", "image"])
@pytest.mark.parametrize("version", PATHS)
def test_each_step_gets_its_own_image(tmp_path, version, camera):
    for episode, steps in zip(read_lerobot(write_dataset(tmp_path, version, camera)), STEPS, strict=True):
        assert list(episode.observations) == ["state", "images_top"]
        found = episode.observations["images_top"]
        assert found.dtype == np.uint8
        np.testing.assert_allclose(found.astype(int), [image(step) for step in steps], atol=8)  # steps differ by 25


def test_done_may_be_a_time_limit_and_is_one_with_truncated(tmp_path):
    extras = {"next.reward": range(9), "next.done": [0, 1, 1, 0, 0, 0, 1, 0, 0], "next.truncated": np.eye(9)[6]}
    episodes = list(read_lerobot(write_dataset(tmp_path, extras=extras)))
    assert [episode.rewards.tolist() for episode in episodes] == STEPS
    assert [episode.terminated for episode in episodes] == [None, False, False]


def test_other_features_can_be_chosen_and_an_unused_video_may_be_absent(tmp_path):
    write_dataset(tmp_path, camera="video", extras={"joints": range(9), "actions": range(1, 10)})
    next(tmp_path.glob("videos/*/*/file-000.mp4")).unlink()
    first = next(read_lerobot(tmp_path, obs=["joints"], action="actions"))
    assert (first.observations.tolist(), first.actions.tolist()) == ([0, 1, 2], [1, 2, 3])
    with pytest.raises(InputError, match=r"file-000\.mp4 does not exist"):
        list(read_lerobot(tmp_path))
    with pytest.raises(InputError, match=r"has no 'state'\. .*observation\.state"):
        list(read_lerobot(tmp_path, obs=["state"]))
    with pytest.raises(InputError, match=r"dataset\.action: .* has no 'torque'"):
        list(read_lerobot(tmp_path, action="torque"))


def test_a_video_or_a_table_that_ends_early_is_refused(tmp_path):
    write_dataset(tmp_path, camera="video")
    write_video(next(tmp_path.glob("videos/*/*/file-001.mp4")), range(3, 8))
    with pytest.raises(InputError, match=r"file-001\.mp4 has no frame at 0\.167 s"):
        list(read_lerobot(tmp_path))
    file = tmp_path / "data/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(file)[:-1], file)
    with pytest.raises(InputError, match=r"file-000\.parquet does not hold the 4 rows of episode 1"):
        list(read_lerobot(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "Convert it to v2 or v3"),
        ({"features": {"action": {}, CAMERA: {"dtype": "video", "info": {"is_depth_map": True}}}}, "is a depth map"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, change, message):
    file = write_dataset(tmp_path) / "meta/info.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        list(read_lerobot(tmp_path))
