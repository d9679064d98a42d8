import inspect
import pydoc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

import pytest

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Fraction, Positive, check_settings, checked, parameters_of, readable


class Base:
    @checked
    def __init__(self, *, gamma: Fraction = 0.99, clip: Positive = 1.0):
        self.gamma, self.clip = gamma, clip


@readable
class Derived(Base):
    def __init__(self, part, *, clip: Positive | None = None, **settings: Any):
        super().__init__(clip=clip or 2.0, **settings)

    @classmethod
    def build(cls, *, width: Count = 8, **settings: Any):
        return cls(width, **settings)


@checked
def make(size: Count, *, mode: Literal["auto"] | Count = "auto", **settings: Any) -> Derived:
    return Derived(size, **settings)


@checked
def make_early(**settings: Any) -> "Late":
    return Late(**settings)


class Late(Base):
    pass


def test_a_maker_shows_plain_types_and_the_settings_that_it_passes_on():
    shown = "(size: int, *, mode: Literal['auto'] | int = 'auto', clip: float | None = None, gamma: float = 0.99)"
    assert str(inspect.signature(make)) == f"{shown} -> Derived"
    assert inspect.signature(make).parameters["size"].annotation is Count


def test_help_shows_a_class_likewise():
    assert str(inspect.signature(Derived)) == "(part, *, clip: float | None = None, gamma: float = 0.99)"
    text = pydoc.render_doc(Derived)
    assert ("gamma: float = 0.99" in text, "Annotated" in text, "**settings" in text) == (True, False, False)
    assert vars(Derived(1, gamma=0.5)) == {"gamma": 0.5, "clip": 2.0}


def test_a_class_method_shows_the_settings_that_it_passes_on_and_still_declares_only_its_own():
    assert (
        str(inspect.signature(Derived.build)) == "(*, width: int = 8, clip: float | None = None, gamma: float = 0.99)"
    )
    assert list(parameters_of(Derived.build)[0]) == ["width"]
    assert Derived.build(gamma=0.5).gamma == 0.5


def test_nested_types_lose_their_modules_and_other_keywords_stay():
    @checked
    def part(a: Callable[[Count], Path], b: Mapping[str, tuple[Positive, ...]], c=object(), d=Path, **more): ...  # noqa: B008

    shown = "(a: Callable[[int], Path], b: Mapping[str, tuple[float, ...]], c=..., d=Path, **more)"
    assert str(inspect.signature(part)) == shown


def test_settings_are_still_followed_to_a_class_that_is_defined_after_its_maker():
    with pytest.raises(InputError, match=r"loss\.gamma must be from 0 to 1"):
        check_settings(make_early, {"gamma": 2}, "loss.")
