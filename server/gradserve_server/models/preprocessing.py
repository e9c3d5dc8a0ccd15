"""Applies a model's declared preprocessing to one sample."""

import numpy as np
import tensorflow as tf

from gradserve.results import Array, Box
from gradserve_server.errors import LoadError
from gradserve_server.models.analysis import looks_like_pixel_scaling
from gradserve_server.settings import Preprocessing


class Preprocessor:
    """Works on samples whose channels come last."""

    def __init__(self, settings: Preprocessing, channels: int | None) -> None:
        for key in ("scale", "mean", "std"):
            if (count := np.size(getattr(settings, key))) not in (1, channels):
                raise LoadError(f"preprocessing.{key} has {count} values, but the input has {channels} channels.")
        if settings.channel_order == "bgr" and channels != 3:
            raise LoadError(f"preprocessing.channel_order is 'bgr', but the input has {channels} channels, not 3.")
        self.settings = settings
        gain, offset = np.divide(settings.scale, settings.std), -np.divide(settings.mean, settings.std)
        self._gain, self._offset = (np.atleast_1d(one).astype(np.float32) for one in np.broadcast_arrays(gain, offset))
        self.changes_values = bool((self._gain != 1).any() or self._offset.any())
        self.rescales_pixels = looks_like_pixel_scaling(self._offset, 255 * self._gain + self._offset)

    def fit(self, pixels: Array, size: tuple[int, int]) -> tuple[Array, Box]:
        """Crops and resizes. Returns the part of `pixels` that was kept, too."""
        height, width = pixels.shape[:2]
        box = Box(0, 0, width, height)
        if fraction := self.settings.crop:
            rows = max(int(min(height, width * size[0] / size[1]) * fraction), 1)
            columns = max(int(min(width, height * size[1] / size[0]) * fraction), 1)
            box = Box((width - columns) // 2, (height - rows) // 2, columns, rows)
            pixels = pixels[box.y : box.y + rows, box.x : box.x + columns]
        if pixels.shape[:2] != size:
            # TensorFlow's kernels, as in training: OpenCV's cubic differs, and it rounds to 8 bits.
            with tf.device("CPU:0"):
                pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32, copy=False)
                pixels = tf.image.resize(
                    pixels, size, self.settings.interpolation, antialias=self.settings.antialias
                ).numpy()
        return pixels, box

    def rescale(self, sample: Array) -> Array:
        if self.settings.channel_order == "bgr":
            sample = sample[..., ::-1]
        if not self.changes_values:
            return sample
        # NumPy is slow to broadcast along a short last axis, so whole rows are scaled at once.
        repeats = sample.shape[-2] if sample.ndim > 2 and len(self._gain) > 1 else 1
        rows = sample.astype(np.float32, order="C").reshape(-1, sample.shape[-1] * repeats)
        rows *= np.tile(self._gain, repeats)
        rows += np.tile(self._offset, repeats)
        return rows.reshape(sample.shape)
