"""Python state that a step depends on is either followed on every call, or makes the step eager."""

import array
import ctypes
import functools
import inspect
import itertools
import re
import signal
import sys
import threading
import types
from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from rltrain.runtime import Runtime, lowering

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")


def run(runtime, make, calls=40, between=lambda module, call: None):
    torch.manual_seed(0)
    module, total, runtime = make(), torch.zeros(3), Runtime(runtime)
    step = runtime.step(torch.no_grad()(lambda: total.add_(module(torch.ones(3)))), name="it", watch=[module])
    for call in range(calls):
        between(module, call)
        step()
    return total, runtime.name


def ticks():
    yield from range(1, 1000)


def closure_counter():
    count = 0

    def tick():
        nonlocal count
        count += 1
        return count

    return tick


def every_fifth(make_counter, advance):
    class EveryFifth(nn.Module):
        shared = 0

        def __init__(self):
            super().__init__()
            self.counter = make_counter()

        def forward(self, x):
            return x * (advance(self, self.counter) % 5 == 0)

    return EveryFifth


def in_place(module, counter):
    counter[0] += 1
    return int(counter[0])


def in_class(module, counter):
    type(module).shared += 1
    return module.shared


def in_attribute(module, counter):
    counter.count_so_far += 1
    return counter.count_so_far


def subclass_of(base, **attributes):
    """An instance, with attributes of its own."""
    made = type("Mine", (base,), {})()
    vars(made).update(attributes)
    return made


COUNTERS = {
    "count": (lambda: itertools.count(1), lambda _, counter: next(counter)),
    "cycle": (lambda: itertools.cycle([1, 2, 3, 4, 5]), lambda _, counter: next(counter)),
    "generator": (ticks, lambda _, counter: next(counter)),
    "iterator in a dict": (lambda: {"it": iter(range(1, 1000))}, lambda _, counter: next(counter["it"])),
    "bound method": (lambda: itertools.count(1).__next__, lambda _, counter: counter()),
    "partial": (lambda: functools.partial(next, itertools.count(1)), lambda _, counter: counter()),
    "closure": (closure_counter, lambda _, counter: counter()),
    "numpy": (lambda: np.zeros(1), in_place),
    "large numpy": (lambda: np.zeros(100_000), in_place),
    "bytearray": (lambda: bytearray(1), in_place),
    "array": (lambda: array.array("i", [0]), in_place),
    "ctypes": (ctypes.c_int * 1, in_place),
    "class attribute": (lambda: None, in_class),
    "row of a structured array": (lambda: np.zeros(1, "i4,i4")[0], in_place),
    "attribute of a list": (lambda: subclass_of(list, count_so_far=0), in_attribute),
}


@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_of_any_kind_counts_and_the_users_line_is_named(name, caplog):
    total, ran = run("auto", every_fifth(*COUNTERS[name]))
    assert (total.tolist(), ran) == ([8] * 3, "eager")
    (message,) = caplog.messages
    line = int(re.search(rf"\({re.escape(__file__)}:(\d+)\)", message)[1])
    assert re.search("count|shared", inspect.getsourcelines(sys.modules[__name__])[0][line - 1])


def test_a_global_counter_misses_no_beat_beside_a_cache_that_the_first_call_fills(caplog):
    class Caching(nn.Module):
        def forward(self, x):
            TALLY["calls"] += 1
            return x * vars(self).setdefault("gain", 1.0)

    TALLY["calls"] = 0
    assert (run("auto", Caching, 10)[1], TALLY["calls"]) == ("eager", 10)
    assert "it changes TALLY['calls']" in caplog.text


def test_a_global_counter_misses_no_beat_where_rounding_has_to_be_ruled_out():
    class Cancelling(nn.Module):
        def forward(self, x):
            TALLY["calls"] += 1
            return (x * torch.linspace(-3, 3, 1001)[:, None]).tanh().sum(0)  # 0, but for rounding

    TALLY["calls"] = 0
    assert (run("auto", Cancelling, 10)[1], TALLY["calls"]) == ("eager", 10)


TALLY = {}
GAIN = 1.0
settings = types.ModuleType("users_settings")


def scaled(x, by):
    return x * by


class Reading(nn.Module):
    factor = 1.0

    def __init__(self):
        super().__init__()
        self.weight, self.scale, self.table = nn.Parameter(torch.ones(3)), functools.partial(scaled, by=1.0), np.ones(2)
        self.weight.boost, self.chosen, self.one, self.other = 1.0, "one", np.ones(1), np.ones(1)
        # The step never touches these.
        self.lock, self.log, self.history = threading.Lock(), sys.__stderr__, np.zeros(1_000_000)

    def forward(self, x):
        return self.scale(x) * self.weight.boost * self.factor * GAIN * settings.gain * float(self.table[1])


