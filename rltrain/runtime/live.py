"""Lets a step follow a changing float, such as a clip range, without being recorded again.

While the step is recorded, each setting stands in as a float that remembers the arithmetic done with it. Where a result
meets a tensor, the recording reads it from a cell, which is computed anew when a setting changes.

A setting that is known to change all the time, such as a scheduled one, stands in as a tensor instead. That serves any
runtime and any code, since a recording notices when a tensor's value is read.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rltrain.runtime.trace import instances_in
from rltrain.runtime.uses import Uses

Setting = tuple[int, str]  # the identity of its owner, and its name

_ARITHMETIC = ("add", "sub", "mul", "truediv", "pow")
# After these, Python goes on with an ordinary value, which a replay would not compute again.
_READS = "bool float int hash abs round trunc floor ceil eq ne lt le gt ge floordiv rfloordiv mod rmod divmod"
# These give the same bits with a float32 tensor of no dimensions in place of a float.
_TAKES_TENSORS = {"add", "sub", "__rsub__", "mul", "div", "__rdiv__", "lt", "le", "gt", "ge", "clamp", "_foreach_lerp_"}
_MOST_CELLS = 4096


class LiveSettings:
    """The float attributes of those watched modules whose class sets ``live_settings``.

    rltrain's code in such a class must not hand a setting to a function such as ``math.log``, which reads it unseen.
    A setting that the user's code names is never live, unless its module lists it in ``moving_settings``.
    Given the ``device`` of a runtime that has no cells, only those are.
    """

    def __init__(self, roots: Iterable[object], device: torch.device | None = None) -> None:
        self._device, self._tries_tensors = device, True
        self._tensors: dict[
            Setting, tuple[object, Tensor]
        ] = {}  # each stays at its address, from recording to recording
        self._roots = [root for root in roots if isinstance(root, torch.nn.Module)]
        self._cells = torch.zeros(_MOST_CELLS, device="cpu")
        self._values = self._cells.numpy()
        self._formulas: list[Callable[[], float]] = []
        self._owners: dict[Setting, object] = {}
        self._pinned: set[Setting] = set()
        self.recording = False

    @property
    def has_tensors(self) -> bool:
        """Whether any have stood in for a setting in the latest recording."""
        return bool(self._tensors)

    def free(self, uses: Uses) -> set[Setting]:
        """Those that the latest recording has used only through cells, or not at all."""
        unpinned = ((key, owner) for key, owner in self._owners.items() if key not in self._pinned)
        return {key for key, owner in unpinned if not uses.may_reach(owner, key[1], own_only=True)} | {*self._tensors}

    def refresh(self) -> None:
        for cell, formula in enumerate(self._formulas):
            self._values[cell] = formula()
        for (_, name), (owner, tensor) in self._tensors.items():
            tensor.fill_(vars(owner)[name])

    def is_written(self, written: Iterable[Tensor]) -> bool:
        """Whether a step has written to a tensor that stood in for a float, as ``self.coef *= 0.9`` does."""
        return not {tensor.data_ptr() for _, tensor in self._tensors.values()}.isdisjoint(map(Tensor.data_ptr, written))

    def give_up_tensors(self) -> None:
        self._tensors, self._tries_tensors = {}, False

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        modules = [module for root in self._roots for module in root.modules()]
        with self._tensors_standing_in(modules), self._floats_standing_in([] if self._device else modules):
            yield

    @contextmanager
    def _tensors_standing_in(self, modules: list[torch.nn.Module]) -> Iterator[None]:
        moving = [(owner, name) for owner in modules for name in getattr(owner, "moving_settings", ())]
        known, self._tensors, values = self._tensors, {}, {}
        for owner, name in moving if self._tries_tensors else ():
            if isinstance(value := vars(owner).get(name), float):
                key = id(owner), name
                self._tensors[key] = known.get(key) or (owner, torch.zeros((), device=self._device or "cpu"))
                vars(owner)[name], values[key] = self._tensors[key][1].fill_(value), value
        try:
            yield
        finally:
            for key, (holder, tensor) in self._tensors.items():
                if vars(holder).get(key[1]) is tensor:  # or else the step has assigned to it, which the guards notice
                    vars(holder)[key[1]] = values[key]

    @contextmanager
    def _floats_standing_in(self, modules: list[torch.nn.Module]) -> Iterator[None]:
        held = {
            (id(owner), name): (owner, value)
            for owner in modules
            for name, value in vars(owner).items()
            if isinstance(value, float) and getattr(owner, "live_settings", False)
        }
        self._formulas, self._pinned, self._owners = [], set(), {key: owner for key, (owner, _) in held.items()}
        stand_ins, self.recording = {}, True
        for key, (owner, value) in held.items():
            formula = _reader(vars(owner), key[1])
            vars(owner)[key[1]] = stand_ins[key] = LiveFloat(value, formula, {key}, self)
        try:
            yield
        finally:
            self.recording = False
            for key, (owner, value) in held.items():
                if isinstance(now := vars(owner).get(key[1]), LiveFloat):  # the step may have assigned to it
                    vars(owner)[key[1]] = value if now is stand_ins[key] else now.real

    def with_cells(self, function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The arguments of a torch call, with cells in place of the live floats if the call allows that."""
        if not (live := [each for each in instances_in([args, kwargs], LiveFloat) if each.is_current]):
            return args, kwargs
        name, tensors = getattr(function, "__name__", ""), instances_in([args, kwargs], Tensor)
        fits = name in _TAKES_TENSORS and "alpha" not in kwargs and len(self._formulas) < _MOST_CELLS - 2
        if not (fits and all(tensor.dtype == torch.float32 for tensor in tensors)):
            self._pinned.update(*(each.sources for each in live))
            return args, kwargs

        def cell(value: Any) -> Any:
            if not isinstance(value, int | float):
                return value
            self._values[len(self._formulas)] = value.real
            self._formulas.append(_formula(value))
            one = self._cells[len(self._formulas) - 1]
            return [one] * len(args[0]) if name.startswith("_foreach_") else one

        return [cell(value) for value in args], {key: cell(value) for key, value in kwargs.items()}


