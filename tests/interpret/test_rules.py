"""A printed rule says what its split does, in the table's names and units."""

import re

import numpy as np
import pandas as pd
import pytest
from table_cases import stump

from tel_triton.interpret import export_text
from tel_triton.sklearn import TELClassifier, TELRegressor

NUMBER = r"([-\d.e]+)"
RULE = re.compile(r"(.+) ([≥≤<>]) (\S+) ± (\S+)(.*)")
# A term of a sum, after its sign and coefficient. The first term has neither.
TERM = re.compile(r"(?:^|([+−]) (\S+) × )(.+?)(?= [+−] |$)")


def term_value(term, row, notes):
    """Evaluates a printed term, such as "clip(born, 1950, 1960)", for a row."""
    column = next(name for name in row.index if name in term)
    value = row[column]
    if term.endswith("is missing]"):
        return float(pd.isna(value))
    if pd.isna(value):
        return float(re.search(f"{re.escape(term)} = {NUMBER}", notes)[1])
    if " is " in term:
        return float(term == f"[{column} is {value}]")
    expression = term.strip("[]").replace(column, "x")
    return float(eval(expression, {"x": value, "clip": np.clip}))


def share_by_printed_rule(rule, row):
    """Works out, from the text alone, how much of a row takes the branch."""
    subject, relation, threshold, half_band, notes = RULE.fullmatch(rule).groups()
    hidden_terms = re.search(f"others add {NUMBER}", notes)
    total = float(hidden_terms[1]) if hidden_terms else 0.0
    for sign, coefficient, term in TERM.findall(subject):
        summand = float(coefficient or 1) * term_value(term, row, notes)
        total += -summand if sign == "−" else summand

    margin = total - float(threshold)
    if relation in "≤<":
        margin = -margin
    position_in_band = np.clip(margin / (2 * float(half_band)) + 0.5, 0, 1)
    return position_in_band**2 * (3 - 2 * position_in_band)


@pytest.mark.parametrize("max_terms", [2, None])
def test_printed_rules_reproduce_the_routing(model, patients, max_terms):
    rows = patients[: 8 + 40 // model.num_trees]
    printed_shares = []
    true_shares = []
    for _, row in rows.iterrows():
        for leaf in model.explain(row, max_terms=max_terms).leaves[:10]:
            for condition in leaf.conditions:
                # Skip the rules on categories, and those that state their share outright.
                if "±" in condition.rule and "% yes" not in condition.rule:
                    printed_shares.append(share_by_printed_rule(condition.rule, row))
                    true_shares.append(condition.degree)

    assert rows.isna().any(axis=None)
    assert any(0.1 < share < 0.9 for share in true_shares)
    # The tolerance is for the rounding of the printed numbers.
    np.testing.assert_allclose(printed_shares, true_shares, atol=0.05)


def test_rules_are_in_the_tables_names_and_units():
    rng = np.random.default_rng(0)
    income = rng.uniform(0, 1e5, 900)
    job = rng.choice(["a", "b", "c"], 900)
    y = np.where(job == "b", 0, np.where(income > 70_000, 200, 100))
    model = TELRegressor(1, 2, sparsity=1, hardness=1, max_steps=300, learning_rate=0.02)
    text = model.fit(pd.DataFrame({"income": income, "job": job}), y).export_text()

    assert re.match(r"job is (not )?b; 900 rows", text)
    assert float(re.search(r"income ≤ (\S+) ±", text)[1]) == pytest.approx(70_000, abs=1500)
    predictions = sorted(map(float, re.findall(r"predicts ([^;]+)", text)))
    assert [predictions[0], predictions[-2], predictions[-1]] == pytest.approx([0, 100, 200], abs=5)


def test_large_numbers_keep_the_digits_that_differ():
    table = pd.DataFrame({"day": 20200101.0 + np.arange(120) % 30})
    model = TELClassifier(2, 1, max_steps=20).fit(table, table.day > 20200112)
    assert "[day > 20200112.5]" in model.export_text(max_terms=None)
    assert "day = 20200103" in str(model.explain(table.iloc[2]))


def test_a_split_on_missing_values_says_so():
    table = pd.DataFrame({"lactate": [1.0, 2.0, 3.0, np.nan] * 20})
    model = TELClassifier(1, 1, sparsity=1, max_steps=20).fit(table, table.lactate.isna())
    expected = r"lactate is not missing; 80 rows\n.*yes: .* 60 rows; observed 0% True"
    assert re.match(expected, model.export_text())


def test_a_long_split_says_what_it_leaves_out():
    layer = stump([-1.0, 4.0, 2.0, 1.0], bias=-8.0, leaves=[1.0, -1.0])
    assert export_text(layer, max_terms=2, feature_names="abcd", logits=True).splitlines()[:3] == [
        "b + 0.5 × c ≥ 2 ± 0.12 (largest 2 of 4 terms, 75% of the weight)",
        "├─ yes: leaf 0: P(class 1) = 0.731",
        "└─ no: leaf 1: P(class 1) = 0.269",
    ]
    whole_rule = "x1 + 0.5 × x2 − 0.25 × x0 + 0.25 × x3 ≥ 2 ± 0.12\n"
    assert export_text(layer, max_terms=None).startswith(whole_rule)


@pytest.mark.parametrize(
    ("routing", "phrase"),
    [("smooth_step", "Within ±"), ("logistic", "over 95%"), ("hard", "one way")],
)
def test_the_last_line_describes_the_routing(routing, phrase):
    layer = stump([1.0], bias=0.0, leaves=[1.0, 2.0], routing=routing, gamma=0.3)
    lines = export_text(layer).splitlines()
    assert phrase in lines[-1]
    assert ("±" in lines[0]) == (routing != "hard")
