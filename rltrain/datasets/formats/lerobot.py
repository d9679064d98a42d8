"""LeRobot, versions 2 and 3: Parquet files with a row for each step, and an MP4 stream for each camera."""

import io
import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rltrain.core.errors import InputError, import_extra
from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import as_observations, choose_keys, entries, find_files, from_arrow, reading

_OUTCOMES = "next.reward", "next.done", "next.truncated"


def read_lerobot(path: str | Path, obs: Sequence[str] | None = None, action: str = "action") -> Iterator[Episode]:
    """The episodes of a LeRobot dataset.

    Args:
        path: The folder that holds ``meta`` and ``data``.
        obs: The features that make up an observation. By default, all whose names begin with ``observation.``.
            In an observation, ``observation.images.top`` has the key ``images_top``.
        action: The feature that is the action.
    """
    root = Path(path).expanduser()
    with reading(file := root / "meta/info.json"):
        info = json.loads(file.read_bytes())
        version, features = entries(info, file, "codebase_version", "features")
        if not version.startswith(("v2.", "v3.")):
            raise InputError(f"{root} is a LeRobot dataset of {version}. Convert it to v2 or v3 with LeRobot.")
        keys = choose_keys(obs, [key for key in features if key.startswith("observation.")], features, root)
        entries(features, f"dataset.action: {root}", action)
        if depths := [key for key in keys if _is_depth(features[key])]:
            raise InputError(f"{root}: {depths[0]} is a depth map, which is not read. Leave it out of dataset.obs.")
        columns = [key for key in {*keys, action, *_OUTCOMES} & set(features) if features[key]["dtype"] != "video"]
        for record, rows in _tables(root, info, columns):
            seen = {_short(key): _observations(root, info, record, rows, key) for key in keys}
            rewards, done, cut = (np.ravel(from_arrow(rows[key])) if key in columns else None for key in _OUTCOMES)
            # `next.done` is set at a time limit too.
            terminated = None if done is not None and done[-1] and (cut is None or not cut[-1]) else False
            name = f"{root}: episode {record['episode_index']}"
            yield Episode(as_observations(seen), from_arrow(rows[action]), rewards, terminated, name)


def _short(key: str) -> str:
    return key.removeprefix("observation.").replace(".", "_")  # in settings, a dot means a nested key


def _is_depth(feature: dict[str, Any]) -> bool:
    details = feature.get("info") or feature.get("video_info") or {}
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _records(root: Path, info: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For each episode, its length and where its rows and videos are."""
    if info["codebase_version"].startswith("v2."):
        with reading(file := root / "meta/episodes.jsonl"):
            for record in map(json.loads, file.read_bytes().strip().splitlines()):
                yield record | {"episode_chunk": record["episode_index"] // info["chunks_size"]}
        return
    for file in find_files(root, "meta/episodes/*/*.parquet"):
        with reading(file), import_extra("pyarrow.parquet", "datasets").ParquetFile(file) as table:
            yield from table.read([key for key in table.schema_arrow.names if not key.startswith("stats/")]).to_pylist()


def _place(record: dict[str, Any], prefix: str) -> dict[str, Any]:
    """What a path's template may ask for. Version 3 has it under a prefix for the rows, and one for each camera."""
    return {key.removeprefix(prefix): value for key, value in record.items()}


def _tables(root: Path, info: dict[str, Any], columns: list[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each episode's record and rows."""
    parquet = import_extra("pyarrow.parquet", "datasets")
    by_file = groupby(_records(root, info), lambda record: root / info["data_path"].format(**_place(record, "data/")))
    for file, records in by_file:
        with reading(file), parquet.ParquetFile(file) as source:
            table = source.read([*{*columns, "episode_index", "timestamp"}])
            episodes = np.ravel(from_arrow(table["episode_index"]))
        for record in records:
            number = record["episode_index"]
            start, stop = np.searchsorted(episodes, [number, number + 1])
            if stop - start != record["length"] or (episodes[start:stop] != number).any():
                raise InputError(f"{file} does not hold the {record['length']:,} rows of episode {number} in one run.")
            yield record, table[start:stop]


def _observations(root: Path, info: dict[str, Any], record: dict[str, Any], rows: Any, key: str) -> Any:
    kind = info["features"][key]["dtype"]
    if kind == "video":
        place = _place(record, f"videos/{key}/")
        times = place.get("from_timestamp", 0) + np.ravel(from_arrow(rows["timestamp"])).astype(float)
        return _decode(root / info["video_path"].format(video_key=key, **place), times, 0.5 / info["fps"])
    if kind == "image":
        with reading(f"{root}: {key} in episode {record['episode_index']}"):
            return np.array([Image.open(io.BytesIO(image["bytes"])).convert("RGB") for image in rows[key].to_pylist()])
    return from_arrow(rows[key])


def _decode(file: Path, times: np.ndarray, tolerance: float) -> np.ndarray:
    """The video's frames at these times, in seconds."""
    av = import_extra("av", "datasets")
    with reading(file), file.open("rb") as source, av.open(source) as video:
        stream = video.streams.video[0]
        images = np.empty((len(times), stream.height, stream.width, 3), np.uint8)
        video.seek(int(max(0, times[0] - tolerance) / stream.time_base), stream=stream)  # to a key frame before it
        frames = video.decode(stream)
        frame = next(frames, None)
        for row, time in enumerate(times):
            while frame is not None and frame.time < time - tolerance:
                frame = next(frames, None)
            if frame is None or frame.time > time + tolerance:
                raise InputError(f"{file} has no frame at {time:.3f} s, where the data have a step.")
            images[row] = frame.to_ndarray(format="rgb24")
    return images
