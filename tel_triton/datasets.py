"""Public data sets, checked against `datasets.tsv`.

A file is taken from the folder that TEL_TRITON_DATA names, or else downloaded once to ~/.cache/tel-triton.

PMLB: Olson et al., 2017; Romano et al., 2021. MNIST: LeCun, Cortes and Burges.
Fashion-MNIST: Xiao, Rasul and Vollgraf, 2017. CIFAR-10: Krizhevsky, 2009.
"""

import gzip
import hashlib
import os
import tarfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import fetch_file
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from .checks import check_choice

FILES = pd.read_csv(Path(__file__).with_suffix(".tsv"), sep="\t", index_col="path")
PMLB_CLASSIFICATION = tuple(
    Path(path).parent.name for path in FILES.index[FILES.kind == "classification"]
)
PMLB_REGRESSION = tuple(Path(path).parent.name for path in FILES.index[FILES.kind == "regression"])
IMAGE_SETS = ("mnist", "fashion-mnist", "cifar-10")
SYSTEM_FOLDER = Path("/usr/share/datasets")  # where Debian's dataset-fashion-mnist installs


class DataError(OSError):
    """A data file is missing or damaged. The message says how to mend that."""


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray  # whole numbers are classes, and floats are targets for regression

    @property
    def has_classes(self) -> bool:
        return np.issubdtype(self.y.dtype, np.integer)

    @property
    def classes(self) -> int:
        return int(self.y.max()) + 1

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.x[rows], self.y[rows])

    def divide(self, seed: int, held_out: float = 0.3, stratify: bool = True) -> tuple[Self, Self]:
        """The rest, and a share (a float) or number (an int) of the rows, stratified if there are classes."""
        strata = self.y if stratify and self.has_classes else None
        rest, held = train_test_split(
            np.arange(len(self.y)), test_size=held_out, stratify=strata, random_state=seed
        )
        return self.take(rest), self.take(held)

    def at_most(self, rows: int | None) -> Self:
        """All are kept where fewer would be cut than there are classes, which stratifying cannot do."""
        spare = self.classes if self.has_classes else 0
        return (
            self
            if rows is None or rows >= len(self.y) - spare
            else self.divide(0, held_out=rows)[1]
        )

    def to(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.as_tensor(self.x, device=device), torch.as_tensor(self.y, device=device)


def standardise(training: Examples, test: Examples) -> tuple[Examples, Examples]:
    """Both, scaled by the training rows' means and deviations."""
    scale = StandardScaler().fit(training.x).transform
    return Examples(scale(training.x), training.y), Examples(scale(test.x), test.y)


def load_pmlb(name: str) -> Examples:
    """Float32 x [rows, features], and y: int64 labels 0…K-1, or float32 targets for a regression set."""
    check_choice("the data set", name, PMLB_CLASSIFICATION + PMLB_REGRESSION)
    table = pd.read_csv(fetch(f"pmlb/{name}/{name}.tsv.gz"), sep="\t")
    target = table.pop("target").to_numpy()
    x = np.array(table, dtype=np.float32, order="C")
    if name in PMLB_REGRESSION:
        return Examples(x, target.astype(np.float32))
    return Examples(x, np.unique(target, return_inverse=True)[1].astype(np.int64))


def load_images(name: str) -> tuple[Examples, Examples]:
    """The set's own training and test parts: uint8 x [rows, channels, height, width], and int64 labels."""
    check_choice("the data set", name, IMAGE_SETS)
    if name == "cifar-10":
        return _read_cifar(fetch("cifar-10/cifar-10-binary.tar.gz"))

    def read(part: str) -> Examples:
        x = _read_idx(fetch(f"{name}/{part}-images-idx3-ubyte.gz"))
        y = _read_idx(fetch(f"{name}/{part}-labels-idx1-ubyte.gz"))
        return Examples(x[:, None], y.astype(np.int64))

    return read("train"), read("t10k")


def fetch(path: str) -> Path:
    """A checked local copy of one of `FILES`."""
    url = FILES.url[path]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tel-triton"
    local = Path(os.environ.get("TEL_TRITON_DATA") or cache).expanduser()
    for file in (local / path, cache / path, SYSTEM_FOLDER / path):
        if file.is_file():
            if not _is_intact(file, path):
                raise DataError(
                    f"{file} does not match its checksum. Delete it, or replace it with {url}"
                )
            return file

    file = cache / path
    advice = (
        f"Save that file as {local / path}, or set TEL_TRITON_DATA to a folder that holds {path}"
    )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        fetch_file(url, file.parent, file.name, n_retries=0)
    except (OSError, HTTPException) as error:
        raise DataError(f"Could not download {url} ({error}). {advice}") from error
    if not _is_intact(file, path):
        file.unlink()
        raise DataError(f"The download of {url} does not match its checksum. {advice}")
    return file


def _is_intact(file: Path, path: str) -> bool:
    # Mirrors compress the same IDX bytes in different ways, so their checksums are of the contents.
    try:
        with gzip.open(file) if FILES.kind[path] == "idx" else file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == FILES.sha256[path]
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False


def _read_idx(file: Path) -> np.ndarray:
    data = gzip.decompress(file.read_bytes())
    shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + shape.nbytes).reshape(shape).copy()


def _read_cifar(file: Path) -> tuple[Examples, Examples]:
    with tarfile.open(file) as archive:
        members = {
            Path(m.name).name: stream.read() for m in archive if (stream := archive.extractfile(m))
        }

    def read(*batches: str) -> Examples:
        data = b"".join(members[f"{batch}.bin"] for batch in batches)
        records = np.frombuffer(data, np.uint8).reshape(
            -1, 1 + 3 * 32 * 32
        )  # a label, then the pixels
        return Examples(
            records[:, 1:].reshape(-1, 3, 32, 32).copy(), records[:, 0].astype(np.int64)
        )

    return read(*(f"data_batch_{i}" for i in range(1, 6))), read("test_batch")
