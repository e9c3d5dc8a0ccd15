"""A model that a test can stop inside a server, through files in the folder GATE_FOLDER."""

import os
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from tests.support.waiting import wait_until

LEVEL = 500


def behind_a_gate(model):
    """A batch whose mean is above LEVEL makes the file "held" and waits for "open".

    One below -LEVEL raises.
    """
    folder = Path(os.environ["GATE_FOLDER"])

    def gate(batch):
        time.sleep(0.005)  # Too slow to be run on the event loop.
        if batch.mean() > LEVEL:
            (folder / "held").touch()
            wait_until((folder / "open").exists)
        if batch.mean() < -LEVEL:
            raise RuntimeError("private detail")
        return np.float32(0)

    class Gate(keras.layers.Layer):
        def call(self, inputs):
            # Only one number passes through Python, so that the map can still be placed.
            return inputs + tf.ensure_shape(tf.numpy_function(gate, [inputs], tf.float32), ())

        def compute_output_shape(self, shape):
            return shape

    return keras.Sequential([keras.Input(model.input_shape[1:]), Gate(), model])
