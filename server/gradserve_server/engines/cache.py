"""A disposable folder of converted models and race results."""

import contextlib
import functools
import hashlib
import logging
import os
import uuid
import zlib
from importlib.metadata import version
from pathlib import Path

import platformdirs

_MAX_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 4
_LIBRARIES = ("ai-edge-litert", "keras", "tensorflow", "tf-keras")

log = logging.getLogger(__name__)


def folder() -> Path:
    return (
        Path(os.environ.get("GRADSERVE_CACHE") or platformdirs.user_cache_path("gradserve"))
        / "engines"
    )


def read(*key: object) -> bytes | None:
    """Returns None for an entry that is missing or damaged."""
    path = _path(key)
    try:
        with path.open("rb") as file:
            checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return content if _checksum(content) == checksum else None


def write(content: bytes, *key: object) -> None:
    partial = folder() / f"{uuid.uuid4().hex}.entry"
    try:
        folder().mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.writelines([_checksum(content), content])
        partial.replace(_path(key))
        _drop_least_recently_used()
    except OSError as error:
        _warn_once(folder(), error.strerror)
        with contextlib.suppress(OSError):
            partial.unlink()


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(_CHECKSUM_BYTES)


@functools.cache
def _warn_once(where: Path, reason: str | None) -> None:
    log.warning(
        "Cannot write to the engine cache %r: %s. Set GRADSERVE_CACHE to a writable folder.",
        str(where),
        reason,
    )


def _drop_least_recently_used() -> None:
    entries = [(path.stat(), path) for path in folder().glob("*.entry")]
    kept = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        kept += status.st_size
        if kept > _MAX_BYTES:
            path.unlink(missing_ok=True)


def _path(key: tuple[object, ...]) -> Path:
    return folder() / f"{hashlib.sha256(repr((key, _software())).encode()).hexdigest()}.entry"


@functools.cache
def _software() -> str:
    """Covers our own source too, so that an upgrade never runs the maths of the version before."""
    digest = hashlib.sha256(repr([version(name) for name in _LIBRARIES]).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
