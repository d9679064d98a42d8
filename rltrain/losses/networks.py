"""The networks of the off-policy losses for continuous actions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from rltrain.core.settings import check_settings, parameters_of
from rltrain.core.specs import Specs
from rltrain.models import Actor, ImageEncoder, Network, QCritics, make_encoder

A = TypeVar("A", bound=Actor)
ModelSettings: TypeAlias = Mapping[str, Any] | None


def actor_and_critics(
    specs: Specs,
    network: Network,
    make_actor: Callable[..., A],
    make_critics: Callable[..., QCritics],
    image_encoder: ImageEncoder | str | None,
    critic_model: ModelSettings,
) -> tuple[A, QCritics]:
    """They share one encoder. ``critic_model`` holds the settings of ``network`` in which the critics differ."""
    if specs.action.choices:
        found, able = (
            ("partly discrete", "loss=ppo") if specs.action.continuous else ("discrete", "loss=ppo or loss=dqn")
        )
        raise InputError(f"This loss needs continuous (Box) actions, and this env's are {found}. Use {able}.")
    encoder = make_encoder(specs, image_encoder, bounded=True)
    actor = make_actor(specs, network, encoder=encoder)
    return actor, make_critics(specs, _changed(network, critic_model) if critic_model else network, encoder=encoder)


def _changed(network: Network, settings: Mapping[str, Any]) -> Network:
    target, bound = (network.func, network.keywords) if isinstance(network, partial) else (network, {})
    sizes = list(parameters_of(target)[0])[:2]
    settings = check_settings(target, {**bound, **settings}, "loss.critic_model.", sizes)
    return partial(target, **convert_arguments(target, settings, "loss.critic_model."))
