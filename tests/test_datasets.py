"""Loading, checking and downloading data sets, with small files made here and a loopback server."""

import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from tel_triton import datasets
from tel_triton.datasets import DataError, Examples, load_images, load_pmlb, standardise

HEART = "pmlb/heart_c/heart_c.tsv.gz"

# As in PMLB, the target is not the last column, and its labels do not start at 0.
TABLE = gzip.compress(b"a\ttarget\tb\n1\t7\t0.5\n2\t-1\t1.5\n3\t7\t2.5\n")


@pytest.fixture(autouse=True)
def _local_server(tmp_path, monkeypatch):
    """Serve every address from tmp_path/remote, and move every data folder into tmp_path."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "remote")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        urls = f"http://127.0.0.1:{server.server_port}/" + datasets.FILES.index
        monkeypatch.setattr(datasets, "FILES", datasets.FILES.assign(url=urls))
        monkeypatch.setattr(datasets, "SYSTEM_FOLDER", tmp_path / "system")
        monkeypatch.setenv("TEL_TRITON_DATA", str(tmp_path / "local"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield
        server.shutdown()


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def publish(folder, path, content, checksum_of=None):
    """Put a data file in a folder, and list a checksum for it: by default, its own."""
    write(folder / path, content)
    datasets.FILES.loc[path, "sha256"] = hashlib.sha256(checksum_of or content).hexdigest()


# Examples.


def test_a_seed_holds_out_30_percent_of_each_class_with_their_labels():
    # Each row's feature is its index. The first 180 rows are of class 0, and the last 20 of 1.
    indices = np.arange(200)
    examples = Examples(indices[:, None], indices // 180)
    distinct_test_parts = set()
    for seed in (0, 0, 1, 2, 3):
        training, test = examples.divide(seed)
        assert sorted([*training.x.flat, *test.x.flat]) == list(indices)
        assert np.bincount(test.y).tolist() == [54, 6]
        assert (test.x[:, 0] // 180 == test.y).all()
        distinct_test_parts.add(test.x.tobytes())
    assert len(distinct_test_parts) == 4


@pytest.mark.parametrize(("limit", "kept"), [(50, 50), (199, 200), (500, 200), (None, 200)])
def test_at_most_keeps_every_row_if_too_few_would_be_dropped_to_stratify(limit, kept):
    indices = np.arange(200)
    examples = Examples(indices[:, None], indices // 180)
    assert len(examples.at_most(limit).y) == kept


@pytest.mark.parametrize("offset", [1e6, -1e6])
def test_the_size_of_real_targets_does_not_decide_how_many_rows_are_kept(offset):
    indices = np.arange(200)
    examples = Examples(indices[:, None], indices + offset)
    for limit, kept in [(50, 50), (199, 199), (200, 200), (500, 200), (None, 200)]:
        assert len(examples.at_most(limit).y) == kept


def test_test_rows_are_scaled_as_the_training_rows_are():
    training = Examples(np.array([[1.0], [5.0]]), None)
    test = Examples(np.array([[7.0], [9.0]]), None)
    scaled_training, scaled_test = standardise(training, test)
    assert scaled_training.x.tolist() == [[-1], [1]]
    assert scaled_test.x.tolist() == [[2], [3]]


# Tables.


def test_labels_are_recoded_and_taken_out_of_the_features(tmp_path):
    publish(tmp_path / "local", HEART, TABLE)
    x, y = load_pmlb("heart_c")
    assert x.dtype == np.float32
    assert x.tolist() == [[1, 0.5], [2, 1.5], [3, 2.5]]
    assert y.dtype == np.int64
    assert y.tolist() == [1, 0, 1]


def test_regression_targets_keep_their_values(tmp_path):
    publish(tmp_path / "local", "pmlb/503_wind/503_wind.tsv.gz", TABLE)
    _, y = load_pmlb("503_wind")
    assert y.dtype == np.float32
    assert y.tolist() == [7, -1, 7]


@pytest.mark.parametrize(
    ("load", "known_name"), [(load_pmlb, "spambase"), (load_images, "fashion-mnist")]
)
def test_the_error_for_an_unknown_name_lists_the_known_ones(load, known_name):
    with pytest.raises(ValueError, match=f"{known_name}.*got 'iris'"):
        load("iris")


# Downloads and checksums.


def test_a_download_is_cached(tmp_path):
    publish(tmp_path / "remote", HEART, TABLE)
    downloaded = load_pmlb("heart_c")
    (tmp_path / "remote" / HEART).unlink()
    assert load_pmlb("heart_c").x.tolist() == downloaded.x.tolist()
    assert (tmp_path / "cache/tel-triton" / HEART).read_bytes() == TABLE
    # The user's own folder may be read-only.
    assert not (tmp_path / "local").exists()


def test_a_failed_download_says_which_file_to_put_where(tmp_path):
    with pytest.raises(DataError) as error:
        load_pmlb("heart_c")
    assert datasets.FILES.url[HEART] in str(error.value)
    assert str(tmp_path / "local" / HEART) in str(error.value)


def test_a_wrong_download_is_not_kept(tmp_path):
    publish(tmp_path / "remote", HEART, b"<html>Sign in</html>", checksum_of=TABLE)
    with pytest.raises(DataError, match="checksum"):
        load_pmlb("heart_c")
    assert not any(file.is_file() for file in (tmp_path / "cache").rglob("*"))


def test_a_wrong_local_file_is_refused_and_left_alone(tmp_path):
    truncated = TABLE[:-1]
    publish(tmp_path / "local", HEART, truncated, checksum_of=TABLE)
    with pytest.raises(DataError, match="checksum"):
        load_pmlb("heart_c")
    assert (tmp_path / "local" / HEART).read_bytes() == truncated


# Images.


def publish_idx(folder, path, array):
    unsigned_byte_code = 8
    header = bytes([0, 0, unsigned_byte_code, array.ndim])
    sizes = np.array(array.shape, ">u4").tobytes()
    content = header + sizes + array.tobytes()
    publish(folder, path, gzip.compress(content), checksum_of=content)


@pytest.mark.parametrize("source", ["local", "system", "remote"])
def test_idx_files_are_checked_by_their_contents(tmp_path, source):
    pixels = np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3)
    labels = np.arange(5, dtype=np.uint8)
    folder = tmp_path / source
    publish_idx(folder, "mnist/train-images-idx3-ubyte.gz", pixels[:3])
    publish_idx(folder, "mnist/train-labels-idx1-ubyte.gz", labels[:3])
    publish_idx(folder, "mnist/t10k-images-idx3-ubyte.gz", pixels[3:])
    publish_idx(folder, "mnist/t10k-labels-idx1-ubyte.gz", labels[3:])

    training, test = load_images("mnist")
    assert training.x.tolist() == pixels[:3, None].tolist()
    assert training.y.tolist() == [0, 1, 2]
    assert test.x.tolist() == pixels[3:, None].tolist()
    assert test.y.tolist() == [3, 4]


@pytest.mark.parametrize(
    "content", [b"not gzip", gzip.compress(bytes(100))[:-9]], ids=["not gzip", "truncated"]
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    write(tmp_path / "local/mnist/train-images-idx3-ubyte.gz", content)
    with pytest.raises(DataError, match=r"train-images-idx3-ubyte\.gz does not match"):
        load_images("mnist")


def test_cifar_batches_are_read_in_order_with_channels_first(tmp_path):
    # Each batch has one image, whose label tells the batch. The archive lists them out of order.
    label_of_batch = {"test_batch": 9}
    for number in (3, 1, 5, 2, 4):
        label_of_batch[f"data_batch_{number}"] = number
    pixels = [10] * 1024 + [20] * 1024 + [30] * 1024

    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for batch, label in label_of_batch.items():
            record = bytes([label, *pixels])
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{batch}.bin")
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    publish(tmp_path / "remote", "cifar-10/cifar-10-binary.tar.gz", buffer.getvalue())

    training, test = load_images("cifar-10")
    assert training.y.tolist() == [1, 2, 3, 4, 5]
    assert test.y.tolist() == [9]
    assert training.x.shape == (5, 3, 32, 32)
    assert training.x.mean(axis=(0, 2, 3)).tolist() == [10, 20, 30]
