"""An explanation's two breakdowns add up to the prediction, in its numbers and in its text."""

import numpy as np
import pytest
from table_cases import random_layer, random_rows, stump

from tel_triton import leaf_probabilities
from tel_triton.interpret import explain, feature_importances
from tel_triton.sklearn import TELClassifier

# The characters at the start of a printed line that hold its amount.
AMOUNT_WIDTH = 11


def printed_amounts(breakdown):
    fields = [line[:AMOUNT_WIDTH] for line in breakdown.splitlines()[1:]]
    return [float(field) for field in fields if field.strip()]


def test_both_breakdowns_add_up_to_the_prediction(model, patients):
    table = patients[:6]
    is_classifier = isinstance(model, TELClassifier)
    outputs = model.decision_function(table) if is_classifier else model.predict(table)
    layer = model.layer_
    memberships = leaf_probabilities(model.encode(table), layer.split_weight, layer.split_bias)

    for index, output in enumerate(outputs):
        why = model.explain(table.iloc[index])
        np.testing.assert_allclose(why.output, output)
        np.testing.assert_allclose(sum(leaf.contribution for leaf in why.leaves), output)
        np.testing.assert_allclose(why.baseline + sum(why.contributions.values()), output)

        assert len(why.leaves) == memberships[index].count_nonzero()
        for leaf in why.leaves:
            assert leaf.degree == pytest.approx(memberships[index, leaf.tree, leaf.leaf].item())
            degrees = [condition.degree for condition in leaf.conditions]
            assert leaf.degree == pytest.approx(np.prod(degrees))
        if is_classifier:
            probabilities = [why.probabilities[label] for label in model.classes_]
            np.testing.assert_allclose(probabilities, model.predict_proba(table)[index])

        _, by_leaf, by_column = str(why).split("\n\n")
        for breakdown in (by_leaf, by_column):
            amounts = printed_amounts(breakdown)
            rounding = 1e-3 * np.abs(amounts).sum()
            assert sum(amounts) == pytest.approx(np.max(output), abs=rounding)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"routing": "hard"},
        {"routing": "logistic"},
        {"bias": False, "gamma": 3.0},
        {"sum_trees": False},
    ],
)
def test_a_bare_layer_is_explained_exactly(options):
    layer = random_layer(5, 3, 4, 3, **options)
    layer.split_weight.detach()[..., 2] = 0
    x = random_rows(20, 5).requires_grad_()

    def sum_of_trees(row):
        return layer(row).reshape(-1, 3).sum(0).detach()

    why = explain(layer, x[0], x)
    output = sum_of_trees(x[0])
    np.testing.assert_allclose(why.baseline, sum_of_trees(x.mean(0)))
    np.testing.assert_allclose(why.baseline + sum(why.contributions.values()), output)
    np.testing.assert_allclose(sum(leaf.contribution for leaf in why.leaves), output)
    assert (feature_importances(layer, x) == 0).tolist() == [False, False, True, False, False]


def test_contributions_are_in_proportion_to_the_terms_of_the_logit():
    why = explain(stump([1.0, 3.0], bias=-2.0, leaves=[8.0, 0.0]), [1.0, 1.0])
    assert why.baseline == 0
    assert why.contributions == {"x1": 6, "x0": 2}
