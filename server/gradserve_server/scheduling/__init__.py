"""Decides when, and with which others, a request runs."""
