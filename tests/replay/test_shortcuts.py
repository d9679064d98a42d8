"""The C that draws, reads and writes rows, against numpy."""

import numpy as np
import pytest

from rltrain.runtime import _native

KINDS = {"flag": ((), bool), "number": ((), np.float32), "wide": ((3, 2), np.float64), "count": ((1,), np.int64)}


def filled(rows, seed):
    random = np.random.default_rng(seed)
    return {key: random.integers(0, 3, (rows, *shape)).astype(kind) for key, (shape, kind) in KINDS.items()}


def test_a_draw_takes_the_numbers_that_numpy_would():
    ours, theirs, out = np.random.default_rng(3), np.random.default_rng(3), np.zeros(500, np.int64)
    assert _native.draw_from_range(ours.bit_generator.capsule, 2**40, 77, out)
    np.testing.assert_equal(out, 2**40 + np.floor(77 * theirs.random(500)))
    assert ours.random() == theirs.random()


def test_rows_are_taken_and_put():
    columns, out, rows = filled(9, 0), filled(4, 1), np.array([8, 0, 3, 3])
    assert _native.take_rows(list(columns.items()), out, rows)
    np.testing.assert_equal(out, {key: column[rows] for key, column in columns.items()})
    expected = {key: np.concatenate([column[:5], out[key]]) for key, column in columns.items()}
    assert _native.put_rows(list(columns.items()), out, 5)
    np.testing.assert_equal(columns, expected)


@pytest.mark.parametrize(
    ("array", "first", "rows"),
    [
        (np.ones(2, np.float32), 2, [0, 3]),
        (np.ones(2, np.float32), -1, [0, -1]),
        (np.ones(2, np.int32), 0, [0, 1]),
        (np.ones(4, np.float32)[::2], 0, [0, 1]),
        (np.ones(4, np.float32), 0, [0, 1]),
        (None, 0, [0, 1]),
    ],
    ids=["past the end", "negative", "another type", "strided", "too long", "missing"],
)
def test_what_does_not_fit_is_left_to_the_caller(array, first, rows):
    columns, arrays = [("key", np.zeros(3, np.float32))], {} if array is None else {"key": array}
    assert _native.put_rows(columns, arrays, first) is None
    assert not columns[0][1].any()
    assert _native.take_rows(columns, arrays, np.array(rows)) is None
