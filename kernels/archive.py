"""The one file in which a GPU run keeps its results, logs and progress."""

import shutil
import zipfile
from pathlib import Path

import pandas as pd

from tel_triton.bench import results

NAME = "run.zip"


def pack(folder: Path, out: Path) -> None:
    """The archive is replaced in one step, so an interruption leaves the last one whole."""
    Path(shutil.make_archive(str(out / "draft"), "zip", folder)).replace(out / NAME)


def read(out: Path, name: str) -> pd.DataFrame:
    """A results file from the folder `out` or from the archive in it, whichever was written later."""
    places: list[tuple[float, Path | zipfile.Path]] = []
    if (out / name).exists():
        places.append(((out / name).stat().st_mtime, out / name))
    if (out / NAME).exists() and (packed := zipfile.Path(out / NAME, name)).exists():
        places.append(((out / NAME).stat().st_mtime, packed))
    if not places:
        raise FileNotFoundError(f"there is no {name} in {out} or in {out / NAME}")
    with max(places, key=lambda place: place[0])[1].open("rb") as file:
        return results.read(file)  # type: ignore[arg-type]
