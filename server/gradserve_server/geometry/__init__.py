"""Where a layer's cells lie on the input, for an input of any size. It is plain data, and needs no TensorFlow."""
