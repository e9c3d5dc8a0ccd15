"""Joins the settings file and the sources named on the command line."""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

from gradserve_server.errors import LoadError, suggest
from gradserve_server.settings import Settings, read_table, validate

UNNAMED = "mine"


def read_settings(
    arguments: argparse.Namespace, sources: Mapping[str, str]
) -> tuple[Settings, Path]:
    """Returns the folder that relative paths start from, too. A source given here replaces the file's."""
    table = read_table(arguments.config) if arguments.config else {}
    models = table.setdefault("models", {})
    for name, source in sources.items():
        if isinstance(models, dict) and isinstance(model := models.setdefault(name, {}), dict):
            model["source"] = (
                str(Path(source).absolute())
                if arguments.config and Path(source).exists()
                else source
            )
            if arguments.trust_code:
                model["trust_code"] = True
    return validate(Settings, table), arguments.config.parent if arguments.config else Path()


def find_model(arguments: argparse.Namespace) -> tuple[str, Settings, Path]:
    """The name and the settings for one SOURCE. Given a settings file, it must be a model's name or source there."""
    wanted = arguments.source
    if not arguments.config:
        return UNNAMED, *read_settings(arguments, {UNNAMED: wanted})
    settings, folder = read_settings(arguments, {})
    if wanted in settings.models:
        return wanted, settings, folder
    names = [
        name
        for name, model in settings.models.items()
        if _is_same(wanted, str(model.source), folder)
    ]
    file = repr(str(arguments.config))
    if not names:
        raise LoadError(
            f"{file} has no model whose name or source is {wanted!r}. Add one, leave out --config, or give a name. "
            + suggest(wanted, settings.models)
        )
    if len(names) > 1:
        raise LoadError(
            f"In {file}, {wanted!r} is the source of {' and '.join(map(repr, names))}. Give one name."
        )
    return names[0], *read_settings(arguments, {names[0]: wanted})


def _is_same(given: str, listed: str, folder: Path) -> bool:
    """A path on the command line starts from here, and one in the file from its folder."""
    if not os.path.exists(given):
        return given == listed
    return os.path.realpath(given) == os.path.realpath(folder / os.path.expanduser(listed))
