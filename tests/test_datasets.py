"""Loading, checking and downloading, on small files made here and a loopback server."""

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
# As in PMLB, the target is not last, and its labels do not start at 0.
TABLE = gzip.compress(b"a\ttarget\tb\n1\t7\t0.5\n2\t-1\t1.5\n3\t7\t2.5\n")


def put(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every address points at tmp_path/remote, and every folder into tmp_path."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "remote")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        urls = f"http://127.0.0.1:{server.server_port}/" + datasets.FILES.index
        monkeypatch.setattr(datasets, "FILES", datasets.FILES.assign(url=urls))
        monkeypatch.setattr(datasets, "SYSTEM_FOLDER", tmp_path / "system")
        monkeypatch.setenv("TEL_TRITON_DATA", str(tmp_path / "local"))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
        server.shutdown()


@pytest.fixture
def publish(tmp_path):
    def publish(folder, path, content, checksum_of=None):
        put(tmp_path / folder / path, content)
        datasets.FILES.loc[path, "sha256"] = hashlib.sha256(checksum_of or content).hexdigest()

    return publish


def test_labels_are_recoded_and_taken_out_of_the_features(publish):
    publish("local", HEART, TABLE)
    x, y = load_pmlb("heart_c")
    assert (x.dtype, y.dtype) == (np.float32, np.int64)
    assert x.tolist() == [[1, 0.5], [2, 1.5], [3, 2.5]]
    assert y.tolist() == [1, 0, 1]


def test_regression_targets_keep_their_values(publish):
    publish("local", "pmlb/503_wind/503_wind.tsv.gz", TABLE)
    _, y = load_pmlb("503_wind")
    assert y.dtype == np.float32
    assert y.tolist() == [7, -1, 7]


def test_a_seed_holds_out_30_percent_of_each_class_with_their_labels():
    examples = Examples(np.arange(200)[:, None], np.arange(200) // 180)
    tests = set()
    for seed in (0, 0, 1, 2, 3):
        training, test = examples.divide(seed)
        assert sorted([*training.x.flat, *test.x.flat]) == list(range(200))
        assert np.bincount(test.y).tolist() == [54, 6]
        assert (test.x[:, 0] // 180 == test.y).all()
        tests.add(test.x.tobytes())
    assert len(tests) == 4
    assert [len(examples.at_most(rows).y) for rows in (50, 199, 500, None)] == [50, 200, 200, 200]


@pytest.mark.parametrize("offset", [1e6, -1e6])
def test_the_size_of_real_targets_does_not_decide_how_many_rows_are_kept(offset):
    examples = Examples(np.arange(200)[:, None], np.arange(200) + offset)
    assert [len(examples.at_most(rows).y) for rows in (50, 199, 200, 500, None)] == [
        50,
        199,
        200,
        200,
        200,
    ]


def test_test_rows_are_scaled_as_the_training_rows_are():
    training, test = standardise(
        Examples(np.array([[1.0], [5]]), None), Examples(np.array([[7.0], [9]]), None)
    )
    assert (training.x.tolist(), test.x.tolist()) == ([[-1], [1]], [[2], [3]])


@pytest.mark.parametrize(
    ("load", "known"), [(load_pmlb, "spambase"), (load_images, "fashion-mnist")]
)
def test_an_unknown_name_is_told_the_known_ones(load, known):
    with pytest.raises(ValueError, match=f"{known}.*got 'iris'"):
        load("iris")


def test_a_download_is_cached(publish, tmp_path):
    publish("remote", HEART, TABLE)
    first, _ = load_pmlb("heart_c")
    (tmp_path / "remote" / HEART).unlink()
    assert load_pmlb("heart_c")[0].tolist() == first.tolist()
    assert (tmp_path / "cache/tel-triton" / HEART).read_bytes() == TABLE
    assert not (tmp_path / "local").exists()  # it may be read-only


def test_a_failed_download_says_which_file_to_put_where(tmp_path):
    with pytest.raises(DataError) as error:
        load_pmlb("heart_c")
    assert datasets.FILES.url[HEART] in str(error.value)
    assert str(tmp_path / "local" / HEART) in str(error.value)


def test_a_wrong_download_is_not_kept(publish, tmp_path):
    publish("remote", HEART, b"<html>Sign in</html>", checksum_of=TABLE)
    with pytest.raises(DataError, match="checksum"):
        load_pmlb("heart_c")
    assert not any(file.is_file() for file in (tmp_path / "cache").rglob("*"))


def test_a_wrong_local_file_is_refused_and_left_alone(publish, tmp_path):
    publish("local", HEART, TABLE[:-1], checksum_of=TABLE)
    with pytest.raises(DataError, match="checksum"):
        load_pmlb("heart_c")
    assert (tmp_path / "local" / HEART).read_bytes() == TABLE[:-1]


@pytest.mark.parametrize("folder", ["local", "system", "remote"])
def test_idx_files_are_checked_by_their_contents(publish, folder):
    pixels, labels = (
        np.arange(5 * 2 * 3, dtype=np.uint8).reshape(5, 2, 3),
        np.arange(5, dtype=np.uint8),
    )
    for part, rows in (("train", slice(3)), ("t10k", slice(3, 5))):
        for kind, array in (("images-idx3", pixels), ("labels-idx1", labels)):
            content = idx(array[rows])
            publish(
                folder, f"mnist/{part}-{kind}-ubyte.gz", gzip.compress(content), checksum_of=content
            )
    train, test = load_images("mnist")
    assert train.x.tolist() == pixels[:3, None].tolist()
    assert test.x.tolist() == pixels[3:, None].tolist()
    assert (train.y.tolist(), test.y.tolist()) == ([0, 1, 2], [3, 4])


@pytest.mark.parametrize(
    "content", [b"not gzip", gzip.compress(bytes(100))[:-9]], ids=["plain", "cut"]
)
def test_a_damaged_idx_file_is_named(tmp_path, content):
    put(tmp_path / "local/mnist/train-images-idx3-ubyte.gz", content)
    with pytest.raises(DataError, match=r"train-images-idx3-ubyte\.gz does not match"):
        load_images("mnist")


def test_cifar_batches_are_read_in_order_with_channels_first(publish):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for label, name in [(9, "test_batch"), *((i, f"data_batch_{i}") for i in (3, 1, 5, 2, 4))]:
            record = bytes([label] + [10] * 1024 + [20] * 1024 + [30] * 1024)
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(record)
            archive.addfile(member, io.BytesIO(record))
    publish("remote", "cifar-10/cifar-10-binary.tar.gz", buffer.getvalue())
    train, test = load_images("cifar-10")
    assert (train.y.tolist(), test.y.tolist()) == ([1, 2, 3, 4, 5], [9])
    assert train.x.shape == (5, 3, 32, 32)
    assert train.x.mean((0, 2, 3)).tolist() == [10, 20, 30]
