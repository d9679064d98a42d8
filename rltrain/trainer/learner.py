"""Steps any loss: gradients, clipping, the optimiser, then the targets."""

import math
import operator
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from rltrain.core.console import log
from rltrain.core.devices import device_of
from rltrain.core.errors import InputError, RunError, suggest
from rltrain.core.frames import Schema
from rltrain.core.settings import parameters_of
from rltrain.distributed.ranks import ALONE, Ranks
from rltrain.losses import Batch, Loss, Objective
from rltrain.models.modes import layers_in_mode
from rltrain.replay.sampler import Sampler, SamplerContext
from rltrain.runtime import Runtime
from rltrain.runtime.fused import many
from rltrain.trainer.adam import Adam
from rltrain.trainer.descent import Optimiser
from rltrain.trainer.metrics import Metrics, StepMetrics
from rltrain.trainer.modes import layers_in_eval_mode
from rltrain.trainer.optimizers import check_optimizer, make_optimiser
from rltrain.trainer.resets import reset_weights
from rltrain.trainer.schedules import Schedules
from rltrain.transforms import Transforms

_UPDATES_IN_A_CALL = 32  # more would save nothing, and keep ``before_update`` waiting
_UPDATES_IN_A_REPORT = 32  # few enough to be summed in float32


class Learner:
    """``optimizer`` is a checked section, for each objective that does not choose its own."""

    def __init__(
        self,
        loss: Loss,
        transforms: Transforms,
        sampler: Sampler,
        schema: Schema,
        runtime: Runtime,
        ranks: Ranks = ALONE,
        optimizer: dict[str, Any] | None = None,
    ) -> None:
        self.loss, self.transforms, self.sampler, self.runtime = loss, transforms, sampler, runtime
        self.device, self.ranks, self.metrics, self.updates = device_of(loss), ranks, Metrics(), 0
        self.optimizer, self.optimisers = optimizer or check_optimizer(None), torch.nn.ModuleList()
        self.schedules = Schedules(loss)
        self.before_update: Callable[[], None] = lambda: None
        self._places: dict[str, int] = {}
        self._rates: dict[str, float] = {}
        self._logged, self._samplers = StepMetrics(self.device), sampler.layers
        self._steps: dict[tuple[Hashable, tuple[str, ...], bool], Callable[[int], None]] = {}
        self._read_objectives()
        self._mind_idle_adam_eps()
        sampler.setup(SamplerContext(schema, loss, transforms, self.device, ranks, self.metrics.add))

    def learn(self, frames: int, progress: float) -> None:
        """Make the updates that the sampler plans for ``frames`` new frames. ``progress`` goes from 0 to 1."""
        self.set_learning_rates(progress)
        for tag, value in self.schedules.metrics().items():
            self.metrics.add(tag, value)
        for updates in self.sampler.plan(frames, progress):
            is_due = (self.updates + updates) // _UPDATES_IN_A_REPORT > self.updates // _UPDATES_IN_A_REPORT
            while updates > 0:
                if not 0 < (ready := self.sampler.refill_many(updates)) <= updates:
                    raise InputError(f"A sampler's refill_many({updates}) must return 1 to {updates}, not {ready}.")
                self.update(ready)
                self.sampler.settle()
                updates -= ready
            if self.loss.on_policy:
                if self.loss.has_drifted(partial(_mean_of, self.ranks.gather(self.report()))):
                    break
            elif is_due or not self._logged.are_finite():
                self.report()

    def set_learning_rates(self, progress: float) -> None:
        """The loss is read anew, since a hook may have changed it."""
        if self.loss.lr_scales or not self._has_same_objectives():
            self._read_objectives()
        rate = self.schedules.rate(progress)
        for name in self._intervals:
            scaled = rate * self._scale_of(name)
            if scaled != self._rates.get(name):  # any call into torch shows in the time of a frame
                self._rates[name] = scaled
                self.optimiser(name).set_rate(scaled)
            self.metrics.add(f"lr/{name}", scaled)

    def update(self, count: int = 1) -> None:
        """Updates on the sampler's next ``count`` batches. Those in a row that have the same work are one call."""
        layouts, last = tuple([each.layout for each in self._samplers]), self.updates + count
        most = 1  # the first goes alone: the runtime gives up on a step that a hook has changed before each call
        while self.updates < last:
            self.before_update()
            number, target_interval = self.updates + 1, self.loss.target_interval
            due = tuple([name for name, interval in self._intervals.items() if number % interval == 0])
            key = layouts, due, number % target_interval == 0
            if key not in self._steps:
                self._steps[key] = self._make_step(*key[1:])
            alike = most if most == 1 else _alike(number, most, [*self._intervals.values(), target_interval])
            self.updates += alike
            self._steps[key](alike)
            most = min(last - self.updates, _UPDATES_IN_A_CALL)

    def reset_networks(self, networks: Iterable[torch.nn.Module | torch.nn.Parameter]) -> set[Tensor]:
        """Fresh weights, which it returns, and fresh targets and optimiser state."""
        seed = self.ranks.from_first(int(torch.randint(2**31, (), device="cpu")))  # a resumed run draws the same
        reset = reset_weights(self.loss, networks, seed)
        self._read_objectives()
        for objective in self.loss.objectives():
            for index, parameter in enumerate(objective.parameters()):
                if parameter in reset:
                    self.optimiser(objective.name).forget(index)
        return reset

    def report(self) -> dict[str, list[float]]:
        """Pass on what the updates since the last report logged, and return each tag's total and count."""
        sums = self._logged.pop()
        for tag, (total, _) in sums.items():
            if not math.isfinite(total) and tag.startswith(("loss/", "grad_norm/")):
                raise RunError(f"{tag} became {total}. Lower loss.lr, or scale the env's rewards and observations.")
        self.metrics.add_sums(sums)
        return sums

    def optimiser(self, objective: str) -> Optimiser:
        optimiser = self.optimisers[self._places[objective]]
        assert isinstance(optimiser, Optimiser)
        return optimiser

    def state_dict(self) -> dict[str, Any]:
        return {
            "updates": self.updates,
            "loss": self.loss.state_dict(),
            "transforms": self.transforms.state_dict(),
            "optimisers": {name: self.optimiser(name).saved() for name in self._places},
            "schedules": self.schedules.state_dict(),
            "logged": self._logged.state_dict(),  # a report now would change the rounding of the next line
        }

    def load_state_dict(self, state: dict[str, Any]) -> list[str]:
        """Returns the names of the saved optimisers that no objective has claimed."""
        self.updates = state["updates"]
        self._read_objectives()
        try:
            self.loss.load_state_dict(state["loss"])
            self.transforms.load_state_dict(state["transforms"])
        except RuntimeError as error:
            raise InputError(f"The checkpoint no longer fits the code that the run's config names. {error}") from None
        self.schedules.load_state_dict(state.get("schedules", {}))
        self._logged.load_state_dict(state.get("logged", {}))
        for name in self._places.keys() & state["optimisers"].keys():
            self.optimiser(name).load(state["optimisers"][name])
        self._rates.clear()
        return [name for name in state["optimisers"] if name not in self._places]

    def _read_objectives(self) -> None:
        objectives = self.loss.objectives()
        self._intervals = {objective.name: objective.interval for objective in objectives}
        if len(self._intervals) < len(objectives):
            raise InputError(f"The objectives of {type(self.loss).__name__} need different names.")
        for objective in objectives:
            if objective.name not in self._places:
                self._places[objective.name] = len(self.optimisers)
                section = self.optimizer if objective.optimizer is None else check_optimizer(objective.optimizer)
                made = make_optimiser(section, objective.parameters(), self.loss.lr, objective.weight_decay)
                self.optimisers.append(made)
        for name in (
            self.loss.lr_scales.keys() - self._places.keys() - {each.partition("/")[0] for each in self._places}
        ):
            raise InputError(f"loss.lr_scales.{name} names no objective of this loss. {suggest(name, self._places)}")
        self._read_from = [*vars(self.loss).values()]

    def _scale_of(self, objective: str) -> float:
        """That of ``actor`` holds for each group's, such as ``actor/speaker``."""
        scales = self.loss.lr_scales
        return scales.get(objective, scales.get(objective.partition("/")[0], 1.0)) if scales else 1.0

    def _has_same_objectives(self) -> bool:
        """Those of rltrain's own losses follow from their attributes, which are far quicker to compare."""
        loss, now, then = self.loss, vars(self.loss).values(), self._read_from
        module = getattr(loss.objectives, "__module__", None) or ""
        is_own = module.startswith("rltrain.") and type(loss).__module__.startswith("rltrain.")
        return is_own and len(now) == len(then) and all(map(operator.is_, now, then))

    def _mind_idle_adam_eps(self) -> None:
        default = getattr(parameters_of(type(self.loss))[0].get("adam_eps"), "default", self.loss.adam_eps)
        is_set = self.loss.adam_eps != default or "adam_eps" in self.schedules.by_key
        if is_set and not any(isinstance(optimiser, Adam) for optimiser in self.optimisers):
            log.warning("loss.adam_eps has no effect on this optimiser. If that has an epsilon, set optimizer.eps.")

    def _make_step(self, due: tuple[str, ...], move_targets: bool) -> Callable[[int], None]:
        update, name = partial(self._update, due, move_targets), "the update"
        for obstacle in filter(None, (self.optimiser(objective).obstacle for objective in self._places)):
            return Runtime("eager").repeated(self.runtime.eager_step(update, name=name, obstacle=obstacle), name=name)
        return self.runtime.repeated(update, name=name, watch=[self.loss, self.transforms, self.optimisers])

    def _update(self, due: tuple[str, ...], move_targets: bool) -> None:
        batch = self.sampler.read()
        in_eval_mode = layers_in_eval_mode(self.loss, batch)
        for objective in self.loss.objectives():
            if objective.name in due:
                with layers_in_mode(in_eval_mode[objective.name], training=False):
                    self._descend(objective, batch)
        if move_targets:
            self._move_targets()
        self.sampler.write_back(batch)
        self._logged.add(batch.metrics, getattr(batch, "metric_counts", None))

    def _descend(self, objective: Objective, batch: Batch) -> None:
        value = objective.function(batch)
        batch.log(f"loss/{objective.name}", value)
        parameters = objective.parameters()
        if gradients := _gradients(value, parameters):
            gradients = dict(zip(gradients, self.ranks.mean(list(gradients.values())), strict=True))
            norm = torch.linalg.vector_norm(torch.stack(many.norms(list(gradients.values()))))
            batch.log(f"grad_norm/{objective.name}", norm)
            if self.loss.max_grad_norm is not None:
                # Not in place: autograd may hand out one tensor for several parameters.
                scale = (self.loss.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
                gradients = {index: gradient * scale for index, gradient in gradients.items()}
            self.optimiser(objective.name).step(parameters, gradients, self.loss.adam_eps)

    @torch.no_grad()
    def _move_targets(self) -> None:
        for target, source in self.loss.targets():
            many.lerp_(list(target.parameters()), list(source.parameters()), self.loss.tau)
            for name, buffer in target.named_buffers():  # such as batch norm's statistics
                buffer.copy_(source.get_buffer(name))


def _alike(number: int, most: int, intervals: list[int]) -> int:
    """How many updates, from the one with this number on, have the same work."""
    return min([most, *(-number % interval or 1 for interval in intervals if interval > 1)])


def _mean_of(reports: list[dict[str, list[float]]], tag: str) -> float:
    return fmean(report[tag][0] / report[tag][1] for report in reports)


def _gradients(value: Tensor, parameters: list[torch.nn.Parameter]) -> dict[int, Tensor]:
    """By index, for the parameters that are neither frozen nor unused, each laid out in memory like its parameter."""
    trained = {index: parameter for index, parameter in enumerate(parameters) if parameter.requires_grad}
    found = torch.autograd.grad(value, list(trained.values()), allow_unused=True) if trained else ()
    return {
        # The fused optimiser pairs elements by their place in memory.
        index: gradient if gradient.stride() == parameter.stride() else torch.empty_like(parameter).copy_(gradient)
        for (index, parameter), gradient in zip(trained.items(), found, strict=True)
        if gradient is not None
    }
