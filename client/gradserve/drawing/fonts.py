"""Finds the fonts that text may be drawn in: the user's, then the system's, then Pillow's own."""

import functools
import logging
import os
import subprocess
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Protocol

from PIL import ImageFont

PillowFont = ImageFont.FreeTypeFont | ImageFont.ImageFont

_LOGGER = logging.getLogger(__name__)
_IN_NO_FONT = "\uffff"  # Unicode will never assign it.
_PROBE_SIZE = 24
_LATIN_1 = frozenset(map(chr, [*range(0x20, 0x7F), *range(0xA0, 0x100)]))
# Best first, without the fonts that add no character to those before them.
_FC_MATCH = [
    "fc-match",
    "--sort",
    "--format",
    "%{outline}\t%{color}\t%{index}\t%{charset}\t%{file}\n",
    "sans-serif",
]
_FC_MATCH_SECONDS = 60  # Its first run on a machine reads every font.


class Font(Hashable, Protocol):
    """A typeface in any size. Only one thread at a time may use it."""

    def has(self, character: str) -> bool:
        """Whether it has a glyph for a character."""

    def load(self, size: int) -> PillowFont:
        """The font at a size in pixels."""


@dataclass(frozen=True, eq=False)
class SystemFont:
    """A font that fontconfig lists. Its file is not opened until it is drawn in."""

    path: str
    index: int
    """Its place in a file that holds several."""
    code_points: tuple[range, ...]

    def has(self, character: str) -> bool:
        return any(ord(character) in span for span in self.code_points)

    def load(self, size: int) -> PillowFont:
        return ImageFont.truetype(self.path, size, self.index)


class ProbedFont:
    """A font that only Pillow can tell about: one that the user names, or Pillow's scalable one.

    Pillow does not list a font's characters, but it draws one glyph for all that the font lacks.
    """

    def __init__(self, probe: PillowFont, load: Callable[[int], PillowFont]) -> None:
        """`probe` is the font without shaping, which puts a dotted circle under a lone accent."""
        self._probe = probe
        self._load = load
        self._missing_glyph = bytes(probe.getmask(_IN_NO_FONT))

    def has(self, character: str) -> bool:
        return character == " " or bytes(self._probe.getmask(character)) != self._missing_glyph

    def load(self, size: int) -> PillowFont:
        return self._load(size)


class BitmapFont:
    """Pillow's other font: one small size, with the accented letters its scalable font lacks."""

    def has(self, character: str) -> bool:
        return character in _LATIN_1

    def load(self, size: int) -> PillowFont:
        return ImageFont.load_default_imagefont()


@functools.cache
def available() -> tuple[Font, ...]:
    """Every font, in order of preference. They are looked up once in a process."""
    return (*_named_fonts(), *_system_fonts(), built_in(), BitmapFont())


@functools.cache
def built_in() -> Font:
    """Pillow's scalable font: ASCII, a little punctuation, and a crossed box for all else."""
    return ProbedFont(ImageFont.load_default(_PROBE_SIZE), ImageFont.load_default)


def _named_fonts() -> list[Font]:
    """Those in GRADSERVE_FONT. A bad one costs a warning and not the picture."""
    fonts: list[Font] = []
    for path in os.environ.get("GRADSERVE_FONT", "").split(os.pathsep):
        if not path:
            continue
        try:
            probe = ImageFont.truetype(path, _PROBE_SIZE, layout_engine=ImageFont.Layout.BASIC)
            fonts.append(ProbedFont(probe, functools.partial(ImageFont.truetype, path)))
        except OSError as error:
            _LOGGER.warning(
                "Cannot open the font %r: %s. Set GRADSERVE_FONT to a TrueType or OpenType file.",
                path,
                error,
            )
    return fonts


def _system_fonts() -> list[Font]:
    """Those that fontconfig offers for sans-serif text, or none where it is not installed."""
    try:
        listing = subprocess.run(
            _FC_MATCH, capture_output=True, check=True, timeout=_FC_MATCH_SECONDS
        ).stdout
    except FileNotFoundError:
        return []
    except (OSError, subprocess.SubprocessError) as error:
        _LOGGER.warning(
            "Cannot list the system's fonts: %s. Name a font file in GRADSERVE_FONT.", error
        )
        return []
    fonts: list[Font] = []
    for line in listing.splitlines():
        has_outlines, has_colours, index, charset, path = os.fsdecode(line).split("\t", maxsplit=4)
        # Bitmap fonts and coloured emoji do not come in every size.
        if has_outlines == "True" and has_colours != "True" and os.access(path, os.R_OK):
            fonts.append(SystemFont(path, int(index), _parse_charset(charset)))
    return fonts


def _parse_charset(charset: str) -> tuple[range, ...]:
    """Reads fontconfig's list of code points, such as "20-7e a0 a2-ff"."""
    spans = []
    for span in charset.split():
        first, _, last = span.partition("-")
        spans.append(range(int(first, 16), int(last or first, 16) + 1))
    return tuple(spans)
