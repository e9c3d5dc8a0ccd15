"""The maths. It knows tensors, and nothing of models or servers."""