CHANGES = {
    "attribute of a parameter": lambda m, _: setattr(m.weight, "boost", 2.0),
    "keyword of a partial": lambda m, _: m.scale.keywords.update(by=2.0),
    "numpy array": lambda m, _: m.table.fill(2),
    "class attribute": lambda _, patch: patch.setattr(Reading, "factor", 2.0),
    "method": lambda _, patch: patch.setattr(Reading, "forward", lambda self, x: 2 * x),
    "global": lambda _, patch: patch.setitem(globals(), "GAIN", 2.0),
    "attribute of a module": lambda _, patch: patch.setattr(settings, "gain", 2.0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_outside_the_modules_attributes_takes_effect_on_the_next_call(name, monkeypatch):
    settings.gain = 1.0
    total, ran = run("auto", Reading, 25, lambda module, call: call == 20 and CHANGES[name](module, monkeypatch))
    assert (total.tolist(), ran) == ([20 + 2 * 5] * 3, "native")


def heir(**inherited):
    return type("Heir", (type("Base", (), inherited),), {})()


def cached(decorate):
    """A function whose result is known before any step calls it."""
    source = {"gain": 1.0}
    function = decorate(lambda: dict(source))
    function.source = source
    function()
    return function


def compute_again(function):
    function.source["gain"] = 2.0
    function.cache_clear()
    function()


def gain_or_one(owner):
    return getattr(owner, "gain", 1.0)


def set_gain(owner):
    owner.gain = 2.0


def set_gain_of_class(instance):
    set_gain(type(instance))


# How to make some state, to read 1 from it, and to change that to 2.
HIDDEN = {
    **{
        f"attribute of a {base.__name__}": (lambda base=base: subclass_of(base, gain=1.0), gain_or_one, set_gain)
        for base in (dict, list, tuple, set, float)
    },
    "class attribute that hides its base's": (lambda: heir(gain=1.0), lambda one: one.gain, set_gain_of_class),
    "new attribute of a class": (heir, gain_or_one, set_gain_of_class),
    "new attribute of a function": (lambda: lambda: None, gain_or_one, set_gain),
    "new attribute of a module": (lambda: types.ModuleType("users_settings"), gain_or_one, set_gain),
    "class attribute by a computed name": (
        lambda: type("Mine", (), {"gain": 1.0})(),
        lambda one: getattr(one, "GAIN".lower()),
        set_gain_of_class,
    ),
    "entry of globals()": (
        lambda: globals().update(LEVEL=1.0),
        lambda _: globals()["LEVEL"],
        lambda _: globals().update(LEVEL=2.0),
    ),
    "class": (
        lambda: heir(gain=1.0),
        lambda one: one.gain,
        lambda one: setattr(one, "__class__", type(heir(gain=2.0))),
    ),
    "operator": (
        lambda: heir(__neg__=lambda _: 1.0),
        lambda one: -one,
        lambda one: setattr(type(one).__base__, "__neg__", lambda _: 2.0),
    ),
    "field of a named tuple": (
        lambda: namedtuple("Gains", "each", module=__name__)([1.0]),
        lambda gains: gains.each[0],
        lambda gains: gains.each.insert(0, 2.0),
    ),
    "order of an OrderedDict": (
        lambda: OrderedDict(a=1.0, b=2.0),
        lambda entries: next(iter(entries.values())),
        lambda entries: entries.move_to_end("a"),
    ),
    **{
        f"{how} of {decorate.__name__}": (functools.partial(cached, decorate), lambda get: get()["gain"], change)
        for decorate in (functools.cache, functools.lru_cache)
        for how, change in {"clearing": compute_again, "result": lambda get: get().update(gain=2.0)}.items()
    },
}


@pytest.mark.parametrize("name", HIDDEN)
def test_state_in_an_unusual_place_is_followed(name):
    make, read, change = HIDDEN[name]

    class Holding(nn.Module):
        def __init__(self):
            super().__init__()
            self.held = make()

        def forward(self, x):
            return x * read(self.held)

    total, ran = run("auto", Holding, 25, lambda module, call: call == 20 and change(module.held))
    assert (total.tolist(), ran) == ([20 + 2 * 5] * 3, "native")


def test_an_attribute_that_is_reached_by_a_computed_name_is_followed():
    class Computed(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain_0 = np.ones(1)

        def forward(self, x):
            return x * float(getattr(self, f"gain_{len(x) - 3}")[0])

    assert run("auto", Computed, 25, lambda module, call: call == 20 and module.gain_0.fill(2))[0].tolist() == [30] * 3


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_follows_its_mode(caplog):
    def make():
        return nn.Sequential(torch.jit.script(nn.Dropout(1.0)))

    assert run("auto", make, 25, lambda module, call: call == 20 and module.eval())[0].tolist() == [5] * 3
    assert "cannot be watched" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LazyLinear(3),
        lambda: with_unused(nn.Linear(3, 3), nn.LazyLinear(3)),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),
    ],
)
def test_ordinary_modules_stay_native(make):
    (found, ran), (expected, _) = run("auto", make, 5), run("eager", make, 5)
    torch.testing.assert_close(found, expected)
    assert ran == "native"


