"""Decides which version answers a request, when, and beside which others."""
