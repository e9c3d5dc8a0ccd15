"""Joins the settings file and the sources named on the command line."""

import argparse
from collections.abc import Mapping
from pathlib import Path

from gradserve_server.settings import Settings, read_table, validate


def read_settings(arguments: argparse.Namespace, sources: Mapping[str, str]) -> tuple[Settings, Path]:
    """Returns the folder that relative paths start from, too. A source given here replaces the file's."""
    table = read_table(arguments.config) if arguments.config else {}
    models = table.setdefault("models", {})
    for name, source in sources.items():
        if isinstance(models, dict) and isinstance(model := models.setdefault(name, {}), dict):
            model["source"] = str(Path(source).absolute()) if arguments.config and Path(source).exists() else source
            if arguments.trust_code:
                model["trust_code"] = True
    return validate(Settings, table), arguments.config.parent if arguments.config else Path()
