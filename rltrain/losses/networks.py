"""The networks of the off-policy losses for continuous actions."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias, TypeVar

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError
from rltrain.core.settings import check_settings, parameters_of
from rltrain.core.specs import Specs
from rltrain.models import Actor, Encoders, ImageEncoder, Keys, Network, QCritics, make_encoder
from rltrain.models.entries import see_the_same

A = TypeVar("A", bound=Actor)
ModelSettings: TypeAlias = Mapping[str, Any] | None


def actor_and_critics(
    specs: Specs,
    network: Network,
    make_actor: Callable[..., A],
    make_critics: Callable[..., QCritics],
    image_encoder: ImageEncoder | str | None,
    critic_model: ModelSettings,
    encoders: Encoders = None,
    actor_keys: Keys = None,
    critic_keys: Keys = None,
) -> tuple[A, QCritics]:
    """Make the actor and the Q-critics of an off-policy loss for continuous actions.

    ``make_actor`` and ``make_critics`` are called with ``(specs, network, encoder=encoder)``. The other arguments are
    the loss's settings of the same names. The two share one encoder if they read the same entries.
    """
    if specs.action.choices:
        found, able = (
            ("partly discrete", "loss=ppo") if specs.action.continuous else ("discrete", "loss=ppo or loss=dqn")
        )
        raise InputError(f"This loss needs continuous (Box) actions, and this env's are {found}. Use {able}.")
    # A critic with inputs of its own has little reason to learn the features that the actor needs.
    shared = see_the_same(specs, encoders, actor_keys, critic_keys)
    new_encoder = partial(make_encoder, specs, image_encoder, bounded=True, encoders=encoders)
    actor = make_actor(specs, network, encoder=(encoder := new_encoder(keys=actor_keys)))
    encoder = encoder.for_sharing() if shared else new_encoder(keys=critic_keys or specs.critic_keys)
    return actor, make_critics(specs, _changed(network, critic_model) if critic_model else network, encoder=encoder)


def _changed(network: Network, settings: Mapping[str, Any]) -> Network:
    target, bound = (network.func, network.keywords) if isinstance(network, partial) else (network, {})
    sizes = list(parameters_of(target)[0])[:2]
    settings = check_settings(target, {**bound, **settings}, "loss.critic_model.", sizes)
    return partial(target, **convert_arguments(target, settings, "loss.critic_model."))
