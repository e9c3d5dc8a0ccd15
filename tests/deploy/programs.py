"""The outside programs that check the files in deploy/."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def find(program):
    return shutil.which(program) or pytest.skip(
        f"{program} is not on PATH; .ci/run shows how to install it"
    )


def run(program, *arguments, **environment):
    """Returns what it printed."""
    command = [find(program), *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=60
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def image_command():
    """The Dockerfile's CMD, which check-image.sh runs."""
    [line] = re.findall(
        r"^CMD (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE
    )
    return json.loads(line)
