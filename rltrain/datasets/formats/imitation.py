"""The imitation library's trajectories: an .npz file, or a Hugging Face table with a row for each episode.

Their ``infos`` are pickled, and are left unread.
"""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

from rltrain.core.errors import InputError, import_extra
from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import entries, find_files, from_arrow, open_npz, reading


def read_imitation(path: str | Path) -> Iterator[Episode]:
    """The episodes that the imitation library saved.

    Args:
        path: An ``.npz``, Arrow or Parquet file, or a folder of them, such as ``imitation.data.serialize.save`` writes.
    """
    for file in find_files(path, "data*.arrow", "*.parquet", "*.npz", "*.pkl"):
        read = _read_table if file.suffix in (".arrow", ".parquet") else _read_npz
        for number, (seen, actions, rewards, terminal) in enumerate(read(file)):
            terminated = None if terminal else False  # `terminal` is true at a time limit too
            yield Episode(seen, actions, rewards, terminated, f"{file}: episode {number}")


def _read_npz(file: Path) -> Iterator[tuple[Any, ...]]:
    with open_npz(file) as data:
        seen, actions, indices, terminal = entries(data, file, "obs", "acts", "indices", "terminal")
        rewards = data.get("rews")
        if not len(indices) + 1 == len(terminal) == len(seen) - len(actions):
            raise InputError(
                f"{file}: indices mark {len(indices) + 1:,} episodes, terminal has {len(terminal):,} flags, and obs "
                f"has {len(seen) - len(actions):,} rows more than acts. These three must agree."
            )
        for number, (start, stop) in enumerate(pairwise([0, *indices, len(actions)])):
            paid = None if rewards is None else rewards[start:stop]
            yield seen[start + number : stop + number + 1], actions[start:stop], paid, terminal[number]


def _read_table(file: Path) -> Iterator[tuple[Any, ...]]:
    arrow, parquet = (import_extra(module, "datasets") for module in ("pyarrow", "pyarrow.parquet"))
    with reading(file), arrow.memory_map(str(file)) as source:
        is_arrow = file.suffix == ".arrow"
        for batch in arrow.ipc.open_stream(source) if is_arrow else parquet.ParquetFile(source).iter_batches(1):
            columns = dict(zip(batch.column_names, batch.columns, strict=True))
            seen, actions, terminal = entries(columns, file, "obs", "acts", "terminal")
            for row in range(len(batch)):
                paid = from_arrow(columns["rews"][row].values) if "rews" in columns else None
                yield from_arrow(seen[row].values), from_arrow(actions[row].values), paid, terminal[row].as_py()
