"""Normalisation by running statistics, or by statistics that are measured once before training."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.settings import Count, Fraction, Positive, PositiveFraction, checked
from rltrain.core.specs import Obs, Specs
from rltrain.core.transfers import to_host, to_numpy, upload, widened
from rltrain.core.tree import KeyPath, leaf_at, leaves, map_leaves, map_with_paths
from rltrain.transforms.arrays import places_under
from rltrain.transforms.transform import Transform, name_of, on_any_device

_EPSILON = 1e-8  # added to a variance
_SMALL_STD = 0.99 * _EPSILON**0.5  # only an element that is small and not constant has a std below this
_FIXED_CLIP, _NEVER_MOVED = 10.0, 1e-12
# A spread is rounding below these: a share of the element's own size, a share of its field's largest, and a size.
_FLOAT32_ROUNDING, _FLOAT64_ROUNDING, _LEAST_STD = 3e-7, 1e-14, 1e-30
_ENDLESS = 1e15  # frames, beside which those of any run weigh nothing
_FEW_ENVS = 12  # up to here, Python's floats are quicker than a numpy call for each step


@dataclass(frozen=True)
class Moments:
    """The mean and variance of ``count`` samples, in float64."""

    count: float
    mean: np.ndarray
    variance: np.ndarray

    @property
    def is_constant(self) -> np.ndarray:
        """For each element, whether it has varied by rounding at most."""
        std = np.sqrt(self.variance)
        size = np.abs(self.mean) + std
        return std <= np.maximum(_FLOAT32_ROUNDING * size, max(_FLOAT64_ROUNDING * size.max(), _LEAST_STD))

    def add(self, samples: np.ndarray | Tensor, decay: float) -> "Moments":
        """With the samples along the first axis too. A sample's weight shrinks by ``decay`` with each later one."""
        is_remote = isinstance(samples, Tensor) and not samples.is_cpu
        added, mean, variance = (_measure_on_device if is_remote else _measure)(samples, decay)
        # Merged after Chan et al., with no sums of squares to lose digits in.
        count = self.count * decay ** len(samples) + added
        share, shift = added / count, mean - self.mean
        merged = (1 - share) * self.variance + share * variance + share * (1 - share) * np.square(shift)
        return Moments(count, self.mean + share * shift, merged)

    def pooled(self, axes: tuple[int, ...]) -> "Moments":
        """With the moments of all elements along ``axes`` in the place of each."""
        mean = self.mean.mean(axes, keepdims=True)
        variance = (self.variance + np.square(self.mean - mean)).mean(axes, keepdims=True)
        return Moments(self.count, *(np.broadcast_to(each, self.mean.shape).copy() for each in (mean, variance)))


def _measure(samples: Any, decay: float) -> tuple[float, np.ndarray, np.ndarray]:
    """The samples' total weight, mean and variance."""
    samples = to_numpy(samples) if isinstance(samples, Tensor) else samples
    weights = decay ** np.arange(len(samples) - 1, -1, -1, dtype=np.float64)
    total = float(weights.sum())
    mean = np.einsum("i,i...", weights, samples) / total
    return total, mean, np.einsum("i,i...", weights, np.square(samples - mean)) / total


def _measure_on_device(samples: Any, decay: float) -> tuple[float, np.ndarray, np.ndarray]:
    """Likewise, with only the results sent to the host."""
    count, last = len(samples), widened(samples[-1])
    offsets = widened(samples) - last  # so that a constant has no variance, even in float32
    ages = torch.arange(count - 1, -1, -1, device=samples.device).to(last.dtype).reshape(-1, *[1] * last.ndim)
    weights = (ages * math.log(decay)).exp()
    total = weights.sum()
    shift = (weights * offsets).sum(0) / total
    variance = (weights * (offsets - shift).square()).sum(0) / total
    found = to_host({"total": total, "last": last, "shift": shift, "variance": variance})
    total, last, shift, variance = (each.double() for each in found.values())
    return float(total), (last + shift).numpy(), variance.numpy()


