"""Rules for random draws, which use a generator just as torch does. lowering.py says what a rule is."""

import math
from typing import Any

import torch

from rltrain.runtime.instructions import Builder, Rule, Value, need
from rltrain.runtime.trace import Stream
from rltrain.runtime.views import View

_LEAST_BLOCK = 16  # torch draws fewer normal numbers than this by another method


def _uniform(
    b: Builder, out: View, old: Any = None, low: float = 0, high: float = 1, generator: Stream | None = None
) -> View:
    need(out.dtype in (torch.float32, torch.float64))
    return b.draw("uniform_floats" if out.dtype == torch.float32 else "uniform_doubles", out, generator, low, high)


def _fill_normal(b: Builder, out: View, mean: float, std: float, generator: Stream | None) -> View:
    in_blocks = out.size >= _LEAST_BLOCK and out.contiguous
    need(out.dtype == torch.float32 or (out.dtype == torch.float64 and not in_blocks))
    return b.draw("normal_blocks" if in_blocks else "normal_doubles", out, generator, mean, std)


def _normal(b: Builder, out: View, mean: Value, std: Value, size: Any = None, generator: Any = None, **_: Any) -> None:
    if not isinstance(mean, View) and not isinstance(std, View):
        _fill_normal(b, out, mean, std, generator)
        return
    need(out.contiguous and all(x.dtype == out.dtype for x in (mean, std) if isinstance(x, View)))
    b, noise = b.typed(out.dtype), b.temporary(out.shape, out.dtype)
    if isinstance(std, View):
        _check(b, b.map("le", 0, std), "normal expects all elements of std >= 0")
        b.map("add", b.map("mul", _fill_normal(b, noise, 0, 1, generator), std), mean, out=out)
    else:
        b.map("add", _fill_normal(b, noise, 0, std, generator), mean, out=out)


def _integers(b: Builder, out: View, low: Any, high: Any, generator: Stream | None) -> None:
    need(type(low) is type(high) is int)
    exact = 2**24 if out.dtype == torch.float32 else 2**52  # torch moves bounds that the result's type would round
    need(-exact <= low < high <= exact)
    b.draw("integers", out, generator, high - low, low)


def _randint(b: Builder, out: View, *args: Any, generator: Stream | None = None, **_: Any) -> None:
    low, high = (0, *args[:-1])[-2:]
    _integers(b, out, low, high, generator)


def _randint_like(b: Builder, out: View, like: View, *bounds: Any, generator: Stream | None = None, **_: Any) -> None:
    need(bounds)
    low, high = (0, *bounds)[-2:]
    _integers(b, out, low, high, generator)


def _randperm(b: Builder, out: View, count: int, generator: Stream | None = None, **_: Any) -> None:
    need(count < 2**24)
    b.draw("permutation", out, generator)


def _bernoulli(b: Builder, out: View, x: View, chance: Value | None = None, generator: Stream | None = None) -> None:
    chance = x if chance is None else chance
    need(out.contiguous)
    b = b.typed(chance.dtype if isinstance(chance, View) else torch.float64)
    if isinstance(chance, View):
        _check(b, b.map("eq", b.map("clamp", chance, 0, 1), chance), "bernoulli expects chances from 0 to 1")
    b.copy(b.map("lt", _uniform(b, b.temporary(out.shape), generator=generator), chance), out)


def _exponential(b: Builder, out: View, old: Any = None, rate: float = 1, generator: Stream | None = None) -> View:
    need(out.contiguous)
    b = b.typed(torch.float64)
    uniform = _uniform(b, b.temporary(out.shape), generator=generator)
    return b.map("mul", b.map("log1p", b.map("neg", uniform)), -1 / rate, out=out)


def _geometric(b: Builder, out: View, old: View, chance: float, generator: Stream | None = None) -> None:
    need(out.contiguous)
    b = b.typed(torch.float64)
    uniform = _uniform(b, b.temporary(out.shape), generator=generator)
    b.map("ceil", b.map("div", b.map("log", uniform), math.log1p(-chance)), out=out)


def _multinomial(b: Builder, out: View, x: View, count: int, replacement: bool = False, generator: Any = None) -> None:
    """The first to finish in a race of exponential times, as in torch."""
    need(count == 1 and x.contiguous and x.dtype.is_floating_point)
    b, last = b.typed(x.dtype), [len(x.shape) - 1]
    valid = b.map("mul", b.map("le", 0, x), b.map("lt", x, math.inf))
    valid = b.map("mul", valid, b.map("lt", 0, b.reduce("sum", x, last)))
    _check(b, valid, "multinomial expects finite probabilities >= 0, with a sum above 0")
    b.reduce("argmax", b.map("div", x, _exponential(b, b.temporary(x.shape), generator=generator)), last, out)


def _check(b: Builder, truths: View, expectation: str) -> None:
    need(truths.size)
    message = f"{expectation} ({b.where})"
    all_true = b.cast(b.reduce("amin", truths, range(len(truths.shape))), torch.bool)
    b.require(all_true, lambda _: RuntimeError(message))


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("rand", "rand_like"), lambda b, out, size, generator=None, **_: _uniform(b, out, size, 0, 1, generator)
    ),
    **dict.fromkeys(
        ("randn", "randn_like"), lambda b, out, size, generator=None, **_: _fill_normal(b, out, 0, 1, generator)
    ),
    "uniform_": _uniform,
    "normal_": lambda b, out, old, mean=0, std=1, generator=None: _fill_normal(b, out, mean, std, generator),
    "normal": lambda b, out, mean, std=1, *args, **options: _normal(b, out, mean, std, *args, **options),
    "randint": _randint,
    "randint_like": _randint_like,
    "random_": _randint_like,
    "randperm": _randperm,
    "bernoulli": _bernoulli,
    "bernoulli_": lambda b, out, old, chance=0.5, generator=None: _bernoulli(b, out, old, chance, generator),
    "exponential_": _exponential,
    "geometric_": _geometric,
    "multinomial": _multinomial,
}
