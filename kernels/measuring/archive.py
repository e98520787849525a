"""The one file in which a GPU run keeps its results, logs and progress."""

import shutil
import zipfile
from pathlib import Path

import pandas as pd

from tel_triton.bench import results

NAME = "run.zip"


def pack(folder: Path, out: Path) -> None:
    """Make the archive in `out` from everything in `folder`.

    It is replaced in one step, so an interruption leaves the previous one whole.
    """
    draft = shutil.make_archive(str(out / "draft"), "zip", folder)
    Path(draft).replace(out / NAME)


def read(out: Path, name: str) -> pd.DataFrame:
    """Read a results file from the folder `out` or from the archive in it, whichever is newer.

    Raises:
        FileNotFoundError: Neither has a file called `name`.
    """
    loose = out / name
    archive = out / NAME
    is_packed = archive.exists() and zipfile.Path(archive, name).exists()
    if not is_packed and not loose.exists():
        raise FileNotFoundError(f"there is no {name} in {out} or in {archive}")

    if is_packed and (not loose.exists() or archive.stat().st_mtime > loose.stat().st_mtime):
        with zipfile.ZipFile(archive) as packed, packed.open(name) as file:
            return results.read(file)
    return results.read(loose)
