"""3x3 convolutions with fewer multiplications (Lavin and Gray 2016), as matrix products that LiteRT has.

XNNPACK's direct convolution already runs at the processor's peak, so only less arithmetic can beat it.
"""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from gradserve.results import Array
from gradserve_server.compiler.graph.ops import Node

# These points keep the rounding error near 1e-6 of the largest output.
_POINTS = (0, 1, -1, 0.5, -2)
_TILE_SIZES = (2, 4)
# Measured costs, in multiply-adds: reading one more weight from memory, and moving one activation about.
_WEIGHT_COST, _ACTIVATION_COST = 16, 110
_MIN_GAIN = 1.25


@dataclass(frozen=True)
class _Tiling:
    """One axis, cut into overlapping tiles that each give `size` outputs."""

    size: int
    length: int
    padding: int

    @property
    def outputs(self) -> int:
        return self.length + 2 * self.padding - 2

    @property
    def count(self) -> int:
        return math.ceil(self.outputs / self.size)

    def evaluation(self, terms: int) -> Array:
        """Evaluates a polynomial of that many terms at each point, and at infinity."""
        return np.vstack(
            [np.vander(_POINTS[: self.size + 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    def input_transform(self) -> Array:
        """Cuts the tiles and transforms them in one product: (point * tile, length)."""
        points = self.size + 2
        matrix = np.zeros((points, self.count, self.count * self.size + 2), np.float32)
        for tile in range(self.count):
            matrix[:, tile, tile * self.size : tile * self.size + points] = np.linalg.inv(
                self.evaluation(points)
            ).T
        return matrix[:, :, self.padding : self.padding + self.length].reshape(-1, self.length)


def winograd(node: Node, operands: list[tf.Tensor]) -> tf.Tensor | None:
    """None for a convolution that is not a plain 3x3 one, or that would not get faster."""
    image, kernel = operands
    padding = {b"SAME": 1, b"VALID": 0}.get(node.attr["padding"].s)
    if (
        padding is None
        or not is_unit_stride(node)
        or image.dtype != tf.float32
        or not image.shape.is_fully_defined()
    ):
        return None
    batch, height, width, channels = image.shape
    if batch != 1 or kernel.shape[:3] != (3, 3, channels):
        return None
    filters = kernel.shape[3]
    tilings = [
        (_Tiling(size, height, padding), _Tiling(size, width, padding)) for size in _TILE_SIZES
    ]
    rows, columns = min(tilings, key=lambda pair: _cost(pair[0], pair[1], channels, filters))
    direct = rows.outputs * columns.outputs * 9 * channels * filters
    if (
        _cost(rows, columns, channels, filters) * _MIN_GAIN > direct
        or (weights := tf.get_static_value(kernel)) is None
    ):
        return None
    return _convolve(image, weights, rows, columns)


def is_unit_stride(node: Node) -> bool:
    steps = {*node.attr["strides"].list.i, *node.attr["dilations"].list.i}
    return steps == {1} and node.attr["data_format"].s == b"NHWC"


def _cost(rows: _Tiling, columns: _Tiling, channels: int, filters: int) -> float:
    points = (rows.size + 2) ** 2
    transformed = points * rows.count * columns.count
    transforms = transformed * (channels * (rows.length + columns.length) + filters * rows.size**2)
    moves = _ACTIVATION_COST * rows.length * columns.length * (channels + filters)
    return (transformed + _WEIGHT_COST * points) * channels * filters + transforms + moves


def _convolve(image: tf.Tensor, kernel: Array, rows: _Tiling, columns: _Tiling) -> tf.Tensor:
    size, points, (channels, filters) = rows.size, rows.size + 2, kernel.shape[2:]
    # Each product has a batch axis, or the converter would put it between two transposes.
    tiles = tf.matmul(
        rows.input_transform().reshape(2, -1, rows.length), tf.reshape(image, [1, rows.length, -1])
    )
    tiles = tf.matmul(
        columns.input_transform()[None], tf.reshape(tiles, [-1, columns.length, channels])
    )
    # To (column point, row point, tile, channel): one matrix product for each pair of points.
    tiles = tf.transpose(tf.reshape(tiles, [points * rows.count, points, -1]), [1, 0, 2])
    spread = rows.evaluation(3)
    weights = np.einsum("ai,bj,ijck->back", spread, spread, kernel, optimize=True).astype(
        np.float32
    )
    products = tf.matmul(
        tf.reshape(tiles, [points**2, -1, channels]), weights.reshape(-1, channels, filters)
    )

    gather = rows.evaluation(size)
    back = np.einsum("ai,bj->ijba", gather, gather).reshape(1, size**2, -1).astype(np.float32)
    outputs = tf.matmul(back, tf.reshape(products, [1, points**2, -1]))
    outputs = tf.transpose(
        tf.reshape(outputs, [size, size, rows.count, columns.count, filters]), [2, 0, 3, 1, 4]
    )
    outputs = tf.reshape(outputs, [1, rows.count * size, columns.count * size, filters])
    return tf.slice(outputs, [0] * 4, [1, rows.outputs, columns.outputs, filters])
