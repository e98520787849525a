"""What all commands do about a full disk, a read-only file, and a bug."""

import os
from contextlib import contextmanager

import pytest
import torch

from tel_triton.bench.cli import files
from tel_triton.bench.cli.errors import CommandError, reporting


@contextmanager
def little_room():
    """Make the system refuse to write more than 1,000 bytes to a file, as a full disk would."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_folder_with_no_room_is_named_before_the_work(tmp_path):
    with pytest.raises(CommandError, match="File too large") as caught, little_room():
        files.check_folder(tmp_path)
    assert str(tmp_path) in str(caught.value)
    assert not any(tmp_path.iterdir())


def test_running_out_of_room_midway_keeps_every_earlier_file(tmp_path):
    earlier = {"report.md": "earlier report", "plot.png": "earlier plot"}
    for name, text in earlier.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(CommandError), little_room(), files.drafting(tmp_path) as drafts:
        (drafts / "report.md").write_text("new")
        (drafts / "plot.png").write_bytes(bytes(2000))
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == earlier


@pytest.mark.parametrize("name", [".", "results.csv"])
def test_what_is_read_only_is_not_replaced(tmp_path, name):
    file = tmp_path / "results.csv"
    file.write_text("earlier")
    (tmp_path / name).chmod(0o555)
    if os.access(tmp_path / name, os.W_OK):
        pytest.skip("this user may write anywhere")
    with pytest.raises(CommandError, match="read-only"):
        files.write_text(file, "new")
    assert file.read_text() == "earlier"


def test_a_failed_allocation_is_one_line_but_a_bug_keeps_its_traceback(capsys):
    with pytest.raises(SystemExit, match=r"^1$"), reporting("program"):
        torch.empty(2**60)
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("program: out of memory")

    with pytest.raises(RuntimeError), reporting("program"):
        torch.ones(2) @ torch.ones(3)
