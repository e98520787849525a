"""The cache of compiled kernels, tried on a small package that has a copy of jit.py."""

import ast
import importlib
import shutil
import sys
from importlib.util import resolve_name
from pathlib import Path

import numba
import numpy as np
import pytest

import tel_triton
from tel_triton import source_hash
from tel_triton.cpu import jit, threads
from tel_triton.cpu.codegen import openmp

COMPILED = "compiled"
CACHED = "cached"


def kernel_source(name, result, imports=""):
    """A module with one kernel, `name(a)`, which returns the expression `result`."""
    return f"from small.cpu.jit import kernel\n{imports}\n@kernel\ndef {name}(a): return {result}\n"


@pytest.fixture
def package(tmp_path, monkeypatch):
    """The package `small`. In `cpu/`, the kernel outer(a) returns 10 * inner(a) = 10 * (a + 1)."""
    package = tmp_path / "small"
    (package / "cpu").mkdir(parents=True)
    shutil.copy(source_hash.__file__, package)
    shutil.copy(jit.__file__, package / "cpu")
    write(package / "cpu/inner.py", kernel_source("inner", "a + 1"))
    write(
        package / "cpu/outer.py",
        kernel_source("outer", "10 * inner(a)", "from .inner import inner"),
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    yield package
    forget_package()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def forget_package():
    for name in list(sys.modules):
        if name.partition(".")[0] == "small":
            del sys.modules[name]


def import_afresh(module):
    """Import a module of `small` as a new process would."""
    forget_package()
    importlib.invalidate_caches()
    return importlib.import_module(f"small.{module}")


def call_outer(argument=1, module="cpu.outer"):
    """The result of the module's kernel `outer` in a new process, and where its code came from."""
    outer = import_afresh(module).outer
    result = outer(argument)
    return result, CACHED if outer.stats.cache_hits else COMPILED


def test_each_signature_is_cached(package):
    assert call_outer(1) == (20, COMPILED)
    assert call_outer(0.25) == (12.5, COMPILED)
    assert call_outer(1) == (20, CACHED)
    assert call_outer(0.25) == (12.5, CACHED)


@pytest.mark.parametrize(
    ("outer_module", "inner_module"),
    [
        pytest.param("cpu.outer", "cpu.inner", id="beside it"),
        pytest.param("cpu.outer", "cpu.below.inner", id="in a subfolder"),
        pytest.param("cpu.below.outer", "cpu.inner", id="above it in cpu"),
        pytest.param("other.outer", "cpu.below.inner", id="in cpu, from another folder"),
        pytest.param("other.outer", "other.inner", id="beside it in another folder"),
        pytest.param("other.outer", "other.below.inner", id="below another folder"),
    ],
)
def test_an_edit_to_a_file_that_a_kernel_calls_compiles_it_again(
    outer_module, inner_module, package
):
    outer_path = package / f"{outer_module.replace('.', '/')}.py"
    inner_path = package / f"{inner_module.replace('.', '/')}.py"
    imports = f"from small.{inner_module} import inner"
    write(outer_path, kernel_source("outer", "10 * inner(a)", imports))
    write(inner_path, kernel_source("inner", "a + 1"))
    assert call_outer(module=outer_module) == (20, COMPILED)
    assert call_outer(module=outer_module) == (20, CACHED)

    edit(inner_path, "a + 1", "a + 2")
    assert call_outer(module=outer_module) == (30, COMPILED)
    assert call_outer(module=outer_module) == (30, CACHED)


def test_an_edit_to_another_folder_leaves_the_kernels_of_cpu_cached(package):
    assert call_outer() == (20, COMPILED)
    write(package / "other/module.py", "")
    assert call_outer() == (20, CACHED)


@pytest.mark.skipif(not threads.HAS_OPENMP, reason="needs OpenMP")
def test_an_edit_to_a_kernel_outside_cpu_compiles_its_team_again(package, monkeypatch):
    """The team's launcher is defined in `cpu/`, but has the kernel compiled into it."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(package.parent / "cache"))
    path = package / "other/fill.py"
    write(
        path,
        "from small.cpu.jit import kernel\n@kernel\ndef fill(part, parts, out): out[part] = 1\n",
    )

    def fill_by_team():
        fill = import_afresh("other.fill").fill
        monkeypatch.setattr(openmp, "wrapping_kernel", sys.modules["small.cpu.jit"].wrapping_kernel)
        launch = openmp.team_launcher(fill)
        out = np.zeros(2)
        launch(2, (2, out))
        return out.tolist(), CACHED if launch.stats.cache_hits else COMPILED

    assert fill_by_team() == ([1, 1], COMPILED)
    assert fill_by_team() == ([1, 1], CACHED)
    edit(path, "= 1", "= 2")
    assert fill_by_team() == ([2, 2], COMPILED)


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="emptied"),
        pytest.param(lambda data: data[:-9], id="truncated"),
        pytest.param(lambda data: data[:900] + b"????" + data[904:], id="overwritten"),
    ],
)
def test_a_damaged_file_is_compiled_again(damage, package):
    call_outer()
    for path in (package / "cpu/__pycache__").iterdir():
        path.write_bytes(damage(path.read_bytes()))
    assert call_outer() == (20, COMPILED)
    assert call_outer() == (20, CACHED)


def test_it_says_once_that_it_is_compiling_and_is_silent_from_the_cache(package, caplog):
    assert call_outer() == (20, COMPILED)
    assert call_outer() == (20, CACHED)
    (message,) = caplog.messages
    assert "compiling CPU kernels" in message


def test_it_runs_with_nowhere_to_write(package, monkeypatch, caplog):
    # A file where a folder should be stops even root.
    blocked = package / "cpu/__pycache__"
    blocked.touch()
    monkeypatch.setenv("HOME", str(blocked))
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    assert call_outer() == (20, COMPILED)
    assert call_outer() == (20, COMPILED)
    assert "NUMBA_CACHE_DIR" in caplog.text


def test_it_runs_on_a_full_disk(package, monkeypatch):
    def refuse(path, data):
        raise OSError("no space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert call_outer() == (20, COMPILED)


def modules_with_kernels():
    """Each module of the package that defines a CPU kernel, with its syntax tree."""
    root = Path(tel_triton.__file__).parent
    for path in root.rglob("*.py"):
        source = path.read_text()
        if "\n@kernel\n" in source:
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            yield importlib.import_module(name), ast.parse(source)


def unwatched_names(module, syntax):
    """The names that a module imports from those parts of the package that its cache ignores."""
    watched_prefixes = ("tel_triton.cpu.", f"{module.__package__}.")
    names = set()
    for statement in ast.walk(syntax):
        if not isinstance(statement, ast.ImportFrom):
            continue
        source = resolve_name("." * statement.level + (statement.module or ""), module.__package__)
        for alias in statement.names:
            full_name = f"{source}.{alias.name}"
            if full_name.startswith("tel_triton.") and not full_name.startswith(watched_prefixes):
                names.add(alias.asname or alias.name)
    return names


def test_kernels_use_nothing_that_the_cache_does_not_watch():
    kernel_count = 0
    for module, syntax in modules_with_kernels():
        unwatched = unwatched_names(module, syntax)
        for value in vars(module).values():
            is_kernel = isinstance(value, numba.core.dispatcher.Dispatcher)
            if is_kernel and value.py_func.__module__ == module.__name__:
                kernel_count += 1
                assert not unwatched.intersection(value.py_func.__code__.co_names), value
    assert kernel_count > 20
