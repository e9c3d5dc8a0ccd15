"""How many processor cores there are to use."""

import functools

import loky


@functools.cache
def available() -> int:
    """The share of the machine that this process's container is allowed."""
    return loky.cpu_count()
