"""Reading a text, and holding parts of it out."""

import hashlib
import tracemalloc

import numpy as np
import pytest

from experiments import text
from experiments.text import Text, read_text, standard_library

# Three thousand distinct characters, in lines.
CLEAN = "".join(f"naïve {chr(0x4E00 + index)} 🌳\n" for index in range(3000))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_it_was_saved(encoding, line_end, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHARACTERS_PER_READ", 7)
    file = tmp_path / "saved.txt"
    file.write_text(CLEAN, encoding=encoding, newline=line_end)
    found = read_text(file)
    assert found.tokens.tobytes() == CLEAN.encode()
    assert found.sha256 == hashlib.sha256(CLEAN.encode()).hexdigest()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a few words", "too short"),
        (("café " * 99).encode("cp1252"), "not UTF-8"),
        (("tea " * 99).encode("utf-16"), "not UTF-8"),
        (("tea " * 99).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["missing", "empty", "only a mark", "short", "Windows-1252", "UTF-16", "unmarked UTF-16"],
)
def test_a_bad_file_is_named_in_one_line(contents, cause, smoke, tmp_path, capsys):
    file = tmp_path / "bad.txt"
    if contents is not None:
        file.write_bytes(contents)
    with pytest.raises(SystemExit, match=r"^1$"):
        smoke("transformer", tmp_path, "--text", str(file))
    (line,) = capsys.readouterr().err.splitlines()
    assert "bad.txt" in line
    assert cause in line


def test_a_text_is_refused_for_another_experiment(smoke, tmp_path, capsys):
    with pytest.raises(SystemExit):
        smoke("activations", tmp_path, "--text", __file__)
    assert "need the NAME transformer" in capsys.readouterr().err


def test_a_large_text_takes_little_more_memory_than_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "CHARACTERS_PER_READ", 2**14)
    file = tmp_path / "large.txt"
    file.write_text(("x" * 999 + "🌳\n") * 4000, encoding="utf-8")
    tracemalloc.start()
    try:
        read_text(file).windows(context=256)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * file.stat().st_size


@pytest.mark.parametrize("length", [180, 359, 1001, 20_011])
def test_the_three_parts_share_no_byte_and_no_window_crosses_a_gap(length):
    # Each token is its own position.
    parts = Text("positions", np.arange(length), "").windows(context=8)
    positions = np.concatenate([np.unique(part) for part in parts])
    assert len(positions) == len(set(positions)) > 0.95 * length
    for part in parts:
        assert part.size > 0
        assert (np.diff(part) == 1).all()
    assert len(np.unique(parts.test)) == len(np.unique(parts.validation)) <= length / 20


def test_the_standard_library_is_its_own_modules_in_order(tmp_path, monkeypatch):
    kept = ["abc.py", "json/decoder.py", "json/tool.py", "os.py"]
    others = ["site-packages/pip.py", "test/a.py", "json/tests/a.py", "mine.py", "json/notes.txt"]
    for name in [*others, *reversed(kept)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{name}\n")
    monkeypatch.setattr("sysconfig.get_path", lambda _: tmp_path)
    assert standard_library().tokens.tobytes().decode().split() == kept
