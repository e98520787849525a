"""Rules, pictures and explanations say what the model does."""

import re

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.tree import DecisionTreeClassifier
from torch.nn.utils.prune import l1_unstructured

from tel_triton import TreeEnsemble, leaf_probabilities
from tel_triton.interpret import (
    explain,
    export_text,
    feature_importances,
    plot_tree,
    prune,
    shrink_splits,
    structure,
)
from tel_triton.sklearn import TELClassifier, TELRegressor


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def patients():
    rng, rows = np.random.default_rng(0), 500
    table = pd.DataFrame(
        {
            "born": rng.normal(1960, 12, rows),
            "dose $ per $": rng.lognormal(-6, 0.5, rows),
            "smoker": rng.choice(["never", "former", "current"], rows),
            "noise": rng.random(rows),
        }
    )
    risk = (1960 - table.born) / 8 + 400 * table["dose $ per $"] + 2 * (table.smoker == "current")
    return table.mask(rng.random(table.shape) < 0.1), risk + rng.normal(0, 0.5, rows)


@pytest.fixture(scope="module", params=["tree", "classes", "regressor", "two targets"])
def model(request, patients):
    table, risk = patients
    estimator, y = {
        "tree": (TELClassifier(1, 3), np.where(risk > 2, "ill", "well")),
        "classes": (TELClassifier(16, 2), np.digitize(risk, [-1, 0.5, 1.5, 2.5, 4])),
        "regressor": (TELRegressor(3, 3), 100 + 10 * risk),
        "two targets": (TELRegressor(1, 2), np.column_stack([risk, risk**2])),
    }[request.param]
    return estimator.set_params(max_steps=80, learning_rate=0.02).fit(table, y)


def random_layer(*shape, **options):
    layer = TreeEnsemble(*shape, dtype=torch.float64, **options)
    generator = torch.Generator().manual_seed(0)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.4, generator=generator)
    return layer


def stump(weight, bias, leaves, **options):
    layer = TreeEnsemble(len(weight), 1, 1, 1, **options)
    for parameter, values in zip(layer.parameters(), (weight, bias, leaves), strict=True):
        parameter.detach().flatten().copy_(torch.tensor(values))
    return layer


def as_a_reader_would(rule, row):
    """Work out from a printed sum and a row how much of the row takes the branch."""
    total, relation, threshold, band, notes = re.fullmatch(
        r"(.+) ([≥≤<>]) (\S+) ± (\S+)(.*)", rule
    ).groups()
    value = float(rest[1]) if (rest := re.search(r"others add ([-\d.e]+)", notes)) else 0.0
    for sign, factor, term in re.findall(r"(?:^|([+−]) (\S+) × )(.+?)(?= [+−] |$)", total):
        column = next(name for name in row.index if name in term)
        if term.endswith("is missing]"):
            number = pd.isna(row[column])
        elif pd.isna(row[column]):
            number = float(re.search(re.escape(term) + r" = ([-\d.e]+)", notes)[1])
        elif " is " in term:
            number = term == f"[{column} is {row[column]}]"
        else:
            number = eval(
                term.strip("[]").replace(column, "x"), {"x": row[column], "clip": np.clip}
            )
        value += number * float(factor or 1) * (-1 if sign == "−" else 1)
    u = np.clip(
        (value - float(threshold)) / float(band) / 2 * (1 if relation in "≥>" else -1) + 0.5, 0, 1
    )
    return u * u * (3 - 2 * u)


