"""Rewrites a graph for LiteRT, and converts it."""
