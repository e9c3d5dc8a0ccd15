"""A model as a flat list of TensorFlow ops."""
