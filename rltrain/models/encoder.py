"""From an observation to the flat features that a network takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from rltrain.core.errors import InputError
from rltrain.core.imports import locate
from rltrain.core.specs import Field, Obs, Specs, height_axis
from rltrain.core.tree import Tree, leaf_at, leaves
from rltrain.models.mlp import MLP, Network
from rltrain.models.shapes import make_network, output_width

ImageEncoder: TypeAlias = Callable[[int, int, int], nn.Module]  # made from an image's channels, height and width

# Each convolution's channels, kernel size and stride.
_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_HALVE = (64, 3, 2)
_SMALL = ((32, 3, 2), _HALVE)

_SMALLEST_NATURE_SIDE = 36
_MOST_CELLS = 144  # of the last feature map, which bounds the size of the linear layer
linear_head: Network = partial(MLP, hidden_sizes=())  # what follows a Trunk

_USER_FEATURES = 64


class ConvNet(nn.Sequential):
    """The Nature CNN (Mnih et al., 2015), with finer kernels for small images and more halvings for large ones.

    ``bounded`` ends it as DrQ does (Kostrikov et al., 2020), in 50 features through layer norm and tanh, which neither
    grow with a critic's values nor drown the action beside them.
    """

    def __init__(self, channels: int, height: int, width: int, bounded: bool = False) -> None:
        super().__init__()
        large = min(height, width) >= _SMALLEST_NATURE_SIDE
        plan, sides = list(_NATURE if large else _SMALL), (height, width)
        while plan or math.prod(sides) > _MOST_CELLS:
            outputs, kernel, stride = plan.pop(0) if plan else _HALVE
            # The least padding with which the kernel reaches the last row and column.
            padding = [math.ceil(max((kernel - side) % stride, kernel - side) / 2) for side in sides]
            self.extend([nn.Conv2d(channels, outputs, kernel, stride, (padding[0], padding[1])), nn.ReLU()])
            height, width = ((side + 2 * pad - kernel) // stride + 1 for side, pad in zip(sides, padding, strict=True))
            channels, sides = outputs, (height, width)
        features = 50 if bounded else 512 if large else 128
        self.extend([nn.Flatten(), nn.Linear(channels * height * width, features)])
        self.extend([nn.LayerNorm(features), nn.Tanh()] if bounded else [nn.ReLU()])
        for layer in self:
            if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
                nn.init.orthogonal_(layer.weight, math.sqrt(2))
                nn.init.zeros_(layer.bias)


class Features(nn.Module):
    """From a batch of observations to ``[batch, width]`` float32."""

    width: int

    def encode(self, obs: Obs) -> Tensor:
        raise NotImplementedError

    def forward(self, obs: Obs) -> Tensor:
        return obs.features if isinstance(obs, Encoded) and obs.by is self else self.encode(obs)

    def once(self, obs: Obs) -> Obs:
        """The observations with their features attached, so that the networks that share these compute them once."""
        return obs if next(self.parameters(), None) is None else Encoded(obs, self, self(obs))


@dataclass(frozen=True)
class Encoded:
    obs: Obs
    by: Features
    features: Tensor

    def __getitem__(self, key: str) -> Any:
        return self.obs[key]


class Encoder(Features):
    """Joins the fields of an observation: numbers as they are, choices one-hot, and each image through a network."""

    def __init__(self, fields: Tree[Field], image_encoder: ImageEncoder = ConvNet) -> None:
        super().__init__()
        self.paths = [path for path, _ in leaves(fields)]
        parts = [_make_part(field, image_encoder) for _, field in leaves(fields)]
        self.parts, self.width = nn.ModuleList(parts), sum(part.width for part in parts)

    def encode(self, obs: Obs) -> Tensor:
        while isinstance(obs, Encoded):
            obs = obs.obs
        features = [part(leaf_at(obs, path)) for path, part in zip(self.paths, self.parts, strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, dim=-1)


class Trunk(Features):
    """A network's hidden layers on their own, for several heads to share or for gSDE to read.

    The features are an MLP's last hidden layer, or 64 outputs of a user's network through tanh.
    """

    def __init__(self, encoder: Features, network: Network) -> None:
        super().__init__()
        self.encoder, self.network = encoder, make_network(network, encoder.width, _USER_FEATURES)
        if type(self.network) is MLP:
            output_layer = self.network.pop(-1)
            assert isinstance(output_layer, nn.Linear)
            self.width = output_layer.in_features
        else:
            self.network, self.width = nn.Sequential(self.network, nn.Tanh()), _USER_FEATURES

    def encode(self, obs: Obs) -> Tensor:
        return self.network(self.encoder(obs))


def make_encoder(specs: Specs, image_encoder: ImageEncoder | str | None, bounded: bool = False) -> Encoder:
    """With the user's image encoder, given as itself or as ``file.py:Name``, or else with ``ConvNet``."""
    if image_encoder is None:
        return Encoder(specs.obs, partial(ConvNet, bounded=bounded))
    if not has_images(specs):
        raise InputError("loss.image_encoder is set, but the observations hold no uint8 image. Set it to null.")
    made_by = locate(image_encoder) if isinstance(image_encoder, str) else image_encoder
    if not callable(made_by):
        raise InputError(f"loss.image_encoder must name a class or function, as file.py:Name, not {image_encoder!r}.")
    return Encoder(specs.obs, made_by)


def has_images(specs: Specs) -> bool:
    return any(field.kind == "image" for _, field in leaves(specs.obs))


class Flat(nn.Module):
    def __init__(self, field: Field) -> None:
        super().__init__()
        self.width = field.width

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(values.shape[0], -1).float()


class OneHot(nn.Module):
    element: Tensor
    value: Tensor

    def __init__(self, field: Field) -> None:
        super().__init__()
        self.width = field.width
        # For each output: which element of the field it watches, and for which value.
        element = torch.repeat_interleave(torch.tensor(field.counts))
        value = torch.cat(
            [start + torch.arange(count) for start, count in zip(field.starts, field.counts, strict=True)]
        )
        self.register_buffer("element", element, persistent=False)
        self.register_buffer("value", value, persistent=False)

    def forward(self, choices: Tensor) -> Tensor:
        return (choices.reshape(choices.shape[0], -1).index_select(1, self.element) == self.value).float()


class ImageFeatures(nn.Module):
    """Hands uint8 images of any layout to their network as ``[batch, channels, height, width]`` in [0, 1]."""

    def __init__(self, field: Field, image_encoder: ImageEncoder) -> None:
        super().__init__()
        self.height_axis = height_axis(field.shape)
        height, width = field.shape[self.height_axis : self.height_axis + 2]
        self.shape = field.width // (height * width), height, width
        self.network = image_encoder(*self.shape)
        self.width = output_width(self.network, self.shape)

    def forward(self, images: Tensor) -> Tensor:
        images = images.movedim((self.height_axis + 1, self.height_axis + 2), (-2, -1))
        return self.network(images.reshape(-1, *self.shape) / 255)


def _make_part(field: Field, image_encoder: ImageEncoder) -> Flat | OneHot | ImageFeatures:
    if field.kind == "image":
        return ImageFeatures(field, image_encoder)
    return OneHot(field) if field.kind == "choices" else Flat(field)
