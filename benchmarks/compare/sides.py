"""A worker's rivals: each is set up once, has its answer checked, and then times its own calls."""

import importlib
from importlib.metadata import version

import numpy as np

from benchmarks import timing

_calls = {}


def prepare(name, module, case):
    """Returns how far the side's answer is from the right one, as a share of that one's peak.

    A side is a function from the case to a call and what that call should return.
    """
    call, expected = importlib.import_module(f"benchmarks.compare.{module}").SIDES[name](case)
    call()
    _calls[name] = call
    return difference(call(), expected)


def turn(name):
    return timing.turn(_calls[name])


def versions(*libraries):
    return {library: version(library) for library in libraries}


def difference(actual, expected):
    if np.shape(actual) != np.shape(expected):
        raise ValueError(f"The answer has shape {np.shape(actual)}, and not {np.shape(expected)}.")
    return float(np.abs(actual - expected).max() / np.abs(expected).max())


def min_max(values):
    return (values - values.min()) / np.ptp(values)
