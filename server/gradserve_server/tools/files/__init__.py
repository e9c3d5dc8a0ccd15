"""Reads samples from files, and writes results to them."""
