"""Large float32 matrix products, which come as near to the processor's peak as anything does."""

import numpy as np
import tensorflow as tf

from benchmarks.compare.rows import MATRIX_SIZE

MATRIX = np.random.default_rng(0).standard_normal((MATRIX_SIZE, MATRIX_SIZE), np.float32)
FIRST_ROW = MATRIX[0].astype(np.float64) @ MATRIX


def numpy_side(case):
    product = np.empty_like(MATRIX)
    other = MATRIX.copy()
    return lambda: np.matmul(MATRIX, other, out=product)[0], FIRST_ROW


def tensorflow_side(case):
    matrix = tf.constant(MATRIX)
    return lambda: np.asarray(memoryview(tf.matmul(matrix, matrix)))[0], FIRST_ROW


SIDES = {"NumPy matmul": numpy_side, "TensorFlow matmul": tensorflow_side}
