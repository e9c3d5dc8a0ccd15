"""Seeded random networks for the tests of placement, served as `tests.support.stacks:NAME`."""

import functools
import math
import random
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
import tf_keras

SIZES = {1: (181,), 2: (96, 83), 3: (37, 44, 41)}


def __getattr__(name):
    kind, _, seed = name.partition("_")
    if kind not in ("stack", "mover"):
        raise AttributeError(name)
    return lambda: stack(int(seed)).served() if kind == "stack" else mover(int(seed)).served()


# Stacks of the layers that slide a window or change a resolution


@dataclass
class Stack:
    """A random stack of layers that slide a window or change a resolution."""

    library: object
    shape: tuple
    is_open: bool
    steps: list
    """For each layer, its kind, its first arguments and its keywords."""
    coarsest: np.ndarray
    """The most input steps that one cell spans, at any layer, along each axis."""

    def features(self, *, max_pooling=True, is_open=False):
        """With average pooling in its place, every step in a window has a gradient."""
        rank, layers = len(self.shape), self.library.layers
        hidden = inputs = self.library.Input(
            (*[None if is_open else size for size in self.shape], 1)
        )
        for kind, arguments, keywords in self.steps:
            kind = kind if max_pooling else kind.replace("Max", "Average")
            hidden = getattr(layers, kind.format(rank))(*arguments, **keywords)(hidden)
        return self.library.Model(inputs, hidden)

    def served(self):
        """A regression at each position, so that a mask of one lights one cell of `features`."""
        trunk = self.features(is_open=self.is_open)
        convolution = getattr(self.library.layers, f"Conv{len(self.shape)}D")
        features = convolution(
            1, 1, kernel_initializer="ones", bias_initializer="ones", name="features"
        )(trunk.output)
        return self.library.Model(
            trunk.input, convolution(1, 1, kernel_initializer="ones")(features)
        )

    @functools.cached_property
    def cells(self):
        return tuple(self._reference.output_shape[1:-1])

    def support(self, cell):
        """The first and the last input step, on each axis, that the cell has a gradient to."""
        ones = tf.ones((1, *self.shape, 1))
        with tf.GradientTape() as tape:
            tape.watch(ones)
            value = self._reference(ones)[(0, *cell, 0)]
        steps = np.argwhere(tape.gradient(value, ones)[0, ..., 0].numpy())
        return (steps.min(axis=0), steps.max(axis=0)) if len(steps) else None

    @functools.cached_property
    def _reference(self):
        return self.features(max_pooling=False)


def _layer(chance, rank, can_resize):
    """Returns a step of a stack, and the factor by which it widens a cell along each axis."""

    def each(*choices):
        return tuple(chance.choice(choices) for _ in range(rank))

    def margins():
        pairs = tuple((chance.randrange(4), chance.randrange(4)) for _ in range(rank))
        return pairs[0] if rank == 1 else pairs

    padding, ones = chance.choice(["valid", "same"]), {"kernel_initializer": "ones"}
    strides, unchanged = each(1, 2, 2, 3), (1,) * rank
    sizes = tuple(stride + chance.randrange(3) for stride in strides)
    match chance.choice(
        ["strided", "dilated", "pool", "up", "transposed", "crop", "pad", "resize"]
    ):
        case "strided":
            return ("Conv{}D", (1, each(1, 2, 3, 4, 5), strides, padding), ones), strides
        case "dilated":
            padding = chance.choice([padding, "causal"]) if rank == 1 else padding
            return (
                "Conv{}D",
                (1, each(2, 3), 1, padding),
                {"dilation_rate": each(1, 2, 3), **ones},
            ), unchanged
        case "pool":
            return (
                chance.choice(["MaxPooling{}D", "AveragePooling{}D"]),
                (sizes, strides, padding),
                {},
            ), strides
        case "up":
            return ("UpSampling{}D", (2,), {}), (0.5,) * rank
        case "transposed":
            return ("Conv{}DTranspose", (1, each(2, 3, 4), 2, padding), ones), (0.5,) * rank
        case "crop":
            return ("Cropping{}D", (margins(),), {}), unchanged
        case "resize" if rank == 2 and can_resize:
            return ("UpSampling{}D", (2,), {"interpolation": "bilinear"}), (0.5,) * rank
    return ("ZeroPadding{}D", (margins(),), {}), unchanged


@functools.cache
def stack(seed):
    """Returns a seed's stack. Twelve seeds cover each rank, each Keras, and open or fixed sizes."""
    chance, rank = random.Random(seed), 1 + seed % 3
    library, is_open = keras if seed // 3 % 2 else tf_keras, bool(seed // 6 % 2)
    can_resize = not (is_open and library is keras)  # Keras 3 cannot trace that.
    shape = tuple(size + chance.randrange(6) for size in SIZES[rank])
    steps, spacing, coarsest = [], np.ones(rank), np.ones(rank)
    while len(steps) < 6 - rank:
        step, factor = _layer(chance, rank, can_resize)
        if (spacing * factor).min() >= 1 and (spacing * factor).max() <= min(shape) / 9:
            steps.append(step)
            spacing = spacing * factor
            coarsest = np.maximum(coarsest, spacing)
    return Stack(library, shape, is_open, steps, coarsest)


