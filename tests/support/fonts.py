"""Skips the tests that need a font or a text shaper that the machine lacks."""

import os
import shutil
import subprocess

import pytest
from PIL import features


def _skip(reason):
    if os.environ.get("GRADSERVE_TEST_FONTS") == "required":
        pytest.fail(reason)
    pytest.skip(f"{reason}; .ci/run shows how to install it")


def system_font_for(text):
    """The file of a system font that has every character of a text."""
    if not shutil.which("fc-list"):
        _skip("fontconfig is not on PATH")
    charset = " ".join(f"{ord(character):x}" for character in text)
    command = ["fc-list", "--format", "%{file}\n", f":outline=True:charset={charset}"]
    files = subprocess.check_output(command, text=True).splitlines()
    if not files:
        _skip(f"The system has no font for {text!r}")
    return min(files)


def require_shaping():
    if not features.check_feature("raqm"):
        _skip("Pillow finds no FriBiDi")