class Statistics(nn.Module):
    """Exact moments, and the float32 ``mean`` and ``std`` that networks read from them."""

    mean: Tensor
    std: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        # Buffers throughout, changed in place, so that a recorded step follows them without being recorded again.
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float32))
        self.register_buffer("std", torch.ones(shape, dtype=torch.float32))
        self._exact = {"count": np.zeros(()), "mean": np.zeros(shape), "variance": np.ones(shape)}
        self._scales_small = True  # false in statistics that were saved without it, which go on as they began
        self._pooled: tuple[int, ...] = ()

    @property
    def moments(self) -> Moments:
        return Moments(float(self._exact["count"]), self._exact["mean"].copy(), self._exact["variance"].copy())

    def add(self, samples: np.ndarray | Tensor, decay: float) -> None:
        self._set(self.moments.add(samples.reshape(-1, *self.mean.shape), decay))

    def hold(self) -> None:
        """Keep them as they are. An element that has never moved gets the scale 1, or any change would be clipped."""
        moments = self.moments
        self._set(Moments(_ENDLESS, moments.mean, np.where(moments.is_constant, 1.0, moments.variance)))

    def forget(self) -> None:
        self._exact["count"][...] = 0

    def pool(self, axes: tuple[int, ...]) -> None:
        """From now on, all elements along ``axes`` share their statistics."""
        if axes != self._pooled:
            self._pooled = axes
            self._set(self.moments)

    def _set(self, moments: Moments) -> None:
        moments = moments.pooled(self._pooled) if self._pooled else moments
        self._keep(vars(moments))
        self.mean.copy_(torch.as_tensor(moments.mean))
        epsilon: Any = _EPSILON
        if self._scales_small and (small := moments.variance < _EPSILON).any():
            # Below itself the epsilon fades, faster than the variance, so that small values reach size 1 too.
            epsilon = np.where(small & ~moments.is_constant, np.square(moments.variance) / _EPSILON, _EPSILON)
        self.std.copy_(torch.as_tensor(np.sqrt(moments.variance + epsilon)))

    def get_extra_state(self) -> dict[str, Any]:
        return vars(self.moments) | {"scales_small": self._scales_small}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._scales_small = state.get("scales_small", False)
        self._keep(state)

    def _keep(self, moments: dict[str, Any]) -> None:
        for name, array in self._exact.items():
            array[...] = moments[name]


class ObsStatistics(nn.ModuleList):
    """``Statistics`` for some fields of an observation, which are given by path with their shapes."""

    def __init__(self, shapes: Mapping[KeyPath, tuple[int, ...]]) -> None:
        super().__init__(map(Statistics, shapes.values()))
        self.paths = list(shapes)
        self._also_from: dict[KeyPath, KeyPath] = {}

    def add(self, obs: Obs, decay: float) -> None:
        statistics: Any
        for path, statistics in zip(self.paths, self, strict=True):
            statistics.add(leaf_at(obs, path), decay)
            if path in self._also_from:
                statistics.add(leaf_at(obs, self._also_from[path]), decay)

    def pool(self, axes: Mapping[KeyPath, tuple[int, ...]]) -> None:
        statistics: Any
        for path, statistics in zip(self.paths, self, strict=True):
            if path in axes and max(axes[path]) < statistics.mean.ndim:  # a later transform may have reshaped it
                statistics.pool(axes[path])

    def normalise(self, obs: Obs, limit: Callable[[Tensor, Tensor], Tensor]) -> Obs:
        """``limit`` is given each standardised field and its std."""

        def field(path: KeyPath, value: Tensor) -> Tensor:
            if path not in self.paths:
                return value
            statistics: Any = self[self.paths.index(path)]
            return limit((value - statistics.mean) / statistics.std, statistics.std)

        return map_with_paths(field, obs)


def note_goals(transforms: nn.Module, achieved: KeyPath, desired: KeyPath) -> None:
    """Hindsight shows achieved goals as desired ones. By the statistics of one fixed goal, all would be clipped."""
    for statistics in (each for each in transforms.modules() if isinstance(each, ObsStatistics)):
        statistics._also_from = {desired: achieved} if achieved in statistics.paths else {}


