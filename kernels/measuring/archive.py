"""The one file in which a GPU run keeps its results, logs and progress."""

import shutil
import zipfile
from pathlib import Path

from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import blaming

NAME = "run.zip"


def pack(folder: Path, out: Path) -> None:
    """Make the archive in `out` from everything in `folder`.

    It is replaced in one step, so an interruption leaves the previous one whole.
    """
    with files.drafting(out) as drafts:
        shutil.make_archive(str(drafts / Path(NAME).stem), "zip", folder)


def find(out: Path, name: str) -> Path | zipfile.Path:
    """Find a results file in the folder `out` or in the archive there, whichever is newer.

    Raises:
        FileNotFoundError: Neither has a file called `name`.
        CommandError: The archive is damaged.
    """
    loose = out / name
    archive = out / NAME
    with blaming(archive, "read"):
        is_packed = archive.exists() and zipfile.Path(archive, name).exists()
    if not is_packed and not loose.exists():
        raise FileNotFoundError(f"there is no {name} in {out} or in {archive}")

    if is_packed and (not loose.exists() or archive.stat().st_mtime > loose.stat().st_mtime):
        return zipfile.Path(archive, name)
    return loose
