"""A whole tree as text."""

import pytest
from sklearn.datasets import load_iris
from sklearn.tree import DecisionTreeClassifier
from table_cases import random_layer

from tel_triton import TreeEnsemble
from tel_triton.interpret import export_text


def test_a_converted_tree_reads_as_the_original():
    x, y = load_iris(return_X_y=True)
    width = x[:, 3:]
    cart = DecisionTreeClassifier(max_depth=2, random_state=0).fit(width, y)
    layer = TreeEnsemble.from_sklearn(cart)
    assert export_text(layer, width, y, feature_names=["width"], class_names="SEV").split("\n") == [
        "width ≤ 0.8; 150 rows",
        "├─ yes: leaf 0: predicts S 1, E 0, V 0; 50 rows; observed 100% S, 0% E, 0% V",
        "└─ no: width ≤ 1.75; 100 rows",
        "   ├─ yes: leaf 2: predicts S 0, E 0.90741, V 0.092593; 54 rows; "
        "observed 0% S, 91% E, 9% V",
        "   └─ no: leaf 3: predicts S 0, E 0.021739, V 0.97826; 46 rows; "
        "observed 0% S, 2% E, 98% V",
        "",
        "Each row goes one way.",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"tree": 2}, "tree must be from 0 to 1"), ({"max_terms": 0}, "max_terms")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        export_text(random_layer(3, 2, 2, 7), **options)
