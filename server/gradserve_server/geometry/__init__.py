"""Where a layer's cells lie on the input, for an input of any size.

All of it is plain data, and needs no TensorFlow.
"""