@pytest.mark.parametrize("max_terms", [2, None])
def test_printed_rules_reproduce_the_routing(model, patients, max_terms):
    rows = [row for _, row in patients[0][: 8 + 40 // model.num_trees].iterrows()]
    checks = [
        (as_a_reader_would(condition.rule, row), condition.degree)
        for row in rows
        for leaf in model.explain(row, max_terms=max_terms).leaves[:10]
        for condition in leaf.conditions
        if "±" in condition.rule and "% yes" not in condition.rule
    ]
    assert any(row.isna().any() for row in rows)
    assert any(0.1 < degree < 0.9 for _, degree in checks)
    np.testing.assert_allclose(
        *zip(*checks, strict=True), atol=0.05
    )  # the numbers are rounded for print


def test_both_accounts_add_up_to_the_prediction(model, patients):
    table = patients[0][:6]
    outputs = getattr(model, "decision_function", model.predict)(table)
    layer = model.layer_
    memberships = leaf_probabilities(
        model.encode(table), layer.split_weight, layer.split_bias
    ).detach()
    for index, output in enumerate(outputs):
        why = model.explain(table.iloc[index])
        np.testing.assert_allclose(why.output, output)
        np.testing.assert_allclose(sum(leaf.contribution for leaf in why.leaves), output)
        np.testing.assert_allclose(why.baseline + sum(why.contributions.values()), output)
        assert len(why.leaves) == memberships[index].count_nonzero()
        for leaf in why.leaves:
            assert leaf.degree == pytest.approx(memberships[index, leaf.tree, leaf.leaf].item())
            assert leaf.degree == pytest.approx(np.prod([c.degree for c in leaf.conditions]))
        if isinstance(model, TELClassifier):
            probabilities = [why.probabilities[label] for label in model.classes_]
            np.testing.assert_allclose(probabilities, model.predict_proba(table)[index])
        for account in str(why).split("\n\n")[1:]:
            printed = [float(line[:11]) for line in account.splitlines()[1:] if line[:11].strip()]
            assert sum(printed) == pytest.approx(np.max(output), abs=1e-3 * np.abs(printed).sum())


def test_a_row_may_come_in_any_form(model, patients):
    table = patients[0]
    index = table.smoker.isna().argmax()
    row = table.iloc[index]
    forms = table.iloc[[index]], row, row[::-1], row.to_dict(), row.tolist(), row.to_numpy()
    assert len({str(model.explain(form)) for form in forms}) == 1
    with pytest.raises(ValueError, match="one row"):
        model.explain(table)
    with pytest.raises(ValueError, match="noise"):
        model.explain(row.drop("noise"))


def test_importances_rank_noise_last(model, patients):
    assert model.feature_importances_.argmin() == 3
    np.testing.assert_allclose(
        feature_importances(model, patients[0]), model.feature_importances_, atol=1e-5
    )


def test_importances_count_repeated_rows():
    rng, x = np.random.default_rng(0), np.zeros((5000, 2))
    x[:1000, 0], x[1000:, 1] = rng.normal(size=1000), np.arange(4000) % 2
    model = TELRegressor(1, 2, max_steps=40).fit(x, x.sum(1))
    pieces = [
        feature_importances(model, rows)
        for rows in (x, np.concatenate([x[:1000:10], x[1000:1400]]))
    ]
    np.testing.assert_allclose([model.feature_importances_] * 2, pieces, atol=0.05)


def test_importances_find_a_rare_column_that_decides_its_rows():
    x = np.column_stack(
        [np.tile([-1.0, 1.0], 2000), np.isin(np.arange(4000), [3, 1002, 2003, 3002])]
    )
    layer = TreeEnsemble(
        2, 1, 2, 1, routing="hard"
    )  # sign(x0) + 1000 × x1, to which both contribute 1 on average
    for parameter, values in zip(
        layer.parameters(), ([1, 0, 0, 1], [0, -0.5], [1, -1, 1000, 0]), strict=True
    ):
        parameter.detach().flatten().copy_(torch.tensor(values))
    np.testing.assert_allclose(feature_importances(layer, x), [0.5, 0.5], atol=0.02)


def test_leaves_account_for_every_row(model, patients):
    for table, rows in ((None, 500), (patients[0][:70], 70)):
        supports = re.findall(r"leaf \d+: .*; ([\d.]+) rows?", model.export_text(table, tree=0))
        assert sum(map(float, supports)) == pytest.approx(rows, abs=0.4)


def test_text_is_in_the_tables_names_and_units():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"income": rng.uniform(0, 1e5, 900), "job": rng.choice(["a", "b", "c"], 900)}
    )
    y = np.where(table.job == "b", 0, np.where(table.income > 70_000, 200, 100))
    text = (
        TELRegressor(1, 2, sparsity=1, hardness=1, max_steps=300, learning_rate=0.02)
        .fit(table, y)
        .export_text()
    )
    assert re.match(r"job is (not )?b; 900 rows", text)
    assert float(re.search(r"income ≤ (\S+) ±", text)[1]) == pytest.approx(70_000, abs=1500)
    predictions = sorted(map(float, re.findall(r"predicts ([^;]+)", text)))
    assert [predictions[0], predictions[-2], predictions[-1]] == pytest.approx([0, 100, 200], abs=5)


def test_large_numbers_keep_the_digits_that_differ():
    table = pd.DataFrame({"day": 20200101.0 + np.arange(120) % 30})
    model = TELClassifier(2, 1, max_steps=20).fit(table, table.day > 20200112)
    assert "[day > 20200112.5]" in model.export_text(max_terms=None)
    assert "day = 20200103" in str(model.explain(table.iloc[2]))


