"""Imports point one way, those inside functions included."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import tel_triton

PACKAGE = Path(tel_triton.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports(module):
    """The package's modules that this one imports, or imports a name from."""
    package = ".".join(FILES[module].relative_to(PACKAGE.parent).parts[:-1])
    found = set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            found |= {
                name if (name := f"{source}.{alias.name}") in FILES else source
                for alias in node.names
            }
    return found & FILES.keys()


def test_no_modules_import_one_another_in_a_circle():
    graph = {module: imports(module) for module in FILES}
    assert (
        "tel_triton._layer.sklearn_import" in graph["tel_triton.layer"]
    )  # an import inside a method
    TopologicalSorter(graph).prepare()  # its error names the circle


@pytest.mark.parametrize(
    ("package", "allowed"),
    [
        ("interpret", {"style"}),
        ("sklearn", {"interpret", "greedy", "cpu"}),
    ],  # an estimator predicts by a CPU kernel
)
def test_the_table_tools_stand_on_the_public_layer(package, allowed):
    used = {
        name
        for module in FILES
        if module.startswith(f"tel_triton.{package}")
        for name in imports(module)
    }
    assert {name.split(".")[1] for name in used - {"tel_triton"}} <= {package, *allowed}


def test_pytorchs_private_names_are_used_in_one_file():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[A-Za-z]")
    assert sorted(module for module, path in FILES.items() if private.search(path.read_text())) == [
        "tel_triton._ops.operators",
        "tel_triton._ops.torch_internals",
    ]


def test_scikit_learns_private_modules_are_left_alone():
    for path in FILES.values():
        sources = [
            node.module or ""
            for node in ast.walk(ast.parse(path.read_text()))
            if hasattr(node, "module")
        ]
        assert [
            source for source in sources if source.startswith("sklearn") and "._" in source
        ] == []
