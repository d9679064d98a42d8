"""Crops, resizes and greys images, which keep their type."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from gymnasium import Space, spaces
from PIL import Image

from rltrain.core.settings import Count, Whole, checked
from rltrain.core.specs import height_axis
from rltrain.runtime.shortcuts import resize, to_grey
from rltrain.transforms.arrays import ArrayPreprocessing

_LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R 601, as Pillow has it
_known_height_axis = cache(height_axis)


class ImagePreprocessing(ArrayPreprocessing):
    def suits(self, space: Space) -> bool:
        return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) >= 2


class Crop(ImagePreprocessing):
    """Keeps ``height`` by ``width`` pixels from (``top``, ``left``), and by default from the centre."""

    @checked
    def __init__(
        self,
        height: Count,
        width: Count,
        top: Whole | None = None,
        left: Whole | None = None,
        keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__(keys)
        self.height, self.width, self.top, self.left = height, width, top, left

    def change(self, array: np.ndarray) -> np.ndarray:
        axis = _height_axis(array)
        rows, columns = array.shape[axis : axis + 2]
        top = max(rows - self.height, 0) // 2 if self.top is None else self.top
        left = max(columns - self.width, 0) // 2 if self.left is None else self.left
        if top + self.height > rows or left + self.width > columns:
            raise ValueError(f"{self.height}x{self.width} pixels from ({top}, {left}) reach outside {rows}x{columns}")
        return array[(*[slice(None)] * axis, slice(top, top + self.height), slice(left, left + self.width))]


class Resize(ImagePreprocessing):
    """Averages over each new pixel's area, so that small objects fade instead of flickering."""

    @checked
    def __init__(self, height: Count = 84, width: Count = 84, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)
        self.height, self.width = height, width

    def change(self, array: np.ndarray) -> np.ndarray:
        axis = _height_axis(array)
        if array.shape[axis : axis + 2] == (self.height, self.width):
            return array
        if array.dtype == np.uint8 and array.shape[axis:][2:] in [(), (3,)] and axis == 0:
            return self._resize(array)
        planes = np.moveaxis(array, (axis, axis + 1), (-2, -1))
        flat = planes.reshape(-1, *planes.shape[-2:]).astype(np.uint8 if array.dtype == np.uint8 else np.float32)
        resized = np.stack([self._resize(plane) for plane in flat]).astype(array.dtype)
        return np.moveaxis(resized.reshape(*planes.shape[:-2], self.height, self.width), (-2, -1), (axis, axis + 1))

    def _resize(self, image: np.ndarray) -> np.ndarray:
        if resize(image, resized := np.empty((self.height, self.width), np.uint8)):
            return resized
        return np.asarray(Image.fromarray(image).resize((self.width, self.height), Image.Resampling.BOX))


class Grayscale(ImagePreprocessing):
    """Drops the colour axis: one of three or four after the width, or else one of three before the height."""

    @checked
    def __init__(self, keys: Sequence[str] | None = None) -> None:
        super().__init__(keys)

    def change(self, array: np.ndarray) -> np.ndarray:
        axis = _height_axis(array)
        after = array.shape[axis + 2 :]
        if not after and array.shape[axis - 1 : axis] == (3,):
            array = np.moveaxis(array, axis - 1, -1)
        elif after in [(), (1,)]:
            return array  # grey already
        elif after not in [(3,), (4,)]:
            raise ValueError("its channels are neither RGB nor RGBA")
        if array.dtype != np.uint8:
            return (array[..., :3] @ _LUMA).astype(array.dtype)
        if to_grey(array, grey := np.empty(array.shape[:-1], np.uint8)):
            return grey
        tall = Image.fromarray(array.reshape(-1, *array.shape[-2:]))  # stacked frames, one below the other
        return np.asarray(tall.convert("L")).reshape(array.shape[:-1])


def _height_axis(array: np.ndarray) -> int:
    if array.ndim < 2:
        raise ValueError("it has no height and width")
    return _known_height_axis(array.shape)
