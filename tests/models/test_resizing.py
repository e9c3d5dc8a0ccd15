"""`resize` against `tf.image.resize`."""

import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

from gradserve_server.request.resizing import resize

every_method = pytest.mark.parametrize("method", ["bilinear", "bicubic", "nearest", "area"])
with_and_without_antialias = pytest.mark.parametrize("antialias", [False, True])


def assert_is_tensorflows(pixels, size, method, antialias):
    with tf.device("CPU:0"):
        expected = tf.image.resize(pixels, size, method, antialias=antialias).numpy()
    np.testing.assert_allclose(
        resize(pixels, size, method, antialias=antialias),
        expected,
        rtol=0,
        atol=1e-6 * float(np.abs(pixels).max()),
        err_msg=f"{pixels.dtype} {pixels.shape} to {size}",
        strict=True,
    )


def random_lengths(random):
    """Returns a height and a width from 1 to 300. Short ones, which are all edge, are common."""
    return tuple(int(length) for length in 300 ** random.random(2))


@every_method
@with_and_without_antialias
def test_random_shapes_give_tensorflows_numbers(method, antialias):
    random = np.random.default_rng(0)
    for _ in range(100):
        shape = (*random_lengths(random), random.integers(1, 7))
        size = random_lengths(random)
        assert_is_tensorflows(random.integers(0, 256, shape, np.uint8), size, method, antialias)
        assert_is_tensorflows(random.standard_normal(shape, np.float32), size, method, antialias)


@every_method
@with_and_without_antialias
def test_a_crop_of_a_large_photo_gives_tensorflows_numbers(method, antialias):
    photo = np.random.default_rng(0).integers(0, 256, (1100, 2000, 3), np.uint8)
    assert_is_tensorflows(photo[37:, 11:-50], (224, 224), method, antialias)


@every_method
@pytest.mark.parametrize("shape", [(1, 200_000, 3), (200_000, 1, 3)])
def test_a_thin_strip_takes_memory_in_proportion_to_itself(method, shape):
    strip = np.zeros(shape, np.uint8)
    tracemalloc.start()
    try:
        resize(strip, (224, 224), method, antialias=True)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 64 * strip.nbytes
