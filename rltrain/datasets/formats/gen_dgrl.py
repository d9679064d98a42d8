"""gen-dgrl: an .npz file for each episode of a Procgen game."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rltrain.datasets.episode import Episode
from rltrain.datasets.formats.files import entries, find_files, open_npz


def read_gen_dgrl(path: str | Path) -> Iterator[Episode]:
    """The episodes of gen-dgrl files.

    Args:
        path: An ``.npz`` file, or a folder of them.
    """
    for file in find_files(path, "*.npz", "*.npy"):
        with open_npz(file) as data:
            seen, actions, rewards, dones = entries(data, file, "observations", "actions", "rewards", "dones")
            images = np.moveaxis(seen, 1, -1).astype(np.uint8)  # saved as floats from 0 to 255
            terminated: bool | None = False
            if dones[-1:].any():  # also at the time limit. Procgen has reset by then: the last image is the next level
                images, terminated = images[:-1], None
            yield Episode(images, actions.ravel(), rewards.ravel(), terminated, str(file))
