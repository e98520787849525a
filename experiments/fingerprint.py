"""A hash of the code that a script runs, by which the journal tells whether a trial is still valid.

That code is the script, the backends, and every file of this repository that those import, however
indirectly. Imports are found by reading `import` statements, so a module that is loaded by name or
lies outside the repository is missed.
"""

import ast
from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from tel_triton.source_hash import SUFFIXES, combine, hash_contents

ROOT = Path(__file__).parents[1]

# A backend is loaded by name at its first use, so every source file in or below these counts.
BACKEND_FOLDERS = ("tel_triton/cpu", "tel_triton/kernels")

# These never count. Budgets and sizes reach a trial only through the trial's settings, and the
# other files only draw. A star also matches slashes, so the patterns hold at any depth.
IGNORED = (
    "experiments/budgets.py",
    "experiments/builtin/language/sizes.py",
    "tel_triton/*_figure.py",
    "tel_triton/*/drawing.py",
    "tel_triton/plot_style.py",
)


class Fingerprint(NamedTuple):
    """What identifies some code.

    Attributes:
        digest: A hash that comments, docstrings and layout do not change.
        imports: The names of all the modules that the code imports, other packages' included.
    """

    digest: str
    imports: set[str]


def fingerprint(script: Path) -> Fingerprint:
    """The fingerprint of all the code that a script runs.

    Args:
        script: A file in the repository. If it does not exist, only the backends count.
    """
    digests: dict[str, str] = {}
    imports: set[str] = set()
    to_visit = [script, *_backend_files()]
    while to_visit:
        file = to_visit.pop()
        if not file.is_file():
            continue
        path = file.relative_to(ROOT)
        name = path.as_posix()
        if name in digests or any(fnmatch(name, pattern) for pattern in IGNORED):
            continue

        own = _fingerprint_of_file(path, file.read_bytes())
        digests[name] = own.digest
        imports |= own.imports
        for module in own.imports:
            to_visit.extend(_possible_files(module))
        # Importing a file also runs the `__init__.py` of each package that holds it.
        for package in path.parents[:-1]:
            to_visit.append(ROOT / package / "__init__.py")
    return Fingerprint(combine(digests), imports)


def _backend_files() -> Iterator[Path]:
    for folder in BACKEND_FOLDERS:
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in SUFFIXES:
                yield file


def _possible_files(module: str) -> tuple[Path, Path]:
    """Where a module is, if it belongs to this repository."""
    stem = ROOT.joinpath(*module.split("."))
    return stem.with_suffix(".py"), stem / "__init__.py"


@cache
def _fingerprint_of_file(path: Path, contents: bytes) -> Fingerprint:
    """One file's own fingerprint. Its path is relative to the repository."""
    if path.suffix != ".py":
        return Fingerprint(hash_contents(contents), set())

    # The syntax tree holds neither comments nor layout.
    tree = ast.parse(contents)
    _remove_docstrings(tree)
    digest = hash_contents(ast.dump(tree).encode())

    package = ".".join(path.parent.parts)
    imports: set[str] = set()
    for name in _imported_names(tree, package):
        imports.update(_with_parents(name))
    return Fingerprint(digest, imports)


def _remove_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        if not isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            continue
        if ast.get_docstring(node):
            del node.body[0]


def _imported_names(tree: ast.Module, package: str) -> Iterator[str]:
    """The absolute names in all import statements. `from a.b import c` gives "a.b.c"."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            written_name = "." * node.level + (node.module or "")
            module = resolve_name(written_name, package)
            for alias in node.names:
                yield f"{module}.{alias.name}"


def _with_parents(name: str) -> list[str]:
    """The modules that importing a name may run: "a", "a.b" and "a.b.c" for "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]