class LiveFloat(float):
    formula: Callable[[], float]
    sources: set[Setting]
    settings: LiveSettings
    formulas: object

    def __new__(cls, value: float, formula: Callable[[], float], sources: set[Setting], settings: LiveSettings) -> Any:
        live = super().__new__(cls, value)
        vars(live).update(formula=formula, sources=sources, settings=settings, formulas=settings._formulas)
        return live

    def __reduce__(self) -> Any:
        return float, (float(self),)

    @property
    def is_current(self) -> bool:
        """One that the user's code has kept from an earlier recording is an ordinary number."""
        return self.settings.recording and self.formulas is self.settings._formulas

    def __neg__(self) -> Any:
        return -1.0 * self


def _reader(attributes: dict[str, Any], name: str) -> Callable[[], float]:
    return lambda: attributes[name]


def _formula(value: float) -> Callable[[], float]:
    return value.formula if isinstance(value, LiveFloat) and value.is_current else lambda: value.real


def _arithmetic(operation: Callable[[Any, Any], Any], reflected: bool) -> Callable[[LiveFloat, Any], Any]:
    def method(live: LiveFloat, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented  # a tensor takes it from here
        first, second = (other, live) if reflected else (live, other)
        if not isinstance(value := operation(first.real, second.real), float) or not live.is_current:
            return value
        left, right, sources = _formula(first), _formula(second), live.sources | getattr(other, "sources", set())
        return LiveFloat(value, lambda: operation(left(), right()), sources, live.settings)

    return method


def _read(name: str) -> Callable[..., Any]:
    def method(live: LiveFloat, *others: Any) -> Any:
        if (result := getattr(float, name)(live, *others)) is not NotImplemented:
            live.settings._pinned.update(*(each.sources for each in (live, *others) if isinstance(each, LiveFloat)))
        return result

    return method


for _name in _ARITHMETIC:
    setattr(LiveFloat, f"__{_name}__", _arithmetic(getattr(operator, _name), reflected=False))
    setattr(LiveFloat, f"__r{_name}__", _arithmetic(getattr(operator, _name), reflected=True))
for _name in _READS.split():
    setattr(LiveFloat, f"__{_name}__", _read(f"__{_name}__"))
