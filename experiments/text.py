"""Texts for a language model: a user's file or the standard library, and their held-out parts.

A text is held as its UTF-8 bytes, which are the model's tokens. So any alphabet takes the same
model, and a text takes as much memory as its file.
"""

import hashlib
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from tel_triton.bench.cli.errors import CommandError
from tel_triton.bench.cli.options import check_memory

CHARACTERS_PER_READ = 2**20
# The standard library's tests, and its generated codecs, which are near copies of one another.
SKIPPED_PACKAGES = {"test", "tests", "idle_test", "encodings"}

# A text is cut into at most this many equal *sections*, so that all its subjects are held out.
MAX_SECTIONS = 32
# The last of this many equal parts of a section is for the test, and the one before for validation.
PARTS_PER_SECTION = 20


class Windows(NamedTuple):
    """Every run of context + 1 bytes in the three parts of a text, which share no byte.

    Each is a view, [sections, starts, context + 1].
    """

    training: np.ndarray
    validation: np.ndarray
    test: np.ndarray


class Text(NamedTuple):
    """A text, with no byte order mark and with Unix line ends.

    Attributes:
        name: The file's name.
        tokens: Its UTF-8 bytes.
        sha256: Their hash.
    """

    name: str
    tokens: np.ndarray
    sha256: str

    def windows(self, context: int) -> Windows:
        """Divide the text, for a model that sees `context` bytes.

        Raises:
            CommandError: The held-out parts would not hold one window each.
        """
        window = context + 1
        min_bytes = PARTS_PER_SECTION * window
        if len(self.tokens) < min_bytes:
            raise CommandError(
                f"{self.name} is too short: it has {len(self.tokens):,} bytes, and holding some "
                f"out takes at least {min_bytes:,}"
            )
        count = min(len(self.tokens) // min_bytes, MAX_SECTIONS)
        length = len(self.tokens) // count
        sections = self.tokens[: count * length].reshape(count, length)
        held_out = length // PARTS_PER_SECTION
        parts = np.split(sections, [length - 2 * held_out, length - held_out], axis=1)
        return Windows(*(sliding_window_view(part, window, axis=1) for part in parts))


def read_text(path: Path) -> Text:
    """Read a user's file.

    Raises:
        CommandError: It is empty, is not UTF-8 text, or would not fit in memory.
        OSError: It cannot be read.
    """
    check_memory(path.stat().st_size, torch.device("cpu"), str(path))
    contents = _read(path)
    if not contents:
        raise CommandError(f"{path} is empty")
    return _as_text(path.name, contents)


def standard_library() -> Text:
    """The source of this Python's standard library, in the order of the files' paths."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    # Going by the modules' names leaves out whatever else has been installed or generated there.
    for module in sys.stdlib_module_names:
        files += root.glob(f"{module}.py")
        files += root.glob(f"{module}/**/*.py")
    paths = sorted(file.relative_to(root).parts for file in files)
    kept = [root.joinpath(*parts) for parts in paths if SKIPPED_PACKAGES.isdisjoint(parts)]
    return _as_text("Python's standard library", bytearray().join(map(_read, kept)))


def _read(path: Path) -> bytearray:
    """The file as UTF-8, without a byte order mark and with Unix line ends."""
    not_utf8 = CommandError(f"{path} is not UTF-8 text; save it in that encoding")
    contents = bytearray()
    try:
        with path.open(encoding="utf-8-sig") as file:
            # Whole, a text with one emoji would take four bytes for every character.
            while characters := file.read(CHARACTERS_PER_READ):
                # Latin letters in UTF-16 are valid UTF-8, with a zero beside each.
                if not contents and characters.count("\0") > len(characters) / 4:
                    raise not_utf8
                contents += characters.encode()
    except UnicodeDecodeError as error:
        raise not_utf8 from error
    return contents


def _as_text(name: str, contents: bytearray) -> Text:
    return Text(name, np.frombuffer(contents, np.uint8), hashlib.sha256(contents).hexdigest())