# Ops that move pixels


SIDE = 12
SHUFFLE = np.random.default_rng(0).permutation(SIDE)


def _shear(images):
    transform = tf.constant([[1, 0, 3, 0, 1, -2, 0, 0]], tf.float32)
    return tf.raw_ops.ImageProjectiveTransformV3(
        images=images,
        transforms=transform,
        output_shape=tf.shape(images)[1:3],
        fill_value=0,
        interpolation="NEAREST",
        fill_mode="WRAP",
    )


def _shift_by_fourier(images):
    phases = np.exp(-2j * math.pi * 3 * np.arange(SIDE) / SIDE).astype(np.complex64)
    rows = tf.signal.ifft(tf.signal.fft(tf.cast(images[..., 0], tf.complex64)) * phases)
    return tf.math.real(rows)[..., None]


def _interleave(images):
    return tf.reshape(
        tf.transpose(tf.reshape(images, [-1, 3, 4, SIDE, 1]), [0, 2, 1, 3, 4]), [-1, SIDE, SIDE, 1]
    )


def _towards_the_peak(images):
    return tf.roll(
        images, tf.argmax(tf.reduce_max(images, [0, 2, 3]), output_type=tf.int32) // 2 + 1, 1
    )


FOLLOWED = {
    "flip rows": lambda images: images[:, ::-1],
    "flip columns": tf.image.flip_left_right,
    "transpose": lambda images: tf.transpose(images, [0, 2, 1, 3]),
    "turn": tf.image.rot90,
    "turn back": lambda images: tf.image.rot90(images, 3),
    "roll rows": lambda images: tf.roll(images, 5, 1),
    "roll both": lambda images: tf.roll(images, [-3, 4], [1, 2]),
    "into blocks and back": lambda images: tf.nn.depth_to_space(tf.nn.space_to_depth(images, 2), 2),
    "split and join": lambda images: tf.concat(tf.split(images, 3, 2), 2),
    "unstack and stack": lambda images: tf.stack(tf.unstack(images, SIDE, 1), 1),
    "flatten and fold": lambda images: tf.reshape(
        tf.reshape(images, [-1, SIDE * SIDE]), [-1, SIDE, SIDE, 1]
    ),
}
OTHERS = {
    "shift": lambda images: tf.pad(images[:, :, 2:], [[0, 0], [0, 0], [0, 2], [0, 0]]),
    "gather rows": lambda images: tf.gather(images, SHUFFLE, axis=1),
    "gather columns": lambda images: tf.gather(images, SHUFFLE, axis=2),
    "warp": _shear,
    "swap halves": lambda images: tf.concat([images[:, 5:], images[:, :5]], 1),
    "restack": lambda images: tf.stack(tf.unstack(images, SIDE, 2)[::-1], 2),
    "interleave": _interleave,
    "tile": lambda images: tf.tile(images, [1, 2, 1, 1])[:, 7 : 7 + SIDE],
    "fourier": _shift_by_fourier,
    "matrix": lambda images: tf.einsum(
        "ij,bjkc->bikc", np.eye(SIDE, dtype=np.float32)[SHUFFLE], images
    ),
    "each in a loop": lambda images: tf.map_fn(lambda image: image[::-1], images),
    "if bright": lambda images: tf.cond(
        tf.reduce_max(images) > 0.5, lambda: images[:, ::-1], lambda: images
    ),
    "by its values": _towards_the_peak,
    "reverse some": lambda images: tf.reverse_sequence(
        images, tf.fill(tf.shape(images)[:1], 9), 1, 0
    ),
    "add its mirror": lambda images: 0 * images + images[:, :, ::-1],
    "add its transpose": lambda images: 0 * images + tf.transpose(images, [0, 2, 1, 3]),
    "crop and resize": lambda images: tf.image.crop_and_resize(
        images,
        tf.tile([[1.0, 0, 0, 1]], [tf.shape(images)[0], 1]),
        tf.range(tf.shape(images)[0]),
        [SIDE, SIDE],
    ),
}
MOVES = FOLLOWED | OTHERS


@dataclass
class Mover:
    """A network that moves its pixels by the named ops, and then copies them."""

    names: list

    def served(self):
        layers = tf_keras.layers
        moves = [
            layers.Lambda(lambda x, name=name: tf.ensure_shape(MOVES[name](x), x.shape))
            for name in self.names
        ]
        copy = layers.Conv2D(1, 1, kernel_initializer="ones", name="features")
        return tf_keras.Sequential(
            [tf_keras.Input((SIDE, SIDE, 1)), *moves, copy, layers.GlobalAveragePooling2D()]
        )


def mover(seed):
    """Each move comes once among followed ones. Later seeds mix them all."""
    chance, names = random.Random(seed), list(MOVES)
    if seed >= len(names):
        return Mover(chance.choices(names, k=3))
    chosen = [names[seed], *chance.sample(list(FOLLOWED), 2)]
    chance.shuffle(chosen)
    return Mover(chosen)