class VecNorm(Transform):
    """Gives observations mean 0 and variance 1, and divides rewards by the spread of the discounted return.

    Only real-valued fields are normalised: choices, bits and uint8 images pass unchanged. An array that
    ``loss.encoders`` reads as an image has one mean and variance for each channel. ``decay`` below 1 fades the weight
    of each frame by that factor with every later one, and ``clip`` limits the results.
    """

    @checked
    def __init__(
        self,
        observations: bool = True,
        rewards: bool = True,
        gamma: Fraction = 0.99,
        decay: PositiveFraction = 1.0,
        clip: Positive | None = 10.0,
    ) -> None:
        super().__init__()
        self.observations, self.rewards = observations, rewards
        self.gamma, self.decay, self.clip = gamma, decay, clip
        self.obs_statistics = ObsStatistics({})
        self.return_statistics = Statistics(())
        self._carried: Any = np.zeros(0)  # each env's discounted return so far: a tensor if the envs have a device

    def setup(self, specs: Specs) -> None:
        self.obs_statistics = ObsStatistics(_real_valued(specs) if self.observations else {})
        self.return_statistics, self._carried = Statistics(()), np.zeros(0)

    def note_images(self, axes: Mapping[KeyPath, tuple[int, int]]) -> None:
        self.obs_statistics.pool(axes)

    def observation(self, obs: Obs) -> Obs:
        return self.obs_statistics.normalise(obs, lambda value, _: _clip(value, self.clip))

    def reward(self, reward: Tensor) -> Tensor:
        # Not centred: a shift would change which policy is best wherever episodes can end early.
        return _clip(reward / self.return_statistics.std, self.clip) if self.rewards else reward

    def unscale(self, value: Tensor) -> Tensor:
        return value * self.return_statistics.std if self.rewards else value

    @on_any_device
    def update(self, obs: Obs, reward: Tensor, done: Tensor) -> None:
        self.obs_statistics.add(obs, self.decay)
        if self.rewards:
            advance = self._advance_returns if reward.is_cpu else self._advance_returns_on_device
            self.return_statistics.add(advance(reward, done), self.decay)

    def update_where(self, present: Tensor, obs: Obs, reward: Tensor, done: Tensor) -> None:
        """As ``update``, for columns whose agents are not always ``present``."""
        if present.any():
            self.obs_statistics.add(map_leaves(lambda tensor: tensor[present], obs), self.decay)
        if self.rewards:
            returns = torch.from_numpy(np.asarray(self._advance_returns(reward, done)))
            # An agent that takes turns is paid while another acts.
            if (counted := (present | (reward != 0)).cpu()).any():
                self.return_statistics.add(returns[counted], self.decay)

    def end_episodes(self, envs: Collection[int]) -> None:
        ended, returns = np.fromiter(envs, np.int64), self._carried
        ended = ended[ended < len(returns)]  # sized only by the first update
        if isinstance(returns, Tensor):
            returns.index_fill_(0, upload(torch.from_numpy(ended), returns.device), 0)
        else:
            returns[ended] = 0

    def _advance_returns(self, reward: Tensor, done: Tensor) -> np.ndarray | Tensor:
        if isinstance(self._carried, Tensor):
            self._carried = self.get_extra_state()["returns"]
        if self._carried.shape != reward.shape[1:]:
            self._carried.resize(reward.shape[1:], refcheck=False)  # in place, or steps would be recorded again
        returns, carry = to_numpy(reward).astype(np.float64), self.gamma * ~to_numpy(done)
        if returns.ndim == 2 and returns.shape[1] <= min(_FEW_ENVS, len(returns) / 8):
            for env, running in enumerate(self._carried.tolist()):
                column = returns[:, env].tolist()
                for time, kept in enumerate(carry[:, env].tolist()):
                    column[time] = now = column[time] + running
                    running = now * kept
                returns[:, env], self._carried[env] = column, running
            return returns
        running = self._carried
        for now, kept in zip(returns, carry, strict=True):
            now += running
            running = now * kept
        self._carried[...] = running
        return returns

    def _advance_returns_on_device(self, reward: Tensor, done: Tensor) -> np.ndarray | Tensor:
        if not isinstance(self._carried, Tensor):
            self._carried.resize(reward.shape[1:], refcheck=False)
            self._carried = upload(torch.from_numpy(self._carried), reward.device)
        returns, carry = widened(reward).clone(), self.gamma * widened(~done)
        for now, kept in zip(returns, carry, strict=True):
            torch.mul(now.add_(self._carried), kept, out=self._carried)
        return returns

    def get_extra_state(self) -> dict[str, Any]:
        returns = to_numpy(self._carried) if isinstance(self._carried, Tensor) else self._carried
        return {"returns": returns.astype(np.float64)}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._carried = np.array(state["returns"])


class FixedNorm(Transform):
    """Gives real-valued fields mean 0 and variance 1 over ``frames`` frames of random play."""

    @checked
    def __init__(self, frames: Count = 1000, keys: Sequence[str] | None = None) -> None:
        super().__init__()
        self.calibration_frames, self.keys = frames, keys
        self.statistics: Any = ObsStatistics({})

    def setup(self, specs: Specs) -> None:
        if not (shapes := _real_valued(specs)):
            raise InputError("The transform fixed_norm finds no real numbers, only images, bits or choices. Remove it.")
        paths = list(shapes) if self.keys is None else places_under(self.keys, list(shapes), name_of(self))
        self.statistics = ObsStatistics({path: shapes[path] for path in paths})

    def calibrate(self, obs: Obs) -> None:
        for field in self.statistics:
            field.forget()
        self.statistics.add(obs, decay=1.0)
        self._keep_scale_of_constants()

    def note_images(self, axes: Mapping[KeyPath, tuple[int, int]]) -> None:
        self.statistics.pool(axes)
        self._keep_scale_of_constants()

    def _keep_scale_of_constants(self) -> None:
        """What random play never moved would otherwise explode once the policy does move it."""
        for field in self.statistics:
            never_moved = field.moments.is_constant & (field.moments.variance < _NEVER_MOVED)
            field.std.masked_fill_(torch.as_tensor(never_moved, device=field.std.device), 1.0)

    def observation(self, obs: Obs) -> Obs:
        return self.statistics.normalise(obs, _limit_small)


def _limit_small(value: Tensor, std: Tensor) -> Tensor:
    """What random play barely moved may be a resting object. Past the clip it keeps its scale, so as not to explode."""
    clipped = _clip(value, _FIXED_CLIP)
    return torch.where(std < _SMALL_STD, clipped + (value - clipped) * std, value)


def _real_valued(specs: Specs) -> dict[KeyPath, tuple[int, ...]]:
    return {path: field.shape for path, field in leaves(specs.obs) if field.kind == "numbers"}


def _clip(value: Tensor, limit: float | None) -> Tensor:
    return value if limit is None else value.clamp(-limit, limit)
