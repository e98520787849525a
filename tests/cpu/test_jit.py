"""The cache of compiled kernels, on a small package of its own beside a copy of jit.py."""

import importlib
import shutil
import sys
import types
from pathlib import Path

import numba
import pytest

from tel_triton.cpu import backend, jit


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (folder := tmp_path / "small_kernels").mkdir()
    shutil.copy(jit.__file__, folder)
    (folder / "inner.py").write_text(
        "from .jit import kernel\n@kernel\ndef inner(a): return a + 1\n"
    )
    (folder / "outer.py").write_text(
        "from .inner import inner, kernel\n@kernel\ndef outer(a): return 10 * inner(a)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    return folder


def start(argument=1):
    """Import the package afresh, as a new process would: the kernel's result, and whether it came from the cache."""
    try:
        outer = importlib.import_module("small_kernels.outer").outer
        return outer(argument), bool(outer.stats.cache_hits)
    finally:
        for name in [name for name in sys.modules if name.startswith("small_kernels")]:
            del sys.modules[name]


def test_an_edit_to_a_file_that_a_kernel_calls_into_rebuilds_it(folder):
    assert [start(), start(0.25), start(), start(0.25)] == [
        (20, False),
        (12.5, False),
        (20, True),
        (12.5, True),
    ]
    (folder / "inner.py").write_text((folder / "inner.py").read_text().replace("+ 1", "+ 2"))
    assert [start(), start()] == [(30, False), (30, True)]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:900] + b"????" + data[904:]],
)
def test_a_damaged_file_is_rebuilt(damage, folder):
    start()
    for path in (folder / "__pycache__").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert [start(), start()] == [(20, False), (20, True)]


def test_it_says_once_that_it_is_compiling_and_is_silent_from_the_cache(folder, caplog):
    assert [start(), start()] == [(20, False), (20, True)]
    (message,) = caplog.messages
    assert "compiling CPU kernels" in message


def test_it_runs_with_nowhere_to_write(folder, monkeypatch, caplog):
    (blocked := folder / "__pycache__").touch()  # a file where a folder should be stops even root
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(blocked))
    assert [start(), start()] == [(20, False), (20, False)]
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_it_runs_on_a_full_disk(folder, monkeypatch):
    def refuse(*_):
        raise OSError("no space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert start() == (20, False)


def test_kernels_use_nothing_that_the_cache_does_not_watch():
    modules = {
        name: module for name, module in sys.modules.items() if name.startswith("tel_triton")
    }
    inside = [module for name, module in modules.items() if name.startswith(backend.__package__)]
    outside = [module for module in modules.values() if module not in inside]
    kernels = [
        value.py_func
        for module in inside
        for value in vars(module).values()
        if hasattr(value, "py_func")
    ]
    assert len(kernels) > 20
    for function in kernels:
        for name in set(function.__code__.co_names) & set(function.__globals__):
            value = function.__globals__[name]
            is_library = isinstance(value, types.ModuleType) and value not in outside
            assert is_library or not any(
                value is other or vars(other).get(name) is value for other in outside
            ), name
