"""Which models and names the functions take, and that a bare layer needs no table library."""

import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier
from table_cases import random_layer

from tel_triton.interpret import export_text
from tel_triton.sklearn import TELClassifier


def test_repeated_feature_names_are_refused():
    with pytest.raises(ValueError, match="3 different names"):
        export_text(random_layer(3, 2, 2, 7), feature_names="aab")


def test_an_unknown_keyword_is_refused():
    with pytest.raises(TypeError, match="features"):
        export_text(random_layer(3, 2, 2, 7), features="abc")


def test_another_kind_of_model_is_refused():
    with pytest.raises(TypeError, match="DecisionTreeClassifier"):
        export_text(DecisionTreeClassifier())


def test_an_unfitted_estimator_is_refused():
    with pytest.raises(NotFittedError, match="not fitted"):
        TELClassifier().export_text()


def test_importing_the_package_loads_no_heavy_library():
    code = (
        "import sys, tel_triton.interpret\n"
        "print({'sklearn', 'pandas', 'matplotlib'} & set(sys.modules))"
    )
    repository = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", code], cwd=repository, text=True)
    assert output.strip() == "set()"
