"""Moves the real-valued settings of a loss over a run, as ``loss.schedules`` says."""

import copy
import math
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Whole, call_chain, check_settings, check_value, parameters_of, suggest_key
from rltrain.losses import Loss
from rltrain.models.noise import Noise

Kind = Literal["constant", "linear", "cosine"]

# The share of the start value that is left, at a progress from 0 to 1.
SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Schedule:
    """Rises from 0 over ``warmup`` frames, and then goes to ``end``, which it reaches at the frame ``until``."""

    kind: Kind = "constant"
    end: float = 0.0
    warmup: Whole = 0
    until: Count | None = None  # None: the end of the run

    def value(self, start: float, frames: int, total_frames: int) -> float:
        if frames < self.warmup:
            return start * max(frames, 1) / self.warmup  # never 0, which many settings may not be
        length = (self.until or total_frames) - self.warmup
        left = SHAPES[self.kind](min(1.0, (frames - self.warmup) / length)) if length > 0 else 1.0
        return start * left + self.end * (1 - left)


class _Course(NamedTuple):
    start: float
    since: int | None  # the frame at which a hook gave it that start, which then takes the place of a warm-up's end
    latest: float


class Schedules:
    """Each scheduled attribute of the loss holds its present value. Only ``lr`` keeps the value that it starts from."""

    def __init__(self, loss: Loss) -> None:
        self._loss = loss
        self._courses: dict[str, _Course] = {}
        self._position: tuple[int, int] | None = None
        self._given: dict[str, Any] = {}
        self.by_key: dict[str, Schedule] = {}
        self._read()

    def advance(self, frames: int, total_frames: int) -> None:
        """Set the values for the iteration that begins at ``frames``."""
        self._position = frames, total_frames
        if self._loss.schedules != self._given:  # a hook has changed them
            self._read()
        for key in self._moving:
            if (now := getattr(self._loss, key)) is None:  # a hook has switched it off
                continue
            start, since, latest = self._courses.get(key) or (now, frames or None, now)
            if now != latest:  # a hook's value, from which the schedule goes on
                start, since = now, frames
            schedule = self.by_key[key] if since is None else replace(self.by_key[key], warmup=since)
            value = float(schedule.value(start, frames, total_frames))
            self._courses[key] = _Course(start, since, value)
            setattr(self._loss, key, value)

    def metrics(self) -> dict[str, float]:
        return {f"schedule/{key}": value for key in self._moving if (value := getattr(self._loss, key)) is not None}

    def rate(self, progress: float) -> float:
        """The learning rate of this iteration, whose ``progress`` through the run is from 0 to 1."""
        if "lr" in self.by_key and self._position:
            return self.of_learning_rate().value(self._loss.lr, *self._position)
        return self._loss.lr * SHAPES[self._loss.lr_schedule](progress)

    def of_learning_rate(self) -> Schedule:
        """``loss.lr_schedule`` is another way to give its kind."""
        schedule, kind = self.by_key.get("lr", Schedule()), self._loss.lr_schedule
        return schedule if kind == "constant" else replace(schedule, kind=kind)

    def state_dict(self) -> dict[str, Any]:
        return {key: tuple(course) for key, course in self._courses.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._courses = {key: _Course(*course) for key, course in state.items()}
        self._read()

    def _read(self) -> None:
        loss = self._loss
        self.by_key = {  # each is checked once, since a hook may switch its setting off later
            key: self.by_key[key] if given == self._given.get(key) else _schedule_of(loss, key, given)
            for key, given in loss.schedules.items()
            if given is not None
        }
        self._given = copy.deepcopy(loss.schedules)
        self._courses = {key: course for key, course in self._courses.items() if key in self.by_key}
        self._moving = tuple(key for key in self.by_key if key != "lr")
        for module in loss.modules():  # the noise holds its own copy of its settings
            keys = module.settings if isinstance(module, Noise) else self._moving * (module is loss)
            if (moving := tuple(key for key in self._moving if key in keys)) != getattr(module, "moving_settings", ()):
                module.moving_settings = moving  # type: ignore[assignment]


def _schedule_of(loss: Loss, key: str, given: Any) -> Schedule:
    name, annotations = f"loss.schedules.{key}", list(_annotations(loss, key))
    _require_real(loss, key, annotations)
    given = given if isinstance(given, Mapping) else {"kind": check_value(given, Kind, name)}
    settings = check_settings(Schedule, given, f"{name}.")
    if key == "lr" and loss.lr_schedule != "constant":
        if settings.setdefault("kind", loss.lr_schedule) != loss.lr_schedule:
            raise InputError(
                f"{name} is {settings['kind']} and loss.lr_schedule is {loss.lr_schedule}. Give the kind in one place, "
                "or set loss.lr_schedule=constant."
            )
    elif settings.keys() & {"end", "until"} and settings.setdefault("kind", "linear") == "constant":
        raise InputError(f"{name} is constant, so it has no end. Set its kind to linear or cosine.")
    schedule = Schedule(**settings)
    if schedule.until is not None and schedule.until <= schedule.warmup:
        raise InputError(f"{name}.until={schedule.until:,} must come after the {schedule.warmup:,} frames of warm-up.")
    start, extremes = getattr(loss, key), []
    if schedule.warmup:
        extremes.append(start / schedule.warmup)
    if schedule.kind != "constant":  # a run ends just before its schedules do
        extremes.append(schedule.end if schedule.until else math.nextafter(schedule.end, start))
    for value in extremes if annotations else ():
        try:
            check_value(value, annotations[0], "it")
        except InputError as error:
            wanted = str(error).rpartition(", not")[0]
            reached = "0" if abs(value) < 1e-300 else f"{value:.6g}"
            raise InputError(f"{name} would take loss.{key} to {reached}, but {wanted}. Change its end.") from None
    return schedule


def _require_real(loss: Loss, key: str, annotations: list[Any]) -> None:
    def refuse(reason: str) -> InputError:
        return InputError(f"loss.schedules.{key} cannot be followed: {reason}.")

    settings = {name: value for name, value in vars(loss).items() if name[0] != "_"}
    if key not in settings:
        real = [name for name, value in settings.items() if type(value) is float and name not in loss.built_from]
        hint = suggest_key(f"loss.schedules.{key}", [f"loss.schedules.{name}" for name in real])
        raise InputError(f"loss.schedules.{key} names no attribute of {type(loss).__name__}. {hint}")
    value, kinds = settings[key], {kind for annotation in annotations for kind in _kinds_in(annotation)}
    if isinstance(value, bool) or not isinstance(value, int | float | None):
        raise refuse(f"loss.{key} is {value!r}, and only a real number can be scheduled")
    if (int in kinds and float not in kinds) or (isinstance(value, int) and (int in kinds or float not in kinds)):
        hint = "" if int in kinds else f". If it is a real number, write it as {value}.0"
        raise refuse(f"loss.{key} is a count, and only a real number can be scheduled{hint}")
    if key in loss.built_from:
        raise refuse(f"loss.{key} only says how the networks are built")
    if value is None:
        raise refuse(f"loss.{key} is null. Give it the value to start from")
    if key == "tau" and not loss.targets():
        raise refuse(f"{type(loss).__name__} has no target networks")


def _annotations(loss: Loss, key: str) -> Iterator[Any]:
    """Those of the setting in the class of the loss and in its bases."""
    for constructor in call_chain(type(loss)):
        if (parameter := parameters_of(constructor)[0].get(key)) and parameter.annotation is not parameter.empty:
            yield parameter.annotation


def _kinds_in(annotation: Any) -> list[Any]:
    return [annotation, *(kind for part in typing.get_args(annotation) for kind in _kinds_in(part) if callable(kind))]
