"""Chooses the optimiser: rltrain's own where it has one, and otherwise torch's, which runs eagerly."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from rltrain.core.conversion import convert_arguments
from rltrain.core.errors import InputError, suggest
from rltrain.core.imports import locate
from rltrain.core.settings import check_settings, parameters_of
from rltrain.trainer.adam import Adam, AdamW
from rltrain.trainer.descent import SGD, Gradients, Optimiser, RMSprop

OptimizerChoice: TypeAlias = str | Mapping[str, Any] | Callable[..., torch.optim.Optimizer] | None
Section: TypeAlias = dict[str, Any]

_OWN: dict[Any, type[Optimiser]] = {getattr(torch.optim, own.__name__): own for own in (Adam, AdamW, RMSprop, SGD)}
_OPTIONS = {kind.__name__.lower(): kind for kind in _OWN}
_ONLY_FOR_SPEED = ("foreach", "fused", "capturable", "differentiable")  # how torch computes, not what


def check_optimizer(choice: OptimizerChoice) -> Section:
    """The checked ``optimizer`` section, from such a section, an option's name, a class or a ``partial`` of one.

    Its ``_target_`` is text, except for a class of the user's that was given as itself.
    """
    settings = dict(choice or {}) if choice is None or isinstance(choice, Mapping) else {"_target_": choice}
    given = settings.pop("_target_", "adam")
    if isinstance(given, partial) and not given.args:
        settings, given = given.keywords | settings, given.func
    target = _locate(given)
    if "lr" in settings:
        raise InputError("optimizer.lr is not the way to set the learning rate. Use loss.lr and loss.lr_schedule.")
    if "eps" in settings and issubclass(_OWN.get(target, object), Adam):
        raise InputError(f"optimizer.eps is not the way to set {target.__name__}'s epsilon. Use loss.adam_eps.")
    if target in _OWN:
        settings = {key: value for key, value in settings.items() if key not in _ONLY_FOR_SPEED}
        _point_to_other_options(target, settings)
    taker = _OWN.get(target, target)
    settings = check_settings(taker, settings, "optimizer.", [*list(parameters_of(taker)[0])[:1], "lr"])
    plain = {key: list(value) if type(value) is tuple else value for key, value in settings.items()}
    section = {"_target_": given if isinstance(given, str) and given not in _OPTIONS else _name_of(target), **plain}
    _try_out(section)
    return section


def make_optimiser(section: Section, parameters: Sequence[Tensor], rate: float, decays: bool = True) -> Optimiser:
    """From a checked section. Unless it ``decays``, it leaves out any weight decay."""
    settings = dict(section)
    target = _locate(settings.pop("_target_"))
    if not decays and "weight_decay" in {*settings, *parameters_of(target)[0]}:
        settings["weight_decay"] = 0.0
    if target in _OWN:
        return _OWN[target](parameters, **settings)
    return FromTorch(parameters, partial(target, lr=rate, **convert_arguments(target, settings, "optimizer.")))


class FromTorch(Optimiser):
    """Any ``torch.optim.Optimizer``."""

    def __init__(self, parameters: Sequence[Tensor], make: partial[torch.optim.Optimizer]) -> None:
        super().__init__(parameters)
        self._parameters_in_order, self._make = list(parameters), make
        try:
            self._inner = make(list(parameters))
        except ValueError as error:
            raise InputError(f"The optimizer {make.func.__name__} refuses to start: {error}") from None
        self.obstacle = f"the optimiser {type(self._inner).__name__} is none of {', '.join(_OPTIONS)}"

    def set_rate(self, rate: float) -> None:
        super().set_rate(rate)
        for group in self._inner.param_groups:
            group["lr"] = rate

    def forget(self, index: int) -> None:
        parameter = self._parameters_in_order[index]
        self._inner.state.pop(parameter, None)
        self._inner.state.update(self._make([parameter]).state)  # a few fill it at the start, as Adagrad does

    def saved(self) -> dict[str, Any]:
        return {"steps": self.steps, **self._inner.state_dict()}

    def load(self, state: Mapping[str, Any]) -> None:
        self.steps.copy_(state["steps"])
        self._inner.load_state_dict({key: value for key, value in state.items() if key != "steps"})

    def _descend(self, parameters: Sequence[Tensor], gradients: Gradients, adam_eps: float) -> None:
        for index, parameter in enumerate(parameters):
            parameter.grad = gradients[index].clone() if index in gradients else None  # it may write to them
        self._inner.step()
        self._inner.zero_grad()


def _locate(given: Any) -> Any:
    if isinstance(given, str) and given.isidentifier():
        if given not in _OPTIONS:
            hint = f"{suggest(given, _OPTIONS)} Name any other in full, as in torch.optim.NAdam."
            raise InputError(f"There is no optimizer '{given}'. {hint}")
        return _OPTIONS[given]
    try:
        target = locate(given) if isinstance(given, str) else given
    except InputError as error:
        raise InputError(f"optimizer._target_: {error}") from None
    if not (inspect.isfunction(target) or (isinstance(target, type) and issubclass(target, torch.optim.Optimizer))):
        shown = given if isinstance(given, str | type) else f"a {type(given).__name__} object"
        raise InputError(
            f"optimizer must name a torch.optim.Optimizer class, not {shown}. rltrain makes one for each objective."
        )
    return target


def _name_of(target: Any) -> Any:
    name = target.__name__
    return f"torch.optim.{name}" if getattr(torch.optim, name, None) is target else target


def _point_to_other_options(target: type, settings: Mapping[str, Any]) -> None:
    for key in settings:
        takers = [option for option, kind in _OPTIONS.items() if key in parameters_of(_OWN[kind])[0]]
        if takers and target.__name__.lower() not in takers:
            options = " or ".join(f"optimizer={option}" for option in takers)
            raise InputError(f"optimizer.{key} is not a setting of {target.__name__}. It comes with {options}.")


def _try_out(section: Section) -> None:
    """Some need a closure or sparse gradients, which would show only at the first update."""
    weight = torch.ones(2, 2, requires_grad=True)
    try:
        optimiser = make_optimiser(section, [weight], rate=1e-3)
        if isinstance(optimiser, FromTorch):
            optimiser.step([weight], {0: torch.ones_like(weight)}, adam_eps=0)
    except (AttributeError, RuntimeError, TypeError) as error:
        raise InputError(
            f"optimizer._target_={section['_target_']} cannot take a plain step: {error}. Choose another."
        ) from error
