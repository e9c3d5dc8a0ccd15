"""Engines run a program; they hold none of the maths."""
