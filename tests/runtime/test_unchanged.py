"""The check before each replay skips a dict that has not been written to, by other means on each version of Python."""

from collections import OrderedDict
from functools import partial
from itertools import chain

import pytest

from rltrain.runtime import _native


class Holder:
    def __init__(self):
        self.gain, self.other = 1, 2


def assign(holder, value):
    holder.gain = value


def checker(mapping):
    check = partial(_native.unchanged, (None, mapping, tuple(chain.from_iterable(mapping.items()))), bytearray(8))
    assert check()
    return check


WRITES = [
    lambda mapping: mapping.__setitem__("gain", 5),
    lambda mapping: mapping.setdefault("new", 5),
    lambda mapping: mapping.update(gain=5),
    lambda mapping: mapping.pop("gain"),
    lambda mapping: mapping.popitem(),
    lambda mapping: mapping.clear(),
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("make", [dict, OrderedDict, lambda **_: vars(Holder())])
def test_each_checker_of_a_dict_notices_any_write(make, write):
    mapping = make(gain=1, other=2)
    first, second = checker(mapping), checker(mapping)
    write(mapping)
    assert (first(), second(), first()) == (False, False, False)


@pytest.mark.parametrize("watched_early", [False, True])
def test_an_assignment_is_noticed_after_python_has_specialised_it(watched_early):
    holder = Holder()
    if watched_early:
        checker(vars(holder))
    for _ in range(5000):
        assign(holder, 1)
    check = checker(vars(holder))
    for value in range(2, 5000):
        assign(holder, value)
        assert not check()
        assign(holder, 1)
        assert check()
