"""The maths. It knows arrays, and nothing of models or servers."""
