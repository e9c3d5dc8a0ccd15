"""Reads a model's layers, outputs and geometry off its graph."""