def with_unused(module, unused):
    module.unused = unused
    return module


@pytest.mark.parametrize("set_to_none", [False, True])
def test_backward_into_a_gradient_that_is_cleared_outside_the_step(set_to_none):
    weight = nn.Parameter(torch.zeros(()))
    weight.grad, optimiser = torch.zeros(()), torch.optim.SGD([weight], lr=1)
    step = Runtime().step(lambda: (2 * weight).backward(), name="it")
    for call in range(20):
        optimiser.zero_grad(set_to_none and call > 12)
        step()
        optimiser.step()
    assert weight.item() == -40


def test_a_replay_that_gives_other_results_is_not_trusted(monkeypatch, caplog):
    monkeypatch.setitem(lowering.RULES, "tanh", lowering.RULES["sigmoid"])
    total, ran = run("auto", nn.Tanh, 3)
    assert (total.tolist(), ran) == (pytest.approx([3 * np.tanh(1)] * 3), "eager")
    assert f"its replay gives other results than the function itself ({__file__}:" in caplog.text


def test_a_write_that_bypasses_torch_is_noticed(caplog):
    class Poking(nn.Module):
        def forward(self, x):
            ctypes.memmove((result := torch.zeros(3)).data_ptr(), x.data_ptr(), 12)
            return result

    assert run("auto", Poking, 3)[0].tolist() == [3] * 3


def test_rounding_that_adam_blows_up_is_no_disagreement():
    """The gradient of a bias before batch norm is 0 but for rounding, and Adam steps by its sign."""
    net, x = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), torch.randn(50, 3)
    bias, runtime = net[0].bias, Runtime("native")
    step = runtime.step(
        lambda: bias.data.sub_(0.1 * torch.autograd.grad(net(x).square().sum(), bias)[0].sign()), name="it", watch=[net]
    )
    for _ in range(12):
        step()
    assert runtime.name == "native"


@pytest.mark.parametrize(("function", "saturated"), [(torch.tanh, (7, 10)), (torch.sigmoid, (14, 18))])
def test_the_last_bit_of_a_saturated_function_is_no_disagreement(function, saturated):
    x, slope, runtime = torch.zeros(1, requires_grad=True), torch.zeros(1), Runtime()
    for value in np.linspace(*saturated, 25):
        x.data.fill_(value)
        runtime.step(lambda: slope.copy_(torch.autograd.grad(function(x), x)[0]), name="it")()
        assert runtime.name == "native"


def test_the_spread_of_a_constant_is_zero_and_so_is_its_gradient():
    x, out = torch.full((100,), 1000.1, requires_grad=True), torch.ones(2)
    step = lambda: out.copy_(torch.stack([x.std(), torch.autograd.grad(x.std(), x)[0].abs().max()]).detach())  # noqa: E731
    Runtime("native").step(step, name="it")()
    assert out.tolist() == [0, 0]


def test_a_signal_handler_that_fires_during_a_recording_is_no_part_of_the_step():
    total, ticks, heard = torch.zeros(()), torch.zeros(()), []

    def on_timer(number, frame):
        heard.append(number)
        ticks.add_(1)

    def add():
        signal.raise_signal(signal.SIGUSR1)  # which, like printing, happens only on the calls that record
        total.add_(1)

    before = signal.signal(signal.SIGUSR1, on_timer)
    try:
        step = Runtime("native").step(add, name="it")
        for _ in range(9):
            step()
        assert signal.getsignal(signal.SIGUSR1) is on_timer
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (total.item(), ticks.item(), heard) == (9, 2, [signal.SIGUSR1] * 2)
