import subprocess
import sys
from collections import deque

import numpy as np
import pytest
import torch

from rltrain.core.errors import RunError
from rltrain.runs.storage import read_checkpoint, write_checkpoint


def test_values_come_back_with_their_types(tmp_path):
    weights = torch.arange(6.0).reshape(2, 3)
    plain = {"big": 2**100, 1: (1, [None, True]), "1": "text", ("a", 2): float("inf"), "tensor": {"dict": 0.1}}
    arrays = {
        1: np.arange(4, dtype=np.uint32)[::-1],
        "1": np.zeros((0, 2)),
        "scalar": np.float32(0.1),
        "": np.array(True),
        "long": np.array([[1, -np.inf]], np.longdouble) / 3,
        "long scalar": np.longdouble(1) / 3,
    }
    state = {"plain": plain, "arrays": arrays, "tensors": [weights, weights.T], "queue": deque([1], maxlen=3)}
    write_checkpoint(tmp_path / "saved", {"part": state})
    loaded = read_checkpoint(tmp_path / "saved", "part")
    assert loaded["plain"] == plain
    for key, array in arrays.items():
        assert type(loaded["arrays"][key]) is type(array)
        np.testing.assert_array_equal(loaded["arrays"][key], array, strict=True)
    torch.testing.assert_close(loaded["tensors"], [weights, weights.T])
    assert (loaded["queue"], loaded["queue"].maxlen) == (deque([1]), 3)


def test_what_would_need_pickle_is_refused_by_name(tmp_path):
    with pytest.raises(RunError, match="part/hook/seen, a set"):
        write_checkpoint(tmp_path / "saved", {"part": {"hook": {"seen": {1}}}})
    assert not list(tmp_path.iterdir())


SAVE_A_LARGE_BUFFER = """
import resource, pathlib, torch
from rltrain.runs.storage import write_checkpoint
rows = torch.ones(400_000_000, dtype=torch.uint8)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
write_checkpoint(pathlib.Path("saved"), {"part": {"rows": rows[:390_000_000]}})
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / before)
"""


@pytest.mark.slow
def test_saving_does_not_copy_a_large_buffer(tmp_path):
    growth = subprocess.run([sys.executable, "-c", SAVE_A_LARGE_BUFFER], capture_output=True, text=True, check=True)
    saved = tmp_path / "saved" / "part.safetensors"
    assert saved.stat().st_size > 390_000_000
    saved.unlink()
    assert float(growth.stdout) < 1.1
