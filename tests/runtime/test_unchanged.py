"""The shortcuts of the check before each replay: for dicts, which depend on Python's version, and for tensors."""

from collections import OrderedDict
from functools import partial
from itertools import chain

import pytest
import torch

from rltrain.runtime import _native, fields
from rltrain.runtime.uses import Uses
from rltrain.runtime.watch import Snapshot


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


CHANGES = {
    "data": lambda x: setattr(x, "data", torch.zeros(8)),
    "offset": lambda x: setattr(x, "data", x.data[1:]),
    "storage": lambda x: x.untyped_storage().resize_(4096),
    "shared": lambda x: x.share_memory_(),
    "swapped": lambda x: torch.utils.swap_tensors(x, torch.nn.Parameter(torch.zeros(8))),
    "lazily cloned": lambda x: x._lazy_clone(),
    "thawed": lambda x: x.requires_grad_(),
    "given a history": lambda x: x.add_(torch.zeros(8, requires_grad=True)),
}


@pytest.mark.parametrize("by_words", [True, False])
@pytest.mark.parametrize("once_learned", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_tensor_is_noticed_and_one_to_its_values_is_not(change, once_learned, by_words, monkeypatch):
    if not by_words:
        monkeypatch.setattr(fields, "_places", lambda: None)
    x = torch.nn.Parameter(torch.zeros(8), requires_grad=once_learned).requires_grad_(False)
    assert bool(fields.words_of(x, True)) == by_words
    check = Snapshot([x], None, Uses()).checker()
    x.add_(1)
    assert check()
    _kept = CHANGES[change](x)
    assert not check()
