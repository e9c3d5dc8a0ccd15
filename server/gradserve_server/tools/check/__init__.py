"""Measures how well each layer and method explains a model on real samples."""
