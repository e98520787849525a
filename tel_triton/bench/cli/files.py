"""Checking a folder before the work starts, and replacing its files only when all are written."""

import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import CommandError

# Only a real write shows a quota, a read-only mount or a disk with no room for one results file.
PROBE_BYTES = 2**16
# It starts the name of a folder of drafts, which a process that is killed leaves behind.
DRAFT_PREFIX = ".draft-"


def check_folder(folder: Path, names: Iterable[str | Path] = ()) -> None:
    """Make a folder if need be, and check that files can be written to it.

    Args:
        folder: Where a command will write.
        names: The files that it will write there. None of them is changed.

    Raises:
        CommandError: The folder, or one of the files, cannot be written.
    """
    with writing_to(folder):
        _make_folder(folder)
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(PROBE_BYTES))
        for name in names:
            _check_replaceable(folder / name)


@contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Yield an empty folder, whose files replace their namesakes in `folder` when the block ends.

    If the block raises, as it does on a full disk or after Ctrl-C, every earlier file stays.

    Raises:
        CommandError: A file cannot be written.
    """
    with writing_to(folder):
        _make_folder(folder)
        # On the same disk, moving a file takes one step and no room.
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=folder) as temporary:
            drafts = Path(temporary)
            yield drafts
            names = [file.relative_to(drafts) for file in drafts.rglob("*") if file.is_file()]
            for name in names:
                _make_folder((folder / name).parent)
                _check_replaceable(folder / name)
            for name in names:
                shutil.move(drafts / name, folder / name)


def write_text(path: Path, text: str) -> None:
    """Replace one file with UTF-8 text, or else leave it as it was."""
    with drafting(path.parent) as drafts:
        (drafts / path.name).write_text(text, encoding="utf-8")


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Name the folder in an error of the block's, since that of a full disk names nothing."""
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write to {folder}: {error.strerror or error}") from error


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:
        raise CommandError(f"cannot write to {error.filename}: it is not a folder") from error
    if not os.access(folder, os.W_OK):
        raise CommandError(f"cannot write to {folder}: it is read-only")


def _check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if not path.is_file():
        raise CommandError(f"cannot write {path}: it is there already, and is not a file")
    # Moving a draft into its place would succeed whatever the file's own permissions.
    if not os.access(path, os.W_OK):
        raise CommandError(f"cannot write {path}: it is read-only")
