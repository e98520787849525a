"""Loading the public data sets that the benchmarks and experiments use.

`datasets.tsv` lists each file's path, checksum and address. A file is taken from the folder that
TEL_TRITON_DATA names, or else downloaded once to ~/.cache/tel-triton.

Sources:
    PMLB: Olson et al., 2017; Romano et al., 2021.
    MNIST: LeCun, Cortes and Burges.
    Fashion-MNIST: Xiao, Rasul and Vollgraf, 2017.
    CIFAR-10: Krizhevsky, 2009.
"""

import gzip
import hashlib
import math
import os
import tarfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from sklearn.datasets import fetch_file
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from .checks import check_choice

# The columns are "kind", "sha256" and "url".
FILES = pd.read_csv(Path(__file__).with_suffix(".tsv"), sep="\t", index_col="path")


def _names_of_kind(kind: str) -> tuple[str, ...]:
    """A data set is named by the folder that holds its file."""
    paths = FILES.index[FILES.kind == kind]
    return tuple(Path(path).parent.name for path in paths)


PMLB_CLASSIFICATION = _names_of_kind("classification")
PMLB_REGRESSION = _names_of_kind("regression")
IMAGE_SETS = ("mnist", "fashion-mnist", "cifar-10")

# Where Debian's package dataset-fashion-mnist installs its files.
SYSTEM_FOLDER = Path("/usr/share/datasets")

CIFAR_IMAGE_SHAPE = (3, 32, 32)
CIFAR_TRAINING_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
CIFAR_TEST_BATCHES = ("test_batch.bin",)


class DataError(OSError):
    """A data file is missing or damaged. The message says how to fix that."""


