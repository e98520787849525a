"""The code that a script runs: its own, and that of every file in this repository that it imports, however far."""

import ast
import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
# These count whether or not they are imported, since a backend is loaded at its first use.
BACKENDS = ("tel_triton/cpu/**/*.py", "tel_triton/kernels/**/*.py", "tel_triton/kernels/*.json")
# These never count. A budget reaches a trial only through its settings, and the rest only draw.
IGNORED = (
    "experiments/budgets.py",
    "tel_triton/*/*_figure.py",
    "tel_triton/*/drawing.py",
    "tel_triton/plot_style.py",
)


class Code(NamedTuple):
    digest: str
    imports: set[str]  # other packages' modules too


def fingerprint(script: Path) -> Code:
    """Comments, docstrings and layout do not change the digest."""
    found: dict[Path, Code] = {}
    waiting = [script, *(file for pattern in BACKENDS for file in ROOT.glob(pattern))]
    while waiting:
        file = waiting.pop()
        if file not in found and file.is_file() and not any(map(file.match, IGNORED)):
            found[file] = _read(file.relative_to(ROOT), file.read_bytes())
            modules = [ROOT.joinpath(*name.split(".")) for name in found[file].imports]
            waiting += [
                each
                for module in modules
                for each in (module.with_suffix(".py"), module / "__init__.py")
            ]
    digests = " ".join(found[file].digest for file in sorted(found))
    return Code(_digest(digests.encode()), set().union(*(code.imports for code in found.values())))


@cache
def _read(file: Path, source: bytes) -> Code:
    if file.suffix != ".py":
        return Code(_digest(source), set())
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return Code(_digest(ast.dump(tree).encode()), set(_imports(tree, ".".join(file.parent.parts))))


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """`from a.b import c` may run a, a.b and a.b.c."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = ""
            if isinstance(node, ast.ImportFrom):
                prefix = resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names:
                parts = (prefix + alias.name).split(".")
                yield from (".".join(parts[: end + 1]) for end in range(len(parts)))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
