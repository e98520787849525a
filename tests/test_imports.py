"""The package's structure: imports point one way, and private API is kept in one file.

Imports inside functions count like any other.
"""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest
import torch
from cases import python

import tel_triton

PACKAGE = Path(tel_triton.__file__).parent
MAX_FILES_IN_A_FOLDER = 16

# The package's modules and folders, from top to bottom. Each may import only from itself and from
# the rows below its own.
LAYERS = [
    ["__main__"],
    ["bench"],
    ["sklearn"],
    ["interpret", "greedy", "datasets"],
    ["__init__"],
    ["schedule"],
    ["groups", "hierarchy", "optimizer"],
    ["layer"],
    ["_layer", "diagnostics"],
    ["functional"],
    ["_ops"],
    ["dispatch", "reference"],
    ["kernels", "cpu"],
    ["problem"],
    ["routing"],
    ["checks", "plot_style", "source_hash"],
]

# The same inside `kernels`, where "." stands for all the files directly in that folder.
KERNEL_LAYERS = [["."], ["dense"], ["sparse"], ["common"], ["runtime"]]


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


FILES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imported_names(module):
    """The absolute name of everything that a module imports. `from a import b` gives "a.b"."""
    path = FILES[module]
    package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{source}.{alias.name}" for alias in node.names)
    return names


def imported_modules(module):
    """The package's modules that this one imports, or imports a name from."""
    modules = set()
    for name in imported_names(module):
        modules.add(name if name in FILES else name.rpartition(".")[0])
    return modules & FILES.keys()


IMPORTS = {module: imported_modules(module) for module in FILES}


def place_in_package(module):
    """The entry of `LAYERS` that holds this module."""
    return FILES[module].relative_to(PACKAGE).with_suffix("").parts[0]


def place_in_kernels(module):
    """The entry of `KERNEL_LAYERS` that holds this module, or None if it is outside `kernels`."""
    folders = FILES[module].relative_to(PACKAGE).parent.parts
    if folders[:1] != ("kernels",):
        return None
    return folders[1] if len(folders) > 1 else "."


# The direction of imports.


def test_no_modules_import_one_another_in_a_circle():
    # `dispatch` imports this inside a function, so finding it shows that such imports are seen.
    assert "tel_triton.kernels.runtime.device" in IMPORTS["tel_triton.dispatch"]
    # If there is a circle, this raises an error that names it.
    TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize(
    ("layers", "place_of"),
    [(LAYERS, place_in_package), (KERNEL_LAYERS, place_in_kernels)],
    ids=["package", "kernels"],
)
def test_imports_point_down_the_layers(layers, place_of):
    row_of = {place: row for row, places in enumerate(layers) for place in places}
    assert row_of.keys() == set(map(place_of, FILES)) - {None}

    wrong_way = []
    for module, imports in IMPORTS.items():
        for imported in imports:
            source = place_of(module)
            target = place_of(imported)
            if source is None or target is None or source == target:
                continue
            if row_of[target] <= row_of[source]:
                wrong_way.append(f"{module} imports {imported}")
    assert wrong_way == []


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [
        # It handles pruned and parametrized weights as the layer does.
        ("interpret", {"plot_style", "_layer"}),
        # An estimator predicts by a CPU kernel of its own.
        ("sklearn", {"interpret", "greedy", "cpu"}),
    ],
)
def test_the_tools_for_tables_otherwise_use_only_the_public_names(folder, allowed):
    used = set()
    for module, imports in IMPORTS.items():
        if place_in_package(module) == folder:
            used.update(map(place_in_package, imports))
    assert used <= {"__init__", folder, *allowed}


def test_no_folder_is_crowded():
    counts = Counter(path.parent for path in FILES.values())
    assert [folder for folder in counts if counts[folder] > MAX_FILES_IN_A_FOLDER] == []


# Other packages' private names.

TORCH_INTERNALS = "tel_triton._ops.torch_internals"


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def modules_that_match(pattern):
    return [module for module, path in FILES.items() if re.search(pattern, path.read_text())]


def modules_that_import_private_names_of(package):
    modules = set()
    for module in FILES:
        for name in imported_names(module):
            parts = name.split(".")
            if parts[0] == package and any(map(is_private, parts)):
                modules.add(module)
    return modules


def test_pytorchs_private_modules_and_functions_are_used_in_one_file():
    assert modules_that_match(r"\b(torch|forward_ad|nn)(\.\w+)*\._[A-Za-z]") == [TORCH_INTERNALS]
    assert modules_that_import_private_names_of("torch") == {TORCH_INTERNALS}


def test_private_attributes_of_tensors_and_autograd_nodes_are_used_in_one_file():
    """They are recognised by name, on any object but `self`."""
    node = torch.ones(1, requires_grad=True).exp().grad_fn
    names = {name for name in (*dir(torch.Tensor), *dir(node)) if is_private(name)}
    # PyTorch documents these two as the way to read a sparse tensor that is not coalesced.
    names -= {"_indices", "_values"}
    alternatives = "|".join([*sorted(names), r"_dynamo_\w+"])
    assert modules_that_match(rf"(?<!\bself)\.({alternatives})\b") == [TORCH_INTERNALS]


def test_scikit_learns_private_modules_are_not_imported():
    assert modules_that_import_private_names_of("sklearn") == set()


# What importing the package needs.

TRAIN_WITHOUT_TRITON = """
import sys

sys.modules["triton"] = None  # makes importing it fail

import torch
import tel_triton

assert not {"numba", "sklearn", "pandas", "matplotlib"} & set(sys.modules)
layer = tel_triton.TreeEnsemble(3, 2)
layer(torch.randn(4, 3)).sum().backward()
assert layer.split_weight.grad.any()
"""


def test_the_package_loads_no_slow_dependency_and_trains_without_triton():
    python("-c", TRAIN_WITHOUT_TRITON)