@pytest.mark.parametrize("num_trees", [1, 4])
def test_targets_that_differ_in_late_digits_print_apart(num_trees):
    table = pd.DataFrame({"latitude": 47.123456 + 1e-8 * np.arange(200)})
    model = TELRegressor(num_trees, 2, max_steps=40).fit(table, 1.7e9 + np.arange(200) // 50)
    text, why = model.export_text(tree=0, max_terms=None), model.explain(table.iloc[199])
    for label in ("(?:predicts|adds)", "observed mean"):
        values = re.findall(rf"{label} ([^;\n]+)", text)
        assert len(set(values)) >= 3
    assert float(str(why).split()[1]) == pytest.approx(why.output, abs=0.5)
    assert "latitude = 47.12345799" in str(why)


def test_rare_probabilities_print_apart():
    layer = stump([1.0], [0.0], [-8.0, -9.0])
    assert re.findall(r"= (\S+)", export_text(layer, logits=True)) == ["0.00034", "0.00012"]


def test_one_path_of_a_deep_tree_costs_its_own_nodes(monkeypatch):
    layer, logits = random_layer(3, 1, 1, 17, gamma=1e-6), []
    row = torch.full((3,), 0.1, dtype=torch.float64)

    def counting(logit, *arguments, **options):
        logits.append(logit.numel())
        return leaf_probabilities(logit, *arguments, **options)

    monkeypatch.setattr(structure, "leaf_probabilities", counting)
    why = explain(layer, row)
    assert why.output == pytest.approx(layer(row).item())
    assert why.baseline + sum(why.contributions.values()) == pytest.approx(why.output)
    with pytest.raises(ValueError, match="at most 64 leaves"):
        plot_tree(layer, x="never read")
    assert sum(logits) < 2**17 / 100


def test_a_split_on_a_gap_says_so():
    table = pd.DataFrame({"lactate": [1.0, 2.0, 3.0, np.nan] * 20})
    text = (
        TELClassifier(1, 1, sparsity=1, max_steps=20).fit(table, table.lactate.isna()).export_text()
    )
    assert re.match(r"lactate is not missing; 80 rows\n.*yes: .* 60 rows; observed 0% True", text)


def test_a_long_split_says_what_it_leaves_out():
    layer = stump([-1.0, 4.0, 2.0, 1.0], [-8.0], [1.0, -1.0])
    assert export_text(layer, max_terms=2, feature_names="abcd", logits=True).splitlines()[:3] == [
        "b + 0.5 × c ≥ 2 ± 0.12 (largest 2 of 4 terms, 75% of the weight)",
        "├─ yes: leaf 0: P(class 1) = 0.731",
        "└─ no: leaf 1: P(class 1) = 0.269",
    ]
    assert export_text(layer, max_terms=None).startswith(
        "x1 + 0.5 × x2 − 0.25 × x0 + 0.25 × x3 ≥ 2 ± 0.12\n"
    )


def test_a_converted_tree_reads_as_the_original():
    iris = load_iris()
    tree = DecisionTreeClassifier(max_depth=2, random_state=0).fit(iris.data[:, 3:], iris.target)
    names = {"feature_names": ["width"], "class_names": "SEV"}
    assert export_text(
        TreeEnsemble.from_sklearn(tree), iris.data[:, 3:], iris.target, **names
    ).splitlines() == [
        "width ≤ 0.8; 150 rows",
        "├─ yes: leaf 0: predicts S 1, E 0, V 0; 50 rows; observed 100% S, 0% E, 0% V",
        "└─ no: width ≤ 1.75; 100 rows",
        "   ├─ yes: leaf 2: predicts S 0, E 0.90741, V 0.092593; 54 rows; observed 0% S, 91% E, 9% V",
        "   └─ no: leaf 3: predicts S 0, E 0.021739, V 0.97826; 46 rows; observed 0% S, 2% E, 98% V",
        "",
        "Each row goes one way.",
    ]


def test_a_bare_layer_reads_frames_by_name():
    layer, names = stump([1.0, 3.0], [-2.0], [8.0, 0.0]), {"feature_names": ["dose", "smoker"]}
    table = pd.DataFrame({"dose": [0.5, -0.5], "smoker": [True, False]})
    expected = str(explain(layer, [0.5, 1], table.to_numpy(float), **names))
    for row in (table[:1], table.iloc[0][::-1], {"smoker": True, "dose": 0.5}):
        assert str(explain(layer, row, table)) == expected
        assert str(explain(layer, row, table[["smoker", "dose"]], **names)) == expected
    assert export_text(layer, table, feature_names="ab").startswith("b + 0.333 × a")
    with pytest.raises(ValueError, match="smoker"):
        explain(layer, {"dose": 0.5}, table)


@pytest.mark.parametrize("y", [[0.0, 2.0, 2.0, 2.0], [[0], [2], [2], [2]], np.eye(3)[[0, 2, 2, 2]]])
def test_a_bare_layers_labels_may_come_in_any_form(y):
    assert "observed 25% a, 0% b, 75% c" in export_text(
        random_layer(1, 3, 1, 1), np.ones((4, 1)), y, class_names="abc"
    )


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
    x = torch.randn(
        20, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True
    )
    why = explain(layer, x[0], x)
    output, baseline = (layer(row).reshape(-1, 3).sum(0).detach() for row in (x[0], x.mean(0)))
    np.testing.assert_allclose(why.baseline, baseline)
    np.testing.assert_allclose(why.baseline + sum(why.contributions.values()), output)
    np.testing.assert_allclose(sum(leaf.contribution for leaf in why.leaves), output)
    assert (feature_importances(layer, x) == 0).tolist() == [False, False, True, False, False]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.utils.weight_norm,
        torch.nn.utils.parametrizations.weight_norm,
        torch.nn.utils.parametrizations.spectral_norm,
        lambda layer, name: l1_unstructured(layer, name, 0.5),
    ],
)
@pytest.mark.parametrize("name", ["split_weight", "leaf_weight"])
def test_wrapped_weights_are_read_as_they_are_now(wrap, name):
    layer = wrap(random_layer(5, 1, 2, 2), name)
    x = torch.randn(200, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    layer(x).square().mean().backward()
    torch.optim.Adam(layer.parameters(), lr=0.1).step()  # which leaves a hook's tensor stale
    before = {key: value.clone() for key, value in layer.state_dict().items()}
    why, text, pruned = (
        explain(layer, x[0], x),
        export_text(layer, x),
        prune(layer, x, min_rows=1e-9),
    )
    assert layer.training
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert why.output == pytest.approx(layer.eval()(x[0]).item())
    torch.testing.assert_close(pruned(x), layer(x))
    assert text == export_text(pruned, x)
    with pytest.raises(ValueError, match="would be lost"):
        shrink_splits(getattr(layer, name), 0.1)


def test_reading_leaves_each_part_of_a_layer_in_its_own_mode():
    layer = torch.nn.utils.parametrizations.spectral_norm(random_layer(5, 1, 2, 2), "split_weight")
    layer.parametrizations.eval()  # as one freezes its power iteration
    before = [module.training for module in layer.modules()]
    export_text(layer)
    assert [module.training for module in layer.modules()] == before


@pytest.mark.parametrize(
    ("routing", "key"), [("smooth_step", "Within ±"), ("logistic", "over 95%"), ("hard", "one way")]
)
def test_the_key_describes_the_routing(routing, key):
    rule, *_, last = export_text(
        stump([1.0], [0.0], [1.0, 2.0], routing=routing, gamma=0.3)
    ).splitlines()
    assert key in last
    assert ("±" in rule) == (routing != "hard")


def test_contributions_divide_as_the_terms_do():
    why = explain(stump([1.0, 3.0], [-2.0], [8.0, 0.0]), [1.0, 1.0])
    assert (why.baseline, why.contributions) == (0, {"x1": 6, "x0": 2})


@pytest.mark.parametrize("size", [None, (4, 3)])
def test_pictures_hold_their_text(model, patients, size):
    given = size and pyplot.subplots(figsize=size, dpi=400)[1]
    tree = next(t for t in range(model.num_trees) if "dose $ per $" in model.export_text(tree=t))
    ax = model.plot_tree(tree=tree, row=patients[0].iloc[0], ax=given)
    ax.figure.canvas.draw()
    texts = [text.get_window_extent() for text in ax.texts]
    boxes = [patch.get_window_extent() for patch in ax.patches]
    assert len(boxes) == 2 * model.export_text(tree=tree).count("leaf ") - 1
    assert any("dose $ per $" in text.get_text() for text in ax.texts)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)
    for text in texts:
        assert ax.figure.bbox.count_contains(text.corners()) == 4
        assert all(box.count_contains(text.corners()) == 4 for box in boxes if box.overlaps(text))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda layer: export_text(layer, tree=2), ValueError, "tree must be from 0 to 1"),
        (lambda layer: export_text(layer, max_terms=0), ValueError, "max_terms"),
        (lambda layer: export_text(layer, feature_names="aab"), ValueError, "3 different names"),
        (lambda layer: export_text(layer, features="abc"), TypeError, "features"),
        (lambda layer: export_text(layer, np.ones((4, 2))), ValueError, r"\[rows >= 1, 3\]"),
        (
            lambda layer: export_text(layer, np.ones((4, 3)), [0, 1]),
            ValueError,
            "each of the 4 rows",
        ),
        (
            lambda layer: export_text(layer, np.ones((2, 3)), ["a", "b"]),
            TypeError,
            "y must be numbers",
        ),
        (lambda layer: export_text(layer, y=[0, 1]), ValueError, "y needs"),
        (lambda layer: explain(layer, [0, np.nan, 0]), ValueError, r"features \[1\]"),
        (lambda layer: plot_tree(layer), ValueError, "at most 64 leaves"),
        (lambda _: export_text(DecisionTreeClassifier()), TypeError, "DecisionTreeClassifier"),
        (lambda _: TELClassifier().export_text(), NotFittedError, "not fitted"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(random_layer(3, 2, 2, 7))