class Examples(NamedTuple):
    """Rows and their targets.

    Attributes:
        x: [rows, ...], the inputs: an array, or for a table with labels a DataFrame.
        y: [rows, ...]. Integers are class labels from 0, and floats are targets for regression.
    """

    x: Any
    y: np.ndarray

    @property
    def has_classes(self) -> bool:
        """Whether the targets are class labels."""
        return np.issubdtype(self.y.dtype, np.integer)

    @property
    def classes(self) -> int:
        """The number of classes."""
        return int(self.y.max()) + 1

    def take(self, rows: np.ndarray) -> Self:
        """The examples at these indices."""
        x = self.x.iloc[rows] if isinstance(self.x, pd.DataFrame) else self.x[rows]
        return type(self)(x, self.y[rows])

    def divide(self, seed: int, held_out: float = 0.3, stratify: bool = True) -> tuple[Self, Self]:
        """Hold out some of the rows at random.

        Args:
            seed: decides which rows.
            held_out: their share, if it is a float, or their number, if it is an int.
            stratify: whether both parts keep the classes' proportions, if there are classes.

        Returns:
            The remaining rows, and the held-out ones.
        """
        strata = self.y if stratify and self.has_classes else None
        remaining_rows, held_out_rows = train_test_split(
            np.arange(len(self.y)), test_size=held_out, stratify=strata, random_state=seed
        )
        return self.take(remaining_rows), self.take(held_out_rows)

    def at_most(self, rows: int | None) -> Self:
        """A fixed sample, stratified if there are classes.

        Args:
            rows: the sample's size, or None for every row. Every row is also kept if no more would
                be dropped than there are classes, since stratifying needs each class in both parts.
        """
        slack = self.classes if self.has_classes else 0
        if rows is None or rows >= len(self.y) - slack:
            return self
        _, sample = self.divide(seed=0, held_out=rows)
        return sample

    def to(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """x and y as tensors on this device."""
        return torch.as_tensor(self.x, device=device), torch.as_tensor(self.y, device=device)


def standardise(training: Examples, test: Examples) -> tuple[Examples, Examples]:
    """Scale each column of x by the training rows' mean and standard deviation.

    Returns:
        The scaled training and test examples, with their targets unchanged.
    """
    scaler = StandardScaler().fit(training.x)
    scaled_training = Examples(scaler.transform(training.x), training.y)
    scaled_test = Examples(scaler.transform(test.x), test.y)
    return scaled_training, scaled_test


def load_pmlb(name: str) -> Examples:
    """Load a table from the Penn Machine Learning Benchmarks.

    Args:
        name: one of PMLB_CLASSIFICATION or PMLB_REGRESSION.

    Returns:
        Float32 x [rows, features], and y [rows]: int64 labels from 0, or float32 targets.

    Example:
        >>> training, test = standardise(*load_pmlb("spambase").divide(seed=0))
    """
    check_choice("the data set", name, PMLB_CLASSIFICATION + PMLB_REGRESSION)
    table = pd.read_csv(fetch(f"pmlb/{name}/{name}.tsv.gz"), sep="\t")
    target = table.pop("target").to_numpy()
    x = np.array(table, dtype=np.float32, order="C")
    if name in PMLB_REGRESSION:
        return Examples(x, target.astype(np.float32))
    _, labels = np.unique(target, return_inverse=True)
    return Examples(x, labels.astype(np.int64))


def load_images(name: str) -> tuple[Examples, Examples]:
    """Load a set of labelled images.

    Args:
        name: one of IMAGE_SETS.

    Returns:
        The set's own training and test parts. Each has uint8 x [rows, channels, height, width] and
        int64 labels [rows].
    """
    check_choice("the data set", name, IMAGE_SETS)
    if name == "cifar-10":
        files = _read_archive(fetch("cifar-10/cifar-10-binary.tar.gz"))
        return _parse_cifar(files, CIFAR_TRAINING_BATCHES), _parse_cifar(files, CIFAR_TEST_BATCHES)
    return _load_idx_images(name, "train"), _load_idx_images(name, "t10k")


# Finding, downloading and checking files.


def fetch(path: str) -> Path:
    """Find or download a data file, and check it against its checksum.

    Args:
        path: its path in FILES.

    Returns:
        Where it is on this machine.

    Raises:
        DataError: the file is damaged, or is absent and cannot be downloaded.
    """
    url = FILES.url[path]
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cache_folder = Path(cache_home) / "tel-triton"
    data_folder = Path(os.environ.get("TEL_TRITON_DATA") or cache_folder).expanduser()

    for folder in (data_folder, cache_folder, SYSTEM_FOLDER):
        file = folder / path
        if not file.is_file():
            continue
        if not _is_intact(file, path):
            raise DataError(
                f"{file} does not match its checksum. Delete it, or replace it with {url}"
            )
        return file

    # A download goes to the cache, since the user's own folder may be read-only.
    file = cache_folder / path
    advice = (
        f"Save that file as {data_folder / path}, or set TEL_TRITON_DATA to a folder that holds "
        f"{path}"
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
    """Whether `file` has the checksum that FILES lists for `path`."""
    # Mirrors compress the same IDX bytes in different ways, so those checksums are of the contents.
    is_idx = FILES.kind[path] == "idx"
    try:
        with gzip.open(file) if is_idx else file.open("rb") as stream:
            checksum = hashlib.file_digest(stream, "sha256").hexdigest()
    except (gzip.BadGzipFile, EOFError, zlib.error):
        return False
    return checksum == FILES.sha256[path]


# The images' file formats.


def _load_idx_images(name: str, part: str) -> Examples:
    images = _read_idx(fetch(f"{name}/{part}-images-idx3-ubyte.gz"))
    labels = _read_idx(fetch(f"{name}/{part}-labels-idx1-ubyte.gz"))
    # The images are grey, and get a channel dimension of size 1.
    return Examples(images[:, None], labels.astype(np.int64))


def _read_idx(file: Path) -> np.ndarray:
    """Read a gzipped IDX file of bytes.

    It has a 4-byte header that ends in the number of dimensions, then each size as a big-endian
    32-bit integer, and then the values.
    """
    data = gzip.decompress(file.read_bytes())
    header_bytes = 4
    num_dims = data[header_bytes - 1]
    shape = np.frombuffer(data, ">u4", count=num_dims, offset=header_bytes)
    values = np.frombuffer(data, np.uint8, offset=header_bytes + shape.nbytes)
    # The copy is writable, and a view of bytes is not.
    return values.reshape(shape).copy()


def _read_archive(file: Path) -> dict[str, bytes]:
    """The contents of each file in a tar archive, by its name without folders."""
    contents = {}
    with tarfile.open(file) as archive:
        for member in archive:
            stream = archive.extractfile(member)
            if stream is not None:
                contents[Path(member.name).name] = stream.read()
    return contents


def _parse_cifar(files: dict[str, bytes], batches: tuple[str, ...]) -> Examples:
    """Join these batches. Each record in one is a byte for the label, and then the pixels."""
    data = b"".join(files[batch] for batch in batches)
    record_bytes = 1 + math.prod(CIFAR_IMAGE_SHAPE)
    records = np.frombuffer(data, np.uint8).reshape(-1, record_bytes)
    labels = records[:, 0].astype(np.int64)
    images = records[:, 1:].reshape(-1, *CIFAR_IMAGE_SHAPE).copy()
    return Examples(images, labels)
