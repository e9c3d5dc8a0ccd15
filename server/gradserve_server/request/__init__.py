"""What runs for each request, from its options to its results. It needs no TensorFlow."""
