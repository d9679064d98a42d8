"""Episodes to learn from, and how a run uses them."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

from rltrain.core.console import log
from rltrain.core.origins import Remembered, unbound
from rltrain.core.settings import Rule, checked
from rltrain.datasets.blocks import Block, read_blocks, with_progress
from rltrain.datasets.survey import ActionKind, Survey
from rltrain.envs import EnvFactory, make_env
from rltrain.envs.relay import NoEnv

_HELD_OUT = 0.1  # of the episodes, if there is no env
Share = Annotated[float, Rule(lambda value: 0 <= value < 1, "at least 0 and below 1")]


class Dataset(Remembered):
    """Episodes in the env's own units, for ``make_trainer`` and ``train``.

    Args:
        source: An iterable of episodes, a dict of arrays, or a function that returns either, such as
            ``partial(read_minari, path="data")``. It is read twice, so an iterator is first gathered into a list.
            An episode is an ``Episode``, or has its arrays under their usual names, as keys or as attributes.
        share: How much of each batch comes from here, beside the frames that a collector brings. With None there is
            no collector, and all of it does.
        validation: The share of the episodes that is held out for a validation loss. "auto" is 0.1 if there is no env
            to evaluate on, and otherwise 0.
        actions: For spaces that come from the data: whether its actions are choices. "auto" takes integers for choices.
    """

    @checked
    def __init__(
        self,
        source: Any,
        *,
        share: Share | None = None,
        validation: Literal["auto"] | Share = "auto",
        actions: ActionKind = "auto",
    ) -> None:
        self.source = source if callable(source) else _InMemory(source)
        self.share, self.validation, self.actions = share, validation, actions
        self._survey: Survey | None = None

    @property
    def name(self) -> str:
        """For messages."""
        return str(unbound(self.source)[1].get("path", "the dataset"))

    def make_env(self, **keywords: Any) -> EnvFactory:
        """A stand-in that has the data's spaces and cannot be played. It takes the keywords of ``rltrain.make_env``."""
        return make_env(NoEnv(*self.survey().spaces(self.actions, keywords.get("action_limit"))), **keywords)

    def held_out_share(self, envs: EnvFactory) -> float:
        """``validation``, as a number."""
        return _HELD_OUT * (not envs.is_playable) if self.validation == "auto" else self.validation

    def survey(self, check: Callable[[Block], object] | None = None) -> Survey:
        """Read all once, and ``check`` the first block."""

        def blocks() -> Iterator[Block]:
            unused = set[str]()
            for number, block in enumerate(with_progress(read_blocks(self.source(), unused), f"Reading {self.name}")):
                if check and not number:
                    check(block)
                yield block
            if unused:
                log.warning(
                    f"These keys of {self.name} have no meaning here, and are left out: {', '.join(sorted(unused))}."
                )

        self._survey = self._survey or Survey(blocks(), self.name)
        return self._survey

    def blocks(self) -> Iterator[Block]:
        """Another pass over the episodes."""
        return read_blocks(self.source(), set())

    def section(self) -> dict[str, Any]:
        """As a config holds it."""
        reader, keywords = unbound(self.source)
        return {"_target_": reader, **keywords, **{key: getattr(self, key) for key in DATASET_KEYS}}


DATASET_KEYS = {
    "share": None,
    "validation": "auto",
    "actions": "auto",
}  # beside those of the reader, with their defaults


def as_dataset(given: Any) -> Dataset:
    return given if isinstance(given, Dataset) else Dataset(given)


def given_settings(given: Any) -> Mapping[str, Any]:
    """By dotted key, without the defaults, which must not undo the overrides beside them."""
    section = as_dataset(given).section()
    return {
        f"dataset.{key}": value
        for key, value in section.items()
        if key not in DATASET_KEYS or value != DATASET_KEYS[key]
    }


class _InMemory:
    """Data in memory, as a reader. A config would otherwise look into it for settings."""

    def __init__(self, data: Any) -> None:
        self._data = list(map(copy.deepcopy, data)) if isinstance(data, Iterator) else data

    def __call__(self) -> Any:
        return self._data


_InMemory.__name__ = "episodes"  # which a saved config shows in its place
