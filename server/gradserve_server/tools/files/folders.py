"""Which files `gradserve explain` reads, and where their results go."""

import io
import itertools
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gradserve.results import Array

_RESULT = re.compile(r"\.heatmap(-\d+)?\.(npy|jpg|png)$")
_MAX_NAME_BYTES = 200  # File systems allow 255, and the endings need room.


@dataclass(slots=True)
class Listing:
    files: dict[str, Path] = field(default_factory=dict)
    """Each file as the user would name it, and its place under the output folder."""
    skipped: int = 0
    unreadable: list[OSError] = field(default_factory=list)


def list_files(names: Sequence[str], suffixes: Collection[str]) -> Listing:
    """Folders are searched all the way down, passing over hidden files, earlier results and links to folders."""
    listing = Listing()
    found: dict[str, str] = {}
    for name in names:
        if not os.path.isdir(name):
            found.setdefault(os.path.abspath(name), name)
            continue
        for folder, folders, files in os.walk(name, onerror=listing.unreadable.append):
            folders[:] = sorted(one for one in folders if not one.startswith("."))
            listing.skipped += sum(os.path.islink(os.path.join(folder, one)) for one in folders)
            for file in sorted(
                one for one in files if not (one.startswith(".") or _RESULT.search(one))
            ):
                path = os.path.join(folder, file)
                is_special = os.path.exists(path) and not os.path.isfile(
                    path
                )  # Reading a named pipe would hang.
                if os.path.splitext(file)[1].lower() in suffixes and not is_special:
                    found.setdefault(os.path.abspath(path), path)
                else:
                    listing.skipped += 1
    # A mistyped name must not move the other files' results.
    present = [os.path.abspath(name) for name in names if os.path.exists(name)] or [os.getcwd()]
    root = os.path.commonpath(
        [one if os.path.isdir(one) else os.path.dirname(one) for one in present]
    )
    listing.files = {
        name: Path(path.removeprefix(root).lstrip(os.sep)) for path, name in found.items()
    }
    return listing


def npy(array: Array) -> bytes:
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def write_new(place: Path, tag: str, contents: Mapping[str, bytes]) -> list[Path]:
    """Writes `place` + `tag` + ".heatmap" + each suffix, all or none. A name in use is numbered, never replaced."""
    place.parent.mkdir(parents=True, exist_ok=True)
    stem = place.name
    while len(os.fsencode(stem)) > _MAX_NAME_BYTES:
        stem = stem[:-1]
    for number in itertools.count(1):
        written: list[Path] = []
        try:
            for suffix, content in contents.items():
                path = place.with_name(f"{stem}{tag}.heatmap{f'-{number}' * (number > 1)}{suffix}")
                with path.open("xb") as file:
                    written.append(path)
                    file.write(content)
            break
        except OSError as error:
            for path in written:
                path.unlink()
            if not isinstance(error, FileExistsError):
                raise
    return written
